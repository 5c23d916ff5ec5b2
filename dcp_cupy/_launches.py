"""Launches as data. A call's work is a list of kernels and collectives, whose arrays are numbered slots.

Checking arguments and packing launches takes longer than a short layer runs. But both depend only on the
arrays' layouts and the call's options, and those come back in every layer and step. So both are done once for
each kind of call, on `Ref`s, and kept in a launch cache. Each call then binds its own arrays to the slots and
runs the list. Both devices and all strategies work this way.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from dcp_cupy import _arrays
from dcp_cupy._arena import ALIGNMENT, Arena, Request
from dcp_cupy._arrays import (
    FLOAT32,
    Array,
    DType,
    Shape,
    address_of,
    check_array,
    check_no_self_overlap,
    check_writable,
    round_up,
)
from dcp_cupy._errors import memory_for
from dcp_cupy._refs import Ref

Builder: TypeAlias = Callable[["LaunchList"], None]
Check: TypeAlias = Callable[..., Builder]  # it takes a Call, the arguments as Refs, and the options
SCRATCH = 0  # the slot of the arena's free part


class Slots:
    """The arrays of one call: scratch memory, then its arguments, then whatever is allocated for it.

    Attributes:
        layouts: all that checks and launches can know of the arguments, but for their addresses.
        stream: the GPU's current one, once the first kernel has asked for it.
    """

    __slots__ = ("addresses", "arrays", "layouts", "ops", "stream")

    def __init__(self, ops: Any, arguments: Sequence[Any], after: "Slots | None" = None) -> None:
        """`arguments` may be nested. `after` has earlier ones that never change, such as a cache's."""
        self.ops = ops
        self.stream: int | None = None
        self.arrays: list[Array] = after.arrays.copy() if after else [None]
        self.addresses: list[int] = after.addresses.copy() if after else [0]
        self.layouts: Hashable = (after.layouts, self._add(arguments)) if after else self._add(arguments)

    @classmethod
    def at(cls, ops: Any, addresses: Sequence[int]) -> "Slots":
        """For a host that has no arrays. Its call is checked on Refs that it has numbered, from 1 on."""
        slots = cls(ops, ())
        slots.arrays += [None] * len(addresses)
        slots.addresses += addresses
        return slots

    def _add(self, values: Sequence[Any]) -> Hashable:
        layouts: list[Any] = []
        for value in values:
            if value is None:
                layouts.append(value)
            elif isinstance(value, self.ops.ndarray):
                self.arrays.append(value)
                layouts.append(self.ops.layout_of(value, self.addresses))
            else:  # anything but a sequence will fail its check
                layouts.append(self._add(value) if isinstance(value, (tuple, list)) else type(value))
        return tuple(layouts)

    def as_refs(self, arguments: Sequence[Any]) -> Any:
        """All the arguments that were added, with a Ref in the place of each array."""
        return self._as_ref(arguments, iter(range(1, len(self.arrays))))

    def _as_ref(self, value: Any, slots: Iterator[int]) -> Any:
        if isinstance(value, self.ops.ndarray):
            slot = next(slots)
            return value if value.dtype.hasobject else Ref.new(slot, *self.ops.layout_of(value, []))
        if not isinstance(value, (tuple, list)):
            return value
        refs = [self._as_ref(each, slots) for each in value]
        return refs if isinstance(value, list) else tuple(refs)

    def resolve(self, values: Sequence[Any]) -> list[Any]:
        """The reverse: an array in the place of each Ref."""
        found = []
        for value in values:
            if type(value) is Ref:
                if (whole := self.arrays[value.slot]) is not None and value.is_whole:
                    value = whole
                else:
                    value = self.ops.resolve(value, self.addresses[value.slot], whole)
            elif isinstance(value, (tuple, list)):
                value = getattr(value, "_make", tuple)(self.resolve(value))
            found.append(value)
        return found


