"""Attention that moves Q: each rank attends over its own shard with all heads, and the ranks merge."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from dcp_cupy._arena import Request, footprint
from dcp_cupy._attention import workspace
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
from dcp_cupy._exchange.merge import Job, merge_ranks, open_outbox
from dcp_cupy._exchange.reserve import load_kernels, merge_bytes
from dcp_cupy._exchange.strategy import choose
from dcp_cupy._groups.context import Context
from dcp_cupy._launches import LaunchList
from dcp_cupy._ops import Attender
from dcp_cupy._ops.operands import Queries, Result, Rows, Store
from dcp_cupy._step import Geometry


class Reader(NamedTuple):
    """A cache, and what attends over it."""

    attender: Attender
    keys: Keys
    variant: int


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
        self, launches: LaunchList, q: Queries, caches: Sequence[Reader], scatter: bool, result: Result
    ) -> None:
        """A decode layer's whole sequence. It is done once for each chunk of rows that fits the workspace.

        The first of the `caches` is this layer's own.
        """
        ctx, g, strategy, (batch, heads, _) = self._ctx, self._geometry, self._strategy, q.parts[0].shape
        main, *extra = caches
        for attender, keys, _ in () if batch else caches:
            ctx.ops.store(launches, Store(attender, keys.pages, keys.kv))
        for first in range(0, batch, g.chunk_rows):
            chunk, rows = slice(first, first + g.chunk_rows), Rows(first, batch, g.chunk_rows)
            count = len((merged := result.rows(chunk)).out)
            with launches.scope(*self._scratch(count, heads)) as (own, queries, out, stats):
                # 1. Store the new tokens and gather the queries.
                store, *more = (store_for(launches, x.attender, x.keys, chunk, rows) for x in caches)
                queries = deliver(launches, ctx, strategy, q.rows(chunk), own, queries, store)
                bias = deliver_bias(launches, ctx, strategy, main.keys.bias, chunk, count, g.q_heads)
                for each in more:
                    ctx.ops.store(launches, each)

                # 2. Attend with all heads over this rank's shard of each cache, in KV splits.
                if ctx.size == 1 and workspace.can_hold_splits(self.attender, g, merged):
                    out = merged.out
                outbox = None  # which takes rows with one split, unless further caches will add to them
                if scatter and not extra:
                    outbox = open_outbox(launches, ctx, strategy, self._job(count))
                partials = attend(
                    launches, ctx, queries, q.scale, store, rows, main.variant, (out, stats), bias, outbox
                )
                for reader, each in zip(extra, more, strict=True):
                    [stats] = launches.scratch((stats.shape, stats.dtype))
                    with launches.scope(*workspace.result_scratch(g, count)) as state:
                        theirs = attend(launches, ctx, queries, q.scale, each, rows, reader.variant, state)
                        ctx.ops.absorb(launches, theirs, partials, stats)
                    partials = partials._replace(stats=stats)

                # 3. Reduce the splits, exchange the results and merge them by their LSEs.
                merge_ranks(launches, ctx, strategy, partials, scatter, merged, outbox)

    def describe(self) -> list[str]:
        sizes, scatter = dict.fromkeys((1, self._most_rows)), len(self.head_counts) > 1
        ways = {choose(self._ctx, self._strategy, self._job(n).nbytes, scatter): n for n in reversed(sizes)}
        lines = [
            f"strategy{f' at T = {rows}' * (len(ways) > 1)}: {name}, since {why}"
            for (name, why), rows in reversed(ways.items())
        ]
        return [*lines, f"scratch for run: {self._scratch_bytes} bytes, for {self._most_rows} rows at a time"]

    def _scratch(self, rows: int, heads: int) -> tuple[Request, ...]:
        """This rank's queries, all queries, and an output with its statistics."""
        g = self._geometry
        ranks = g.q_heads // heads
        own, queries = as_sent(g, int(ranks > 1), rows, heads), as_sent(g, ranks, rows, heads)
        return own, queries, *workspace.result_scratch(g, rows)

    def _bytes_for(self, rows: int) -> int:
        """All the scratch for this many rows, but for the splits."""
        local = max(footprint(self._scratch(rows, heads)) for heads in self.head_counts)
        local += footprint([picks_scratch(self._geometry, rows), widening_scratch(self._geometry, rows)])
        return local + merge_bytes(self._ctx, self._strategy, self._job(rows))

    def _job(self, rows: int) -> Job:
        g = self._geometry
        return Job(self._ctx.size, rows, g.q_heads, g.v_dim, g.dtype, scatter=True, splits=True)
