"""What attention asks of a device, in terms that both devices share."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dcp_cupy._arrays import INT32_MAX, Array, DType, round_up
from dcp_cupy._constants import NO_WINDOW
from dcp_cupy._formats import PLAIN, Format
from dcp_cupy._layout import Layout, local_lens


@dataclass(frozen=True)
class Scoring:
    """How a dot product becomes a score, and which keys a query sees."""

    scale: float
    window: int = NO_WINDOW
    softcap: float | None = None
    slopes: tuple[float, ...] | None = None  # ALiBi, for each head of the geometry

    def first_visible(self, position: Array) -> Array:
        return np.maximum(position + 1 - self.window, 0)


@dataclass(frozen=True)
class Geometry:
    """Everything about a kind of layer that is fixed at construction."""

    layout: Layout
    rank: int
    page_size: int
    q_heads: int
    heads_per_kv: int
    qk_dim: int
    v_dim: int
    dtype: DType
    scoring: Scoring
    max_tokens: int
    max_requests: int
    max_context: int
    format: Format = PLAIN
    fp8_queries: bool = False  # whether queries are rounded to e4m3
    max_topk: int = 0  # the most keys that sparse attention may name for a query
    chunk_rows: int = INT32_MAX  # the most query rows that attend at once
    split_bytes: int | None = None  # the most scratch that splitting the keys may take
    first_head: int = 0  # head h reads KV head (first_head + h) // heads_per_kv
    values_in_keys: bool = False  # whether a value is the start of its key
    paged: bool = True  # if not, a step's keys lie one after the other

    @property
    def head_group(self) -> int:
        """The heads fall into groups of this many that read one KV head."""
        return math.gcd(self.q_heads, self.heads_per_kv, self.first_head)

    @cached_property
    def padded_v_dim(self) -> int:
        """The width of a partial result's row in scratch memory: whole vectors of 16 bytes."""
        return round_up(self.v_dim, 16 // self.dtype.itemsize)

    def unpadded(self, out: Array) -> Array:
        return out if self.padded_v_dim == self.v_dim else out[..., : self.v_dim]

    def kv_head(self, head: Array) -> Array:
        return (self.first_head + head) // self.heads_per_kv

    def pages_for(self, length: Array, rank: int) -> Array:
        """The pages that `rank` fills with its share of `length` tokens."""
        return -(-self.layout.local_len(length, rank) // self.page_size)


class Step:
    """One checked batch. Nothing in it is shared with the caller.

    Attributes:
        seq_lens, q_lens: int64 `[requests]`.
        key_counts: without pages, how many keys each request has here, which may be fewer than `seq_lens`.
            A query may then come before them all, at a position below 0.
        row_ends: where each request's rows end in the batch.
        table_starts: where each request's page ids start, or without pages its keys, and where the last end.
        top_page: the highest page id in use, if the host knows it.
        is_exact: if not, the device has yet to subtract rejected tokens from `seq_lens`.
        overwrite: if storing the step's tokens would destroy one that is still seen, the error's text.
    """

    table_starts: Array
    top_page = -1
    is_exact = True
    overwrite = ""

    def __init__(self, seq_lens: Array, q_lens: Array, key_counts: Array = None) -> None:
        self.seq_lens, self.q_lens, self.key_counts = seq_lens, q_lens, key_counts
        if key_counts is not None:
            self.table_starts = np.concatenate([[0], key_counts.cumsum()])
        self.row_ends = q_lens.cumsum()
        self.tokens = int(self.row_ends[-1]) if len(q_lens) else 0
        self.most_queries = largest(q_lens)

    @cached_property
    def first_rows(self) -> Array:
        return self.row_ends - self.q_lens

    def only_rows(self, first: int, count: int) -> "Step":
        """The step of the queries in these rows alone."""
        if first == 0 and count >= self.tokens:
            return self
        before, upto = clip_runs(self.first_rows, self.q_lens, first, count)
        return Step(self.seq_lens - self.q_lens + upto, upto - before, self.key_counts)

    def own_tokens(self, g: Geometry) -> tuple[Array, Array, Array]:
        """The row, the request and the local index of each new token that this rank owns."""
        request = np.arange(len(self.q_lens)).repeat(self.q_lens)
        position = np.arange(self.tokens) + (self.seq_lens - self.row_ends)[request]
        (rows,) = (g.layout.owner(position) == g.rank).nonzero()
        return rows, request[rows], local_lens(g.layout, position[rows], g.rank)

    def context(self, scoring: Scoring) -> tuple[Array, Array]:
        """The first position that any of a request's queries sees, and how many they see."""
        starts = scoring.first_visible(self.seq_lens - self.q_lens)
        return starts, (self.seq_lens - starts) * (self.q_lens > 0)

    def visible_keys(self, g: Geometry, request: Array, position: Array) -> tuple[Array, Array]:
        """The local keys [begin, end) that a query of this request at this position sees."""
        bounds = np.array([g.scoring.first_visible(position), np.maximum(position + 1, 0)])
        if not g.paged:
            return tuple(np.minimum(bounds, self.key_counts[request]))
        return tuple(local_lens(g.layout, bounds, g.rank))


def largest(values: Array) -> int:
    """0 for none. Several times quicker than `max` on a short vector."""
    return int(values[values.argmax()]) if len(values) else 0


def clip_runs(starts: Array, counts: Array, first: int, count: int) -> Array:
    """How much of each run lies before row `first`, and before row `first + count`."""
    return np.clip(np.array([first - starts, first + count - starts]), 0, counts)


def starts_of(counts: Array) -> Array:
    """Where runs of these lengths start, laid end to end along the last axis."""
    return counts.cumsum(axis=-1) - counts


def ragged(counts: Array) -> tuple[Array, Array]:
    """For runs of these lengths laid end to end: each item's run, and its index within the run."""
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) - starts_of(counts).repeat(counts)
