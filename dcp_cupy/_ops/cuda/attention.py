"""Launches attention over one rank's pages."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import cupy

from dcp_cupy._arena import ALIGNMENT, Request
from dcp_cupy._arrays import FLOAT32, Array
from dcp_cupy._ops.cuda import launcher, programs, tensor_maps, tokens
from dcp_cupy._ops.cuda.abi import Record
from dcp_cupy._ops.cuda.schedule import Scheduler
from dcp_cupy._ops.interface import LOG2_E, Partials
from dcp_cupy._spans import Spans
from dcp_cupy._step import Geometry, Step
from dcp_cupy._watch import Watch


class Pages(NamedTuple):
    keys_and_values: Record
    parts: Record
    # For usual and for short steps: the kernel, and any arguments after the common ones.
    launches: tuple[tuple[launcher.Kernel, tuple[Record, ...]], ...]


def _aligned(array: Array) -> bool:
    strides = (stride for size, stride in zip(array.shape[:-1], array.strides, strict=False) if size > 1)
    return array.data.ptr % 16 == 0 and all(stride % 16 == 0 for stride in strides)


def _cache(k: Array, v: Array) -> Record:
    return Record("Cache", k=k, v=v, pages=len(k), heads=k.shape[2], k_dim=k.shape[3], v_dim=v.shape[3])


class CudaAttender:
    def __init__(self, geometry: Geometry, watch: Watch) -> None:
        g = self._geometry = geometry
        self._portable = programs.portable_loop(launcher.card(), g)
        loop = programs.fast_loop(launcher.card(), g) or self._portable
        if g.split_bytes is not None:  # each block after the first needs room for a split
            block_bytes = loop.unit_rows * (g.padded_v_dim * g.dtype.itemsize + 4)
            loop = loop.within(1 + max(0, g.split_bytes - 2 * ALIGNMENT) // block_bytes)
        self._loops = loop, programs.short_loop(launcher.card(), g, loop)
        for each in self._loops:
            launcher.load(each.program)
        launcher.load(programs.combine(g.dtype, splits=True))
        extra_rows = (loop.blocks - 1) * loop.unit_rows
        self.split_scratch: tuple[Request, ...] = (
            ((extra_rows, g.padded_v_dim), g.dtype),
            ((extra_rows,), FLOAT32),
        )

        self._scheduler = Scheduler(geometry, self._loops, watch)
        self.plan_record = self._scheduler.plan
        self.variant: Hashable = False  # whether the step's units are short
        self._rows: dict[tuple[int, int], Record] = {}
        self._scoring = Record(
            "Scoring",
            slopes=g.scoring.slopes and cupy.asarray(g.scoring.slopes, FLOAT32),
            scale=g.scoring.scale,
            softcap=g.scoring.softcap or 0,
            window=g.scoring.window,
        )

    def bind(self, k: Array, v: Array, parts: Sequence[Array]) -> Pages:
        return Pages(
            _cache(k, v), _cache(*parts), tuple(self._launch_for(loop, k, v) for loop in self._loops)
        )

    def _launch_for(
        self, loop: programs.Loop, k: Array, v: Array
    ) -> tuple[launcher.Kernel, tuple[Record, ...]]:
        fits, boxes = _aligned(k) and _aligned(v), None
        if fits and loop.box_rows:
            fits = (boxes := tensor_maps.boxes(k, v, loop.box_rows, self._geometry.paged)) is not None
        return launcher.load((loop if fits else self._portable).program)["attend"], (boxes,) if boxes else ()

    def plan(self, step: Step, table: Array = None) -> None:
        short = step.most_queries * self._scheduler.unit_heads <= programs.SHORT_ROWS
        self._scheduler.schedule(step, table, short)
        self.variant, self._width = short, step.width

    def attend(
        self, q: Array, pages: Pages, scratch: Sequence[Array], first_row: int, batch_rows: int
    ) -> Partials:
        if (rows := self._rows.get((first_row, batch_rows))) is None:
            chunk = first_row // self._geometry.chunk_rows
            rows = self._rows[first_row, batch_rows] = Record(
                "Rows", first=first_row, chunk=chunk, batch=batch_rows
            )
        plan = self.plan_record
        # A graph may be captured under any plan, so a batch too large for short units never counts as short.
        most_requests = self._geometry.max_requests
        short = (
            self.variant and batch_rows * self._scheduler.unit_heads <= programs.SHORT_ROWS * most_requests
        )
        kernel, more = pages.launches[bool(short)]
        kernel(
            self._loops[0].blocks,
            q,
            q.shape[2],
            rows,
            pages.keys_and_values,
            plan,
            self._scoring,
            *scratch,
            *more,
        )
        out, lse, extra_out, extra_lse = scratch
        return Partials(self._geometry.unpadded(out), lse, LOG2_E, None, (extra_out, extra_lse, plan, rows))

    def read(self, pages: Pages, spans: Spans, parts: Sequence[Array]) -> None:
        tokens.read_pages(pages.parts, self.plan_record, self._width, spans, self._geometry.rank, *parts)
