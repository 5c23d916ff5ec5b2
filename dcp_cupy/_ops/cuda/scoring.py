"""Launches kernels/select/indexer.cu."""

from collections.abc import Sequence
from typing import NamedTuple

from dcp_cupy._arrays import Array, ceil_div
from dcp_cupy._constants import BLOCK_THREADS
from dcp_cupy._error_state import ErrorState
from dcp_cupy._formats import Scales
from dcp_cupy._ops.cuda import dispatch, launcher
from dcp_cupy._ops.cuda.abi import Record
from dcp_cupy._ops.cuda.paging import CudaPager, cache_record
from dcp_cupy._step import Geometry, Step

_BLOCKS_EACH = 16  # for an SM: enough that rows of unequal lengths even out


class Pages(NamedTuple):
    parts: Record


class CudaScorer(CudaPager):
    def __init__(self, geometry: Geometry, errors: ErrorState) -> None:
        super().__init__(geometry, errors)
        self._kernels = launcher.load(dispatch.for_indexer(launcher.device(), geometry))

    def bind(self, k: Array, v: Array, parts: Sequence[Array], scales: Scales) -> Pages:
        return Pages(cache_record(k, v, scales))

    def plan(self, step: Step, table: Array = None, rejected: Array = None) -> None:
        self._kernels["place"](
            ceil_div(max(1, step.tokens), BLOCK_THREADS),
            *self.upload(step, table, rejected),
            self.plan_record,
        )

    def store(self, pages: Pages, keys: Array) -> None:
        self._kernels["store"](
            ceil_div(32 * len(keys), BLOCK_THREADS), keys, len(keys), pages.parts, self.plan_record
        )

    def score(
        self,
        q: Array,
        weights: Array,
        pages: Pages,
        first_row: int,
        batch_rows: int,
        scores: Array,
        lengths: Array,
    ) -> None:
        rows = Record("Rows", picks=None, most_picks=0, first=first_row, chunk=0, batch=batch_rows)
        each = min(
            ceil_div(scores.shape[1], BLOCK_THREADS), ceil_div(_BLOCKS_EACH * launcher.device().sms, len(q))
        )
        self._kernels["score"](
            len(q), q, weights, rows, pages.parts, self.plan_record, scores, lengths, blocks_y=each
        )
