"""A standard shape's data, and our layer on it."""

from typing import Any

import cupy
import numpy as np

import dcp_cupy as dcp
from bench import tools
from bench.shapes import HEAD_DIM, Shape
from bench.timing import Call, require_accuracy
from bench.wire import looped_back


class Workload:
    def __init__(self, shape: Shape, group: dcp.Group) -> None:
        self.shape, self.group = shape, group
        self.spec = dcp.GQA(shape.heads, shape.kv_heads, HEAD_DIM)
        self.table = np.random.default_rng(0).permutation(shape.pages).reshape(shape.requests, -1)
        pages = shape.pages, shape.page_size, shape.kv_heads, HEAD_DIM
        self.caches = [(tools.normal(*pages), tools.normal(*pages)) for _ in range(shape.layers)]
        self.projected = tools.normal(shape.tokens, shape.heads_per_rank, HEAD_DIM, spread=4)
        self.q, self.out = cupy.empty_like(self.projected), cupy.empty_like(self.projected)
        self.new = tools.normal(2, shape.tokens, shape.kv_heads, HEAD_DIM)

    def write_q(self) -> None:
        """An ordinary kernel before each layer, as in a model, so that layers cannot overlap."""
        tools.copy(self.projected, self.q)

    def attention(self, strategy: str) -> dcp.Attention:
        s = self.shape
        length = s.context * s.ranks
        attn = dcp.Attention(
            self.spec, self.group, max_tokens=s.tokens, max_requests=s.requests, max_context=length,
            page_size=s.page_size, strategy=strategy,
        )  # fmt: skip
        attn.plan([length] * s.requests, [s.q_len] * s.requests, self.table)
        return attn

    def layers(self, strategy: str) -> list[Call]:
        """One layer's call on each cache. The first has been checked against float64."""
        attn, kv = self.attention(strategy), tuple(self.new)

        def layer(cache: dcp.Cache) -> Call:
            return lambda: (self.write_q(), attn.run(self.q, kv, cache, out=self.out))  # type: ignore[func-returns-value]

        calls = [layer(attn.wrap_cache(*arrays)) for arrays in self.caches]
        self.out.fill(0)
        calls[0]()
        for row in sorted({0, self.shape.tokens // 2, self.shape.tokens - 1}):
            expected = looped_back(*self._reference(row), self.shape.ranks, strategy)
            require_accuracy(f"row {row} with {strategy}", self.out[row : row + 1], expected)
        return calls

    def _reference(self, row: int) -> tuple[Any, Any]:
        """One row's float64 output and LSE over this rank's shard of the first cache."""
        s = self.shape
        request, index = divmod(row, s.q_len)
        seen = (s.context * s.ranks - s.q_len + index + 1) // s.ranks  # on the last rank
        pages = cupy.asarray(self.table[request])
        k, v = (
            x[pages].reshape(s.context, s.kv_heads, -1)[:seen].astype(cupy.float64) for x in self.caches[0]
        )
        q = cupy.tile(self.q[row].astype(cupy.float64), (s.ranks, 1)).reshape(s.kv_heads, -1, HEAD_DIM)
        scores = q @ k.transpose(1, 2, 0) * self.spec.scale
        lse = cupy.log(cupy.exp(scores).sum(axis=2, keepdims=True))
        return (cupy.exp(scores - lse) @ v.transpose(1, 0, 2)).reshape(1, s.heads, -1), lse.reshape(
            1, s.heads
        )
