"""What a device provides."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from dcp_cupy._arena import Request
from dcp_cupy._arrays import Array, DType, Shape
from dcp_cupy._error_state import ErrorState
from dcp_cupy._formats import Format, Scales
from dcp_cupy._layout import Layout
from dcp_cupy._messages import SymmetricBuffer
from dcp_cupy._spans import Spans
from dcp_cupy._step import Geometry, Step

LOG2_E = 1.4426950408889634


class Partials(NamedTuple):
    """This rank's attention results for all heads, before the ranks are merged."""

    out: Array  # [T, H, D]
    lse: Array  # [T, H]
    log2_base: float  # of the LSE
    local_lens: Array = None  # int32 [T], from a caller
    # Set by our own attention, in the device's own form. A NaN LSE then means NaN, not empty.
    splits: Any = None


class Cut(NamedTuple):
    """The part of the partial results that one exchange moves."""

    first_token: int
    tokens: int
    heads: int  # per message
    messages: int  # W, or 1 if every rank gets all heads


class Result(NamedTuple):
    """Where merged results go."""

    out: Array  # [T, heads, D]
    lse: Array = None  # [T, heads]
    sinks: Array = None  # float32 [heads]; they join the softmax as it is written

    def rows(self, rows: slice) -> "Result":
        return Result(self.out[rows], None if self.lse is None else self.lse[rows], self.sinks)


class Picks(NamedTuple):
    """The keys of sparse attention for one chunk of a batch's rows."""

    indices: Array  # int32 [T, k]
    room: Array  # int32 [T, 1 + max_topk, 2], for this rank's share of them
    first_row: int
    batch_rows: int


class Store(NamedTuple):
    """What must happen before attention: new tokens written into a cache, and keys picked."""

    attender: Any
    pages: Any  # from Attender.bind
    parts: Sequence[Array]  # two of [T, KV heads, width], or none
    picks: Picks | None = None


class Pager(Protocol):
    """Knows where the planned step's tokens lie in this rank's shard, for one kind of layer."""

    def bind(self, k: Array, v: Array, parts: Sequence[Array], scales: Scales) -> Any:
        """A cache in the form that the other calls take, from views of [pages, page size, KV heads, width].

        `parts` are the two views that a token is stored as, which need not be its key and its value.
        """

    def plan(self, step: Step, table: Array = None, rejected: Array = None) -> None:
        """Takes over a step and copies its page table, in stream order.

        Only a GPU is given `rejected`, or a table that lies on it. It then checks the page ids itself.
        """

    def lengths(self) -> Array:
        """The planned lengths less `rejected`, on the device."""

    def read(self, pages: Any, spans: Spans, parts: Sequence[Array]) -> None:
        """Copies this rank's stored tokens of the planned requests' spans to two of [n, heads, width]."""


class Attender(Pager, Protocol):
    split_scratch: tuple[Request, ...]
    variant: Hashable  # what the plan changes about a launch

    def takes_as_it_lies(self, array: Array) -> bool:
        """Whether the rows of a caller's array are dense and aligned enough for `attend`."""

    def attend(
        self,
        q: Array,
        pages: Any,
        scratch: Sequence[Array],
        first_row: int,
        batch_rows: int,
        picks: Picks | None = None,
    ) -> Partials:
        """Attends with one chunk of a batch's rows, and only to any `picks`, which a `Store` has had.

        `q` is [ranks, T, H / ranks, D], with dense and aligned rows. `scratch` is an output [T, H, width],
        an LSE [T, H], and then views of `split_scratch`.
        """


class Scorer(Pager, Protocol):
    """An indexer's local work. A cache's two parts are the bytes of its values and of their scales."""

    def store(self, pages: Any, keys: Array) -> None: ...

    def score(
        self,
        q: Array,
        weights: Array,
        pages: Any,
        first_row: int,
        batch_rows: int,
        scores: Array,
        lengths: Array,
    ) -> None:
        """Scores the keys that each of a chunk of a batch's rows sees, and counts them. `q` is dense."""


class Recording(Protocol):
    def launch(self) -> Any: ...
    def close(self, timeout: float) -> None: ...


