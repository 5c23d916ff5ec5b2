"""A standard shape's data, and our layer on it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import ml_dtypes
import numpy as np

import dcp_cupy as dcp
from bench import tools
from bench.shapes import MLA_SCALE, Shape
from bench.timing import FP8_LIMIT, LIMIT, Call, drain, empty_l2, require_accuracy
from bench.wire import free_wire_group, looped_back
from dcp_cupy._constants import LATENT_DIM

State = tuple[Any, Any]  # an output and its LSE


class Workload:
    is_cold = False  # whether a layer starts with nothing of its own in L2

    def __init__(self, shape: Shape, group: dcp.Group) -> None:
        s, self.shape, self.group = shape, shape, group
        used = np.arange(max(s.page_counts)) < np.array(s.page_counts)[:, None]
        used[1:, : (shared := s.shared // s.page_size)] = False
        self.table = np.zeros(used.shape, np.int32)
        self.table[used] = np.random.default_rng(0).permutation(s.pages)
        self.table[:, :shared] = self.table[0, :shared]
        normal = functools.partial(tools.normal, dtype=s.dtype)
        rows = s.tokens + s.padding
        common = dict[str, Any](dtype=s.dtype, kv_format=s.kv_format, window=s.window)
        self.spec: dcp.GQA | dcp.MLA
        if s.mla:
            self.spec = dcp.MLA(s.heads, scale=MLA_SCALE, rope_dim=s.rope_dim, q_format=s.q_format, **common)
            shapes: list[tuple[int, ...]] = [(s.pages, s.page_size, s.qk_dim)]
            self.new = normal(rows, s.qk_dim)
            self.kv = self.new[:, :LATENT_DIM], self.new[:, LATENT_DIM:]
        else:
            slopes = 0.5 ** np.arange(1, s.heads + 1) if s.alibi else None
            common |= {"softcap": s.softcap, "alibi_slopes": slopes}
            self.spec = dcp.GQA(s.heads, s.kv_heads, s.head_dim, **common)
            shapes = [(s.pages, s.page_size, s.kv_heads, s.head_dim)] * 2
            self.new = normal(2, rows, s.kv_heads, s.head_dim)
            self.kv = self.new[0], self.new[1]
        self.caches = [[normal(*shape) for shape in shapes] for _ in range(s.caches)]
        self.projected = normal(
            rows, s.heads_per_rank, s.qk_dim, spread=4 / (self.spec.scale * s.qk_dim**0.5)
        )
        self.q = cupy.empty_like(self.projected)
        self.out = cupy.empty((rows, s.heads_per_rank, s.v_dim), self.q.dtype)
        if s.kv_format:
            alone = self._alone(s.pages * s.page_size)
            self.caches = [self._quantised(alone, arrays) for arrays in self.caches]
        self.bias = normal(rows, s.heads, s.bias, spread=4) if s.bias else None
        self.sinks = tools.normal(s.heads_per_rank, spread=8, dtype=cupy.float32) if s.sinks else None
        self.indices: list[Any] = list(cupy.asarray(self._positions())) if s.topk else [None]

    def _positions(self) -> Any:
        """For each layer and query, random positions from all over the context."""
        s, own = self.shape, self.shape.topk // self.shape.ranks
        stride = (s.context - s.q_len) // own
        keys = np.arange(own) * stride + np.random.default_rng(0).integers(
            0, stride, (s.layers, s.tokens, own)
        )
        return (
            (keys[..., None] * s.ranks + np.arange(s.ranks)).reshape(s.layers, s.tokens, -1).astype(np.int32)
        )

    def _alone(self, rows: int) -> dcp.Attention:
        """A layer that sees this rank's pages as a whole cache."""
        slots = self.shape.pages * self.shape.page_size
        return dcp.Attention(
            self.spec, free_wire_group(1), max_tokens=rows, max_requests=1, max_context=slots,
            page_size=self.shape.page_size, workspace_bytes=2**28,
        )  # fmt: skip

    def _quantised(self, attn: dcp.Attention, arrays: Sequence[Any]) -> list[Any]:
        tokens = [array.reshape(-1, *array.shape[2:]) for array in arrays]
        cache = attn.new_cache(self.shape.pages)
        attn.plan([len(tokens[0])], [len(tokens[0])], [np.arange(self.shape.pages)])
        attn.store(
            (tokens[0][:, :LATENT_DIM], tokens[0][:, LATENT_DIM:]) if self.shape.mla else tokens, cache
        )
        drain()
        return list(cache.arrays)

    def tokens(self, request: int) -> Sequence[Any]:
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
        if self.is_cold:
            empty_l2()
        tools.copy(self.projected, self.q)

    def attention(self, strategy: str) -> dcp.Attention:
        s = self.shape
        attn = dcp.Attention(
            self.spec, self.group, max_tokens=len(self.q), max_requests=s.requests + s.padding,
            max_context=max(s.contexts) * s.ranks, page_size=s.page_size, interleave=s.interleave,
            strategy=strategy, max_topk=s.topk, workspace_bytes=s.workspace_bytes,
        )  # fmt: skip
        attn.plan(*self.lengths(), self.table, parents=s.parents and s.parents * s.requests)
        return attn

    def lengths(self) -> tuple[Any, Any]:
        return np.array(self.shape.contexts) * self.shape.ranks, np.full(
            self.shape.requests, self.shape.q_len
        )

    def layers(self, strategy: str) -> list[Call]:
        """One layer's call on each cache, or with each set of indices. The first has been checked."""
        attn = self.attention(strategy)
        run = functools.partial(attn.run, self.q, self.kv, sinks=self.sinks, rel_bias=self.bias, out=self.out)
        inputs = itertools.product([attn.wrap_cache(*arrays) for arrays in self.caches], self.indices)
        runs = [functools.partial(run, cache, indices=indices) for cache, indices in inputs]
        return self.checked(runs, strategy, self.reference)

    def checked(self, runs: Sequence[Call], strategy: str, reference: Callable[[int], State]) -> list[Call]:
        """Makes layers of calls that read `q` and fill `out`, and checks some rows of the first."""

        def layer(run: Call) -> None:
            self.write_q()
            run()

        calls: list[Call] = [functools.partial(layer, run) for run in runs]
        self.out.fill(0)
        calls[0]()
        limit = FP8_LIMIT if self.shape.q_format else LIMIT
        for row in sorted({0, self.shape.tokens // 2, self.shape.tokens - 1}):
            expected = looped_back(*reference(row), self.shape.ranks, strategy, self.sinks)
            require_accuracy(f"row {row} with {strategy}", self.out[row : row + 1], expected, limit)
        return calls

    def _seen(self, row: int) -> tuple[Any, Any]:
        """The local indices of the keys that a row sees, and how far each lies behind it."""
        s, layout = self.shape, dcp.Layout(self.shape.ranks, self.shape.interleave)
        request, node = divmod(row, s.q_len)
        nodes = [node]
        while (node := s.parents[node] if s.parents else node - 1) >= 0:
            nodes.append(node)
        context = s.contexts[request] * s.ranks - s.q_len
        positions = np.concatenate([context + np.array(nodes), np.arange(context)[::-1]])[: s.window]
        is_seen = layout.owner(positions) == s.ranks - 1
        if s.topk:
            is_seen &= np.isin(positions, self.indices[0][row].get())
        return cupy.asarray(layout.local_index(positions[is_seen])), cupy.asarray(np.flatnonzero(is_seen))

    def reference(self, row: int) -> State:
        """One row's float64 output and LSE over this rank's shard of the first cache."""
        s, request, (keys, distances) = self.shape, row // self.shape.q_len, self._seen(row)
        rows = [x[keys].astype(cupy.float64) for x in self.tokens(request)]
        k, v, q = rows[0], rows[-1][..., : s.v_dim], self.q[row].get()
        q = q.astype(ml_dtypes.float8_e4m3fn) if s.q_format else q
        q = cupy.asarray(np.tile(q.astype(np.float64), (s.ranks, 1))).reshape(s.kv_heads, -1, s.qk_dim)
        scores = q @ k.transpose(1, 2, 0) * self.spec.scale
        if s.softcap:
            scores = s.softcap * cupy.tanh(scores / s.softcap)
        if slopes := getattr(self.spec, "alibi_slopes", None):
            scores -= cupy.asarray(slopes).reshape(s.kv_heads, -1, 1) * distances
        if self.bias is not None:
            bias = self.bias[row].astype(cupy.float64).reshape(s.kv_heads, -1, s.bias)
            scores += bias[..., distances.clip(0, s.bias - 1)] * (distances < s.bias)
        lse = cupy.log(cupy.exp(scores).sum(axis=2, keepdims=True))
        out = cupy.exp(scores - lse) @ v.transpose(1, 0, 2)
        return out.reshape(1, s.heads, -1), lse.reshape(1, s.heads)
