"""The standard shapes: one rank's share of a layer."""

from typing import NamedTuple

HEAD_DIM = 128
LATENT_DIM, ROPE_DIM = 512, 64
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

    @property
    def qk_dim(self) -> int:
        return LATENT_DIM + ROPE_DIM if self.mla else HEAD_DIM

    @property
    def v_dim(self) -> int:
        return LATENT_DIM if self.mla else HEAD_DIM

    @property
    def tokens(self) -> int:
        return self.requests * self.q_len

    @property
    def heads(self) -> int:
        return self.ranks * self.heads_per_rank

    @property
    def pages(self) -> int:
        return self.requests * self.context // self.page_size

    @property
    def kv_bytes(self) -> int:
        return self.requests * self.context * self.kv_heads * 2 * (self.qk_dim if self.mla else 2 * HEAD_DIM)

    @property
    def flops(self) -> float:
        keys_seen = self.context - (self.q_len - 1) / (2 * self.ranks)
        return 2 * (self.qk_dim + self.v_dim) * self.tokens * self.heads * keys_seen

    @property
    def layers(self) -> int:
        """How many caches take turns, so that together they are several times the size of L2."""
        return min(128, -(-300_000_000 // self.kv_bytes))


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
