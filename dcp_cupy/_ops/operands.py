"""What the layers hand to a device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dcp_cupy._arrays import Array, ceil_div
from dcp_cupy._constants import TOPK_TILE
from dcp_cupy._error_state import ErrorState
from dcp_cupy._formats import Scales
from dcp_cupy._layout import Layout
from dcp_cupy._messages import SymmetricBuffer

LOG2_E = 1.4426950408889634
Warn = Callable[[str], None]


class Partials(NamedTuple):
    """This rank's attention results for all heads, before the ranks are merged.

    A caller's come with an LSE. Our own keep the softmax's statistics, its peak and its sum, apart: with
    large scores, peak + log(sum) would round the sum away. A sum of 0 means empty, and NaN means NaN.
    """

    out: Array  # [T, H, D]
    log2_base: float  # of the LSE or the peak
    lse: Array = None  # [T, H]
    local_lens: Array = None  # int32 [T], with an LSE
    stats: Array = None  # dense float32 [T, H, 2]
    splits: Any = None  # the KV splits after the first, in the device's own form
    are_sent: bool = False  # whether rows with only one split have their output in the `Outbox` instead


class Cut(NamedTuple):
    """The part of the partial results that one exchange moves."""

    first_token: int
    tokens: int
    heads: int  # per message
    messages: int  # W, or 1 if every rank gets all heads


class Outbox(NamedTuple):
    """The messages of the merge that follows attention, in which that may put the rows that it finishes."""

    cut: Cut
    buffer: SymmetricBuffer


class Result(NamedTuple):
    """Where merged results go."""

    out: Array  # [T, heads, D]
    lse: Array = None  # [T, heads]
    sinks: Array = None  # float32 [heads]; they join the softmax as it is written
    stats: Array = None  # as in `Partials`, for a result that is to be merged again

    def rows(self, rows: slice) -> "Result":
        lse, stats = (None if each is None else each[rows] for each in (self.lse, self.stats))
        return Result(self.out[rows], lse, self.sinks, stats)


class Pages(NamedTuple):
    """A cache, as views of [pages, page size, KV heads, width].

    If a format keeps MLA's whole rows in `k`, then `v` is any scales that lie apart from them.
    """

    k: Array
    v: Array
    parts: Sequence[Array]  # the two that a token is stored as, which need not be its key and its value
    scales: Scales

    def for_queries(self, q_scale: float) -> "Pages":
        """Attention sees the queries' scale as part of the keys'."""
        k_scale: Any = self.scales[0]  # one number, since such queries are MLA's
        return self._replace(scales=(k_scale * q_scale, self.scales[1]))


class Queries(NamedTuple):
    parts: Sequence[Array]  # one or two of [T, heads, width], to be joined on the last axis
    scale: float | None = None  # if they are to be e4m3 of q / scale; parts of uint8 already are

    def rows(self, rows: slice) -> "Queries":
        return Queries([part[rows] for part in self.parts], self.scale)


class Rows(NamedTuple):
    """Where a chunk of rows lies in its batch."""

    first: int
    batch: int  # all rows, padding included
    per_chunk: int = 0  # if it is not the `chunk_rows` of the attender's own geometry


class Gathered(NamedTuple):
    """Where the keys of sparse attention lie, if all ranks' have been gathered with a page for each."""

    layout: Layout
    # On the host, for each row: the first position that was gathered, how many were, and for each rank what
    # turns a local index into a page.
    table: Array


class Picks(NamedTuple):
    """The keys of sparse attention for a chunk of rows."""

    indices: Array  # int32 [T, k]
    room: Array  # int32 [T, 1 + max_topk, 2], for this rank's share of them
    rows: Rows
    gathered: Gathered | None = None


class Ranking(NamedTuple):
    """What a rank brings to top-k."""

    scores: Array  # [T, n]
    lengths: Array  # int32 [T]
    layout: Layout
    rank: int
    errors: ErrorState
    masks: Array = None  # dense int32 [T, 4], as `Masks.words` in local indices, if some scores do not count


def narrowed(width: int, k: int) -> list[int]:
    """How long a row is after each step that keeps the best k of every tile, until it fits one."""
    kept = ceil_div(width, TOPK_TILE) * k
    return [kept, *narrowed(kept, k)] if width > TOPK_TILE else []


class Store(NamedTuple):
    """What must happen before attention: new tokens written into a cache, and keys picked."""

    attender: Any
    pages: Pages
    parts: Sequence[Array]  # two of [T, KV heads, width], or none
    picks: Picks | None = None
    first_row: int = 0  # in the batch, of the queries that are sent with it


class Moves(NamedTuple):
    """Tokens of accepted paths, on their way to their new positions."""

    caches: Sequence[Pages]
    path: Array  # int32 [requests, n]
    first_request: int  # that `path` has a row for
    batch: int  # the rows of the whole path, of which this may be a part
