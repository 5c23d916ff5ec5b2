"""What attention asks of a device, in terms that both devices share."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dcp_cupy._arrays import Array, DType
from dcp_cupy._layout import Layout


@dataclass(frozen=True)
class Geometry:
    """Everything about a kind of layer that is fixed at construction."""

    layout: Layout
    rank: int
    page_size: int
    q_heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    dtype: DType
    scale: float
    max_tokens: int
    max_requests: int
    max_context: int

    def pages_for(self, length: Array, rank: int) -> Array:
        """The pages that `rank` fills with its share of `length` tokens."""
        return -(-self.layout.local_len(length, rank) // self.page_size)


@dataclass(frozen=True)
class Step:
    """One checked batch. Nothing in it is shared with the caller."""

    seq_lens: Array  # int64 [requests]
    q_lens: Array
    table: Array  # int32 [requests, width]; entries that the step does not use may hold anything
    slots: Array  # int32 [tokens, 2]: each new token's page (-1 if another rank owns it) and slot
    top_page: int  # the highest page id in use, or -1

    @property
    def tokens(self) -> int:
        return len(self.slots)

    @cached_property
    def first_rows(self) -> Array:
        """Each request's first row in the batch."""
        return np.cumsum(self.q_lens) - self.q_lens


def ragged(counts: Array) -> tuple[Array, Array]:
    """For runs of these lengths laid end to end: each item's run, and its index within the run."""
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) - (np.cumsum(counts) - counts)[runs]
