"""Tells kernels where a step's tokens lie: its lengths, its page table and its masks."""

import functools
from collections.abc import Sequence

import cupy
import numpy as np

from dcp_cupy._arrays import INT32, Array, is_on_gpu
from dcp_cupy._constants import HEADER_WORDS, MASK_WORDS, SLOT_WORDS
from dcp_cupy._error_state import ErrorState
from dcp_cupy._launches import AT_ONCE, LaunchList
from dcp_cupy._masks import MaskRule
from dcp_cupy._ops.cuda import gather, kernels, launcher, memory
from dcp_cupy._ops.cuda.abi import Record, dealing, divisor
from dcp_cupy._ops.operands import Moves, Pages
from dcp_cupy._spans import Spans
from dcp_cupy._step import Geometry, Step


class CudaPager:
    """The latest step on the GPU.

    Attributes:
        plan_record: how kernels see it, with no schedule.
    """

    def __init__(self, geometry: Geometry, errors: ErrorState) -> None:
        g = self.geometry = geometry
        self._table_at = HEADER_WORDS + 4 * g.max_requests  # after the lengths
        self._amend = launcher.load(kernels.AMEND.program())["amend"]
        table_words = g.max_requests * g.pages_for(g.max_context, 0) * g.paged
        what = "a page table for max_requests of max_context"
        self._uploader = memory.Uploader(memory.zeroed_words(what, self._table_at + table_words), errors)
        words = functools.partial(memory.zeroed_words, "a plan for max_tokens")
        self._masks = words(MASK_WORDS * g.max_tokens).reshape(-1, MASK_WORDS)
        self._lengths = self._uploader.words[HEADER_WORDS:]
        self.plan_record = Record(
            "Plan",
            **dict.fromkeys(["ranges", "work_tiles", "queries", "splits", "work_heads"]),
            tokens=cupy.zeros(1, INT32),
            table=self._uploader.words[self._table_at :] if g.paged else None,
            header=self._uploader.words,
            slots=words(SLOT_WORDS * g.max_tokens),
            status=memory.seen_from_device(errors.status),
            ranks=g.layout.size,
            rank=g.rank,
            interleave=divisor(g.layout.interleave),
            page_size=divisor(g.page_size),
            heads=g.q_heads,
            work_rows=0,
            ctas=0,
        )

    def upload(self, step: Step, table: Array, rejected: Array) -> tuple[Array, int, Array]:
        """Returns the fields of `Lengths` in kernels/plan/tokens.cuh, and any masks but causal ones."""
        requests, self._starts = len(step.q_lens), step.table_starts
        on_gpu, on_host = (table, None) if isinstance(table, cupy.ndarray) else (None, table)
        stage = self._uploader.stage(self._table_at + (0 if on_host is None else table.size))
        stage[0], stage[1], stage[2] = requests, step.stores, 0
        seq_lens = step.seq_lens
        if step.rule and step.rejected is not None:  # ranges are checked against the lengths as given
            seq_lens, rejected = seq_lens + step.rejected, _on_gpu(step.rejected)
        lengths = step.row_ends, seq_lens, self._starts[1:], step.store_ends
        np.concatenate(lengths, out=stage[HEADER_WORDS : HEADER_WORDS + 4 * requests])
        if on_host is not None:
            stage[self._table_at :].reshape(table.shape)[...] = table
        self._uploader.upload(stage)
        masks = self._masks if step.rule else step.masks and memory.upload(step.masks.words())
        if on_gpu is not None or rejected is not None or step.rule:
            rule = step.rule or MaskRule()
            given = (
                self.geometry.scoring.window,
                rejected,
                on_gpu,
                rule.end is not None,
                *map(_on_gpu, rule),
                masks,
            )
            self._amend(AT_ONCE, requests, self._lengths, requests, self.plan_record, *given)
        return self._lengths, requests, masks

    def lengths(self) -> Array:
        """The planned lengths less `rejected`."""
        requests = len(self._starts) - 1
        return self._lengths[requests : 2 * requests]

    def mask_words(self) -> Array:
        """As `Masks.words`, if the step has a rule."""
        return self._masks

    def move(self, launches: LaunchList, moves: Moves, buffer: Array, unpacks: bool) -> None:
        dealt = dealing(self.geometry.layout, self.geometry.rank)
        gather.move_paths(launches, moves, self.plan_record, dealt, buffer, unpacks)

    def read(self, launches: LaunchList, pages: Pages, spans: Spans, parts: Sequence[Array]) -> None:
        gather.read_pages(launches, pages, self.plan_record, self._starts[:-1], spans, parts)

    def write(self, launches: LaunchList, pages: Pages, parts: Sequence[Array]) -> None:
        gather.write_pages(launches, pages, self.plan_record, parts)

    def copy_pages(self, launches: LaunchList, caches: Sequence[Pages], pairs: Array) -> None:
        gather.copy_pages(launches, caches, self.plan_record, pairs)


def _on_gpu(values: Array) -> Array:
    if values is None or is_on_gpu(values):
        return values
    return memory.upload(values.astype(np.int32)) if len(values) else None
