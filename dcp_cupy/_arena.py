"""Scratch memory that is reused from call to call."""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from dcp_cupy._arrays import Array, DType, Shape, address_of, integer, round_up
from dcp_cupy._errors import MOST_BYTES, ArenaError, memory_for

ALIGNMENT = 256
_REMEMBERED = 512  # sets of views kept for reuse

Request: TypeAlias = tuple[Any, Any]  # (shape, dtype)


def footprint(requests: Iterable[Request]) -> int:
    """The bytes that these views take in an arena."""
    return sum(padded_bytes(*request) for request in requests)


def _parse(request: Request) -> tuple[Shape, DType]:
    if not isinstance(request, tuple | list) or len(request) != 2:
        raise TypeError(f"scratch takes (shape, dtype) pairs, got {request!r}")
    sizes = request[0] if isinstance(request[0], Iterable) else (request[0],)
    dtype = np.dtype(request[1])
    if dtype.hasobject:
        raise TypeError(f"scratch cannot hold {dtype}")
    return tuple(integer("a scratch dimension", size, 0, MOST_BYTES) for size in sizes), dtype


def padded_bytes(shape: Shape, dtype: DType) -> int:
    return round_up(math.prod(shape) * dtype.itemsize, ALIGNMENT)


class Arena:
    """A stack of scratch views over one block of memory. Get one as `group.arena`.

    Views are ordered by the stream that uses them, so use an arena from one stream at a time.
    """

    def __init__(self, allocate: Callable[[int], Array], *, keep_outgrown: bool) -> None:
        self._allocate = allocate
        # Any view may have gone into a captured graph, so on the GPU a used block stays until close.
        self._keep_outgrown = keep_outgrown
        self._locked = False
        self._top = 0
        self._block: Array = None
        self._capacity = self._address = 0
        self._is_used = False
        self._outgrown: list[Array] = []
        self._views: dict[tuple[int, tuple[Request, ...]], tuple[tuple[Array, ...], int]] = {}

    @property
    def capacity(self) -> int:
        """The bytes that scopes can use without growth."""
        return self._capacity

    def reserve(self, nbytes: int) -> None:
        """Grows to exactly `nbytes`, unless the arena is already that large."""
        self._reserve(integer("nbytes", nbytes, 0, MOST_BYTES))

    def lock(self) -> None:
        """Forbids growth: from now on a request that does not fit raises ArenaError."""
        self._locked = True

    def scratch(self, *requests: Request) -> "_Scope":
        """A context manager that gives one uninitialised view for each `(shape, dtype)`."""
        return _Scope(self, requests)

    def _reserve(self, nbytes: int, **sizes: int) -> None:
        """If memory runs out, the error names the `sizes`."""
        if nbytes > self._capacity:
            self._grow(nbytes, nbytes, **sizes)

    def _grow(self, needed: int, nbytes: int, **sizes: int) -> None:
        if self._locked:
            raise ArenaError(
                f"{needed} bytes of scratch are needed, but the arena is locked at {self._capacity}"
            )
        with memory_for("scratch memory", nbytes, **sizes):
            block = self._allocate(nbytes)
        if self._keep_outgrown and self._is_used:
            self._outgrown.append(self._block)
        self._block, self._capacity, self._views = block, nbytes, {}
        self._address, self._is_used = address_of(block), False

    def _lend(self, nbytes: int, ceiling: int = MOST_BYTES) -> tuple[Array, int]:
        """The block, and the address of this many free bytes on top of the stack.

        The arena grows if need be, but past `ceiling` only as far as it must.
        """
        if (end := self._top + nbytes) > self._capacity:
            # Doubling bounds the outgrown blocks, all together, by the size of the last.
            self._grow(end, max(end, min(2 * self._capacity, ceiling)) if self._keep_outgrown else end)
        self._is_used = True
        return self._block, self._address + self._top

    def _carve(self, requests: tuple[Request, ...]) -> tuple[tuple[Array, ...], int]:
        """Views from the top of the stack on, and where they end."""
        try:
            return self._views[self._top, requests]
        except (KeyError, TypeError):
            parsed = tuple(map(_parse, requests))
        end = self._top + footprint(parsed)
        self._lend(end - self._top)
        if self._block is None:
            self._block = self._allocate(0)
        views, at = [], self._top
        for shape, dtype in parsed:
            views.append(self._block[at : at + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape))
            at += padded_bytes(shape, dtype)
        if len(self._views) >= _REMEMBERED:
            self._views.clear()
        carved = self._views[self._top, parsed] = tuple(views), end
        return carved

    def _release(self) -> None:
        self._block, self._capacity, self._outgrown, self._views = None, 0, [], {}


class _Scope:
    __slots__ = ("_arena", "_base", "_requests")

    def __init__(self, arena: Arena, requests: tuple[Request, ...]) -> None:
        self._arena, self._requests = arena, requests

    def __enter__(self) -> tuple[Array, ...]:
        arena = self._arena
        self._base = arena._top
        views, arena._top = arena._carve(self._requests)
        return views

    def __exit__(self, *_: object) -> None:
        self._arena._top = self._base
