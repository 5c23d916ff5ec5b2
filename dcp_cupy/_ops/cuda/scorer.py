"""Launches an indexer's kernels over one rank's keys."""

import dataclasses
import math

from dcp_cupy._arrays import BYTE, Array, ceil_div, round_up
from dcp_cupy._constants import BLOCK_THREADS
from dcp_cupy._error_state import ErrorState
from dcp_cupy._launches import LaunchList
from dcp_cupy._ops.cuda import dispatch, kernels, launcher, tilings
from dcp_cupy._ops.cuda.abi import Record
from dcp_cupy._ops.cuda.gather import cache_record
from dcp_cupy._ops.cuda.paging import CudaPager
from dcp_cupy._ops.cuda.schedule import Scheduler
from dcp_cupy._ops.operands import Pages, Rows, Warn
from dcp_cupy._step import Geometry, Step


class CudaScorer(CudaPager):
    def __init__(self, geometry: Geometry, errors: ErrorState, warn: Warn) -> None:
        # A query has one score for a key, so the schedule sees a layer with one head.
        super().__init__(dataclasses.replace(geometry, q_heads=1, heads_per_kv=1), errors)
        device, self._heads, self._warn = launcher.device(), geometry.q_heads, warn
        prepare, score = map(launcher.load, dispatch.for_indexer(device, geometry))
        self._prepare, self._score = prepare["prepare"], score["score"]
        self._tiling = dispatch.scorer_tiling(device, geometry)
        self._head_groups = round_up(self._heads, tilings.held_heads(geometry)) // 8
        self._scheduler = Scheduler({"score": (self.geometry, self._tiling)}, self.plan_record)
        self.plan_record = self._scheduler.plans["score"]
        launcher.load(kernels.TOPK.program())
        if needs := dispatch.tensor_cores_need(device, geometry):
            warn(f"the indexer scores without tensor cores, which is slow; they need {' and '.join(needs)}")

    def prepare(self, pages: Pages) -> None:
        if not _is_aligned(pages):
            self._warn(
                "the indexer reads this cache byte by byte, which is slow, since its values are not "
                "aligned to 16 bytes or its scales to 4"
            )

    def plan(self, step: Step, table: Array = None, rejected: Array = None) -> None:
        self._scheduler.schedule(self.upload(step, table, rejected), step.tokens)

    def store(self, launches: LaunchList, pages: Pages, keys: Array) -> None:
        self._launch_prepare(launches, self._queries(None, None), None, None, None, keys, pages)

    def score(
        self, launches: LaunchList, q: Array, weights: Array, new_keys: Array, pages: Pages, rows: Rows,
        packed: Array, scores: Array, masks: Array,
    ) -> None:  # fmt: skip
        queries, chunk = self._queries(q, weights), rows.first // self.geometry.chunk_rows
        where = Record("Rows", picks=None, most_picks=0, first=rows.first, chunk=chunk, batch=rows.batch)
        self._launch_prepare(launches, queries, where, packed, masks, new_keys, pages)
        keys = cache_record(pages.k, pages.v, pages.scales), _is_aligned(pages), self.plan_record
        self._score(launches, self._tiling.ctas, queries, packed, where, *keys, scores)

    def _queries(self, q: Array, weights: Array) -> Record:
        rows, is_fp8 = (0, False) if q is None else (len(q), q.dtype == BYTE)
        return Record("IndexQueries", values=q, weights=weights, rows=rows, heads=self._heads, is_fp8=is_fp8)

    def _launch_prepare(
        self, launches: LaunchList, queries: Record, rows: Record | None, packed: Array, masks: Array,
        keys: Array, pages: Pages,
    ) -> None:  # fmt: skip
        new_rows = 0 if keys is None else len(keys)
        warps = queries.fields["rows"] * self._head_groups + new_rows
        storing = keys, new_rows, cache_record(pages.k, pages.v, pages.scales), self.plan_record
        self._prepare(launches, ceil_div(32 * warps, BLOCK_THREADS), queries, rows, packed, masks, *storing)


def _is_aligned(pages: Pages) -> bool:
    """For cp.async. A few bytes of scales are read one by one anyway."""
    values, scales = (math.gcd(part.misalignment, *part.strides[:2]) for part in pages.parts)
    return values % 16 == 0 and (scales % 4 == 0 or pages.v.shape[3] % 4 > 0)
