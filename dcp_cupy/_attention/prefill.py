"""Attention that moves KV instead of Q: each rank gathers the context, and attends with its own heads."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dcp_cupy._arena import Request, footprint
from dcp_cupy._arrays import FLOAT32, Array
from dcp_cupy._attention import workspace
from dcp_cupy._attention.gatherer import Gatherer
from dcp_cupy._attention.queries import (
    as_sent,
    attend,
    deliver,
    deliver_bias,
    picks_scratch,
    store_for,
    widening_scratch,
)
from dcp_cupy._attention.source import Keys
from dcp_cupy._errors import ArenaError
from dcp_cupy._formats import PLAIN, UNSCALED
from dcp_cupy._groups.context import Context
from dcp_cupy._launches import LaunchList
from dcp_cupy._layout import Layout
from dcp_cupy._ops.operands import Gathered, Pages, Queries, Result, Rows
from dcp_cupy._spans import Spans
from dcp_cupy._step import Geometry, Step


class Chunk(NamedTuple):
    spans: Spans
    requests: slice  # from the first that has keys in it to the last
    rows: slice  # of their queries
    step: Step  # theirs, with positions that count from each span's start


def gathered(g: Geometry, heads: int, widths: tuple[int, int] | None = None) -> Geometry:
    """The layer as one rank sees it when it has a chunk of the whole context, and `heads` query heads.

    With the `widths` of keys and values, those are expanded first: to the data type and, for MLA, to keys and
    values for each head. Without, attention reads the tokens as they are stored.
    """
    first, slopes = 0 if heads == g.q_heads else g.rank * heads, g.scoring.slopes
    if widths and g.values_in_keys:
        g, first = dataclasses.replace(g, heads_per_kv=1, values_in_keys=False), 0
    if widths:
        g = dataclasses.replace(g, format=PLAIN, max_topk=0, qk_dim=widths[0], v_dim=widths[1])
    return dataclasses.replace(
        g, layout=Layout(1), rank=0, page_size=1, paged=False, q_heads=heads, first_head=first,
        scoring=dataclasses.replace(g.scoring, slopes=slopes and slopes[first : first + heads]),
    )  # fmt: skip


class Prefiller:
    """For one `Attention` and one shape of query. The context gets half of the budget."""

    def __init__(self, ctx: Context, g: Geometry, expands: bool, gatherer: Gatherer, budget: int) -> None:
        self._ctx, self._expands, self._gatherer, self.budget = ctx, expands, gatherer, budget
        self._context_bytes = budget // 2
        rest, row_bytes = budget - self._context_bytes, functools.partial(self._row_bytes, g)
        if not (rows := workspace.rows_beside_splits(g, row_bytes, rest)):
            raise ArenaError(
                f"one query needs {row_bytes(1)} bytes of scratch, but workspace_bytes leaves it {rest}"
            )
        self._geometry = dataclasses.replace(g, chunk_rows=rows, split_bytes=rest - row_bytes(rows))
        self._attender = ctx.ops.attender(self._geometry, ctx.errors, ctx.log_once)
        self._planned: Step | None = None

    def attend(
        self, launches: LaunchList, chunks: Sequence[Chunk], q: Queries, up_proj: Sequence[Array], keys: Keys,
        running: Result | None, result: Result,
    ) -> None:  # fmt: skip
        """Without a `running` state to add to, there is at most one chunk."""
        weights = self._side_by_side(launches, *up_proj) if up_proj else None
        bias, heads = keys.bias, self._geometry.q_heads
        if bias is not None and bias.shape[1] > heads:
            bias = bias[:, self._ctx.rank * heads :][:, :heads]
        for chunk in chunks:
            with launches.scope():
                pages = self._gather(launches, keys.pages, chunk.spans, weights, keys.indices is not None)
                self._attend(launches, chunk, q, Keys(pages, (), keys.indices, bias), running, result)

    def chunks(self, step: Step, is_sparse: bool) -> Iterator[Chunk]:
        scoring = self._geometry.scoring
        context = Spans(self._gatherer.layout, *step.context(scoring))
        chunk_bytes = self._gatherer.by_rank_bytes if is_sparse else self._chunk_bytes
        for _, spans in workspace.chunks(context, chunk_bytes, self._context_bytes):
            first, last = spans.lens.nonzero()[0][[0, -1]]
            requests, rows = (
                slice(first, last + 1),
                slice(int(step.first_rows[first]), int(step.row_ends[last])),
            )
            if masks := step.masks_in(scoring, rows):
                masks = masks.counted_from(spans.starts[step.requests[rows]])
            local = Step(
                (step.seq_lens - spans.starts)[requests], step.q_lens[requests], spans.lens[requests], masks
            )
            yield Chunk(spans, requests, rows, local)

    @staticmethod
    def _row_scratch(g: Geometry, rows: int) -> tuple[Request, ...]:
        """Queries, a state with its splits reduced, and the same before that."""
        return as_sent(g, 1, rows, g.q_heads), *workspace.result_scratch(g, rows) * 2

    def _row_bytes(self, g: Geometry, rows: int) -> int:
        return footprint([*self._row_scratch(g, rows), picks_scratch(g, rows), widening_scratch(g, rows)])

    def _expanded_scratch(self, tokens: int) -> tuple[Request, ...]:
        g = self._geometry
        parts = tuple(((tokens, *shape), dtype) for shape, dtype in self._gatherer.token)
        if not self._gatherer.is_latent:
            return parts
        rope_dim = self._gatherer.token[1][0][1]
        projected = g.qk_dim - rope_dim + g.v_dim
        return *parts, ((tokens, g.q_heads, projected), g.dtype), ((1, tokens, g.q_heads, g.qk_dim), g.dtype)

    def _chunk_bytes(self, spans: Spans) -> int:
        if not self._expands:
            return self._gatherer.in_order_bytes(spans)
        return footprint(self._expanded_scratch(spans.tokens)) + self._gatherer.scratch_bytes(spans)

    def _gather(
        self, launches: LaunchList, pages: Pages, spans: Spans, weights: Array, is_sparse: bool
    ) -> Pages:
        if not self._expands:
            return (self._gatherer.by_rank if is_sparse else self._gatherer.in_order)(launches, pages, spans)
        parts = launches.scratch(*self._expanded_scratch(spans.tokens))
        # Without the cache's scales e4m3 fits the data type exactly, so attention applies them.
        self._gatherer.build(launches, pages, spans, parts[:2], UNSCALED)
        k, v = (x[:, None] for x in (parts if weights is None else self._project(launches, weights, *parts)))
        return Pages(k, v, (k, v), pages.scales)

    def _side_by_side(self, launches: LaunchList, w_uk: Array, w_uv: Array) -> Array:
        """Both projections of all heads as one matrix."""
        heads, latent_dim, width = w_uk.shape
        shape = latent_dim, heads, width + w_uv.shape[2]
        weights = launches.allocate("a copy of up_proj", shape, w_uk.dtype)
        self._ctx.ops.send(launches, [w_uk, w_uv], weights.swapaxes(0, 1)[None], None, None)
        return weights.reshape(latent_dim, -1)

    def _project(
        self, launches: LaunchList, weights: Array, latent: Array, rope: Array, projected: Array, keys: Array
    ) -> tuple[Array, Array]:
        ops, (tokens, heads, _), v_dim = self._ctx.ops, projected.shape, self._geometry.v_dim
        launches.call(ops.multiply, latent[:, 0], weights, projected.reshape(tokens, -1))
        shared_rope = rope.broadcast_to((tokens, heads, rope.shape[2]))
        ops.send(launches, [projected[..., :-v_dim], shared_rope], keys, None, None)
        return keys[0], projected[..., -v_dim:]

    def _attend(
        self, launches: LaunchList, chunk: Chunk, q: Queries, keys: Keys, running: Result | None,
        result: Result,
    ) -> None:  # fmt: skip
        ctx, g, attender, local = self._ctx, self._geometry, self._attender, chunk.step
        launches.call(self._plan, local)
        variant = attender.variant_for(local)
        if keys.indices is not None:
            places = self._gatherer.places(chunk.spans)[chunk.requests].repeat(local.q_lens, axis=0)
        for first in range(0, local.tokens, g.chunk_rows):
            count, start = min(g.chunk_rows, local.tokens - first), chunk.rows.start + first
            rows, batch = slice(start, start + count), Rows(first, local.tokens)
            merged = result.rows(rows)
            with launches.scope(*self._row_scratch(g, count)) as (queries, out, stats, *splits):
                where = None if keys.indices is None else Gathered(chunk.spans.layout, places[first:][:count])
                store = store_for(launches, attender, keys, rows, batch, where)
                queries = deliver(launches, ctx, "local", q.rows(rows), None, queries, store)
                bias = deliver_bias(launches, ctx, "local", keys.bias, rows, count, g.q_heads)
                if running is None and workspace.can_hold_splits(attender, g, merged):
                    splits[0] = merged.out
                partials = attend(launches, ctx, queries, q.scale, store, batch, variant, splits, bias)
                if running is None:
                    ctx.ops.reduce(launches, partials, merged)
                else:
                    ctx.ops.reduce(launches, partials, part := Result(g.unpadded(out), stats=stats))
                    ctx.ops.accumulate(launches, part, running.rows(rows), merged)

    def _plan(self, step: Step) -> None:
        """If the context is one chunk, the first layer's schedule serves all."""
        if step is not self._planned:
            self._attender.plan(step)
            self._planned = step


