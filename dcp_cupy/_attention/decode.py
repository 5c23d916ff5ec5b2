"""Attention that moves Q: each rank attends over its own shard with all heads, and the ranks merge."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from dcp_cupy._arena import Request, footprint
from dcp_cupy._arrays import INT32, Array
from dcp_cupy._attention import workspace
from dcp_cupy._exchange.heads import scratch_for_gather, send_heads
from dcp_cupy._exchange.merge import Job, merge_ranks, scratch_bytes
from dcp_cupy._exchange.reserve import load_kernels, merge_bytes
from dcp_cupy._exchange.strategy import resolve
from dcp_cupy._groups.group import Group
from dcp_cupy._ops.interface import Picks, Result, Store
from dcp_cupy._step import Geometry


class Call(NamedTuple):
    """The checked arguments of `run`."""

    q: Sequence[Array]
    indices: Array
    store: Store | None
    pages: Any
    scatter: bool
    result: Result

    def rows(self, rows: slice) -> "Call":
        # The first launch stores all tokens, since a request may read a prefix that a later one writes.
        return self._replace(
            q=[part[rows] for part in self.q],
            indices=None if self.indices is None else self.indices[rows],
            store=None if rows.start else self.store,
            result=self.result.rows(rows),
        )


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
        self.attender = group._ops.attender(g, group._errors)
        needed = self._bytes_for(min(g.max_tokens, g.chunk_rows)) + footprint(self.attender.split_scratch)
        group.arena.reserve(workspace_bytes or needed)
        self._needs: dict[tuple[int, int, bool], tuple[tuple[Request, ...], int]] = {}

    def __call__(self, call: Call) -> None:
        rows, step = len(call.q[0]), self._geometry.chunk_rows
        for first in range(0, rows, step):
            self._chunk(call if rows <= step else call.rows(slice(first, first + step)), first, rows)

    def can_be_taped(self, rows: int, scatter: bool) -> bool:
        """A tape follows the caller's arrays only as kernels get them whole.

        Chunks take slices of them, and the strategies that let the transport sum hand it the output.
        """
        if rows > self._geometry.chunk_rows:
            return False
        nbytes = self._job(rows, scatter).nbytes
        return resolve(self._group, self._strategy, nbytes, scatter) not in ("ag_rs", "all_reduce")

    def _chunk(self, call: Call, first: int, batch: int) -> None:
        group, (q, indices, store, pages, scatter, result) = self._group, call
        rows, heads, _ = q[0].shape
        requests, nbytes = self._needs_of(rows, heads, scatter)
        group.arena._make_room(nbytes)  # or refuse, before anything is written
        with group.arena.scratch(*requests) as (own, by_rank, picked, out, *scratch):
            picks = None if indices is None else Picks(indices, picked, first, batch)
            if picks:
                store = Store(self.attender, pages, store.parts if store else (), picks)
            if len(by_rank) == len(q) == 1 and self.attender.takes_as_it_lies(q[0]):
                by_rank = q[0][None]
                if store:
                    group._ops.store(store)
            else:
                route = "local" if len(by_rank) == 1 else resolve(group, self._strategy, by_rank.nbytes)
                send_heads(group, route, q, own, by_rank, store)
            if group.size == 1 and self._can_hold_splits(result):
                out = result.out
            partials = self.attender.attend(by_rank, pages, (out, *scratch), first, batch, picks)
            merge_ranks(group, self._strategy, partials, scatter, result)

    def _needs_of(self, rows: int, heads: int, scatter: bool) -> tuple[tuple[Request, ...], int]:
        """A chunk's own scratch, and its bytes together with those of the merge."""
        if (needs := self._needs.get((rows, heads, scatter))) is None:
            requests = self._scratch(rows, heads) + self.attender.split_scratch
            for_merge = scratch_bytes(self._group, self._strategy, self._job(rows, scatter))
            needs = self._needs[rows, heads, scatter] = requests, footprint(requests) + for_merge
        return needs

    def _can_hold_splits(self, result: Result) -> bool:
        """Whether attention may write to the output itself, which leaves unsplit rows nothing to do after."""
        out, g = result.out, self._geometry
        is_dense = out.flags.c_contiguous and g.padded_v_dim == g.v_dim
        return result.sinks is None and is_dense and self.attender.takes_as_it_lies(out)

    def _scratch(self, rows: int, heads: int) -> tuple[Request, ...]:
        """This rank's queries, all queries, the picked keys, and an output with its LSE."""
        g = self._geometry
        own, by_rank = scratch_for_gather(g.q_heads // heads, (rows, heads, g.qk_dim), g.dtype)
        picked = (rows if g.max_topk else 0, 1 + g.max_topk, 2), INT32
        return (
            own if heads != g.q_heads else ((0,), g.dtype),
            by_rank,
            picked,
            *workspace.result_scratch(g, rows),
        )

    def _bytes_for(self, rows: int) -> int:
        """All the scratch for this many rows, but for the splits."""
        local = max(footprint(self._scratch(rows, heads)) for heads in self.head_counts)
        return local + merge_bytes(self._group, self._strategy, self._job(rows, True))

    def _job(self, rows: int, scatter: bool) -> Job:
        g = self._geometry
        return Job(self._group.size, rows, g.q_heads, g.v_dim, g.dtype, scatter, True)
