"""One rank's share of a layer: the standard shapes, and others that show whether the speed is general."""

from typing import NamedTuple

from dcp_cupy._arrays import ceil_div
from dcp_cupy._constants import LATENT_DIM, ROPE_DIM
from dcp_cupy._formats import find_format

MLA_SCALE = 192**-0.5


class Shape(NamedTuple):
    ranks: int
    requests: int
    q_len: int
    heads_per_rank: int
    kv_heads: int
    context: int  # tokens of each request on this rank
    page_size: int = 16
    mla: bool = False
    head_dim: int = 128
    dtype: str = "bfloat16"
    kv_format: str | None = None
    interleave: int = 1
    first_context: int = 0  # if the first request differs from the rest
    q_format: str | None = None
    softcap: float | None = None
    alibi: bool = False
    window: int | None = None
    sinks: bool = False
    bias: int = 0  # distances in a relative bias, which each query has for each head
    parents: tuple[int, ...] | None = None  # of each request's queries, if they are a tree
    rope_dim: int = ROPE_DIM
    shared: int = 0  # tokens on this rank, in whole pages, that every request starts with
    topk: int = 0  # keys for each query, of which every rank holds an equal share
    padding: int = 0  # rows
    workspace_bytes: int | None = None
    arch: int | None = None  # an older GPU, whose code is run

    @property
    def contexts(self) -> list[int]:
        return [self.first_context or self.context] + [self.context] * (self.requests - 1)

    @property
    def page_counts(self) -> list[int]:
        return [ceil_div(context, self.page_size) for context in self.contexts]

    @property
    def qk_dim(self) -> int:
        return LATENT_DIM + self.rope_dim if self.mla else self.head_dim

    @property
    def v_dim(self) -> int:
        return LATENT_DIM if self.mla else self.head_dim

    @property
    def tokens(self) -> int:
        return self.requests * self.q_len

    @property
    def heads(self) -> int:
        return self.ranks * self.heads_per_rank

    @property
    def pages(self) -> int:
        return sum(self.page_counts) - (self.requests - 1) * (self.shared // self.page_size)

    @property
    def local_window(self) -> int | None:
        return self.window and ceil_div(self.window, self.ranks)

    @property
    def keys_in_view(self) -> int:
        return sum(min(context, self.local_window or context) for context in self.contexts)

    @property
    def token_bytes(self) -> int:
        row_bytes = find_format("MLA", self.kv_format).row_bytes or self.qk_dim * (1 if self.kv_format else 2)
        return self.kv_heads * row_bytes * (1 if self.mla else 2)

    @property
    def kv_bytes(self) -> int:
        """Those that a layer has to read."""
        keys = self.tokens * self.topk // self.ranks or self.keys_in_view - (self.requests - 1) * self.shared
        return keys * self.token_bytes

    @property
    def flops(self) -> float:
        keys_seen = self.keys_in_view / self.requests - (self.q_len - 1) / (2 * self.ranks)
        keys_seen = self.topk / self.ranks or keys_seen
        return 2 * (self.qk_dim + self.v_dim) * self.tokens * self.heads * keys_seen

    def floor_us(self, bandwidth: float, flop_rate: float) -> float:
        return max(self.kv_bytes / bandwidth, self.flops / flop_rate)

    @property
    def layers(self) -> int:
        """How many caches, or sets of indices, take turns, so that they read several times L2's size."""
        return min(128, ceil_div(300_000_000, self.kv_bytes))

    @property
    def caches(self) -> int:
        """As many as layers, within about 2 GiB. Sparse layers differ in their indices instead."""
        cache_bytes = self.pages * self.page_size * self.token_bytes
        return 1 if self.topk else min(self.layers, ceil_div(2**31, cache_bytes))


def mla(ranks: int, requests: int, q_len: int, heads_per_rank: int, context: int) -> Shape:
    return Shape(ranks, requests, q_len, heads_per_rank, 1, context, page_size=64, mla=True)


SHAPES = {
    "mla-short": mla(8, 1, 1, 16, 4096),
    "mla-1m": mla(8, 1, 1, 16, 131072),
    "mla-batch": mla(8, 16, 1, 16, 16384),
    "mla-wide": mla(8, 64, 1, 16, 4096),
    "mla-mtp": mla(8, 16, 2, 16, 16384),
    "mla-24h": mla(4, 16, 1, 6, 16384),
    "gqa-short": Shape(2, 1, 1, 8, 1, 4096),
    "gqa-1m": Shape(8, 1, 1, 8, 8, 131072),
    "gqa-long": Shape(2, 1, 1, 8, 1, 131072),
    "gqa-batch": Shape(2, 16, 1, 8, 1, 16384),
    "gqa-wide": Shape(4, 64, 1, 8, 4, 4096),
    "gqa-spec": Shape(2, 16, 4, 8, 1, 16384),
    "gqa-prefill": Shape(2, 1, 4096, 8, 1, 32768),
}

_MLA, _GQA, _PREFILL = (SHAPES[name] for name in ("mla-batch", "gqa-batch", "gqa-prefill"))
OTHER_SHAPES = {
    "mla-odd": _MLA._replace(requests=11, context=10007),
    "mla-ragged": _MLA._replace(requests=64, context=150, first_context=500_000 // 8),
    "mla-fp16": _MLA._replace(dtype="float16"),
    "mla-page16": _MLA._replace(page_size=16),
    "mla-page128": _MLA._replace(page_size=128),
    "mla-inter16": _MLA._replace(interleave=16),
    "mla-many": _MLA._replace(requests=256, context=512),
    "gqa-odd": _GQA._replace(requests=13, context=11003, heads_per_rank=12, kv_heads=2),
    "gqa-ragged": _GQA._replace(requests=64, context=600, first_context=500_000 // 2),
    "gqa-fp16": _GQA._replace(dtype="float16"),
    "gqa-d64": _GQA._replace(head_dim=64),
    "gqa-d256": _GQA._replace(head_dim=256),
    "gqa-page64": _GQA._replace(page_size=64),
    "gqa-page128": _GQA._replace(page_size=128),
    "gqa-inter16": _GQA._replace(interleave=16),
    "gqa-many": Shape(8, 256, 1, 8, 8, 256),
    "gqa-window": Shape(8, 128, 1, 8, 8, 512, head_dim=64, window=128, sinks=True),
    "prefill-odd": _PREFILL._replace(requests=3, q_len=1000, context=11003),
    "prefill-d64": _PREFILL._replace(head_dim=64),
    "prefill-d256": _PREFILL._replace(head_dim=256),
}
