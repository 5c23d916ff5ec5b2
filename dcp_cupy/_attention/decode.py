"""Attention that moves Q: each rank attends over its own shard with all heads, and the ranks merge."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from dcp_cupy._arena import Request, footprint
from dcp_cupy._arrays import Array
from dcp_cupy._attention import workspace
from dcp_cupy._exchange.finish import Job, finish, scratch_bytes
from dcp_cupy._exchange.heads import scratch_for_gather, send_heads
from dcp_cupy._exchange.reserve import finish_bytes, load_kernels
from dcp_cupy._exchange.strategy import resolve
from dcp_cupy._groups.group import Group
from dcp_cupy._ops.interface import Result, Store
from dcp_cupy._step import Geometry


class Decoder:
    """Construction is collective. It loads the kernels and sizes the arena."""

    def __init__(self, group: Group, g: Geometry, strategy: str, workspace_bytes: int | None) -> None:
        self._group, self._geometry, self._strategy = group, g, strategy
        divides = group.size > 1 and g.q_heads % group.size == 0
        self.head_counts = (
            (g.q_heads // group.size, g.q_heads) if divides else (g.q_heads,)
        )  # that q may have
        load_kernels(group, g.dtype)
        if workspace_bytes is not None:
            split_bytes = workspace.split_share(workspace_bytes)
            rows = workspace.most_rows(g.max_tokens, self._bytes_for, workspace_bytes - split_bytes)
            if not rows:
                least = -(-self._bytes_for(1) * 4 // 3)
                raise ValueError(
                    f"workspace_bytes must be at least {least} for this layer, got {workspace_bytes}"
                )
            g = self._geometry = dataclasses.replace(g, chunk_rows=rows, split_bytes=split_bytes)
        self.attender = group._ops.attender(g, group._watch)
        needed = self._bytes_for(min(g.max_tokens, g.chunk_rows)) + footprint(self.attender.split_scratch)
        group.arena.reserve(workspace_bytes or needed)
        self._needs: dict[tuple[int, int, bool], tuple[tuple[Request, ...], int]] = {}

    def __call__(
        self, q: Sequence[Array], store: Store | None, pages: Any, scatter: bool, result: Result
    ) -> None:
        rows, step = len(q[0]), self._geometry.chunk_rows
        if rows <= step:
            self._chunk(q, store, pages, scatter, result, 0, rows)
            return
        # The first launch stores all tokens, since a request may read a prefix that a later one writes.
        for first in range(0, rows, step):
            part = slice(first, first + step)
            self._chunk(
                [x[part] for x in q], None if first else store, pages, scatter, result.rows(part), first, rows
            )

    def can_be_taped(self, rows: int, scatter: bool) -> bool:
        """The strategies that let the transport sum hand it the caller's arrays, which no tape may keep."""
        nbytes = self._job(min(rows, self._geometry.chunk_rows), scatter).nbytes
        return resolve(self._group, self._strategy, nbytes, scatter) not in ("ag_rs", "all_reduce")

    def _chunk(
        self,
        q: Sequence[Array],
        store: Store | None,
        pages: Any,
        scatter: bool,
        result: Result,
        first: int,
        batch: int,
    ) -> None:
        group, (rows, heads, _) = self._group, q[0].shape
        if (needs := self._needs.get((rows, heads, scatter))) is None:
            requests = self._scratch(rows, heads) + self.attender.split_scratch
            nbytes = footprint(requests) + scratch_bytes(group, self._strategy, self._job(rows, scatter))
            needs = self._needs[rows, heads, scatter] = requests, nbytes
        requests, nbytes = needs
        group.arena._make_room(nbytes)  # or refuse, before anything is written
        with group.arena.scratch(*requests) as (own, by_rank, *scratch):
            route = "local" if len(by_rank) == 1 else resolve(group, self._strategy, by_rank.nbytes)
            send_heads(group, route, q, own, by_rank, store)
            partials = self.attender.attend(by_rank, pages, scratch, first, batch)
            finish(group, self._strategy, partials, scatter, result)

    def _scratch(self, rows: int, heads: int) -> tuple[Request, ...]:
        g = self._geometry
        own, by_rank = scratch_for_gather(g.q_heads // heads, (rows, heads, g.qk_dim), g.dtype)
        return own if heads != g.q_heads else ((0,), g.dtype), by_rank, *workspace.result_scratch(g, rows)

    def _bytes_for(self, rows: int) -> int:
        """All the scratch for this many rows, but for the splits."""
        local = max(footprint(self._scratch(rows, heads)) for heads in self.head_counts)
        return local + finish_bytes(self._group, self._strategy, self._job(rows, True))

    def _job(self, rows: int, scatter: bool) -> Job:
        g = self._geometry
        return Job(self._group.size, rows, g.q_heads, g.v_dim, g.dtype, scatter, True)