class Ops(Protocol):
    device: str
    xp: Any

    def new_error_state(self, timeout: float) -> ErrorState: ...

    def allocate(self, nbytes: int, pool: Any = None) -> Array:
        """Uninitialised bytes, aligned for the arena, from a host's pool if it has one."""

    def view(
        self,
        address: int,
        shape: Shape,
        dtype: DType,
        strides: Shape | None,
        owner: Any,
        writable: bool = True,
    ) -> Array:
        """An array over someone else's memory, which keeps `owner` alive."""

    def holds(self, address: int) -> bool:
        """Whether the address is in this device's memory."""

    def stream_for_producer(self, device: int | None) -> int | None:
        """What a DLPack producer on that device, or on any, is to make wait."""

    def lease(self, holder: Any) -> Any:
        """An owner for a view. It keeps `holder` alive until the device's work so far is done, too."""

    def end_leases(self) -> None:
        """Lets go of those that the device is done with."""

    def borrowed_work(self) -> Callable[[], bool]:
        """A test of whether the work so far on the host's streams and memory is done."""

    def current_gpu(self) -> int | None: ...

    def on_gpu(self, index: int | None) -> AbstractContextManager[Any]: ...

    def layout_of(self, value: Any, addresses: list[int]) -> Hashable:
        """All that a launch knows of an array, of None or of a sequence of them, but for the addresses.

        Those are appended to `addresses`.

        Raises LookupError for anything else, and always if this device's work cannot be taped.
        """

    def overlap(self, a: Array, b: Array) -> bool:
        """Whether two arrays share any byte."""

    def to_host(self, array: Array) -> Array: ...

    def idle(self) -> bool:
        """Whether the current stream has finished its work."""

    def capturing(self) -> bool: ...

    def record(self, fn: Callable[[], Any]) -> Recording:
        """Makes `fn` replayable, which on the GPU takes one call of it."""

    def warm_up(self, dtype: DType) -> None:
        """Loads whatever the exchange functions need for this type."""

    def copy(self, source: Array, target: Array) -> None:
        """Copies between two layouts of [n, T, heads, D]. If `target` has more tokens, they become zeros."""

    def send(
        self, parts: Sequence[Array], out: Array, buffer: SymmetricBuffer | None, store: Store | None
    ) -> None:
        """Joins one or two `parts` of [T, heads, D] into `out`, and does `store`.

        `out` is [1, T, heads, D], or with a peer buffer [W, T, heads, D], filled from every rank.
        """

    def store(self, store: Store) -> None: ...

    def reduce(self, partials: Partials, result: Result) -> None:
        """Makes a plain state, with LSE -inf where it is empty. `result.out` may be None."""

    def pack(self, partials: Partials, cut: Cut, buffer: SymmetricBuffer) -> None:
        """Reduces into the buffer's send, whose slots hold `message_bytes`."""

    def unpack(self, partials: Partials, cut: Cut, buffer: SymmetricBuffer, result: Result) -> None:
        """Merges what the ranks packed into the cut's rows of `result`."""

    def exchange_direct(self, partials: Partials, cut: Cut, buffer: Any, result: Result) -> None:
        """Both in one launch, over peer memory."""

    def rescale(
        self, partial: Array, lses: Array, rank: int, log2_base: float, result: Result, lse_first: int
    ) -> None:
        """Weights `partial` by its share among `lses` [W, T, H].

        Here `result.out` is [n, T, H / n, D] and `result.sinks` is [n, H / n]. `result.lse` gets the merged
        LSE of the H / n heads from `lse_first` on.
        """

    def accumulate(self, part: Result, running: Result, result: Result) -> None:
        """Merges the state `part` into the dense float32 state `running`, and writes that to `result`."""

    def deinterleave(
        self, recv: Array, offsets: Sequence[int], spans: Spans, outs: Sequence[Array], out_starts: Array
    ) -> None:
        """Puts every rank's rows in position order. Those for `outs[i]` start at `offsets[i]` of a slot."""

    def dequantise(
        self, cache_format: Format, stored: Sequence[Array], scales: Scales, outs: Sequence[Array]
    ) -> None:
        """Decodes the two stored parts of gathered tokens."""

    def local_topk(
        self, scores: Array, lengths: Array, layout: Layout, rank: int, candidates: Array, errors: ErrorState
    ) -> None:
        """Fills the dense uint64 [T, k] with this rank's best of each row, as `global_topk` takes them."""

    def global_topk(self, candidates: Array, out: Array) -> None:
        """The positions of the best k of the dense [ranks, T, k]."""

    def localise(
        self, positions: Array, layout: Layout, rank: int, out: Array, counts: Array, errors: ErrorState
    ) -> None:
        """As `local_indices`."""

    def multiply(self, a: Array, b: Array, out: Array) -> None:
        """The product of two contiguous matrices, summed in float32."""

    def merge_states(
        self,
        outs: Sequence[Array],
        lses: Sequence[Array],
        rebase: Sequence[float],
        log2_base: float,
        out: Array,
        lse: Array,
    ) -> None:
        """Merges callers' states. `rebase` takes each LSE to the base of the result."""

    def attender(self, geometry: Geometry, errors: ErrorState) -> Attender: ...

    def scorer(self, geometry: Geometry, errors: ErrorState) -> Scorer: ...
