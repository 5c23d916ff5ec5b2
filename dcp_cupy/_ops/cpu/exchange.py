"""Moves rows, and packs and merges attention states."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dcp_cupy._arrays import BYTE, FLOAT32, Array
from dcp_cupy._formats import FP8
from dcp_cupy._messages import SymmetricBuffer, message_layout
from dcp_cupy._ops.cpu.codecs import encode, saturated
from dcp_cupy._ops.cpu.softmax import Softmax
from dcp_cupy._ops.operands import LOG2_E, Cut, Partials, Result
from dcp_cupy._spans import Spans
from dcp_cupy._step import ragged


def _stats_from(lse: Array, has_keys: Any = False) -> Array:
    """Callers mark an empty state with either infinity or, unless they vouch that it has keys, with NaN."""
    sums = np.where(np.isnan(lse) & has_keys, np.nan, np.isfinite(lse))
    return np.stack([np.where(np.isfinite(lse), lse, 0), sums], axis=-1, dtype=FLOAT32)


def _stats_of(partials: Partials) -> Array:
    if partials.lse is None:
        return partials.stats
    if partials.local_lens is None:
        return _stats_from(partials.lse)
    return _stats_from(np.where(partials.local_lens[:, None] > 0, partials.lse, np.inf), has_keys=True)


def _shares(stats: Sequence[Array], log2_base: float, sinks: Array) -> tuple[Softmax, Array]:
    """The softmax of all the parts together, and each part's weight in it: [..., parts]."""
    peaks, sums = np.moveaxis(np.stack(stats, axis=-1), -2, 0)
    softmax, weights = Softmax(peaks.shape[:-1], log2_base), np.where(sums == 0, -np.inf, peaks)
    softmax.add(weights, sums)
    return softmax, weights if sinks is None else weights * softmax.add_sinks(sinks.reshape(-1))


def _weighted(out: Array, stats: Array, weight: Array) -> Array:
    """`out * weight` in float32, but 0 for an empty state whatever it holds."""
    return np.where(stats[..., 1:] == 0, np.float32(0), out.astype(FLOAT32, copy=False) * weight[..., None])


@np.errstate(all="ignore")
def _merge(outs: Sequence[Array], stats: Sequence[Array], log2_base: float, result: Result) -> None:
    softmax, weights = _shares(stats, log2_base, result.sinks)
    total = sum(_weighted(outs[i], stats[i], weights[..., i]) for i in range(len(outs)))
    result.out[...] = softmax.normalise(total)
    if result.lse is not None:
        result.lse[...] = softmax.lse()
    if result.stats is not None:
        result.stats[...] = softmax.stats()


def join(parts: Sequence[Array], out: Array, scale: float | None) -> None:
    if scale is not None and parts[0].dtype != BYTE:
        parts = encode(FP8, parts, (scale, scale))
    np.concatenate(parts, -1, out[..., : sum(part.shape[2] for part in parts)])


def accumulate(part: Result, running: Result, result: Result) -> None:
    """Merges the state `part` into the dense float32 state `running`, and writes that to `result`."""
    _merge([running.out, part.out], [running.stats, part.stats], LOG2_E, running)
    _merge([running.out], [running.stats], LOG2_E, result)


def absorb(extra: Partials, main: Partials, stats: Array) -> None:
    """Merges `extra` into `main.out`, whose statistics are then `stats`. Its later splits stay apart."""
    _merge([main.out, extra.out], [main.stats, extra.stats], LOG2_E, Result(main.out, stats=stats))


def merge_states(states: Sequence[tuple[Array, Array, float]], log2_base: float, result: Result) -> None:
    """Each state is a caller's output, its LSE, and the factor that takes that to the result's base."""
    stats = [_stats_from(lse * np.float32(factor)) for _, lse, factor in states]
    _merge([out for out, *_ in states], stats, log2_base, result)


def reduce(partials: Partials, result: Result) -> None:
    """Makes a plain state. If `result.out` is None, only its statistics are wanted."""
    if result.out is None:
        result.stats[...] = _stats_of(partials)
    else:
        _merge([partials.out], [_stats_of(partials)], partials.log2_base, result)


def _message(slot: Array, partials: Partials, cut: Cut) -> tuple[Array, Array]:
    """A slot of a symmetric buffer as (output, statistics)."""
    rows, dim = cut.tokens * cut.heads, partials.out.shape[2]
    pitch, stats_at, _ = message_layout(rows, dim * partials.out.itemsize)
    out = slot[:stats_at].reshape(cut.tokens, cut.heads, pitch).view(partials.out.dtype)[..., :dim]
    return out, slot[stats_at:].view(FLOAT32)[: 2 * rows].reshape(cut.tokens, cut.heads, 2)


def pack(partials: Partials, cut: Cut, buffer: SymmetricBuffer) -> None:
    """Reduces into the send buffer, a message for each of its slots."""
    rows, all_stats = slice(cut.first_token, cut.first_token + cut.tokens), _stats_of(partials)
    for index, slot in enumerate(buffer.send):
        heads = slice(index * cut.heads, (index + 1) * cut.heads)
        out, stats = _message(slot, partials, cut)
        out[...], stats[...] = partials.out[rows, heads], all_stats[rows, heads]


def unpack(partials: Partials, cut: Cut, buffer: SymmetricBuffer, result: Result) -> None:
    """Merges what the ranks packed into the cut's rows of `result`."""
    outs, stats = zip(*(_message(slot, partials, cut) for slot in buffer.recv), strict=True)
    _merge(outs, stats, partials.log2_base, result.rows(slice(cut.first_token, cut.first_token + cut.tokens)))


@np.errstate(all="ignore")
def rescale(own: Partials, stats: Array, rank: int, gain: float, result: Result, lse_first: int) -> None:
    """Weights `own.out` by its share among `stats` [W, T, H, 2], and by `gain`.

    Here `result.out` is [n, T, H / n, D] and `result.sinks` is [n, H / n]. `result.lse` gets the merged
    LSE of the H / n heads from `lse_first` on.
    """
    softmax, weights = _shares(stats, own.log2_base, result.sinks)
    weighted = _weighted(own.out, stats[rank], gain * softmax.normalise(weights)[..., rank])
    groups, tokens, heads, dim = result.out.shape
    result.out[...] = weighted.reshape(tokens, groups, heads, dim).swapaxes(0, 1)
    if result.lse is not None:
        result.lse[...] = softmax.lse()[:, lse_first : lse_first + heads]


def copy(source: Array, target: Array, gain: float = 1) -> None:
    """Copies between two layouts of [n, T, heads, D]. If `target` has more tokens, they become zeros."""
    source = source if gain == 1 else saturated(source.astype(FLOAT32) * gain, target.dtype)
    target[:, : source.shape[1]], target[:, source.shape[1] :] = source, 0


def deinterleave(
    recv: Array, offsets: Sequence[int], spans: Spans, outs: Sequence[Array], out_starts: Array
) -> None:
    """Puts every rank's rows in position order. Those for `outs[i]` start at `offsets[i]` of a slot."""
    span, index = ragged(spans.lens)
    position = spans.starts[span] + index
    rank = spans.layout.owner(position)
    row = spans.row_shifts[rank, span] + spans.layout.local_index(position)
    where = slice(None) if out_starts is None else out_starts[span] + index
    for out, offset in zip(outs, offsets, strict=False):
        if out.size:
            rows = recv[:, offset : offset + max(spans.totals) * out[:1].nbytes].view(out.dtype)
            out[where] = rows.reshape(len(recv), -1, *out.shape[1:])[rank, row]
