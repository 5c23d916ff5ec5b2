"""Room for a step's work list, which kernels/plan/schedule.cu makes."""

import cupy
import numpy as np

from dcp_cupy._arrays import INT32, Array, ceil_div
from dcp_cupy._ops.cuda import launcher, programs
from dcp_cupy._ops.cuda.abi import Record, divisor
from dcp_cupy._ops.cuda.programs import Loop
from dcp_cupy._step import Geometry

_CHARGE = 128  # what it costs to start and finish a piece, in keys
_IDLE_PERCENT = 4  # of the grid, that a loop bound by reading can spare
_UNIT_WORDS, _SHARE_WORDS = 8, 12


class Scheduler:
    """`loops` may cost keys differently, but have one grid and one size of unit.

    Attributes:
        plan: the `plan` given, with this work list.
    """

    def __init__(self, g: Geometry, loops: tuple[Loop, ...], plan: Record) -> None:
        self._geometry, self.loops, loop = g, loops, loops[0]
        self.unit_heads = programs.unit_heads(g, loop.unit_rows)
        groups, chunk_rows = g.q_heads // self.unit_heads, min(g.chunk_rows, g.max_tokens)
        chunks = ceil_div(g.max_tokens, chunk_rows)
        unit_tokens = 1 if g.max_topk else loop.unit_rows // self.unit_heads
        most_runs = min(chunk_rows, g.max_requests + chunk_rows // unit_tokens)
        self._kernel = launcher.load(programs.schedule())["schedule"]
        self._scratch = cupy.empty(chunks * most_runs, np.uint64)
        work_list = {
            "tokens": cupy.zeros(1 + chunks, INT32),
            "shares": cupy.zeros(_SHARE_WORDS * chunks * loop.blocks, INT32),
            "units": cupy.zeros(_UNIT_WORDS * chunks * most_runs * groups, INT32),
            "splits": cupy.zeros(2 * g.max_tokens * groups, INT32),
            "unit_heads": divisor(self.unit_heads),
            "unit_rows": loop.unit_rows,
        }
        self.plan = Record("Plan", **plan.fields | work_list)
        self._cuttings = [
            Record(
                "Cutting",
                blocks=loop.blocks,
                lines=self._lines(loop.blocks, groups, 0 if each.box_rows else _IDLE_PERCENT),
                chunk_rows=chunk_rows,
                most_runs=most_runs,
                grain=each.grain,
                free_rows=each.free_rows,
                charge=_CHARGE // each.grain,
                least_share=ceil_div(each.least_keys, each.grain),
                most_picks=g.max_topk,
                window=g.scoring.window,
                first_head=g.first_head,
                heads_per_kv=g.heads_per_kv,
            )
            for each in loops
        ]

    def _lines(self, blocks: int, groups: int, idle_percent: int) -> int:
        """Groups that share a KV head always get a line each; others do if few blocks are left over."""
        siblings = self._geometry.head_group // self.unit_heads
        choices = range(siblings, min(groups, blocks) + 1, siblings)
        tidy = (n for n in choices if groups % n == 0 and 100 * (blocks % n) <= idle_percent * blocks)
        return max(tidy, default=siblings if choices else 1)

    def schedule(self, lengths: tuple[Array, int, int], tokens: int, loop: int) -> None:
        chunks = ceil_div(max(1, tokens), self._geometry.chunk_rows)
        self._kernel(chunks, *lengths, self.plan, self._cuttings[loop], self._scratch)
