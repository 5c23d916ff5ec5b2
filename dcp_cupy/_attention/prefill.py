"""Attention that moves KV instead of Q: each rank gathers the context, and attends with its own heads."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dcp_cupy._arena import Request, footprint
from dcp_cupy._arrays import FLOAT32, Array
from dcp_cupy._attention import workspace
from dcp_cupy._attention.gatherer import Gatherer
from dcp_cupy._errors import ArenaError, memory_for
from dcp_cupy._formats import PLAIN, UNSCALED, Scales
from dcp_cupy._groups.group import Group
from dcp_cupy._layout import Layout
from dcp_cupy._ops.interface import Result, Store
from dcp_cupy._spans import Spans
from dcp_cupy._step import Geometry, Step


class Chunk(NamedTuple):
    spans: Spans
    step: Step  # of the requests that have keys in it, with positions that count from each span's start
    first_row: int  # of their queries


def own_heads(g: Geometry, heads: int) -> Geometry:
    """The layer as one rank sees it when it has a chunk of the whole context, and `heads` query heads."""
    first = 0 if heads == g.q_heads else g.rank * heads
    scoring = dataclasses.replace(
        g.scoring, slopes=g.scoring.slopes and g.scoring.slopes[first : first + heads]
    )
    return dataclasses.replace(
        g,
        layout=Layout(1),
        rank=0,
        page_size=1,
        paged=False,
        q_heads=heads,
        first_head=first,
        format=PLAIN,
        max_topk=0,
        scoring=scoring,
    )


def expanded(g: Geometry, qk_dim: int, v_dim: int) -> Geometry:
    """MLA once the latent has been projected: every head has keys and values of its own."""
    return dataclasses.replace(
        g, heads_per_kv=1, first_head=0, qk_dim=qk_dim, v_dim=v_dim, values_in_keys=False
    )


class Prefiller:
    """For one `Attention` and one shape of query."""

    def __init__(
        self,
        group: Group,
        layout: Layout,
        g: Geometry,
        gatherer: Gatherer,
        budget: int,
        expands: bool,
    ) -> None:
        self._group, self._layout, self._gatherer, self._expands = group, layout, gatherer, expands
        self._budget = budget
        self._context_bytes = workspace.context_share(budget)
        row_bytes = budget - self._context_bytes - workspace.split_share(budget)
        rows = workspace.most_rows(g.max_tokens, lambda n: footprint(self._row_scratch(g, n)), row_bytes)
        if not rows:
            needed = footprint(self._row_scratch(g, 1))
            raise ArenaError(
                f"one query needs {needed} bytes of scratch, but workspace_bytes leaves it {row_bytes}"
            )
        self._geometry = dataclasses.replace(g, chunk_rows=rows, split_bytes=workspace.split_share(budget))
        self._attender = group._ops.attender(self._geometry, group._errors)
        self._cut_for: Step | None = None

    def __call__(
        self,
        step: Step,
        q: Sequence[Array],
        up_proj: Sequence[Array],
        store: Store | None,
        pages: Any,
        scales: Scales,
        result: Result,
    ) -> None:
        g, group, xp = self._geometry, self._group, self._group.xp
        if step is not self._cut_for:  # once a step, not once a layer
            self._chunks, self._scratch_bytes = self._cut(step)
            self._cut_for = step
        chunks = self._chunks
        group.arena._make_room(self._scratch_bytes, self._budget)  # or refuse, before anything is written
        # In float32, or every chunk would add a rounding.
        shape, running = (step.tokens, g.q_heads, g.v_dim), None
        if len(chunks) > 1:
            with memory_for("the sum of prefill's chunks", 4 * step.tokens * g.q_heads * (g.v_dim + 1)):
                running = Result(xp.zeros(shape, FLOAT32), xp.full(shape[:2], -np.inf, FLOAT32))

        if store:
            group._ops.store(store)
        padding = result.rows(slice(step.tokens, None))
        padding.out.fill(0)
        if padding.lse is not None:
            padding.lse.fill(-np.inf)
        weights = self._side_by_side(up_proj) if self._expands else None
        for chunk in chunks:
            with group.arena.scratch(*self._chunk_scratch(chunk.spans.tokens)) as (first, second, *room):
                # Without the cache's scales e4m3 fits the data type exactly, so attention applies them.
                self._gatherer(pages, chunk.spans, (first, second), UNSCALED)
                parts = self._expand(first, second, weights, *room) if self._expands else (first, second)
                k, v = (part[:, None] for part in parts)
                self._attend(chunk, q, self._attender.bind(k, v, (k, v), scales), running, result)

    def _cut(self, step: Step) -> tuple[list[Chunk], int]:
        """The step's chunks, and the scratch that the largest needs."""
        g, chunks = self._geometry, []
        context = Spans(self._layout, *step.context(g.scoring))
        for _, spans in workspace.chunks(context, self._chunk_bytes, self._context_bytes):
            present = np.flatnonzero(spans.lens)
            lengths = (step.seq_lens - spans.starts)[present], step.q_lens[present]
            chunks.append(
                Chunk(spans, Step(*lengths, key_counts=spans.lens[present]), int(step.first_rows[present[0]]))
            )
        for_rows = self._row_scratch(g, min(step.tokens, g.chunk_rows)) + self._attender.split_scratch
        return chunks, footprint(for_rows) + max(
            (self._chunk_bytes(chunk.spans) for chunk in chunks), default=0
        )

    @staticmethod
    def _row_scratch(g: Geometry, rows: int) -> tuple[Request, ...]:
        """Queries, a state with its splits reduced, and the same before that."""
        return ((1, rows, g.q_heads, g.qk_dim), g.dtype), *workspace.result_scratch(g, rows) * 2

    def _chunk_scratch(self, tokens: int) -> tuple[Request, ...]:
        g = self._geometry
        parts = tuple(((tokens, *shape), dtype) for shape, dtype in self._gatherer.token)
        if not self._expands:
            return parts
        projected = (
            g.qk_dim - self._gatherer.token[1][0][1] + g.v_dim
        )  # a key without its rope part, and a value
        return *parts, ((tokens, g.q_heads, projected), g.dtype), ((1, tokens, g.q_heads, g.qk_dim), g.dtype)

    def _chunk_bytes(self, chunk: Spans) -> int:
        return footprint(self._chunk_scratch(chunk.tokens)) + self._gatherer.scratch_bytes(chunk)

    def _side_by_side(self, up_proj: Sequence[Array]) -> Array:
        """Both projections of all heads as one matrix."""
        w_uk, w_uv = up_proj
        heads, latent_dim, width = w_uk.shape
        weights = self._group.xp.empty((latent_dim, heads, width + w_uv.shape[2]), w_uk.dtype)
        self._group._ops.send([w_uk, w_uv], weights.swapaxes(0, 1)[None], None, None)
        return weights.reshape(latent_dim, -1)

    def _expand(
        self, latent: Array, rope: Array, weights: Array, projected: Array, keys: Array
    ) -> tuple[Array, Array]:
        ops, (tokens, heads, _), v_dim = self._group._ops, projected.shape, self._geometry.v_dim
        ops.multiply(latent[:, 0], weights, projected.reshape(tokens, -1))
        shared_rope = ops.xp.broadcast_to(rope, (tokens, heads, rope.shape[2]))
        ops.send([projected[..., :-v_dim], shared_rope], keys, None, None)
        return keys[0], projected[..., -v_dim:]

    def _attend(
        self, chunk: Chunk, q: Sequence[Array], pages: Any, running: Result | None, result: Result
    ) -> None:
        g, ops, attender, (_, local, base) = self._geometry, self._group._ops, self._attender, chunk
        attender.plan(local)
        for first in range(0, local.tokens, g.chunk_rows):
            count = min(g.chunk_rows, local.tokens - first)
            rows = slice(base + first, base + first + count)
            requests = *self._row_scratch(g, count), *attender.split_scratch
            with self._group.arena.scratch(*requests) as (queries, out, lse, *scratch):
                ops.send([part[rows] for part in q], queries, None, None)
                partials = attender.attend(queries, pages, scratch, first, local.tokens)
                if running is None:
                    ops.reduce(partials, result.rows(rows))
                else:
                    ops.reduce(partials, part := Result(g.unpadded(out), lse))
                    ops.accumulate(part, running.rows(rows), result.rows(rows))
