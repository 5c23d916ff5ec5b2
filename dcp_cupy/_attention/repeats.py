"""Remembers what recent calls of `run` came down to.

Checking arguments and packing launches takes longer than a short layer runs. But for overlaps and the
addresses themselves, both depend only on the arrays' layouts, which come back at every step.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from dcp_cupy._arrays import Array, Shape, reach
from dcp_cupy._attention.cache import Cache
from dcp_cupy._ops.interface import Ops
from dcp_cupy._tape import Tape

_MOST_CALLS = 256  # for each cache


class Known(NamedTuple):
    """A call that has passed its checks. Its arrays are numbered: the inputs, the outputs, the cache's."""

    shape: Shape  # of its output
    tape: Tape
    cache_addresses: list[int]
    # An output and another array may overlap if their addresses differ by something between two bounds.
    clashes: list[tuple[int, int, int, int]]

    def is_safe_at(self, addresses: list[int]) -> bool:
        return _apart(self.clashes, addresses + self.cache_addresses)


class Repeats:
    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._by_cache: WeakKeyDictionary[Cache, dict[Hashable, Known]] = WeakKeyDictionary()

    def find(self, cache: Cache, call: Hashable) -> Known | None:
        calls = self._by_cache.get(cache)
        return calls.get(call) if calls else None

    def add(self, cache: Cache, call: Hashable, inputs: Any, outputs: Any, tape: Tape) -> None:
        """Keeps the tape, unless it cannot be told which of its pointers is whose."""
        given, outs = list(_flat((inputs, outputs))), list(_flat(outputs))
        arrays, addresses = [*given, *cache._arrays], list[int]()
        self._ops.layout_of(arrays, addresses)
        moving, count = addresses[: len(given)], len(given)
        in_cache = _clashes(arrays, [(i, j) for i in range(count) for j in range(count, len(arrays))])
        if len({0, *moving}) <= count or not _apart(in_cache, addresses):
            return
        tape.follow(moving)
        pairs = [(i, j) for i in range(count - len(outs), count) for j in range(len(arrays)) if i != j]
        calls = self._by_cache.setdefault(cache, {})
        if len(calls) >= _MOST_CALLS:
            calls.clear()
        calls[call] = Known(outs[0].shape, tape, addresses[count:], _clashes(arrays, pairs))


def _flat(value: Any) -> Iterator[Array]:
    if isinstance(value, tuple | list):
        for each in value:
            yield from _flat(each)
    elif value is not None:
        yield value


def _clashes(arrays: Sequence[Array], pairs: list[tuple[int, int]]) -> list[tuple[int, int, int, int]]:
    reaches = [reach(array.shape, array.strides, array.itemsize) for array in arrays]
    return [(i, j, reaches[j][0] - reaches[i][1], reaches[j][1] - reaches[i][0]) for i, j in pairs]


def _apart(clashes: list[tuple[int, int, int, int]], addresses: list[int]) -> bool:
    return not [i for i, j, low, high in clashes if low < addresses[i] - addresses[j] < high]
