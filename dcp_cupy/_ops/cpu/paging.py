"""Where the planned step's tokens lie in a cache."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dcp_cupy._arrays import INT32, Array
from dcp_cupy._formats import Scales
from dcp_cupy._spans import Spans
from dcp_cupy._step import Geometry, Step, ragged


class Pages(NamedTuple):
    k: Array
    v: Array
    parts: Sequence[Array]
    scales: Scales


class CpuPager:
    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry

    def bind(self, k: Array, v: Array, parts: Sequence[Array], scales: Scales) -> Pages:
        return Pages(k, v, parts, scales)

    def plan(self, step: Step, table: Array = None, rejected: Array = None) -> None:
        self._step = step
        self._table: Array = None if table is None else table.astype(INT32)

    def lengths(self) -> Array:
        return self._step.seq_lens

    def read(self, pages: Pages, spans: Spans, parts: Sequence[Array]) -> None:
        request, index = ragged(spans.counts[self._geometry.rank])
        page, slot = self._locate(request, spans.firsts[self._geometry.rank, request] + index)
        held = (page >= 0) & (page < len(pages.k))
        for target, source in zip(parts, pages.parts, strict=True):
            target[~held], target[held] = 0, source[page[held], slot[held]]

    def _write(self, pages: Pages, encode: Callable[[Array], Sequence[Array]]) -> None:
        """Stores the new tokens that this rank owns. `encode` turns their row numbers into their parts."""
        rows, request, key = self._step.own_tokens(self._geometry)
        slots = self._locate(request, key)
        for target, source in zip(pages.parts, encode(rows), strict=True):
            target[slots] = source

    def _locate(self, request: Array, keys: Array) -> tuple[Array, Array]:
        """The (page, slot) of local keys."""
        g, step = self._geometry, self._step
        if not g.paged:
            return step.key_counts[:request].sum() + keys, np.zeros_like(keys)
        return self._table[request, keys // g.page_size], keys % g.page_size
