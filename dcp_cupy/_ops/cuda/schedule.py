"""A step's stream-K schedules, which kernels/plan/schedule.cu makes."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from dcp_cupy._arrays import Array, ceil_div
from dcp_cupy._constants import CTA_RANGE_WORDS, QUERY_WORDS, WORK_TILE_WORDS
from dcp_cupy._launches import AT_ONCE, LaunchList
from dcp_cupy._ops.cuda import kernels, launcher, memory, tilings
from dcp_cupy._ops.cuda.abi import Record, divisor
from dcp_cupy._ops.cuda.tilings import Tiling
from dcp_cupy._step import Geometry

_CHARGE = 128  # what it costs to start and finish a split, in keys
_IDLE_PERCENT = 4  # of the grid, that a kernel bound by reading can spare


class Scheduler:
    """It schedules each step for all of a layer's loops at once, since a graph may hold any of them.

    Attributes:
        plans: under the name of each of the `loops`, the `plan` given with that loop's schedule.
    """

    _sizes: tuple[int, ...] = ()

    def __init__(self, loops: Mapping[Any, tuple[Geometry, Tiling]], plan: Record) -> None:
        schedules = {loop: _new_schedule(*loop, plan) for loop in dict.fromkeys(loops.values())}
        self.plans = {name: schedules[loop].fields["plan"] for name, loop in loops.items()}
        self._all = Record("Schedules", each=list(schedules.values()))
        [self._chunk_rows] = {g.chunk_rows for g, _ in schedules}
        self._kernels = launcher.load(kernels.SCHEDULE.program())

    def schedule(self, lengths: tuple[Array, int, Array], tokens: int) -> None:
        """`lengths` is what `CudaPager.upload` returns."""
        grid = ceil_div(max(1, tokens), self._chunk_rows), len(self._all.fields["each"])
        if (sizes := (*grid, lengths[1], id(lengths[2]))) != self._sizes:  # most steps repeat the last one's
            self._sizes, self._launches = sizes, LaunchList()
            self._kernels["schedule"](self._launches, grid, *lengths, self._all)
            self._kernels["publish"](self._launches, 1)
        AT_ONCE.add(*self._launches.entries)


def _new_schedule(g: Geometry, tiling: Tiling, plan: Record) -> Record:
    work_heads, chunk_rows = tilings.work_heads(g, tiling.work_rows), min(g.chunk_rows, g.max_tokens)
    groups, chunks = g.q_heads // work_heads, ceil_div(g.max_tokens, chunk_rows)
    words = functools.partial(memory.zeroed_words, "a schedule for max_tokens")
    own = {
        "tokens": words(1 + chunks),
        "ranges": words(CTA_RANGE_WORDS * chunks * tiling.ctas),
        "work_tiles": words(WORK_TILE_WORDS * chunks * chunk_rows * groups),
        "queries": words(QUERY_WORDS * g.max_tokens),
        "splits": words(2 * g.max_tokens * groups),
        "work_heads": divisor(work_heads),
        "work_rows": tiling.work_rows,
        "ctas": tiling.ctas,
    }
    params = Record(
        "ScheduleParams", lines=_lines(tiling, groups, g.head_group // work_heads), chunk_rows=chunk_rows,
        grain=tiling.grain, free_rows=tiling.free_rows, charge=_CHARGE // tiling.grain,
        least_range=ceil_div(tiling.least_keys, tiling.grain), most_picks=g.max_topk, window=g.scoring.window,
        first_head=g.first_head, heads_per_kv=g.heads_per_kv,
    )  # fmt: skip
    scratch = words(2 * chunks * chunk_rows).view(np.uint64)
    return Record("Schedule", plan=Record("Plan", **plan.fields | own), params=params, scratch=scratch)


def _lines(tiling: Tiling, groups: int, siblings: int) -> int:
    """`siblings` groups share a KV head, and always get a line each. Others do if few CTAs are left over."""
    ctas, idle_percent = tiling.ctas, 0 if tiling.tma_rows else _IDLE_PERCENT
    choices = range(siblings, min(groups, ctas) + 1, siblings)
    tidy = (n for n in choices if groups % n == 0 and 100 * (ctas % n) <= idle_percent * ctas)
    return max(tidy, default=siblings if choices else 1)
