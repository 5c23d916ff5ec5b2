"""Ranks that are threads of one process: how they meet, and their NumPy collectives."""

import threading
from typing import Any, Self

from dcp_cupy._error_state import ErrorState
from dcp_cupy._groups.pulling import PullingTransport, SharingTransport
from dcp_cupy._groups.transport import mismatch


class Crew:
    """The threads of one `run_local`. A failure in any of their groups releases them all."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.changed = threading.Condition()
        self.failure: str | None = None
        self.finished: set[int] = set()
        self.logged: dict[str, object] = {}
        self.error_states: set[ErrorState] = set()  # of the groups that are open

    def fail(self, reason: str) -> None:
        with self.changed:
            self.failure = self.failure or reason
            self.changed.notify_all()

    def abort(self, reason: str) -> None:
        """Also stops ranks that wait on the device, or that have no meeting ahead."""
        self.fail(reason)
        for errors in self.error_states.copy():
            errors.mark_failed(reason)

    def finish(self, rank: int) -> None:
        with self.changed:
            self.finished.add(rank)
            self.changed.notify_all()


class Meeting:
    """Where the ranks of one group swap values."""

    def __init__(self, crew: Crew) -> None:
        self.crew = crew
        self._present: dict[int, tuple[str, Any]] = {}

    def swap(self, rank: int, what: str, value: Any, errors: ErrorState) -> list[Any]:
        crew = self.crew
        with crew.changed:
            present = self._present
            present[rank] = what, value
            if len(present) == crew.size:
                self._present = {}
                crew.changed.notify_all()
            crew.changed.wait_for(
                lambda: len(present) == crew.size or crew.failure or crew.finished - present.keys(),
                errors.timeout,
            )
            if len(present) < crew.size:
                missing = sorted(set(range(crew.size)) - present.keys())
                gone = [other for other in missing if other in crew.finished]
                late = f"rank {missing[0]} took over {errors.timeout:g} s"
                cause = f"rank {gone[0]} has returned" if gone else late
                crew.fail(f"{what} cannot finish: {cause}")
            elif problem := mismatch([present[other][0] for other in range(crew.size)]):
                crew.fail(problem)
            if crew.failure:
                errors.fail(crew.failure)
        return [present[other][1] for other in range(crew.size)]


class ThreadTransport(PullingTransport):
    """What thread ranks have in common on both devices: each reads the others' buffers."""

    name = "threads"
    _meeting: Meeting

    @classmethod
    def at(cls, meeting: Meeting, rank: int, errors: ErrorState) -> Self:
        transport = cls(rank, meeting.crew.size, errors)
        transport._meeting, transport.logged = meeting, meeting.crew.logged
        meeting.crew.error_states.add(errors)
        return transport

    def share(self, what: str, value: Any) -> list[Any]:
        return self._meeting.swap(self.rank, what, value, self.errors)

    def fork(self, errors: ErrorState) -> Self:
        return self.at(self.share("fork", Meeting(self._meeting.crew))[0], self.rank, errors)

    def close(self) -> None:
        self._meeting.crew.error_states.discard(self.errors)
        super().close()


class CpuThreadTransport(ThreadTransport, SharingTransport):
    pass
