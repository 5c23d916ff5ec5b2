"""Notices NCCL work that does not end, even while the host is blocked behind it.

NCCL's kernels wait for ever. A host that copies a result, or whose launches have filled the GPU's queue, then
waits with them, inside a call that no time limit of ours surrounds.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import cupy
from cuda.bindings import driver

from dcp_cupy._error_state import ErrorState
from dcp_cupy._ops.cuda.waits import has_ended

_TICK_SECONDS = 0.5
_GRACE_SECONDS = 1.0  # lets waits that know more, such as a kernel's for one rank, speak first


class Watchdog:
    """Calls `release`, on a thread of its own, once marked work has outlasted the timeout."""

    def __init__(self, errors: ErrorState, release: Callable[[], None]) -> None:
        self._errors, self._release = errors, release
        self._latest: dict[int, Any] = {}  # for each stream, an event after its last work since the last tick
        self._lock, self._stopped = threading.Lock(), threading.Event()
        device = cupy.cuda.runtime.getDevice()
        self._thread = threading.Thread(target=self._run, args=(device,), name="dcp-watchdog", daemon=True)
        self._thread.start()

    def mark(self, stream: Any) -> None:
        """Call it after launching work that waits for other ranks."""
        if stream.ptr and stream.is_capturing():
            return
        with self._lock:
            if (event := self._latest.get(stream.ptr)) is None:
                event = self._latest[stream.ptr] = cupy.cuda.Event(disable_timing=True)
            event.record(stream)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(_TICK_SECONDS)

    def _run(self, device: int) -> None:
        cupy.cuda.runtime.setDevice(device)
        # Or asking after an event would spoil another thread's capture.
        driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        pending: deque[Any] = deque()
        progress = time.monotonic()
        while not self._stopped.wait(_TICK_SECONDS):
            while pending and has_ended(pending[0]):
                pending.popleft()
                progress = time.monotonic()
            if not pending:
                progress = time.monotonic()
            with self._lock:
                pending.extend(self._latest.values())
                self._latest = {}
            if time.monotonic() - progress > self._errors.timeout + _GRACE_SECONDS:
                self._errors.mark_stuck()
                self._release()
                return
