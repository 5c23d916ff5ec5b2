"""What a device provides."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from dcp_cupy._arena import Request
from dcp_cupy._arrays import Array, DType
from dcp_cupy._mailbox import Mailbox
from dcp_cupy._step import Geometry, Step
from dcp_cupy._watch import Watch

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


class Store(NamedTuple):
    """New tokens to write into a cache."""

    attender: Any
    pages: Any  # from Attender.bind
    k: Array  # [T, KV heads, width]
    v: Array


class Attender(Protocol):
    """Attention over this rank's shard, for one kind of layer."""

    def bind(self, k: Array, v: Array) -> Any:
        """A cache's arrays, in the form that `attend` and `Store` take."""

    def plan(self, step: Step) -> None:
        """Takes over a step, in stream order."""

    def scratch(self, rows: int) -> tuple[Request, ...]:
        """The scratch that `attend` needs for this many query rows."""

    def attend(self, q: Array, pages: Any, scratch: Sequence[Array]) -> Partials:
        """Attends with `q`: [ranks, T, H / ranks, D], whose rows are dense and aligned."""


class Recording(Protocol):
    def launch(self) -> Any: ...
    def close(self, timeout: float) -> None: ...


class Ops(Protocol):
    device: str
    xp: Any

    def new_watch(self, timeout: float) -> Watch: ...

    def allocate(self, nbytes: int) -> Array:
        """Uninitialised bytes, aligned for the arena."""

    def overlap(self, a: Array, b: Array) -> bool:
        """Whether two arrays share any byte."""

    def idle(self) -> bool:
        """Whether the current stream has finished its work."""

    def capturing(self) -> bool: ...

    def record(self, fn: Callable[[], Any]) -> Recording:
        """Makes `fn` replayable, which on the GPU takes one call of it."""

    def warm_up(self, dtype: DType) -> None:
        """Loads whatever the exchange functions need for this type."""

    def copy(self, source: Array, target: Array) -> None:
        """Copies between two layouts of [n, T, heads, D]."""

    def send(self, parts: Sequence[Array], out: Array, mailbox: Mailbox | None, store: Store | None) -> None:
        """Joins one or two `parts` of [T, heads, D] into `out`, and does `store`.

        `out` is [1, T, heads, D], or with a peer mailbox [W, T, heads, D], filled from every rank.
        """

    def reduce(self, partials: Partials, out: Array, lse: Array) -> None:
        """Makes a plain state, with LSE -inf where it is empty. `out` or `lse` may be None."""

    def post(self, partials: Partials, cut: Cut, mailbox: Mailbox) -> None:
        """Reduces into the mailbox's outbox, whose slots hold `message_bytes`."""

    def collect(self, partials: Partials, cut: Cut, mailbox: Mailbox, out: Array, lse: Array) -> None:
        """Merges what the ranks posted into the cut's rows of `out` and, unless it is None, `lse`."""

    def post_and_collect(self, partials: Partials, cut: Cut, mailbox: Any, out: Array, lse: Array) -> None:
        """Both in one launch, over peer memory."""

    def rescale(
        self, partial: Array, lses: Array, rank: int, log2_base: float, out: Array, lse: Array, lse_first: int
    ) -> None:
        """Weights `partial` by its share among `lses` [W, T, H], into `out` [n, T, H / n, D].

        `lse`, unless it is None, gets the merged LSE of the heads from `lse_first` on.
        """

    def merge(
        self,
        outs: Sequence[Array],
        lses: Sequence[Array],
        rebase: Sequence[float],
        log2_base: float,
        out: Array,
        lse: Array,
    ) -> None:
        """Merges callers' states. `rebase` takes each LSE to the base of the result."""

    def attender(self, geometry: Geometry, watch: Watch) -> Attender: ...
