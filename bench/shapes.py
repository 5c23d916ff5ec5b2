"""The standard shapes: one rank's share of a layer."""

from typing import NamedTuple

HEAD_DIM = 128


class Shape(NamedTuple):
    ranks: int
    requests: int
    q_len: int
    heads_per_rank: int
    kv_heads: int
    context: int  # tokens of each request on this rank
    page_size: int = 16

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
        return self.requests * self.context * self.kv_heads * 4 * HEAD_DIM

    @property
    def flops(self) -> float:
        keys_seen = self.context - (self.q_len - 1) / (2 * self.ranks)
        return 4 * HEAD_DIM * self.tokens * self.heads * keys_seen

    @property
    def layers(self) -> int:
        """How many caches take turns, so that together they are several times the size of L2."""
        return min(128, -(-300_000_000 // self.kv_bytes))


SHAPES = {
    "gqa-short": Shape(2, 1, 1, 8, 1, 4096),
    "gqa-1m": Shape(8, 1, 1, 8, 8, 131072),
    "gqa-long": Shape(2, 1, 1, 8, 1, 131072),
    "gqa-batch": Shape(2, 16, 1, 8, 1, 16384),
    "gqa-wide": Shape(4, 64, 1, 8, 4, 4096),
    "gqa-spec": Shape(2, 16, 4, 8, 1, 16384),
    "gqa-prefill": Shape(2, 1, 4096, 8, 1, 32768),
}
