"""A layer for `check` or `bench` to run, and random inputs for it."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

import dcp_cupy as dcp
from dcp_cupy._arrays import Array
from dcp_cupy._attention.spec import Spec


@dataclass(frozen=True)
class Workload:
    """Its arrays are NumPy's."""

    spec: Spec
    ranks: int
    page_size: int
    topk: int  # the keys that a query picks, or 0 if it sees all
    rel_bias: int  # how many distances it has, or 0 for none
    head_scales: bool

    @classmethod
    def of(cls, args: argparse.Namespace, spec: Spec, ranks: int, topk: int) -> "Workload":
        """`topk` applies if the flags make the layer sparse."""
        return cls(spec, ranks, args.page_size, topk * args.sparse, args.rel_bias, args.head_scales)

    def __post_init__(self) -> None:
        if (heads := self.spec.q_heads) % self.ranks:
            raise ValueError(f"--q-heads must be a multiple of the {self.ranks} ranks, got {heads}")

    @property
    def heads_per_rank(self) -> int:
        return self.spec.q_heads // self.ranks

    @property
    def fp8_queries(self) -> bool:
        return getattr(self.spec, "q_format", None) is not None

    def as_json(self) -> dict[str, Any]:
        more = {"dtype": self.spec.dtype.name, "page_size": self.page_size, "topk": self.topk or None}
        more |= {"rel_bias": self.rel_bias or None, "head_scales": self.head_scales or None}
        return {"kind": type(self.spec).__name__} | vars(self.spec) | more

    def attention(self, group: dcp.Group, **options: Any) -> dcp.Attention:
        return dcp.Attention(self.spec, group, page_size=self.page_size, max_topk=self.topk, **options)

    def new_cache(self, attn: dcp.Attention, num_pages: int) -> dcp.Cache:
        """Any scales are powers of two, so that the data type holds the cache's values exactly."""
        if not (self.head_scales and isinstance(self.spec, dcp.GQA)):
            return attn.new_cache(num_pages)
        heads = np.arange(self.spec.kv_heads)
        return attn.new_cache(num_pages, k_scale=0.5 ** (1 + heads % 4), v_scale=0.5 ** (3 - heads % 3))

    def queries(self, rng: np.random.Generator, tokens: int, heads: int, spread: float = 1) -> Array:
        """If the layer rounds them to fp8, that leaves them as they are."""
        q = spread * rng.standard_normal((tokens, heads, self.spec._geometry()["qk_dim"]))
        return (q.astype(ml_dtypes.float8_e4m3fn) if self.fp8_queries else q).astype(self.spec.dtype)

    def tokens(self, rng: np.random.Generator, count: int) -> list[Array]:
        """The two parts that `run` takes as `kv`."""
        shapes = self.spec._token_shapes().values()
        return [rng.standard_normal((count, *shape)).astype(self.spec.dtype) for shape in shapes]

    def indices(self, rng: np.random.Generator, positions: Sequence[int]) -> Array:
        """For queries at these positions. It has no columns if the layer is not sparse."""
        picks = np.full((len(positions), self.topk), -1, np.int32)
        for row, position in zip(picks, positions, strict=True):
            count = min(self.topk, position + 1)
            row[:count] = rng.choice(position + 1, count, replace=False)
        return picks

    def bias(self, rng: np.random.Generator, tokens: int, heads: int, spread: float = 1) -> Array:
        """It has no columns if the layer has no relative bias."""
        return (spread * rng.standard_normal((tokens, heads, self.rel_bias))).astype(self.spec.dtype)

    def call_options(self, indices: Array, bias: Array) -> dict[str, Array]:
        """Those of the two that the layer has, under the names that `run` and the reference give them."""
        return ({"indices": indices} if self.topk else {}) | ({"rel_bias": bias} if self.rel_bias else {})

    def stored(self, kv: Sequence[Array]) -> tuple[Sequence[Array], Sequence[Array]]:
        """A cache's arrays with these tokens as its one page, and the tokens as they are read back."""

        def body(group: dcp.Group) -> tuple[Sequence[Array], Sequence[Array]]:
            n = len(kv[0])
            attn = dcp.Attention(self.spec, group, max_tokens=n, max_requests=1, max_context=n, page_size=n)
            attn.plan([n], [n], [[0]])
            attn.store(kv, cache := self.new_cache(attn, 1))
            return cache.arrays, attn.gather(cache)

        return dcp.run_local(1, body, device="cpu")[0]
