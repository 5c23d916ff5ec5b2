"""Remembers what recent calls of `run` came down to.

Checking arguments and packing launches takes longer than a short layer runs. Neither depends on anything but
where the arrays lie, and in a decode loop the same places come back at every step.
"""

from collections.abc import Hashable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from dcp_cupy._arrays import Shape
from dcp_cupy._attention.cache import Cache
from dcp_cupy._tape import Tape

_MOST_CALLS = 64  # for each cache


class Known(NamedTuple):
    """A call whose inputs have passed their checks."""

    shape: Shape  # of its output
    tapes: dict[Hashable, Tape]  # by where the output lies


class Repeats:
    def __init__(self) -> None:
        self._by_cache: WeakKeyDictionary[Cache, dict[Hashable, Known]] = WeakKeyDictionary()

    def find(self, cache: Cache, inputs: Hashable) -> Known | None:
        calls = self._by_cache.get(cache)
        return calls.get(inputs) if calls else None

    def add(self, cache: Cache, inputs: Hashable, shape: Shape, output: Hashable, tape: Tape) -> None:
        calls = self._by_cache.setdefault(cache, {})
        if sum([len(known.tapes) for known in calls.values()]) >= _MOST_CALLS:
            calls.clear()
        calls.setdefault(inputs, Known(shape, {})).tapes[output] = tape
