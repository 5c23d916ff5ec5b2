"""Where the planned step's tokens lie in a cache."""

from collections.abc import Sequence

import numpy as np

from dcp_cupy._arrays import INT32, Array
from dcp_cupy._error_state import ErrorState
from dcp_cupy._launches import LaunchList
from dcp_cupy._ops.cpu import codecs
from dcp_cupy._ops.operands import Pages, Warn
from dcp_cupy._spans import Spans
from dcp_cupy._step import Geometry, Step, ragged


class CpuPager:
    def __init__(self, geometry: Geometry, errors: ErrorState, warn: Warn) -> None:
        self._geometry, self._errors = geometry, errors

    def prepare(self, pages: Pages) -> None:
        """NumPy takes any layout."""

    def plan(self, step: Step, table: Array = None, rejected: Array = None) -> None:
        """Takes over a step and copies its page table. Only a GPU is given `rejected`."""
        self._step = step
        self._table: Array = None if table is None else table.astype(INT32).reshape(-1)

    def lengths(self) -> Array:
        return self._step.seq_lens

    def read(self, launches: LaunchList, pages: Pages, spans: Spans, parts: Sequence[Array]) -> None:
        """Copies this rank's stored tokens of the planned requests' spans to two of [n, heads, width]."""
        launches.call(self._read, pages, spans, parts)

    def store(self, launches: LaunchList, pages: Pages, *new: Array) -> None:
        """Stores those of the step's tokens that this rank owns."""
        launches.call(self._store, pages, new)

    def _read(self, pages: Pages, spans: Spans, parts: Sequence[Array]) -> None:
        request, index = ragged(spans.counts[self._geometry.rank])
        page, slot = self._locate(request, spans.firsts[self._geometry.rank, request] + index)
        held = (page >= 0) & (page < len(pages.k))
        for target, source in zip(parts, pages.parts, strict=True):
            target[~held], target[held] = 0, source[page[held], slot[held]]

    def _store(self, pages: Pages, new: Sequence[Array]) -> None:
        rows, request, key = self._step.own_tokens(self._geometry)
        slots = self._locate(request, key)
        stored = codecs.encode(self._geometry.format, [part[rows] for part in new], pages.scales)
        for target, source in zip(pages.parts, stored, strict=True):
            target[slots] = source.reshape(len(rows), *target.shape[2:])

    def _locate(self, request: Array, keys: Array) -> tuple[Array, Array]:
        """The (page, slot) of local keys."""
        g, start = self._geometry, self._step.table_starts[request]
        if not g.paged:
            return start + keys, np.zeros_like(keys)
        return self._table[start + keys // g.page_size], keys % g.page_size
