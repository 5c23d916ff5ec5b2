"""Launches attention over one rank's pages."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import cupy

from dcp_cupy._arena import Request
from dcp_cupy._arrays import FLOAT32, FLOAT32_MAX, Array
from dcp_cupy._error_state import ErrorState
from dcp_cupy._formats import has_head_scales
from dcp_cupy._launches import LaunchList
from dcp_cupy._ops.cuda import capture, dispatch, exchange, launcher, memory, tma
from dcp_cupy._ops.cuda.abi import Record, dealing, divisor
from dcp_cupy._ops.cuda.dispatch import TALL, Choice
from dcp_cupy._ops.cuda.gather import cache_record, head_scales, split_scales
from dcp_cupy._ops.cuda.paging import CudaPager
from dcp_cupy._ops.cuda.schedule import Scheduler
from dcp_cupy._ops.operands import LOG2_E, Outbox, Pages, Partials, Picks, Rows, Warn
from dcp_cupy._step import Geometry, Step

_FALLBACK = "attention falls to the portable kernel, which is many times slower, since {}"


class CudaAttender(CudaPager):
    """It has kernels for dense attention and, if that is wanted, for sparse.

    Attributes:
        choices: for each of those, the kernel for each kind of step.
        variant: the kind of the planned step.
        given_scales: [KV heads, 2] on the GPU, in the place of every cache's own; see `redirect`.
    """

    given_scales: Array = None
    _given_pages: Mapping[str, Array] = {}

    def __init__(self, geometry: Geometry, errors: ErrorState, warn: Warn) -> None:
        super().__init__(geometry, errors)
        g, device = geometry, launcher.device()
        self._kinds, self._warn, self.variant = dispatch.kinds(g), warn, TALL
        self.choices = [dispatch.for_steps(device, kind) for kind in self._kinds]
        self._schedulers = {g.chunk_rows: self._new_scheduler(g.chunk_rows)}  # by the rows in a chunk
        self.plan_record = self._schedulers[g.chunk_rows].plans[False, TALL]
        for program in dispatch.for_attention(device, g):
            launcher.load(program)
        if slow := [tall for tall, *_ in self.choices if not tall.source.tensor_cores]:
            warn(_FALLBACK.format(slow[0].why))
        if g.paged and (ctas := self.choices[0][TALL].tiling.ctas) < device.sms // 2:
            warn(f"workspace_bytes has room for the KV splits of only {ctas} of the {device.sms} SMs")
        rows = max((x.tiling.ctas - 1) * x.tiling.work_rows for each in self.choices for x in each)
        self.split_scratch: tuple[Request, ...] = ((rows, g.padded_v_dim), g.dtype), ((rows, 2), FLOAT32)
        self._slopes = g.scoring.slopes and cupy.asarray(g.scoring.slopes, FLOAT32)

    def _new_scheduler(self, chunk_rows: int) -> Scheduler:
        loops = {
            (sparse, variant): (dataclasses.replace(kind, chunk_rows=chunk_rows), choice.tiling)
            for sparse, kind in enumerate(self._kinds)
            for variant, choice in enumerate(self.choices[sparse])
        }
        return Scheduler(loops, self.plan_record)

    def redirect(self, pages: Mapping[str, Array], scales: Array) -> None:
        """Its launches will read these fields of a `Plan`, and any scales, from these arrays."""
        self._given_pages, self.given_scales = pages, scales
        self.plan_record = self._redirected(self.plan_record)

    def _redirected(self, plan: Record) -> Record:
        return Record("Plan", **plan.fields | dict(self._given_pages)) if self._given_pages else plan

    def prepare(self, pages: Pages) -> None:
        if has_head_scales(pages.scales):
            head_scales(pages.scales)
        for sparse, each in enumerate(self.choices):
            for choice in each:
                launcher.load(self._fitted(choice, sparse, pages)[0].program)

    def variant_for(self, step: Step) -> int:
        return dispatch.kind_of_step(step.most_queries * self.geometry.head_group)

    def plan(self, step: Step, table: Array = None, rejected: Array = None) -> None:
        self._latest, self.variant = (self.upload(step, table, rejected), step.tokens), self.variant_for(step)
        for scheduler in self._schedulers.values():
            scheduler.schedule(*self._latest)

    def _scheduler(self, rows: Rows) -> Scheduler:
        """A source must take its rows in the main layer's chunks, so it may need further schedules."""
        own = self.geometry.chunk_rows
        size = rows.per_chunk if rows.per_chunk and rows.batch > min(own, rows.per_chunk) else own
        if size not in self._schedulers:
            if capture.capturing():
                raise ValueError("this call with extra must be made once before it is captured by hand")
            self._schedulers[size] = self._new_scheduler(size)
            self._schedulers[size].schedule(*self._latest)
        return self._schedulers[size]

    def takes_as_it_lies(self, array: Array) -> bool:
        *outer, step = array.strides
        strides = [stride for size, stride in zip(array.shape, outer, strict=False) if size > 1]
        return step == array.itemsize and math.gcd(16, array.misalignment, *strides) == 16

    def multiplies_in_fp8(self, pages: Pages, picks: Picks | None) -> bool:
        sparse = picks is not None
        return self._fitted(self.choices[sparse][TALL], sparse, pages)[0].fp8_products

    def picking(self, picks: Picks) -> Record:
        g, (count, width) = self.geometry, picks.indices.shape
        layout, table = picks.gathered or (g.layout, None)
        return Record(
            "Picking", positions=picks.indices, gathered=None if table is None else memory.upload(table),
            rows=self._rows(picks.rows, picks), count=count, width=width, dealing=dealing(layout, g.rank),
        )  # fmt: skip

    def attend(
        self, launches: LaunchList, q: Array, pages: Pages, rows: Rows, variant: int, out: Array,
        stats: Array, picks: Picks | None = None, bias: Array = None, outbox: Outbox | None = None,
    ) -> Partials:  # fmt: skip
        g, sparse = self.geometry, picks is not None
        variant = dispatch.kind_of_launch(self._kinds[sparse], variant, rows.batch, bias is not None)
        choice, where = self.choices[sparse][variant], self._rows(rows, picks)
        plan = self._redirected(self._scheduler(rows).plans[sparse, variant])
        fitted, *maps = self._fitted(choice, sparse, pages, bias is not None)
        kernel = launcher.load(fitted.program)["attend"]
        cache = cache_record(pages.k, pages.v, pages.scales)
        inputs = q, divisor(q.shape[2]), where, cache, plan, self._scoring(pages.scales, bias)
        extra_out, extra_stats = launches.scratch(*self.split_scratch)
        splits, sent = {"extra_out": extra_out, "extra_stats": extra_stats, "plan": plan, "rows": where}, None
        partials = Partials(g.unpadded(out), LOG2_E, stats=stats, splits=splits)
        if outbox and fitted.source.tensor_cores:  # the portable kernel writes no whole vectors
            sent = exchange.outbox_record(partials, outbox, rows.first)
        results = Record(
            "Results", out=out, stats=stats, extra_out=extra_out, extra_stats=extra_stats, outbox=sent
        )
        kernel(launches, choice.tiling.ctas, *inputs, results, *maps)
        return partials._replace(are_sent=True) if sent else partials

    def _scoring(self, scales: Any, bias: Array) -> Record:
        by_head, scales = split_scales(scales, self.given_scales)
        rules = self.geometry.scoring
        scale, softcap = rules.scale * scales[0], rules.softcap or 0
        ratio = softcap and min(max(scale / softcap, -FLOAT32_MAX), FLOAT32_MAX)
        return Record(
            "Scoring", slopes=self._slopes, head_scales=by_head, scale=scale, value_scale=scales[1],
            softcap=softcap, scale_over_softcap=ratio, bias=None if bias is None else _bias_record(bias),
        )  # fmt: skip

    def _rows(self, rows: Rows, picks: Picks | None) -> Record:
        g, (first, batch, per_chunk) = self.geometry, rows
        place = {"first": first, "chunk": first // (per_chunk or g.chunk_rows), "batch": batch}
        return Record("Rows", picks=picks and picks.room, most_picks=g.max_topk, **place)

    def _fitted(
        self, choice: Choice, sparse: int, pages: Pages, rel_bias: bool = False
    ) -> tuple[Choice, *tuple[Record, ...]]:
        """The chosen kernel with any tensor maps, or the portable one if the cache's layout forces that."""
        g, maps = self._kinds[sparse], None
        if (by_head := has_head_scales(pages.scales) or self.given_scales is not None) or rel_bias:
            g = dataclasses.replace(g, rel_bias=rel_bias, head_scales=by_head)
            choice = dispatch.instantiate(choice.source, launcher.device(), g, choice.why)
        if g.format.row_bytes:  # any scales go in words
            fits = (
                self.takes_as_it_lies(pages.k)
                and not math.gcd(pages.v.misalignment, *pages.v.strides[:2]) % 4
            )
        else:
            fits = self.takes_as_it_lies(pages.k) and self.takes_as_it_lies(pages.v)
        if fits and choice.source.tma:
            k, v = (x.view(g.dtype) for x in (pages.k, pages.v))  # bytes go in pairs
            maps = tma.maps(k, v, choice.tiling.tma_rows, g.paged)
            fits = maps is not None
        if not fits and choice.source.tensor_cores:
            choice = dispatch.for_odd_cache(launcher.device(), g)
            self._warn(_FALLBACK.format(choice.why))
        return (choice, maps) if maps else (choice,)


def _bias_record(bias: Array) -> Record:
    _, _, heads, width = bias.shape
    return Record(
        "Bias", values=bias, heads_per_rank=divisor(heads), width=width, is_float=bias.dtype == FLOAT32
    )
