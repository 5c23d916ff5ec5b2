"""Stream capture that keeps what it allocates."""

import contextlib
from collections.abc import Callable
from typing import Any

import cupy

from dcp_cupy._error_state import poll
from dcp_cupy._ops.cuda.waits import has_ended

_abandoned: list[object] = []


def capturing() -> bool:
    stream = cupy.cuda.get_current_stream()
    return bool(stream.ptr) and stream.is_capturing()


class CudaRecording:
    """A graph of `fn`, whose allocations come from a pool of its own.

    In a shared pool a temporary would pass to its next owner, and every replay would write over it.
    """

    def __init__(self, fn: Callable[[], Any]) -> None:
        self._fn = fn  # and so the arrays that it refers to
        self._pool = cupy.cuda.MemoryPool()
        self._stream = cupy.cuda.Stream(non_blocking=True)  # the default stream cannot capture
        with self._stream, cupy.cuda.using_allocator(self._pool.malloc):
            self._stream.begin_capture()
            try:
                self._result = fn()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # the error may have voided the capture
                    self._stream.end_capture()
                raise
            self._graph = self._stream.end_capture()
        self._graph.upload(cupy.cuda.get_current_stream())
        self._ended = cupy.cuda.Event(disable_timing=True)  # a host's stream may be gone by `close`

    def launch(self) -> Any:
        stream = cupy.cuda.get_current_stream()
        self._graph.launch(stream)
        self._ended.record(stream)
        return self._result

    def close(self, timeout: float) -> None:
        if not poll(lambda: has_ended(self._ended), timeout):
            # A replay is stuck. Freeing would wait for it, and reuse would be written over.
            _abandoned.append((self._result, self._fn, self._pool))
        del self._graph
        del self._result, self._fn, self._pool
