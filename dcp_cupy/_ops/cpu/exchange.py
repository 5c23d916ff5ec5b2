"""Moves rows, and packs and merges attention states."""

from collections.abc import Sequence

import numpy as np

from dcp_cupy._arrays import FLOAT32, Array
from dcp_cupy._messages import SymmetricBuffer, message_layout
from dcp_cupy._ops.cpu.softmax import Softmax
from dcp_cupy._ops.operands import LOG2_E, Cut, Partials, Result
from dcp_cupy._spans import Spans
from dcp_cupy._step import ragged


def _incoming(lse: Array) -> Array:
    """A caller's LSE, with every mark of an empty state turned into -inf."""
    return np.where(np.isfinite(lse), lse, -np.float32(np.inf))


def _lse_of(partials: Partials) -> Array:
    if partials.splits is not None:
        return partials.lse
    lse = _incoming(partials.lse)
    if partials.local_lens is not None:
        lse[np.isnan(partials.lse)] = np.nan
        lse[partials.local_lens <= 0] = -np.inf
    return lse


def _weighted(out: Array, lse: Array, weight: Array) -> Array:
    """`out * weight` in float32, but 0 for an empty state whatever it holds."""
    weighted = out.astype(FLOAT32, copy=False) * weight[..., None]
    return np.where(lse[..., None] == -np.inf, np.float32(0), weighted)


@np.errstate(all="ignore")
def _merge(outs: Sequence[Array], lses: Sequence[Array], log2_base: float, result: Result) -> None:
    weights = np.stack(lses, axis=-1)
    softmax = Softmax(weights.shape[:-1], log2_base)
    softmax.add(weights)
    if result.sinks is not None:
        weights *= softmax.add_sinks(result.sinks)
    total = sum(_weighted(outs[i], lses[i], weights[..., i]) for i in range(len(outs)))
    result.out[...] = softmax.normalise(total)
    if result.lse is not None:
        result.lse[...] = softmax.lse()


def accumulate(part: Result, running: Result, result: Result) -> None:
    """Merges the state `part` into the dense float32 state `running`, and writes that to `result`."""
    _merge([running.out, part.out], [running.lse, part.lse], LOG2_E, running)
    _merge([running.out], [running.lse], LOG2_E, result)


def merge_states(states: Sequence[tuple[Array, Array, float]], log2_base: float, result: Result) -> None:
    """Each state is a caller's output, its LSE, and the factor that takes that to the result's base."""
    lses = [_incoming(lse) * np.float32(factor) for _, lse, factor in states]
    _merge([out for out, *_ in states], lses, log2_base, result)


def reduce(partials: Partials, result: Result) -> None:
    """Makes a plain state, with LSE -inf where it is empty. `result.out` may be None."""
    if result.out is None:
        result.lse[...] = _lse_of(partials)
    else:
        _merge([partials.out], [_lse_of(partials)], partials.log2_base, result)


def _message(slot: Array, partials: Partials, cut: Cut) -> tuple[Array, Array]:
    """A slot of a symmetric buffer as (output, LSE)."""
    rows, dim = cut.tokens * cut.heads, partials.out.shape[2]
    pitch, lse_at, _ = message_layout(rows, dim * partials.out.itemsize)
    out = slot[:lse_at].reshape(cut.tokens, cut.heads, pitch).view(partials.out.dtype)[..., :dim]
    return out, slot[lse_at : lse_at + 4 * rows].view(FLOAT32).reshape(cut.tokens, cut.heads)


def pack(partials: Partials, cut: Cut, buffer: SymmetricBuffer) -> None:
    """Reduces into the send buffer, a message for each of its slots."""
    rows, all_lse = slice(cut.first_token, cut.first_token + cut.tokens), _lse_of(partials)
    for index, slot in enumerate(buffer.send):
        heads = slice(index * cut.heads, (index + 1) * cut.heads)
        out, lse = _message(slot, partials, cut)
        out[...], lse[...] = partials.out[rows, heads], all_lse[rows, heads]


def unpack(partials: Partials, cut: Cut, buffer: SymmetricBuffer, result: Result) -> None:
    """Merges what the ranks packed into the cut's rows of `result`."""
    outs, lses = zip(*(_message(slot, partials, cut) for slot in buffer.recv), strict=True)
    _merge(outs, lses, partials.log2_base, result.rows(slice(cut.first_token, cut.first_token + cut.tokens)))


@np.errstate(all="ignore")
def rescale(own: Partials, lses: Array, rank: int, result: Result, lse_first: int) -> None:
    """Weights `own.out` by its share among `lses` [W, T, H].

    Here `result.out` is [n, T, H / n, D] and `result.sinks` is [n, H / n]. `result.lse` gets the merged
    LSE of the H / n heads from `lse_first` on.
    """
    weights = np.moveaxis(lses, 0, -1).copy()
    softmax = Softmax(weights.shape[:-1], own.log2_base)
    softmax.add(weights)
    if result.sinks is not None:
        weights *= softmax.add_sinks(result.sinks.reshape(-1))
    weighted = _weighted(own.out, lses[rank], softmax.normalise(weights)[..., rank])
    groups, tokens, heads, dim = result.out.shape
    result.out[...] = weighted.reshape(tokens, groups, heads, dim).swapaxes(0, 1)
    if result.lse is not None:
        result.lse[...] = softmax.lse()[:, lse_first : lse_first + heads]


def copy(source: Array, target: Array) -> None:
    """Copies between two layouts of [n, T, heads, D]. If `target` has more tokens, they become zeros."""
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
