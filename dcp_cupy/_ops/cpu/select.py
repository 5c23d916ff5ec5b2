"""Top-k, by the candidates that kernels/select/candidates.cuh describes, and an indexer's scores."""

import ml_dtypes
import numpy as np

from dcp_cupy._arrays import BYTE, FLOAT32, INT32, UINT64, Array
from dcp_cupy._error_state import ErrorState, Status
from dcp_cupy._launches import LaunchList
from dcp_cupy._layout import Layout
from dcp_cupy._ops.cpu import codecs
from dcp_cupy._ops.cpu.paging import CpuPager
from dcp_cupy._ops.operands import Pages, Ranking, Rows
from dcp_cupy._step import ragged

_BLOCK_KEYS = 4096


def _best(keys: Array, k: int) -> Array:
    return keys if len(keys) <= k else np.partition(keys, -k)[-k:]


def local_topk(ranking: Ranking, lists: Array, candidates: Array) -> None:
    """Fills the dense uint64 [T, k] with this rank's best of each row. Only the GPU needs `lists`."""
    scores, lengths, layout, rank, errors = ranking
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
        packed: Array, scores: Array, lengths: Array,
    ) -> None:  # fmt: skip
        """Stores any `new_keys`, and then scores the keys that each row sees, and counts them.

        `packed` is room for the queries in the form that the GPU's tensor cores take.
        """
        if new_keys is not None:
            self.store(launches, pages, new_keys)
        launches.call(self._score, q, weights, pages, rows.first, scores, lengths)

    @np.errstate(all="ignore")
    def _score(
        self, q: Array, weights: Array, pages: Pages, first_row: int, scores: Array, lengths: Array
    ) -> None:
        g, step = self._geometry, self._step.only_rows(first_row, len(q))
        requests, index = ragged(step.q_lens)
        q = q.view(ml_dtypes.float8_e4m3fn) if q.dtype == BYTE else q
        lengths[...] = 0
        positions = (step.seq_lens - step.q_lens)[requests] + index
        lengths[: step.tokens] = step.visible_keys(g, requests, positions)[1]
        for request in np.flatnonzero(step.q_lens).tolist():
            rows = range(step.first_rows[request], step.row_ends[request])
            for first in range(0, lengths[rows[-1]], _BLOCK_KEYS):
                keys = np.arange(first, min(first + _BLOCK_KEYS, lengths[rows[-1]]))
                values, scales = (part[self._locate(request, keys)][:, 0] for part in pages.parts)
                # In float64, so that the order in which BLAS sums cannot break a tie.
                k = codecs.decode(g.format, g.dtype, values, scales).astype(np.float64)
                for row in rows:
                    scores[row, keys] = np.maximum(k @ q[row].astype(np.float64).T, 0) @ weights[row]
