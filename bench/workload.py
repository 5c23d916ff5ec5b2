"""A standard shape's data, and our layer on it."""

from typing import Any

import cupy
import numpy as np

import dcp_cupy as dcp
from bench import tools
from bench.shapes import HEAD_DIM, LATENT_DIM, MLA_SCALE, Shape
from bench.timing import Call, require_accuracy
from bench.wire import looped_back


class Workload:
    def __init__(self, shape: Shape, group: dcp.Group, window: int | None = None) -> None:
        s, self.shape, self.group = shape, shape, group
        self.table = np.random.default_rng(0).permutation(s.pages).reshape(s.requests, -1)
        self.spec: dcp.GQA | dcp.MLA
        if s.mla:
            self.spec = dcp.MLA(s.heads, scale=MLA_SCALE)
            self.caches = [[tools.normal(s.pages, s.page_size, s.qk_dim)] for _ in range(s.layers)]
            self.new = tools.normal(s.tokens, s.qk_dim)
            self.kv = self.new[:, :LATENT_DIM], self.new[:, LATENT_DIM:]
        else:
            self.spec = dcp.GQA(s.heads, s.kv_heads, HEAD_DIM, window=window)
            pages = s.pages, s.page_size, s.kv_heads, HEAD_DIM
            self.caches = [[tools.normal(*pages), tools.normal(*pages)] for _ in range(s.layers)]
            self.new = tools.normal(2, s.tokens, s.kv_heads, HEAD_DIM)
            self.kv = self.new[0], self.new[1]
        self.projected = tools.normal(
            s.tokens, s.heads_per_rank, s.qk_dim, spread=4 / (self.spec.scale * s.qk_dim**0.5)
        )
        self.q = cupy.empty_like(self.projected)
        self.out = cupy.empty((s.tokens, s.heads_per_rank, s.v_dim), self.q.dtype)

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
        attn, kv = self.attention(strategy), self.kv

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
        first = max(0, seen - (getattr(self.spec, "window", None) or 2**40) // s.ranks)
        rows = [
            x[pages].reshape(s.context, s.kv_heads, -1)[first:seen].astype(cupy.float64)
            for x in self.caches[0]
        ]
        k, v = rows[0], rows[-1][..., : s.v_dim]
        q = cupy.tile(self.q[row].astype(cupy.float64), (s.ranks, 1)).reshape(s.kv_heads, -1, s.qk_dim)
        scores = q @ k.transpose(1, 2, 0) * self.spec.scale
        lse = cupy.log(cupy.exp(scores).sum(axis=2, keepdims=True))
        return (cupy.exp(scores - lse) @ v.transpose(1, 0, 2)).reshape(1, s.heads, -1), lse.reshape(
            1, s.heads
        )
