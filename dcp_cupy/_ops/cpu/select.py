"""Top-k selection, by the keys that kernels/select/topk.cu describes. See `Ops` for each function."""

import numpy as np

from dcp_cupy._arrays import FLOAT32, INT32, Array
from dcp_cupy._error_state import ErrorState, Status
from dcp_cupy._layout import Layout


def _best(keys: Array, k: int) -> Array:
    return keys if len(keys) <= k else np.partition(keys, -k)[-k:]


def local_topk(
    scores: Array, lengths: Array, layout: Layout, rank: int, candidates: Array, errors: ErrorState
) -> None:
    if ((lengths < 0) | (lengths > scores.shape[1])).any():
        errors.status[Status.BAD_LENGTH] = 1
    reversed_positions = ~layout.position(np.arange(scores.shape[1]), rank).astype(np.uint32)
    candidates[...] = 0
    for row, length, out in zip(scores, lengths, candidates, strict=True):
        values = row[: max(length, 0)].astype(FLOAT32)
        bits = np.where(values == 0, 0, values.view(np.uint32))
        order = np.where(np.isnan(values), 1, np.where(bits >> 31, ~bits, bits | 1 << 31))
        best = _best(order.astype(np.uint64) << 32 | reversed_positions[: len(values)], len(out))
        out[: len(best)] = best


def global_topk(candidates: Array, out: Array) -> None:
    for row, keys in enumerate(candidates.swapaxes(0, 1)):
        out[row] = np.sort(~_best(keys.reshape(-1), out.shape[1]).astype(np.uint32)).view(INT32)


def own_keys(positions: Array, layout: Layout, rank: int, errors: ErrorState) -> Array:
    """The local indices of those of a row's positions that this rank holds."""
    if (positions < -1).any():
        errors.status[Status.BAD_INDEX] = 1
    positions = positions.astype(np.int64)
    return layout.local_index(positions[(positions >= 0) & (layout.owner(positions) == rank)])


def localise(
    positions: Array, layout: Layout, rank: int, out: Array, counts: Array, errors: ErrorState
) -> None:
    out[...] = -1
    for row, each in enumerate(positions):
        keys = own_keys(each, layout, rank, errors)
        out[row, : len(keys)], counts[row] = keys, len(keys)
