"""A standard shape's data, and our layer on it."""

import functools
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

import dcp_cupy as dcp
from bench import tools
from bench.shapes import MLA_SCALE, Shape
from bench.timing import Call, drain, require_accuracy
from bench.wire import free_wire_group, looped_back
from dcp_cupy._constants import LATENT_DIM


class Workload:
    def __init__(self, shape: Shape, group: dcp.Group, window: int | None = None) -> None:
        s, self.shape, self.group = shape, shape, group
        used = np.arange(max(s.page_counts)) < np.array(s.page_counts)[:, None]
        self.table = np.zeros(used.shape, np.int32)
        self.table[used] = np.random.default_rng(0).permutation(s.pages)
        normal = functools.partial(tools.normal, dtype=s.dtype)
        self.spec: dcp.GQA | dcp.MLA
        if s.mla:
            self.spec = dcp.MLA(s.heads, scale=MLA_SCALE, dtype=s.dtype, kv_format=s.kv_format)
            self.caches = [[normal(s.pages, s.page_size, s.qk_dim)] for _ in range(s.layers)]
            self.new = normal(s.tokens, s.qk_dim)
            self.kv = self.new[:, :LATENT_DIM], self.new[:, LATENT_DIM:]
        else:
            self.spec = dcp.GQA(
                s.heads, s.kv_heads, s.head_dim, dtype=s.dtype, window=window, kv_format=s.kv_format
            )
            pages = s.pages, s.page_size, s.kv_heads, s.head_dim
            self.caches = [[normal(*pages), normal(*pages)] for _ in range(s.layers)]
            self.new = normal(2, s.tokens, s.kv_heads, s.head_dim)
            self.kv = self.new[0], self.new[1]
        self.projected = normal(
            s.tokens, s.heads_per_rank, s.qk_dim, spread=4 / (self.spec.scale * s.qk_dim**0.5)
        )
        self.q = cupy.empty_like(self.projected)
        self.out = cupy.empty((s.tokens, s.heads_per_rank, s.v_dim), self.q.dtype)
        if s.kv_format:
            self.caches = [self._quantised(arrays) for arrays in self.caches]

    def _alone(self, rows: int) -> dcp.Attention:
        """A layer that sees this rank's pages as a whole cache."""
        slots = self.shape.pages * self.shape.page_size
        return dcp.Attention(
            self.spec, free_wire_group(1), max_tokens=rows, max_requests=1, max_context=slots,
            page_size=self.shape.page_size, workspace_bytes=2**28,
        )  # fmt: skip

    def _quantised(self, arrays: Sequence[Any]) -> list[Any]:
        tokens = [array.reshape(-1, *array.shape[2:]) for array in arrays]
        attn = self._alone(len(tokens[0]))
        cache = attn.new_cache(self.shape.pages)
        attn.plan([len(tokens[0])], [len(tokens[0])], [np.arange(self.shape.pages)])
        attn.store(
            (tokens[0][:, :LATENT_DIM], tokens[0][:, LATENT_DIM:]) if self.shape.mla else tokens, cache
        )
        drain()
        return list(cache.arrays)

    def _tokens(self, request: int) -> Sequence[Any]:
        """A request's keys and values in the first cache, as [tokens, KV heads, width]."""
        s = self.shape
        if not s.kv_format:
            pages = cupy.asarray(self.table[request])
            return [x[pages].reshape(-1, s.kv_heads, s.qk_dim) for x in self.caches[0]]
        attn = self._alone(1)
        attn.plan([s.contexts[request]], [0], self.table[request : request + 1])
        parts = attn.gather(attn.wrap_cache(*self.caches[0]))
        drain()
        return [cupy.concatenate(parts, axis=1)[:, None]] if s.mla else parts

    def write_q(self) -> None:
        """An ordinary kernel before each layer, as in a model, so that layers cannot overlap."""
        tools.copy(self.projected, self.q)

    def attention(self, strategy: str) -> dcp.Attention:
        s = self.shape
        lengths = [context * s.ranks for context in s.contexts]
        attn = dcp.Attention(
            self.spec, self.group, max_tokens=s.tokens, max_requests=s.requests, max_context=max(lengths),
            page_size=s.page_size, interleave=s.interleave, strategy=strategy,
        )  # fmt: skip
        attn.plan(lengths, [s.q_len] * s.requests, self.table)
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
        length = s.contexts[request] * s.ranks - s.q_len + index + 1
        seen = dcp.Layout(s.ranks, s.interleave).local_len(length, s.ranks - 1)
        first = max(0, seen - (getattr(self.spec, "window", None) or 2**40) // s.ranks)
        rows = [x[first:seen].astype(cupy.float64) for x in self._tokens(request)]
        k, v = rows[0], rows[-1][..., : s.v_dim]
        q = cupy.tile(self.q[row].astype(cupy.float64), (s.ranks, 1)).reshape(s.kv_heads, -1, s.qk_dim)
        scores = q @ k.transpose(1, 2, 0) * self.spec.scale
        lse = cupy.log(cupy.exp(scores).sum(axis=2, keepdims=True))
        return (cupy.exp(scores - lse) @ v.transpose(1, 0, 2)).reshape(1, s.heads, -1), lse.reshape(
            1, s.heads
        )
