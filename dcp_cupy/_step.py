"""What attention asks of a device, in terms that both devices share."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dcp_cupy._arrays import INT32_MAX, Array, DType, largest, round_up
from dcp_cupy._constants import NO_WINDOW
from dcp_cupy._formats import PLAIN, Format
from dcp_cupy._layout import Layout, local_lens
from dcp_cupy._masks import MaskRule, Masks, resolve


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
    rel_bias: bool = False  # whether a call has one; like the next, it picks a variant of the same kernel
    head_scales: bool = False  # whether a cache has scales for each KV head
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
        store_lens, store_ends, stores: as `q_lens`, `row_ends` and `tokens`, for the tokens that are stored.
        rule: the mask that `plan` was given, if any.
        masks: the same worked out, if that has been needed. Without either, the step is causal.
        table_starts: where each request's page ids start, or without pages its keys, and where the last end.
        top_page: the highest page id in use, if the host knows it.
        rejected: what the host has subtracted from `seq_lens`, if anything.
        is_exact: if not, only the device knows the rejected tokens or the masks.
        overwrite: if storing the step's tokens would destroy one that is still seen, the error's text.
    """

    table_starts: Array
    top_page = -1
    is_exact = True
    overwrite = ""
    rule: MaskRule | None = None
    rejected: Array = None

    def __init__(
        self, seq_lens: Array, q_lens: Array, key_counts: Array = None, masks: Masks | None = None
    ) -> None:
        self.seq_lens, self.q_lens, self.key_counts, self.masks = seq_lens, q_lens, key_counts, masks
        if key_counts is not None:
            self.table_starts = np.concatenate([[0], key_counts.cumsum()])
        self.row_ends = np.add.accumulate(q_lens)
        self.tokens = self.row_ends.item(-1) if len(q_lens) else 0
        self.most_queries = largest(q_lens)
        self.store_lens, self.store_ends, self.stores = q_lens, self.row_ends, self.tokens

    def set_store_lens(self, store_lens: Array) -> None:
        self.store_lens, self.store_ends, self.stores = store_lens, store_lens.cumsum(), int(store_lens.sum())

    @property
    def has_store_lens(self) -> bool:
        return self.store_lens is not self.q_lens

    @property
    def has_ranges(self) -> bool:
        """Whether the host knows of a `key_range`, under which a query may see any positions or none."""
        return self.is_exact and self.rule is not None and self.rule.end is not None

    @cached_property
    def first_rows(self) -> Array:
        return self.row_ends - self.q_lens

    @cached_property
    def requests(self) -> Array:
        """Each row's."""
        return np.arange(len(self.q_lens)).repeat(self.q_lens)

    def positions(self) -> Array:
        return np.arange(self.tokens) + (self.seq_lens - self.row_ends)[self.requests]

    def all_masks(self, scoring: Scoring) -> Masks:
        """Those of an exact step, even if it is causal."""
        if self.masks is not None:
            return self.masks
        index, length = ragged(self.q_lens)[1], self.seq_lens[self.requests]
        masks = resolve(self.rule or MaskRule(), self.positions(), index, length, scoring.window)
        if self.rule:
            self.masks = masks
        return masks

    def masks_in(self, scoring: Scoring, rows: slice) -> Masks | None:
        """None if they are causal."""
        return self.all_masks(scoring).rows(rows) if self.rule or self.masks else None

    def only_rows(self, first: int, count: int) -> "Step":
        """The step of the queries in these rows alone. Any `rule` must have been worked out."""
        if first == 0 and count >= self.tokens:
            return self
        before, upto = clip_runs(self.first_rows, self.q_lens, first, count)
        masks = self.masks and self.masks.rows(slice(first, first + count))
        return Step(self.seq_lens - self.q_lens + upto, upto - before, self.key_counts, masks)

    def own_tokens(self, g: Geometry, keys: Array) -> tuple[Array, Array]:
        """The request and the local index of each new token on this rank, whose local lengths are `keys`."""
        counts = keys - local_lens(g.layout, self.seq_lens - self.store_lens, g.rank)
        (request,) = counts.nonzero()
        if largest(counts) <= 1:  # as in every decode step
            return request, keys[request] - 1
        request = request.repeat(counts[request])
        return request, (keys - counts.cumsum())[request] + np.arange(len(request))

    def context(self, scoring: Scoring) -> tuple[Array, Array]:
        """The first position that any of a request's queries sees, and how many lie up to the last."""
        if not self.has_ranges:
            starts = scoring.first_visible(self.seq_lens - self.q_lens)
            return starts, (self.seq_lens - starts) * (self.q_lens > 0)
        _, begin, end, _ = self.all_masks(scoring)
        starts, ends, sees = self.seq_lens.copy(), np.zeros_like(self.seq_lens), begin < end
        np.minimum.at(starts, self.requests[sees], begin[sees])
        np.maximum.at(ends, self.requests[sees], end[sees])
        return starts, np.maximum(ends - starts, 0)

    def keys_before(self, g: Geometry, request: Array, position: Array) -> Array:
        """How many keys this rank has of a request's positions before `position`."""
        position = np.maximum(position, 0)
        return (
            local_lens(g.layout, position, g.rank)
            if g.paged
            else np.minimum(position, self.key_counts[request])
        )


def clip_runs(starts: Array, counts: Array, first: int, count: int) -> Array:
    """How much of each run lies before row `first`, and before row `first + count`."""
    return np.clip(np.array([first - starts, first + count - starts]), 0, counts)


def starts_of(counts: Array) -> Array:
    """Where runs of these lengths start, laid end to end along the last axis."""
    return np.add.accumulate(counts, -1) - counts


def ragged(counts: Array) -> tuple[Array, Array]:
    """For runs of these lengths laid end to end: each item's run, and its index within the run."""
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) - starts_of(counts).repeat(counts)
