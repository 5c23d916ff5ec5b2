"""A step's work list. The host uploads lengths and pages; kernels/plan/schedule.cu does the rest."""

import cupy
import numpy as np

from dcp_cupy._arrays import INT32, Array, ceil_div
from dcp_cupy._ops.cuda import launcher, memory, programs
from dcp_cupy._ops.cuda.abi import Record, divisor
from dcp_cupy._ops.cuda.programs import Loop
from dcp_cupy._step import Geometry, Step
from dcp_cupy._watch import Watch

_CHARGE = 128  # what it costs to start and finish a piece, in keys
_IDLE_PERCENT = 4  # of the grid, that a loop bound by reading can spare
_UNIT_WORDS, _SHARE_WORDS = 8, 12


class Scheduler:
    """`loops` may cost keys differently, but have one grid and one size of unit.

    Attributes:
        plan: the argument through which kernels see the latest step.
    """

    def __init__(self, g: Geometry, loops: tuple[Loop, ...], watch: Watch) -> None:
        self._geometry, loop = g, loops[0]
        self.unit_heads = programs.unit_heads(g, loop.unit_rows)
        groups, chunk_rows = g.q_heads // self.unit_heads, min(g.chunk_rows, g.max_tokens)
        chunks = ceil_div(g.max_tokens, chunk_rows)
        most_runs = min(chunk_rows, g.max_requests + chunk_rows // (loop.unit_rows // self.unit_heads))
        self._kernel = launcher.load(programs.schedule())["schedule"]
        self._scratch = cupy.empty(chunks * most_runs, np.uint64)
        self._table_at = 3 * g.max_requests
        table_words = g.max_requests * g.pages_for(g.max_context, 0) * g.paged
        self._uploader = memory.Uploader(self._table_at + table_words, watch)
        self.plan = Record(
            "Plan",
            tokens=cupy.zeros(1, INT32),
            shares=cupy.zeros(_SHARE_WORDS * chunks * loop.blocks, INT32),
            units=cupy.zeros(_UNIT_WORDS * chunks * most_runs * groups, INT32),
            table=self._uploader.words[self._table_at :] if g.paged else None,
            slots=cupy.zeros(2 * g.max_tokens, INT32),
            splits=cupy.zeros(2 * g.max_tokens * groups, INT32),
            status=memory.seen_from_device(watch.status),
            ranks=g.layout.size,
            rank=g.rank,
            interleave=g.layout.interleave,
            page_size=divisor(g.page_size),
            heads=g.q_heads,
            unit_heads=divisor(self.unit_heads),
            unit_rows=loop.unit_rows,
        )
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

    def schedule(self, step: Step, table: Array, loop: int) -> None:
        g, requests, width = self._geometry, len(step.q_lens), step.width
        stage = self._uploader.stage(self._table_at + requests * width)
        stage[:requests], stage[requests : 2 * requests] = step.row_ends, step.seq_lens
        if g.paged:
            stage[self._table_at :].reshape(requests, width)[...] = table
        else:
            stage[2 * requests : 3 * requests] = step.key_counts.cumsum()
        self._uploader.upload(stage)
        chunks, words = ceil_div(max(1, step.tokens), g.chunk_rows), self._uploader.words
        self._kernel(chunks, words, requests, width, self.plan, self._cuttings[loop], self._scratch)
