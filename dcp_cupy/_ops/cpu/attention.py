"""Attention over one rank's pages, in blocks through BLAS. Working memory does not grow with the context."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from dcp_cupy._arena import Request
from dcp_cupy._arrays import FLOAT32, INT32, Array
from dcp_cupy._ops.cpu.softmax import Softmax
from dcp_cupy._ops.interface import LOG2_E, Partials
from dcp_cupy._spans import Spans
from dcp_cupy._step import Geometry, Step, ragged

_BLOCK_KEYS = 1024
_BLOCK_ROWS = 2048  # tokens times heads


class Pages(NamedTuple):
    k: Array
    v: Array
    parts: Sequence[Array]


class CpuAttender:
    split_scratch: tuple[Request, ...] = ()
    variant: Hashable = None

    def __init__(self, geometry: Geometry) -> None:
        g = self._geometry = geometry
        self._kv_heads = g.kv_head(np.arange(0, g.q_heads, g.head_group))  # of each group of heads

    def bind(self, k: Array, v: Array, parts: Sequence[Array]) -> Pages:
        return Pages(k, v, parts)

    def plan(self, step: Step, table: Array = None) -> None:
        self._step = step
        self._table: Array = None if table is None else table.astype(INT32)

    def store(self, pages: Pages, new: Sequence[Array]) -> None:
        rows, request, key = self._step.own_tokens(self._geometry)
        for target, source in zip(pages.parts, new, strict=True):
            target[self._locate(request, key)] = source[rows]

    def read(self, pages: Pages, spans: Spans, parts: Sequence[Array]) -> None:
        request, index = ragged(spans.counts[self._geometry.rank])
        page, slot = self._locate(request, spans.firsts[self._geometry.rank, request] + index)
        held = (page >= 0) & (page < len(pages.k))
        for target, source in zip(parts, pages.parts, strict=True):
            target[~held], target[held] = 0, source[page[held], slot[held]]

    def attend(
        self, q: Array, pages: Pages, scratch: Sequence[Array], first_row: int, batch_rows: int
    ) -> Partials:
        step = self._step.only_rows(first_row, q.shape[1])
        out, lse = self._geometry.unpadded(scratch[0]), scratch[1]
        out[step.tokens :], lse[step.tokens :] = 0, -np.inf
        block = max(1, _BLOCK_ROWS // self._geometry.q_heads)
        for request in np.flatnonzero(step.q_lens).tolist():
            count, row = step.q_lens[request], step.first_rows[request]
            for first in range(0, count, block):
                positions = step.seq_lens[request] - count + np.arange(first, min(first + block, count))
                rows = slice(row + first, row + first + len(positions))
                out[rows], lse[rows] = self._attend_block(q[:, rows], request, positions, pages)
        return Partials(out, lse, LOG2_E, splits=1)

    def _locate(self, request: Array, keys: Array) -> tuple[Array, Array]:
        """The (page, slot) of local keys."""
        g, step = self._geometry, self._step
        if not g.paged:
            return step.key_counts[:request].sum() + keys, np.zeros_like(keys)
        return self._table[request, keys // g.page_size], keys % g.page_size

    @np.errstate(all="ignore")
    def _attend_block(self, q: Array, request: int, positions: Array, pages: Pages) -> tuple[Array, Array]:
        g, tokens, groups = self._geometry, len(positions), len(self._kv_heads)
        # Rows are [group of heads, token, head of the group].
        by_group = q.swapaxes(0, 1).reshape(tokens, groups, -1, g.qk_dim).swapaxes(0, 1)
        queries = by_group.astype(FLOAT32, order="C").reshape(groups, -1, g.qk_dim)
        begins, ends = self._step.visible_keys(g, request, positions)
        softmax = Softmax(queries.shape[:2])
        total = np.zeros((*queries.shape[:2], g.v_dim), FLOAT32)

        for first in range(begins[0], ends[-1], _BLOCK_KEYS):
            keys = np.arange(first, min(first + _BLOCK_KEYS, ends[-1]))
            where = *self._locate(request, keys), self._kv_heads[:, None]
            k = pages.k[where].astype(FLOAT32, copy=False)
            v = k[..., : g.v_dim] if g.values_in_keys else pages.v[where].astype(FLOAT32, copy=False)
            scores = queries @ k.swapaxes(1, 2)
            by_head = scores.reshape(groups, tokens, -1, len(keys))
            self._score(by_head, positions, keys)
            if keys[-1] >= ends[0] or first < begins[-1]:
                np.copyto(
                    by_head, -np.inf, where=(keys < begins[:, None, None]) | (keys >= ends[:, None, None])
                )
            total *= softmax.add(scores)
            total += scores @ v

        def by_token(x: Array) -> Array:
            return x.reshape(groups, tokens, -1).swapaxes(0, 1).reshape(tokens, g.q_heads, -1)

        return by_token(softmax.normalise(total)), by_token(softmax.lse())[..., 0]

    def _score(self, dots: Array, positions: Array, keys: Array) -> None:
        """Turns dot products [group, token, head, key] into scores, in place."""
        g, scoring = self._geometry, self._geometry.scoring
        dots *= np.float32(scoring.scale)
        if scoring.softcap:
            dots[...] = scoring.softcap * np.tanh(dots / scoring.softcap)
        if scoring.slopes:
            distance = (g.layout.position(keys, g.rank) - positions[:, None, None]).astype(FLOAT32)
            dots += np.array(scoring.slopes, FLOAT32).reshape(len(dots), 1, -1, 1) * distance
