"""Notes the launches that a call comes down to, so that a like call can be made without its checks."""

import threading
from collections.abc import Callable, Sequence
from typing import Any


class Tape:
    """Whatever a recorded call does to the device must be a kernel launch or go through `call`."""

    def __init__(self) -> None:
        self.calls: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []
        self.pointers: list[tuple[memoryview, int]] = []  # in the launches' arguments, as 64-bit words
        self._moving: list[tuple[memoryview, int, int]] = []

    def follow(self, addresses: Sequence[int]) -> None:
        """Has `play` replace these addresses, which must be distinct."""
        which = {address: i for i, address in enumerate(addresses)}
        self._moving = [(words, at, which[words[at]]) for words, at in self.pointers if words[at] in which]

    def play(self, addresses: Sequence[int]) -> None:
        for words, at, which in self._moving:
            words[at] = addresses[which]
        for fn, arguments in self.calls:
            fn(*arguments)


class _Current(threading.local):
    tape: Tape | None = None


current = _Current()


def record(fn: Callable[..., Any], *arguments: Any) -> Tape:
    tape = Tape()
    outer, current.tape = current.tape, tape
    try:
        fn(*arguments)
    finally:
        current.tape = outer
    return tape


def call(fn: Callable[..., Any], *arguments: Any) -> None:
    """Calls `fn`, and has any repeat call it again as a whole. The tape keeps the arguments alive."""
    if current.tape is None:
        fn(*arguments)
    else:
        current.tape.calls.append((fn, arguments))
        record(fn, *arguments)
