"""Top-k, by the candidates that kernels/select/candidates.cuh describes, and an indexer's scores."""

import ml_dtypes
import numpy as np

from dcp_cupy._arrays import BYTE, FLOAT32, INT32, UINT64, Array
from dcp_cupy._constants import MAX_TREE
from dcp_cupy._error_state import ErrorState, Status
from dcp_cupy._launches import LaunchList
from dcp_cupy._layout import Layout
from dcp_cupy._masks import Masks
from dcp_cupy._ops.cpu import codecs
from dcp_cupy._ops.cpu.paging import CpuPager
from dcp_cupy._ops.operands import Pages, Ranking, Rows

_BLOCK_KEYS = 4096


def _best(keys: Array, k: int) -> Array:
    return keys if len(keys) <= k else np.partition(keys, -k)[-k:]


def local_topk(ranking: Ranking, lists: Array, candidates: Array) -> None:
    """Fills the dense uint64 [T, k] with this rank's best of each row. Only the GPU needs `lists`."""
    scores, lengths, layout, rank, errors, words = ranking
    if ((lengths < 0) | (lengths > scores.shape[1])).any():
        errors.status[Status.BAD_LENGTH] = 1
    reversed_positions = ~layout.position(np.arange(scores.shape[1]), rank).astype(np.uint32)
    candidates[...] = 0
    for row, (length, out) in enumerate(zip(lengths, candidates, strict=True)):
        values = scores[row, : max(length, 0)].astype(FLOAT32)
        bits = np.where(values == 0, 0, values.view(np.uint32))
        order = np.where(np.isnan(values), 1, np.where(bits >> 31, ~bits, bits | 1 << 31))
        keys = order.astype(np.uint64) << 32 | reversed_positions[: len(values)]
        if words is not None:
            keys = keys[Masks.of_words(None, words[row : row + 1]).sees(np.arange(len(keys)))[0]]
        best = _best(keys, len(out))
        out[: len(best)] = best


def global_topk(candidates: Array, lists: Array, out: Array) -> None:
    """The positions of the best k of the dense [ranks, T, k]."""
    for row, keys in enumerate(candidates.swapaxes(0, 1)):
        out[row] = np.sort(~_best(keys.reshape(-1), out.shape[1]).astype(np.uint32)).view(INT32)


def topk(ranking: Ranking, lists: Array, buffer: None, out: Array) -> None:
    """Both steps at once: on one rank or, on the GPU, with the others through a buffer in peer memory."""
    local_topk(ranking, lists, candidates := np.empty(out.shape, UINT64))
    global_topk(candidates[None], lists, out)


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


class CpuScorer(CpuPager):
    def score(
        self, launches: LaunchList, q: Array, weights: Array, new_keys: Array, pages: Pages, rows: Rows,
        packed: Array, scores: Array, masks: Array,
    ) -> None:  # fmt: skip
        """Stores any `new_keys`, and then scores the keys that each row sees. `masks` gets which those are.

        `packed` is room for the queries in the form that the GPU's tensor cores take.
        """
        if new_keys is not None:
            self.store(launches, pages, new_keys)
        launches.call(self._score, q, weights, pages, rows.first, scores, masks)

    @np.errstate(all="ignore")
    def _score(
        self, q: Array, weights: Array, pages: Pages, first_row: int, scores: Array, words: Array
    ) -> None:
        g, (requests, masks, ranges) = self.geometry, self._masks(first_row, len(q))
        q = q.view(ml_dtypes.float8_e4m3fn) if q.dtype == BYTE else q
        words[: len(requests)], words[len(requests) :] = self._in_keys(masks, ranges).words(), 0
        for rows in self._runs(requests, ranges, len(q)):
            end = ranges[1, rows].max()
            for first in range(ranges[0, rows].min(), end, _BLOCK_KEYS):
                keys = np.arange(first, min(first + _BLOCK_KEYS, end))
                stored = (part[self._locate(requests[rows.start], keys)][:, 0] for part in pages.parts)
                # In float64, so that the order in which BLAS sums cannot break a tie.
                k = codecs.decode(g.format, g.dtype, *stored).astype(np.float64)
                for row in range(rows.start, rows.stop):
                    scores[row, keys] = np.maximum(k @ q[row].astype(np.float64).T, 0) @ weights[row]

    def _in_keys(self, masks: Masks, ranges: Array) -> Masks:
        """The same masks over this rank's local indices."""
        g, holes = self.geometry, masks.holes.copy()
        for row in np.flatnonzero(holes):
            keys = np.arange(ranges[0, row], ranges[1, row])[: -MAX_TREE - 1 : -1]
            is_hole = ~masks.rows(slice(row, row + 1)).sees(g.layout.position(keys, g.rank))[0]
            holes[row] = sum(1 << bit for bit in np.flatnonzero(is_hole).tolist())
        return Masks(masks.position, ranges[0], ranges[1], holes)
