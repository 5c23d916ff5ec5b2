"""Tells kernels where a step's tokens lie: its lengths and its page table."""

from collections.abc import Sequence

import cupy

from dcp_cupy._arrays import INT32, Array
from dcp_cupy._constants import TOKEN_WORDS
from dcp_cupy._error_state import ErrorState
from dcp_cupy._launches import AT_ONCE, LaunchList
from dcp_cupy._ops.cuda import gather, kernels, launcher, memory
from dcp_cupy._ops.cuda.abi import Record, divisor
from dcp_cupy._ops.operands import Pages
from dcp_cupy._spans import Spans
from dcp_cupy._step import Geometry, Step


class CudaPager:
    """The latest step on the GPU.

    Attributes:
        plan_record: how kernels see it, with no schedule.
    """

    def __init__(self, geometry: Geometry, errors: ErrorState) -> None:
        g = self.geometry = geometry
        self._table_at = 3 * g.max_requests + 1  # after the lengths, and a word for kernels/plan/amend.cu
        self._amend = launcher.load(kernels.AMEND.program())["amend"]
        table_words = g.max_requests * g.pages_for(g.max_context, 0) * g.paged
        what = "a page table for max_requests of max_context"
        self._uploader = memory.Uploader(memory.zeroed_words(what, self._table_at + table_words), errors)
        self.plan_record = Record(
            "Plan",
            **dict.fromkeys(["ranges", "work_tiles", "splits", "work_heads"]),
            tokens=cupy.zeros(1, INT32),
            table=self._uploader.words[self._table_at :] if g.paged else None,
            slots=memory.zeroed_words("a plan for max_tokens", TOKEN_WORDS * g.max_tokens),
            status=memory.seen_from_device(errors.status),
            ranks=g.layout.size,
            rank=g.rank,
            interleave=divisor(g.layout.interleave),
            page_size=divisor(g.page_size),
            heads=g.q_heads,
            work_rows=0,
        )

    def upload(self, step: Step, table: Array, rejected: Array) -> tuple[Array, int]:
        """Returns the fields of `Lengths` in kernels/plan/tokens.cuh."""
        requests, self._starts = len(step.q_lens), step.table_starts
        on_gpu, on_host = (table, None) if isinstance(table, cupy.ndarray) else (None, table)
        stage = self._uploader.stage(self._table_at + (0 if on_host is None else table.size))
        stage[:requests], stage[requests : 2 * requests] = step.row_ends, step.seq_lens
        stage[2 * requests : 3 * requests], stage[self._table_at - 1] = self._starts[1:], 0
        if on_host is not None:
            stage[self._table_at :].reshape(table.shape)[...] = table
        self._uploader.upload(stage)
        lengths = self._uploader.words, requests
        if on_gpu is not None or rejected is not None:
            window = self.geometry.scoring.window
            self._amend(AT_ONCE, requests, *lengths, self.plan_record, window, rejected, on_gpu)
        return lengths

    def lengths(self) -> Array:
        """The planned lengths less `rejected`."""
        requests = len(self._starts) - 1
        return self._uploader.words[requests : 2 * requests]

    def read(self, launches: LaunchList, pages: Pages, spans: Spans, parts: Sequence[Array]) -> None:
        cache = gather.cache_record(pages.parts[0], pages.parts[1], pages.scales)
        gather.read_pages(launches, cache, self.plan_record, self._starts[:-1], spans, parts)
