"""Launches attention over one rank's pages."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import cupy

from dcp_cupy._arena import Request
from dcp_cupy._arrays import FLOAT32, Array
from dcp_cupy._error_state import ErrorState
from dcp_cupy._formats import Scales
from dcp_cupy._ops.cuda import dispatch, launcher, tma
from dcp_cupy._ops.cuda.abi import Record
from dcp_cupy._ops.cuda.paging import CudaPager, cache_record
from dcp_cupy._ops.cuda.schedule import Scheduler
from dcp_cupy._ops.interface import LOG2_E, Partials, Picks
from dcp_cupy._step import Geometry, Step

Launch = tuple[launcher.Kernel, tuple[Record, ...]]  # a kernel, and any arguments after the common ones


class Pages(NamedTuple):
    keys_and_values: Record
    parts: Record
    scoring: Record
    launches: tuple[tuple[Launch, ...], ...]  # for each loop of each scheduler


def _aligned(array: Array) -> bool:
    *outer, (_, step) = zip(array.shape, array.strides, strict=True)
    strides = (stride for size, stride in outer if size > 1)
    return step == array.itemsize and array.data.ptr % 16 == 0 and all(stride % 16 == 0 for stride in strides)


class CudaAttender(CudaPager):
    def __init__(self, geometry: Geometry, errors: ErrorState) -> None:
        super().__init__(geometry, errors)
        g = geometry
        device, self._kinds = launcher.device(), dispatch.kinds(g)
        self.choices = [dispatch.for_steps(device, kind) for kind in self._kinds]
        self._schedulers = [
            Scheduler(kind, [each.tiling for each in pair], self.plan_record)
            for kind, pair in zip(self._kinds, self.choices, strict=True)
        ]
        self.plan_record = self._schedulers[0].plan
        for program in dispatch.for_attention(device, g):
            launcher.load(program)
        loops = [each.tiling for pair in self.choices for each in pair]
        extra_rows = max((loop.ctas - 1) * loop.work_rows for loop in loops)
        self.split_scratch: tuple[Request, ...] = (
            ((extra_rows, g.padded_v_dim), g.dtype),
            ((extra_rows,), FLOAT32),
        )
        self.variant: Hashable = False  # whether the step's units are short
        self._slopes = g.scoring.slopes and cupy.asarray(g.scoring.slopes, FLOAT32)

    def bind(self, k: Array, v: Array, parts: Sequence[Array], scales: Scales) -> Pages:
        rules = self.geometry.scoring
        scoring = Record(
            "Scoring",
            slopes=self._slopes,
            scale=rules.scale * scales[0],
            value_scale=scales[1],
            softcap=rules.softcap or 0,
            window=rules.window,
        )
        launches = tuple(
            tuple(_launch_for(kind, loop, k, v) for loop in pair)
            for kind, pair in zip(self._kinds, self.choices, strict=True)
        )
        return Pages(cache_record(k, v, scales), cache_record(parts[0], parts[1], scales), scoring, launches)

    def plan(self, step: Step, table: Array = None, rejected: Array = None) -> None:
        short = step.most_queries * self._schedulers[0].work_heads <= dispatch.SHORT_ROWS
        lengths = self.upload(step, table, rejected)
        for scheduler in self._schedulers:
            scheduler.schedule(lengths, step.tokens, short)
        self.variant = short

    def takes_as_it_lies(self, array: Array) -> bool:
        return _aligned(array)

    def _rows(self, first: int, batch: int, picks: Picks | None) -> Record:
        g, room = self.geometry, picks and picks.room
        return Record(
            "Rows", picks=room, most_picks=g.max_topk, first=first, chunk=first // g.chunk_rows, batch=batch
        )

    def picking(self, picks: Picks) -> Record:
        (count, width), window = picks.indices.shape, self.geometry.scoring.window
        rows = self._rows(picks.first_row, picks.batch_rows, picks)
        return Record("Picking", positions=picks.indices, rows=rows, count=count, width=width, window=window)

    def attend(
        self,
        q: Array,
        pages: Pages,
        scratch: Sequence[Array],
        first_row: int,
        batch_rows: int,
        picks: Picks | None = None,
    ) -> Partials:
        g, sparse, (out, lse, extra_out, extra_lse) = self.geometry, picks is not None, scratch
        scheduler, rows = self._schedulers[sparse], self._rows(first_row, batch_rows, picks)
        # A graph may be captured under any plan, so a batch too large for short units never counts as short.
        short = (
            bool(self.variant) and batch_rows * scheduler.work_heads <= dispatch.SHORT_ROWS * g.max_requests
        )
        kernel, more = pages.launches[sparse][short]
        inputs = q, q.shape[2], rows, pages.keys_and_values, scheduler.plan, pages.scoring
        kernel(self.choices[sparse][0].tiling.ctas, *inputs, out, lse, extra_out, extra_lse, *more)
        return Partials(g.unpadded(out), lse, LOG2_E, None, (extra_out, extra_lse, scheduler.plan, rows))


def _launch_for(g: Geometry, loop: dispatch.Choice, k: Array, v: Array) -> Launch:
    fits, boxes = _aligned(k) and _aligned(v), None
    if fits and loop.tiling.tma_rows:
        fits = (boxes := tma.boxes(k, v, loop.tiling.tma_rows, g.paged)) is not None
    program = (loop if fits else dispatch.for_odd_cache(launcher.device(), g)).program
    return launcher.load(program)["attend"], (boxes,) if boxes else ()