def build_prefill(
    launches: LaunchList, q: Queries, up_proj: Sequence[Array],
    caches: Sequence[tuple[Prefiller, Step, Keys]], result: Result,
) -> None:  # fmt: skip
    """Attends over every chunk of every cache, and merges. The new tokens have been stored."""
    chunks = [list(each.chunks(step, keys.indices is not None)) for each, step, keys in caches]
    launches.budget, running, written = max(each.budget for each, *_ in caches), None, 0
    if sum(map(len, chunks)) > 1:  # in float32, or every chunk would add a rounding
        shapes = [(caches[0][1].tokens, result.out.shape[1], width) for width in (result.out.shape[2], 2)]
        out, stats = (launches.allocate("the sum of prefill's chunks", x, FLOAT32) for x in shapes)
        running = Result(out, stats=stats)
        _clear(launches, running)
    # Padding is in no chunk, and nor need queries be that see no key.
    covered = sorted((chunk.rows.start, chunk.rows.stop) for chunk in itertools.chain(*chunks))
    for start, stop in [*covered, (len(result.out), 0)]:
        if start > written:
            _clear(launches, result.rows(slice(written, start)))
        written = max(written, stop)
    for (prefiller, _, keys), own in zip(caches, chunks, strict=True):
        prefiller.attend(launches, own, q, up_proj, keys, running, result)


def _clear(launches: LaunchList, state: Result) -> None:
    for array, empty in ((state.out, 0), (state.lse, -np.inf), (state.stats, 0)):
        if array is not None:
            launches.fill(array, empty)