class HostCall:
    """A launch that takes arrays: a collective, a library's routine, or one of the CPU's kernels."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.function, self.arguments, self._scratch_at = function, arguments, -1
        refs = [each for each in arguments if type(each) is Ref]
        are_two = len(refs) == len(arguments) == 2  # as a collective's are, whose calls must be quick
        self._in_scratch = are_two and refs[0].slot == refs[1].slot == SCRATCH
        self._given = (
            (refs[0].slot, refs[1].slot) if are_two and refs[0].is_whole and refs[1].is_whole else None
        )

    def run(self, slots: Slots) -> None:
        if self._given and slots.arrays[1] is not None:  # a host may have given only addresses
            return self.function(slots.arrays[self._given[0]], slots.arrays[self._given[1]])
        if not self._in_scratch:
            return self.function(*slots.resolve(self.arguments))
        if slots.addresses[SCRATCH] != self._scratch_at:  # scratch seldom moves, so its views are kept
            self._arrays, self._scratch_at = slots.resolve(self.arguments), slots.addresses[SCRATCH]
        self.function(*self._arrays)


class LaunchList:
    """Building one writes to no array, and running one decides nothing.

    Attributes:
        entries: each has `run(slots)`. They are `HostCall`s, and on the GPU also `KernelLaunch`es.
        budget: the arena grows past this many bytes only as far as it must.
    """

    def __init__(self, arguments: int = 1, allocations: Sequence[tuple[str, Shape, DType]] = ()) -> None:
        """`arguments` counts the slots that a call has filled; `allocations` fill the next."""
        self.entries: list[Any] = []
        self.scratch_bytes, self.budget = 0, 2**62
        self._arguments, self._allocations, self._top = arguments, list(allocations), 0

    @property
    def calls_host(self) -> bool:
        return any(type(each) is HostCall for each in self.entries)

    def add(self, *launches: Any) -> None:
        self.entries += launches

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.add(HostCall(function, arguments))

    def fill(self, target: Ref, value: float) -> None:
        if target.size:
            self.call(lambda array: array.fill(value), target)

    def scratch(self, *requests: Request) -> list[Ref]:
        """Uninitialised room in the arena for each `(shape, dtype)`, until the enclosing `scope` ends."""
        refs = []
        for shape, dtype in requests:
            refs.append(ref := Ref.new(SCRATCH, shape, dtype, offset=self._top))
            self._top += round_up(ref.nbytes, ALIGNMENT)
        self.scratch_bytes = max(self.scratch_bytes, self._top)
        return refs

    def scope(self, *requests: Request) -> "_Scope":
        """Scratch for a `with` block, which later launches may use again."""
        return _Scope(self, self._top, self.scratch(*requests))

    def allocate(self, what: str, shape: Shape, dtype: DType) -> Ref:
        """A new array for each run, outside the arena. `what` names it if memory runs out."""
        self._allocations.append((what, shape, dtype))
        return Ref.new(self._arguments + len(self._allocations) - 1, shape, dtype)

    def copy_of_allocations(self) -> "LaunchList":
        return LaunchList(self._arguments, self._allocations)

    def run(self, slots: Slots, arena: Arena | None) -> None:
        """All memory is taken before the first launch, so a refusal leaves everything as it was."""
        if arena and self.scratch_bytes:
            slots.arrays[SCRATCH], slots.addresses[SCRATCH] = arena._lend(self.scratch_bytes, self.budget)
        for what, shape, dtype in self._allocations:
            try:
                slots.arrays.append(array := slots.ops.ndarray(shape, dtype))
            except MemoryError:
                with memory_for(what, math.prod(shape) * dtype.itemsize):  # only now, since it costs time
                    raise
            slots.addresses.append(address_of(array))
        for launch in self.entries:
            launch.run(slots)


class _Scope(NamedTuple):
    launches: LaunchList
    base: int
    refs: list[Ref]

    def __enter__(self) -> list[Ref]:
        return self.refs

    def __exit__(self, *_: object) -> None:
        self.launches._top = self.base


class _AtOnce(LaunchList):
    def add(self, *launches: Any) -> None:
        slots = Slots(None, ())
        for launch in launches:
            launch.run(slots)


AT_ONCE = _AtOnce()  # for a kernel that is launched one time, on real arrays


class Call:
    """A kind of call. Its check fills in the attributes, and returns what builds its launches.

    Attributes:
        inputs: the arrays, by name, that no result may overlap.
        returns: the Ref, or the Refs, that the caller gets.
        operation: if the call is collective, its name in errors.
        rows: for a layer, the name and the rows of the input that must hold the planned tokens.
        stores: for each cache of a layer, the same of the input that holds its new tokens, or None.
        is_for_one_step: whether its launches depend on a plan's lengths, and so will be built again.
    """

    def __init__(self, check: Check, slots: Slots, arguments: Sequence[Any], options: Sequence[Any]) -> None:
        self.inputs: dict[str, Ref] = {}
        self.returns: Any = None
        self.operation: str | None = None
        self.rows: tuple[str, int] | None = None
        self.stores: list[tuple[str, int] | None] = []
        self.is_for_one_step = False
        self._xp, self._results = slots.ops.xp, LaunchList(len(slots.arrays))
        self._launches: LaunchList | None = None
        # Two slots, the distances between their addresses at which they may overlap, and their names.
        self.apart: list[tuple[int, int, int, int, tuple[str, str]]] = []
        self._build: Any = check(self, *slots.as_refs(arguments), *options)

    def input(self, name: str, array: Any, shape: tuple[int | str, ...] | None, dtype: Any = None) -> Ref:
        check_array(self._xp, name, array, shape, dtype)
        self.inputs[name] = array
        return array

    def result(self, name: str, out: Any, shape: Shape, dtype: DType) -> Ref:
        """The caller's `out`, checked, or else a new array for each call."""
        if out is None:
            return self._results.allocate(name.replace("out", "the result", 1), shape, dtype)
        others = dict(self.inputs)
        check_writable(name, self.input(name, out, shape, dtype))
        check_no_self_overlap(name, out)
        start, end = out.reach()
        for other_name, other in others.items():
            if out.size and other.size:
                low, high = other.reach()
                self.apart.append((out.slot, other.slot, low - end, high - start, (name, other_name)))
        return out

    def pair(self, out: Any, what: str, *kinds: tuple[Shape, DType]) -> tuple[Ref, Ref]:
        """Two results, which are returned together."""
        if out is not None and not _arrays.are_arrays(2, out):
            is_pair = isinstance(out, tuple | list) and len(out) == 2
            got = "None for one of them" if is_pair else _arrays.type_name(out)
            raise TypeError(f"out must be a pair {what}, got {got}")
        self.returns = tuple(self.result(f"out[{i}]", out and out[i], *kind) for i, kind in enumerate(kinds))
        return self.returns

    def state(self, out: Any, shape: Shape, dtype: DType, with_lse: bool) -> tuple[Ref, Any]:
        """An attention output and, if it is wanted, its LSE."""
        if with_lse:
            return self.pair(out, "(o, lse) when the LSE is returned", (shape, dtype), (shape[:2], FLOAT32))
        self.returns = self.result("out", out, shape, dtype)
        return self.returns, None

    def collective(self, operation: str, arrays: Mapping[str, Ref], **facts: Any) -> None:
        """With `check=True` the ranks compare the `facts`, and the shapes and types of the `arrays`."""
        self.operation, self.alike = operation, {**arrays, **facts}

    def check_overlaps(self, addresses: list[int]) -> None:
        """The one check that depends on addresses. Arrays that only interleave pass it."""
        for out, other, low, high, names in self.apart:
            distance = addresses[out] - addresses[other]
            if low < distance < high and self.inputs[names[0]].overlaps(self.inputs[names[1]], distance):
                raise ValueError("{} must not overlap {}".format(*names))

    def launches(self) -> LaunchList:
        """The first call builds them, which may set up peer memory together with the other ranks."""
        if self._launches is None:
            self._build(launches := self._results.copy_of_allocations())  # a failure leaves no half list
            self._launches = launches
            if not self.is_for_one_step:
                self._build = None  # it holds the layer, which holds this
        return self._launches

    def forget_launches(self) -> None:
        self._launches = None

    def run(self, slots: Slots, arena: Arena | None = None) -> Any:
        (self._launches or self.launches()).run(slots, arena)
        return slots.arrays[out.slot] if type(out := self.returns) is Ref else slots.resolve([out])[0]


class LaunchCache:
    """For one thread at a time. When it is full, it forgets the kind of call that it learnt first."""

    def __init__(self, ops: Any, capacity: int) -> None:
        self._ops, self._capacity = ops, capacity
        self._calls: dict[Hashable, Call] = {}
        self._latest: tuple[Hashable, Any] = None, None

    def clear(self) -> None:
        self._calls, self._latest = {}, (None, None)

    def find(
        self, check: Check, arguments: Sequence[Any], options: tuple[Any, ...], first: Slots | None = None
    ) -> tuple[Call, Slots]:
        """Checks a call. `first` has arrays that never change; the check gets those before the others."""
        slots = Slots(self._ops, arguments, first)
        key, (latest, call) = (check.__name__, options, slots.layouts), self._latest
        if key != latest:  # layers repeat each other, and comparing is quicker than hashing
            if (call := self._calls.get(key)) is None:
                call = Call(check, slots, (first.arrays[1:], *arguments) if first else arguments, options)
                if len(self._calls) >= self._capacity:
                    del self._calls[next(iter(self._calls))]
                self._calls[key] = call
            self._latest = key, call
        if call.apart:
            call.check_overlaps(slots.addresses)
        return call, slots
