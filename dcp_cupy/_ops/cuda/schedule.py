"""Room for a step's stream-K schedule, which kernels/plan/schedule.cu makes."""

import functools
from collections.abc import Sequence

import numpy as np

from dcp_cupy._arrays import Array, ceil_div
from dcp_cupy._constants import CTA_RANGE_WORDS, WORK_TILE_WORDS
from dcp_cupy._launches import AT_ONCE, LaunchList
from dcp_cupy._ops.cuda import kernels, launcher, memory, tilings
from dcp_cupy._ops.cuda.abi import Record, divisor
from dcp_cupy._ops.cuda.tilings import Tiling
from dcp_cupy._step import Geometry

_CHARGE = 128  # what it costs to start and finish a split, in keys
_IDLE_PERCENT = 4  # of the grid, that a kernel bound by reading can spare


class Scheduler:
    """The `variants` may cost keys differently, but they have one grid and one size of work tile.

    Attributes:
        plan: the `plan` given, with this schedule.
    """

    _sizes: tuple[int, ...] = ()

    def __init__(self, g: Geometry, variants: Sequence[Tiling], plan: Record) -> None:
        self._geometry, tiling = g, variants[0]
        self.work_heads = tilings.work_heads(g, tiling.work_rows)
        groups, chunk_rows = g.q_heads // self.work_heads, min(g.chunk_rows, g.max_tokens)
        chunks = ceil_div(g.max_tokens, chunk_rows)
        self._kernels = launcher.load(kernels.SCHEDULE.program())
        words = functools.partial(memory.zeroed_words, "a schedule for max_tokens")
        self._scratch = words(2 * chunks * chunk_rows).view(np.uint64)
        arrays = {
            "tokens": words(1 + chunks),
            "ranges": words(CTA_RANGE_WORDS * chunks * tiling.ctas),
            "work_tiles": words(WORK_TILE_WORDS * chunks * chunk_rows * groups),
            "splits": words(2 * g.max_tokens * groups),
            "work_heads": divisor(self.work_heads),
            "work_rows": tiling.work_rows,
            "ctas": tiling.ctas,
        }
        self.plan = Record("Plan", **plan.fields | arrays)
        self._params = [
            Record(
                "ScheduleParams", ctas=tiling.ctas, chunk_rows=chunk_rows,
                lines=self._lines(tiling.ctas, groups, 0 if each.tma_rows else _IDLE_PERCENT),
                grain=each.grain, free_rows=each.free_rows, charge=_CHARGE // each.grain,
                least_range=ceil_div(each.least_keys, each.grain), most_picks=g.max_topk,
                window=g.scoring.window, first_head=g.first_head, heads_per_kv=g.heads_per_kv,
            )
            for each in variants
        ]  # fmt: skip

    def _lines(self, ctas: int, groups: int, idle_percent: int) -> int:
        """Groups that share a KV head always get a line each; others do if few ctas are left over."""
        siblings = self._geometry.head_group // self.work_heads
        choices = range(siblings, min(groups, ctas) + 1, siblings)
        tidy = (n for n in choices if groups % n == 0 and 100 * (ctas % n) <= idle_percent * ctas)
        return max(tidy, default=siblings if choices else 1)

    def schedule(self, lengths: tuple[Array, int, Array], tokens: int, variant: int) -> None:
        """`lengths` is what `CudaPager.upload` returns."""
        chunks = ceil_div(max(1, tokens), self._geometry.chunk_rows)
        sizes = chunks, lengths[1], id(lengths[2]), variant
        if sizes != self._sizes:  # most steps repeat the last one's
            self._sizes, self._launches = sizes, LaunchList()
            arguments = *lengths, self.plan, self._params[variant], self._scratch
            self._kernels["schedule"](self._launches, chunks, *arguments)
            self._kernels["publish"](self._launches, 1)
        AT_ONCE.add(*self._launches.entries)
