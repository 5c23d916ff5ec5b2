"""Attention over one rank's pages, in blocks through BLAS. Working memory does not grow with the context."""

from collections.abc import Sequence

import numpy as np

from dcp_cupy._arena import Request
from dcp_cupy._arrays import FLOAT32, Array
from dcp_cupy._ops.cpu.softmax import Softmax
from dcp_cupy._ops.interface import LOG2_E, Partials
from dcp_cupy._step import Geometry, Step

_BLOCK_KEYS = 1024
_BLOCK_ROWS = 2048  # tokens times heads

Pages = tuple[Array, Array]


class CpuAttender:
    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry

    def bind(self, k: Array, v: Array) -> Pages:
        return k, v

    def plan(self, step: Step) -> None:
        self._step = step

    def scratch(self, rows: int) -> tuple[Request, ...]:
        g = self._geometry
        return ((rows, g.q_heads, g.v_dim), g.dtype), ((rows, g.q_heads), FLOAT32)

    def store(self, pages: Pages, k: Array, v: Array) -> None:
        owned = np.flatnonzero(self._step.slots[:, 0] >= 0)
        page, slot = self._step.slots[owned].T
        pages[0][page, slot], pages[1][page, slot] = k[owned], v[owned]

    def attend(self, q: Array, pages: Pages, scratch: Sequence[Array]) -> Partials:
        g, step = self._geometry, self._step
        out, lse = scratch
        out[step.tokens :], lse[step.tokens :] = 0, -np.inf
        block = max(1, _BLOCK_ROWS // g.q_heads)
        for table, length, count, row in zip(
            step.table, step.seq_lens, step.q_lens, step.first_rows, strict=True
        ):
            for first in range(0, count, block):
                offsets = np.arange(first, min(first + block, count))
                rows = slice(row + first, row + first + len(offsets))
                out[rows], lse[rows] = self._attend_block(q[:, rows], length - count + offsets, pages, table)
        return Partials(out, lse, LOG2_E, splits=1)

    @np.errstate(all="ignore")
    def _attend_block(self, q: Array, positions: Array, pages: Pages, table: Array) -> tuple[Array, Array]:
        g, tokens = self._geometry, len(positions)
        # Rows are [KV head, token, query head of that KV head].
        by_kv_head = q.swapaxes(0, 1).reshape(tokens, g.kv_heads, -1, g.qk_dim).swapaxes(0, 1)
        queries = by_kv_head.astype(FLOAT32, order="C").reshape(g.kv_heads, -1, g.qk_dim)
        ends = g.layout.local_len(positions + 1, g.rank)
        softmax = Softmax(queries.shape[:2])
        total = np.zeros((*queries.shape[:2], g.v_dim), FLOAT32)

        for first in range(0, ends[-1], _BLOCK_KEYS):
            keys = np.arange(first, min(first + _BLOCK_KEYS, ends[-1]))
            where = table[keys // g.page_size], keys % g.page_size
            k, v = (part[where].astype(FLOAT32, copy=False).swapaxes(0, 1) for part in pages)
            scores = queries @ k.swapaxes(1, 2)
            scores *= np.float32(g.scale)
            if keys[-1] >= ends[0]:
                hidden = keys >= ends[:, None, None]
                np.copyto(scores.reshape(g.kv_heads, tokens, -1, len(keys)), -np.inf, where=hidden)
            total *= softmax.add(scores)
            total += scores @ v

        def by_token(x: Array) -> Array:
            return x.reshape(g.kv_heads, tokens, -1).swapaxes(0, 1).reshape(tokens, g.q_heads, -1)

        return by_token(softmax.normalise(total)), by_token(softmax.lse())[..., 0]
