"""A group's error state, as one rank knows it, and the one bounded wait."""

import enum
import os
import time
from collections.abc import Callable
from typing import NoReturn

import numpy as np

from dcp_cupy._arrays import Array
from dcp_cupy._errors import GroupError


class Status(enum.IntEnum):
    """Words in host memory through which kernels and the host signal each other."""

    SILENT_RANK = 0  # 1 + a rank that a kernel gave up waiting for
    GIVE_UP = 1  # from the host: stop waiting for peers
    TOO_FEW_ROWS, PAGE_OUTSIDE, BAD_INDEX, BAD_LENGTH, BAD_REJECTED = range(2, 7)
    BAD_RANGE, BAD_PARENT, BAD_PATH, BAD_PAIR, BAD_LAYER = range(7, 12)


_COMPLAINTS = {
    Status.TOO_FEW_ROWS: "a graph was replayed after a plan with more tokens than it has rows, or with "
    "more requests than its path has",
    Status.PAGE_OUTSIDE: "a step was planned with page ids that its cache does not have; they were skipped",
    Status.BAD_INDEX: "indices must be positions or -1, but one was below -1; it was skipped",
    Status.BAD_LENGTH: "local_lens must be from 0 to the width of scores, but one was not; it was clipped",
    Status.BAD_REJECTED: "rejected must be from 0 to a request's earlier tokens, but one was not; "
    "it was clipped",
    Status.BAD_RANGE: "key_range must lie from 0 to a request's length, but one did not; its row is empty",
    Status.BAD_PARENT: "parents must be -1 or an earlier query, and form a chain in a request of over 64 "
    "queries, but one did not; its row is empty",
    Status.BAD_PATH: "a row of path must hold ascending indices of its request's tokens and then -1, but one "
    "did not; nothing of that request was moved",
    Status.BAD_PAIR: "pairs named a page that a cache does not have; that pair was skipped",
    Status.BAD_LAYER: "a layer's index was not one of the stack's; it stored nothing, and its output is void",
}
_SILENT_RANK = int(Status.SILENT_RANK)  # read in every call, and an enum is slow to look up
_FIRST_COMPLAINT = int(min(_COMPLAINTS))
_SPIN_SECONDS = 0.02


def poll(done: Callable[[], object], seconds: float) -> bool:
    """Calls `done` until it is true, or until `seconds` have passed. Returns whether it came true."""
    if done():
        return True
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        if waited < _SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(2e-4)
    return True


class ErrorState:
    """Once `failure` is set it stays, and every further call on the group raises it."""

    any_timed_out = False  # in this process

    def __init__(self, timeout: float, status: Array = None) -> None:
        self.timeout = timeout
        self.status: Array = np.zeros(len(Status), np.int32) if status is None else status
        self.failure: str | None = None
        self.operation = "start-up"  # the latest collective call, for errors to name
        self.reported = False  # whether the failure has been raised
        self._words = self.status.data

    def look(self) -> None:
        """Takes note of a kernel that gave up waiting."""
        if silent := self._words[_SILENT_RANK]:
            ErrorState.any_timed_out = True
            silence = f"a direct exchange heard nothing from rank {silent - 1} in {self.timeout:g} s"
            self.mark_failed(f"{silence}, in {self.operation} or before it")

    def mark_stuck(self, what: str | None = None) -> None:
        """Takes note that `what`, or the work on the stream, has outlasted the timeout."""
        self.look()  # a kernel that gave up knows which rank it waited for
        ErrorState.any_timed_out = True
        what = what or f"the work up to {self.operation}"
        self.mark_failed(f"{what} did not finish in {self.timeout:g} s: a rank has failed, stalled or left")

    def check(self) -> None:
        if self.failure is not None or self._words[_SILENT_RANK]:
            self.look()
            self.fail(self.failure or "")

    def check_values(self) -> None:
        """Raises, once, what kernels found wrong with values that the host could not check."""
        if any(self._words[_FIRST_COMPLAINT:]):
            found = [word for word in _COMPLAINTS if self._words[word]]
            for word in found:
                self._words[word] = 0
            raise ValueError("; ".join(_COMPLAINTS[word] for word in found))

    def mark_failed(self, reason: str) -> None:
        """Records the first failure."""
        self.failure = self.failure or reason
        self.stop_kernels()

    def stop_kernels(self) -> None:
        """Tells kernels to give up waiting for peers."""
        self._words[Status.GIVE_UP] = 1

    def fail(self, reason: str) -> NoReturn:
        self.mark_failed(reason)
        self.reported = True
        raise GroupError(self.failure)

    def wait(self, done: Callable[[], object], what: str) -> None:
        if not poll(done, self.timeout):
            self.mark_stuck(what)
            self.check()
