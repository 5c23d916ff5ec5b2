"""Notes the launches that a call comes down to, so that the same call can be repeated without its checks."""

import threading
from collections.abc import Callable
from typing import Any

Tape = list[tuple[Callable[..., Any], tuple[Any, ...]]]


class _Current(threading.local):
    tape: Tape | None = None


current = _Current()


def record(fn: Callable[..., Any], *arguments: Any) -> Tape:
    """Calls `fn`. Whatever it does to the device must be a kernel launch or go through `call`."""
    tape: Tape = []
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
        current.tape.append((fn, arguments))
        record(fn, *arguments)
