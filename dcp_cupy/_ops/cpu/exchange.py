"""Packing and merging of attention states. See `Ops` for what each function does."""

from collections.abc import Sequence

import numpy as np

from dcp_cupy._arrays import FLOAT32, Array
from dcp_cupy._messages import SymmetricBuffer
from dcp_cupy._ops.cpu.softmax import Softmax
from dcp_cupy._ops.interface import LOG2_E, Cut, Partials, Result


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
    return np.where(
        lse[..., None] == -np.inf, np.float32(0), out.astype(FLOAT32, copy=False) * weight[..., None]
    )


@np.errstate(all="ignore")
def _blend(outs: Sequence[Array], lses: Sequence[Array], log2_base: float, result: Result) -> None:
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
    _blend([running.out, part.out], [running.lse, part.lse], LOG2_E, running)
    _blend([running.out], [running.lse], LOG2_E, result)


def merge_states(
    outs: Sequence[Array],
    lses: Sequence[Array],
    rebase: Sequence[float],
    log2_base: float,
    out: Array,
    lse: Array,
) -> None:
    rebased = [_incoming(each) * np.float32(factor) for each, factor in zip(lses, rebase, strict=True)]
    _blend(outs, rebased, log2_base, Result(out, lse))


def reduce(partials: Partials, result: Result) -> None:
    if result.out is None:
        result.lse[...] = _lse_of(partials)
    else:
        _blend([partials.out], [_lse_of(partials)], partials.log2_base, result)


def _message(slot: Array, partials: Partials, cut: Cut) -> tuple[Array, Array]:
    """A buffer slot as (output, LSE). The LSE's bits come first."""
    rows, dim = cut.tokens * cut.heads, partials.out.shape[2]
    out = slot[4 * rows :][: rows * dim * partials.out.itemsize].view(partials.out.dtype)
    return out.reshape(cut.tokens, cut.heads, dim), slot[: 4 * rows].view(FLOAT32).reshape(
        cut.tokens, cut.heads
    )


def pack(partials: Partials, cut: Cut, buffer: SymmetricBuffer) -> None:
    rows, all_lse = slice(cut.first_token, cut.first_token + cut.tokens), _lse_of(partials)
    for index, slot in enumerate(buffer.send):
        heads = slice(index * cut.heads, (index + 1) * cut.heads)
        out, lse = _message(slot, partials, cut)
        out[...], lse[...] = partials.out[rows, heads], all_lse[rows, heads]


def unpack(partials: Partials, cut: Cut, buffer: SymmetricBuffer, result: Result) -> None:
    outs, lses = zip(*(_message(slot, partials, cut) for slot in buffer.recv), strict=True)
    _blend(outs, lses, partials.log2_base, result.rows(slice(cut.first_token, cut.first_token + cut.tokens)))


@np.errstate(all="ignore")
def rescale(partial: Array, lses: Array, rank: int, log2_base: float, result: Result, lse_first: int) -> None:
    weights = np.moveaxis(lses, 0, -1).copy()
    softmax = Softmax(weights.shape[:-1], log2_base)
    softmax.add(weights)
    if result.sinks is not None:
        weights *= softmax.add_sinks(result.sinks.reshape(-1))
    weighted = _weighted(partial, lses[rank], softmax.normalise(weights)[..., rank])
    groups, tokens, heads, dim = result.out.shape
    result.out[...] = weighted.reshape(tokens, groups, heads, dim).swapaxes(0, 1)
    if result.lse is not None:
        result.lse[...] = softmax.lse()[:, lse_first : lse_first + heads]
