"""Launches attention over one rank's pages."""

from collections.abc import Sequence
from typing import NamedTuple

from dcp_cupy._arena import Request
from dcp_cupy._arrays import FLOAT32, Array
from dcp_cupy._ops.cuda import launcher, memory, programs
from dcp_cupy._ops.cuda.abi import Record
from dcp_cupy._ops.cuda.schedule import Scheduler, WorkList
from dcp_cupy._ops.interface import LOG2_E, Partials
from dcp_cupy._step import Geometry, Step
from dcp_cupy._watch import Watch


class Pages(NamedTuple):
    cache: Record
    attend: launcher.Kernel


def _aligned(array: Array) -> bool:
    strides = (stride for size, stride in zip(array.shape[:-1], array.strides, strict=False) if size > 1)
    return array.data.ptr % 16 == 0 and all(stride % 16 == 0 for stride in strides)


class CudaAttender:
    def __init__(self, geometry: Geometry, watch: Watch) -> None:
        g = self._geometry = geometry
        if max(g.qk_dim, g.v_dim) > programs.MAX_HEAD_DIM:
            raise ValueError(f"head_dim must be at most {programs.MAX_HEAD_DIM} on the GPU, got {g.qk_dim}")
        layers = launcher.card(), g.dtype, g.qk_dim, g.v_dim
        self._portable = programs.portable_loop(*layers)
        self._loop = programs.fast_loop(*layers) or self._portable
        launcher.load(self._loop.program)
        launcher.load(programs.combine(g.dtype, splits=True))

        self._scheduler = Scheduler(geometry, self._loop)
        self._uploader = memory.Uploader(self._scheduler.capacities(), watch)
        self._scoring = Record("Scoring", scale=g.scale)
        self.plan_record = Record(
            "Plan",
            **WorkList(*self._uploader.arrays)._asdict(),
            status=memory.seen_from_device(watch.status),
            ranks=g.layout.size,
            rank=g.rank,
            interleave=g.layout.interleave,
            page_size=g.page_size,
            heads=g.q_heads,
            heads_per_kv=self._scheduler.heads_per_kv,
            unit_heads=self._scheduler.unit_heads,
            unit_rows=self._loop.unit_rows,
        )

    def bind(self, k: Array, v: Array) -> Pages:
        cache = Record("Cache", k=k, v=v, pages=len(k), heads=k.shape[2], k_dim=k.shape[3], v_dim=v.shape[3])
        loop = self._loop if _aligned(k) and _aligned(v) else self._portable
        return Pages(cache, launcher.load(loop.program)["attend"])

    def plan(self, step: Step) -> None:
        self._uploader.upload(self._scheduler.schedule(step))

    def scratch(self, rows: int) -> tuple[Request, ...]:
        g, extra_rows = self._geometry, self._loop.blocks * self._loop.unit_rows
        return (
            ((rows, g.q_heads, g.v_dim), g.dtype),
            ((rows, g.q_heads), FLOAT32),
            ((extra_rows, g.v_dim), g.dtype),
            ((extra_rows,), FLOAT32),
        )

    def attend(self, q: Array, pages: Pages, scratch: Sequence[Array]) -> Partials:
        _, rows, heads_per_rank, _ = q.shape
        plan = self.plan_record
        pages.attend(self._loop.blocks, q, heads_per_rank, rows, pages.cache, plan, self._scoring, *scratch)
        out, lse, extra_out, extra_lse = scratch
        return Partials(out, lse, LOG2_E, None, (extra_out, extra_lse, plan, rows))
