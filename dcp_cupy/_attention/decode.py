"""Attention that moves Q: each rank attends over its own shard with all heads, and the ranks merge."""

import dataclasses
from collections.abc import Sequence

from dcp_cupy._arena import Request, footprint
from dcp_cupy._arrays import Array
from dcp_cupy._attention import workspace
from dcp_cupy._attention.queries import as_sent, deliver, picks_scratch, widening_scratch
from dcp_cupy._exchange.merge import Job, merge_ranks
from dcp_cupy._exchange.reserve import load_kernels, merge_bytes
from dcp_cupy._exchange.strategy import choose
from dcp_cupy._groups.context import Context
from dcp_cupy._launches import LaunchList
from dcp_cupy._ops.operands import Pages, Picks, Queries, Result, Rows, Store
from dcp_cupy._step import Geometry


class Decoder:
    """Construction is collective. It loads the kernels and sizes the arena.

    Attributes:
        head_counts: those that `q` may have.
    """

    def __init__(self, ctx: Context, g: Geometry, strategy: str, workspace_bytes: int | None) -> None:
        self._ctx, self._geometry, self._strategy = ctx, g, strategy
        divides = ctx.size > 1 and g.q_heads % ctx.size == 0
        self.head_counts = (g.q_heads // ctx.size, g.q_heads) if divides else (g.q_heads,)
        load_kernels(ctx, g.dtype)
        if workspace_bytes is not None:
            rows = workspace.rows_beside_splits(g, self._bytes_for, workspace_bytes)
            if not rows:
                least = self._bytes_for(1)
                raise ValueError(
                    f"workspace_bytes must be at least {least} for this layer, got {workspace_bytes}"
                )
            split_bytes = workspace_bytes - self._bytes_for(rows)
            g = self._geometry = dataclasses.replace(g, chunk_rows=rows, split_bytes=split_bytes)
        self.attender = ctx.ops.attender(g, ctx.errors, ctx.log_once)
        self._most_rows = min(g.max_tokens, g.chunk_rows)
        self._scratch_bytes = self._bytes_for(self._most_rows) + footprint(self.attender.split_scratch)
        sizes = dict(max_tokens=g.max_tokens, max_topk=g.max_topk, q_heads=g.q_heads, head_dim=g.qk_dim)
        sizes = {"workspace_bytes": workspace_bytes} if workspace_bytes else sizes | {"v_dim": g.v_dim}
        ctx.arena._reserve(workspace_bytes or self._scratch_bytes, **sizes)

    def build(
        self, launches: LaunchList, q: Queries, kv: Sequence[Array], pages: Pages, indices: Array,
        variant: int, scatter: bool, result: Result,
    ) -> None:  # fmt: skip
        """A decode layer's whole sequence. It is done once for each chunk of rows that fits the workspace."""
        ctx, g, attender, (batch, heads, _) = self._ctx, self._geometry, self.attender, q.parts[0].shape
        scaled = pages.for_queries(q)
        for first in range(0, batch, g.chunk_rows):
            chunk, rows = slice(first, first + g.chunk_rows), Rows(first, batch)
            merged = result.rows(chunk)
            with launches.scope(*self._scratch(len(merged.out), heads)) as (own, queries, picked, out, stats):
                # 1. Store the new tokens and gather the queries. The first chunk stores for all, since a
                # request may read a prefix that a later one writes.
                picks = None if indices is None else Picks(indices[chunk], picked, rows)
                store = Store(attender, pages, () if first else kv, picks, first)
                queries = deliver(launches, ctx, g, self._strategy, q.rows(chunk), own, queries, store)

                # 2. Attend with all heads over this rank's shard, in KV splits.
                out = merged.out if ctx.size == 1 and workspace.can_hold_splits(attender, g, merged) else out
                partials = attender.attend(launches, queries, scaled, rows, variant, out, stats, picks)

                # 3. Reduce the splits, exchange the results and merge them by their LSEs.
                merge_ranks(launches, ctx, self._strategy, partials, scatter, merged)

    def describe(self) -> list[str]:
        sizes, scatter = dict.fromkeys((1, self._most_rows)), len(self.head_counts) > 1
        ways = {choose(self._ctx, self._strategy, self._job(n).nbytes, scatter): n for n in reversed(sizes)}
        lines = [
            f"strategy{f' at T = {rows}' * (len(ways) > 1)}: {name}, since {why}"
            for (name, why), rows in reversed(ways.items())
        ]
        return [*lines, f"scratch for run: {self._scratch_bytes} bytes, for {self._most_rows} rows at a time"]

    def _scratch(self, rows: int, heads: int) -> tuple[Request, ...]:
        """This rank's queries, all queries, the picked keys, and an output with its statistics."""
        g = self._geometry
        ranks = g.q_heads // heads
        own, queries = as_sent(g, int(ranks > 1), rows, heads), as_sent(g, ranks, rows, heads)
        return own, queries, picks_scratch(g, rows), *workspace.result_scratch(g, rows)

    def _bytes_for(self, rows: int) -> int:
        """All the scratch for this many rows, but for the splits."""
        local = max(footprint(self._scratch(rows, heads)) for heads in self.head_counts)
        local += footprint([widening_scratch(self._geometry, rows)])
        return local + merge_bytes(self._ctx, self._strategy, self._job(rows))

    def _job(self, rows: int) -> Job:
        g = self._geometry
        return Job(self._ctx.size, rows, g.q_heads, g.v_dim, g.dtype, scatter=True, splits=True)
