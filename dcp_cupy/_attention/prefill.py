"""Attention that moves KV instead of Q: each rank gathers the context, and attends with its own heads."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dcp_cupy._arena import Request, footprint
from dcp_cupy._arrays import FLOAT32, Array
from dcp_cupy._attention import workspace
from dcp_cupy._attention.gatherer import Gatherer
from dcp_cupy._attention.queries import as_sent, widened, widening_scratch
from dcp_cupy._errors import ArenaError
from dcp_cupy._formats import PLAIN, UNSCALED
from dcp_cupy._groups.context import Context
from dcp_cupy._launches import LaunchList
from dcp_cupy._layout import Layout
from dcp_cupy._ops.operands import Pages, Queries, Result, Rows, Store
from dcp_cupy._spans import Spans
from dcp_cupy._step import Geometry, Step


class Chunk(NamedTuple):
    spans: Spans
    step: Step  # of the requests that have keys in it, with positions that count from each span's start
    first_row: int  # of their queries


def gathered(g: Geometry, heads: int, qk_dim: int, v_dim: int) -> Geometry:
    """The layer as one rank sees it when it has a chunk of the whole context, and `heads` query heads."""
    first, slopes = 0 if heads == g.q_heads else g.rank * heads, g.scoring.slopes
    if g.values_in_keys:  # once MLA's latent is projected, every head has keys and values of its own
        g, first = dataclasses.replace(g, heads_per_kv=1, values_in_keys=False), 0
    return dataclasses.replace(
        g, layout=Layout(1), rank=0, page_size=1, paged=False, format=PLAIN, max_topk=0,
        q_heads=heads, first_head=first, qk_dim=qk_dim, v_dim=v_dim,
        scoring=dataclasses.replace(g.scoring, slopes=slopes and slopes[first : first + heads]),
    )  # fmt: skip


class Prefiller:
    """For one `Attention` and one shape of query."""

    def __init__(self, ctx: Context, g: Geometry, gatherer: Gatherer, budget: int) -> None:
        self._ctx, self._gatherer, self._budget = ctx, gatherer, budget
        self._context_bytes = budget // 2
        # The queries and the splits divide the rest evenly, unless one query needs more than that.
        rest, needed = budget - self._context_bytes, self._row_bytes(g, 1)
        if needed > rest:
            raise ArenaError(
                f"one query needs {needed} bytes of scratch, but workspace_bytes leaves it {rest}"
            )
        row_bytes = max(needed, rest - budget // 4)
        rows = workspace.most_rows(g.max_tokens, lambda n: self._row_bytes(g, n), row_bytes)
        self._geometry = dataclasses.replace(g, chunk_rows=rows, split_bytes=rest - row_bytes)
        self._attender = ctx.ops.attender(self._geometry, ctx.errors, ctx.log_once)

    def build(
        self, launches: LaunchList, step: Step, q: Queries, up_proj: Sequence[Array], pages: Pages,
        result: Result,
    ) -> None:  # fmt: skip
        g, chunks, running = self._geometry, list(self._chunks(step)), None
        launches.budget = self._budget
        if len(chunks) > 1:  # in float32, or every chunk would add a rounding
            shapes = [(step.tokens, g.q_heads, width) for width in (g.v_dim, 2)]
            out, stats = (launches.allocate("the sum of prefill's chunks", x, FLOAT32) for x in shapes)
            running = Result(out, stats=stats)
            _clear(launches, running)
        _clear(launches, result.rows(slice(step.tokens, None)))
        weights = self._side_by_side(launches, *up_proj) if up_proj else None
        for chunk in chunks:
            with launches.scope(*self._chunk_scratch(chunk.spans.tokens)) as parts:
                # Without the cache's scales e4m3 fits the data type exactly, so attention applies them.
                self._gatherer.build(launches, pages, chunk.spans, parts[:2], UNSCALED)
                k, v = (x[:, None] for x in (self._expand(launches, weights, *parts) if up_proj else parts))
                keys = Pages(k, v, (k, v), pages.scales).for_queries(q)
                self._attend(launches, chunk, q, keys, running, result)

    def _chunks(self, step: Step) -> Iterator[Chunk]:
        context = Spans(self._gatherer.layout, *step.context(self._geometry.scoring))
        for _, spans in workspace.chunks(context, self._chunk_bytes, self._context_bytes):
            present = np.flatnonzero(spans.lens)
            local = Step((step.seq_lens - spans.starts)[present], step.q_lens[present], spans.lens[present])
            yield Chunk(spans, local, int(step.first_rows[present[0]]))

    @staticmethod
    def _row_scratch(g: Geometry, rows: int) -> tuple[Request, ...]:
        """Queries, a state with its splits reduced, and the same before that."""
        return as_sent(g, 1, rows, g.q_heads), *workspace.result_scratch(g, rows) * 2

    def _row_bytes(self, g: Geometry, rows: int) -> int:
        return footprint([*self._row_scratch(g, rows), widening_scratch(g, rows)])

    def _chunk_scratch(self, tokens: int) -> tuple[Request, ...]:
        g = self._geometry
        parts = tuple(((tokens, *shape), dtype) for shape, dtype in self._gatherer.token)
        if not self._gatherer.is_latent:
            return parts
        rope_dim = self._gatherer.token[1][0][1]
        projected = g.qk_dim - rope_dim + g.v_dim
        return *parts, ((tokens, g.q_heads, projected), g.dtype), ((1, tokens, g.q_heads, g.qk_dim), g.dtype)

    def _chunk_bytes(self, chunk: Spans) -> int:
        return footprint(self._chunk_scratch(chunk.tokens)) + self._gatherer.scratch_bytes(chunk)

    def _side_by_side(self, launches: LaunchList, w_uk: Array, w_uv: Array) -> Array:
        """Both projections of all heads as one matrix."""
        heads, latent_dim, width = w_uk.shape
        shape = latent_dim, heads, width + w_uv.shape[2]
        weights = launches.allocate("a copy of up_proj", shape, w_uk.dtype)
        self._ctx.ops.send(launches, [w_uk, w_uv], weights.swapaxes(0, 1)[None], None, None)
        return weights.reshape(latent_dim, -1)

    def _expand(
        self, launches: LaunchList, weights: Array, latent: Array, rope: Array, projected: Array, keys: Array
    ) -> tuple[Array, Array]:
        ops, (tokens, heads, _), v_dim = self._ctx.ops, projected.shape, self._geometry.v_dim
        launches.call(ops.multiply, latent[:, 0], weights, projected.reshape(tokens, -1))
        shared_rope = rope.broadcast_to((tokens, heads, rope.shape[2]))
        ops.send(launches, [projected[..., :-v_dim], shared_rope], keys, None, None)
        return keys[0], projected[..., -v_dim:]

    def _attend(
        self, launches: LaunchList, chunk: Chunk, q: Queries, pages: Pages, running: Result | None,
        result: Result,
    ) -> None:  # fmt: skip
        g, ops, attender, (_, local, base) = self._geometry, self._ctx.ops, self._attender, chunk
        launches.call(attender.plan, local)
        variant = attender.variant_for(local)
        for first in range(0, local.tokens, g.chunk_rows):
            count = min(g.chunk_rows, local.tokens - first)
            rows, batch = slice(base + first, base + first + count), Rows(first, local.tokens)
            with launches.scope(*self._row_scratch(g, count)) as (queries, out, stats, *splits):
                ops.send(launches, q.rows(rows).parts, queries, None, Store(attender, pages, ()), q.scale)
                if q.scale:
                    queries = widened(launches, self._ctx, g, queries)
                partials = attender.attend(launches, queries, pages, batch, variant, splits[0], splits[1])
                if running is None:
                    ops.reduce(launches, partials, result.rows(rows))
                else:
                    ops.reduce(launches, partials, part := Result(g.unpadded(out), stats=stats))
                    ops.accumulate(launches, part, running.rows(rows), result.rows(rows))


def _clear(launches: LaunchList, state: Result) -> None:
    for array, empty in ((state.out, 0), (state.lse, -np.inf), (state.stats, 0)):
        if array is not None:
            launches.fill(array, empty)
