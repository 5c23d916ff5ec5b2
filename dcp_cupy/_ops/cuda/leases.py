"""Holds another library's memory until our stream is done with it.

A call returns before its kernels run. The caller may then drop an array, and its library, which knows only
its own streams, would hand the memory out again.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import cupy

_NO_WAIT, _LEGACY_STREAM = -1, 1  # as DLPack names streams
_lock = threading.Lock()
_pending: deque[tuple[Any, Any]] = deque()  # an event, and what it holds; they end in order


def capturing() -> bool:
    stream = cupy.cuda.get_current_stream()
    return bool(stream.ptr) and stream.is_capturing()


def stream_for_producer(device: int | None) -> int:
    if device not in (None, current := cupy.cuda.runtime.getDevice()):
        raise BufferError(f"it lies on GPU {device}, but GPU {current} is current")
    # A capture cannot wait for work outside it.
    return _NO_WAIT if capturing() else cupy.cuda.get_current_stream().ptr or _LEGACY_STREAM


class Lease:
    """Dies with the views of `holder`'s memory, and so just after the last launch that can use it."""

    __slots__ = ("_device", "_holder")

    def __init__(self, holder: Any) -> None:
        self._holder, self._device = holder, cupy.cuda.Device()
        end_finished()

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():
            with self._device:
                mark(self._holder)


def mark(holder: Any = None) -> None:
    """Keeps `holder`, and every lease that dies later, until the current stream has got this far."""
    if not capturing():
        event = cupy.cuda.Event(disable_timing=True)
        event.record()
        _pending.append((event, holder))  # no lock: a finalizer may call this at any moment


def work_so_far() -> Callable[[], bool]:
    events = [event for event, _ in _pending.copy()]
    return lambda: all(event.done for event in events)


def end_finished() -> None:
    if _pending and not capturing():
        with _lock:
            while _pending and _pending[0][0].done:
                _pending.popleft()
