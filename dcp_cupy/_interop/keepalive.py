"""Keeps another library's GPU memory alive until our stream is done with it.

A call returns before its kernels run. The caller may then drop an array, and its library, which knows only
its own streams, would hand the memory out again.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from dcp_cupy._ops import for_device

_lock = threading.Lock()
_pending: deque[tuple[Any, Any]] = deque()  # an event, and what it holds; they end in order


def owner_for(device: str, holder: Any) -> Any:
    """What a view of `holder`'s memory must refer to."""
    return _KeepAlive(holder) if device == "cuda" and holder is not None else holder


class _KeepAlive:
    """It dies with the last view, and so just after the last launch that can use the memory."""

    __slots__ = ("_gpu", "_holder")

    def __init__(self, holder: Any) -> None:
        self._holder, self._gpu = holder, for_device("cuda").xp.cuda.Device()
        release_finished()

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():
            with self._gpu:
                hold_for_stream(self._holder)


def hold_for_stream(holder: Any = None) -> None:
    """Keeps `holder`, and everything that is held later, until the current stream has got this far."""
    if not (ops := for_device("cuda")).capturing():
        event = ops.xp.cuda.Event(disable_timing=True)
        event.record()
        _pending.append((event, holder))  # no lock: a finalizer may call this at any moment


def work_so_far() -> Callable[[], bool]:
    """A test of whether the streams are done with all that is held now."""
    events = [event for event, _ in _pending.copy()]
    return lambda: all(for_device("cuda").has_ended(event) for event in events)


def release_finished() -> None:
    if _pending and not (ops := for_device("cuda")).capturing():
        with _lock:
            while _pending and ops.has_ended(_pending[0][0]):
                _pending.popleft()
