"""Ranks that are threads of one process: how they meet, and their NumPy collectives."""

import threading
from typing import Any, Self

from dcp_cupy._groups.pulling import PullingTransport, SharingTransport
from dcp_cupy._groups.transport import mismatch
from dcp_cupy._watch import Watch


class Crew:
    """The threads of one `run_local`. A failure in any of their groups releases them all."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.changed = threading.Condition()
        self.failure: str | None = None
        self.finished: set[int] = set()
        self.watches: list[Watch] = []

    def fail(self, reason: str) -> None:
        with self.changed:
            self.failure = self.failure or reason
            self.changed.notify_all()

    def abort(self, reason: str) -> None:
        """Also stops ranks that wait on the device, or that have no meeting ahead."""
        self.fail(reason)
        for watch in self.watches:
            watch.mark_failed(reason)

    def finish(self, rank: int) -> None:
        with self.changed:
            self.finished.add(rank)
            self.changed.notify_all()


class Meeting:
    """Where the ranks of one group swap values."""

    def __init__(self, crew: Crew) -> None:
        self.crew = crew
        self._present: dict[int, tuple[str, Any]] = {}

    def swap(self, rank: int, what: str, value: Any, watch: Watch) -> list[Any]:
        crew = self.crew
        with crew.changed:
            present = self._present
            present[rank] = what, value
            if len(present) == crew.size:
                self._present = {}
                crew.changed.notify_all()
            crew.changed.wait_for(
                lambda: len(present) == crew.size or crew.failure or crew.finished - present.keys(),
                watch.timeout,
            )
            if len(present) < crew.size:
                missing = sorted(set(range(crew.size)) - present.keys())
                gone = [other for other in missing if other in crew.finished]
                cause = (
                    f"rank {gone[0]} has returned"
                    if gone
                    else f"rank {missing[0]} took over {watch.timeout:g} s"
                )
                crew.fail(f"{what} cannot finish: {cause}")
            elif problem := mismatch([present[other][0] for other in range(crew.size)]):
                crew.fail(problem)
            if crew.failure:
                watch.fail(crew.failure)
        return [present[other][1] for other in range(crew.size)]


class ThreadTransport(PullingTransport):
    """What thread ranks have in common on both devices: each reads the others' buffers."""

    name = "threads"
    _meeting: Meeting

    @classmethod
    def at(cls, meeting: Meeting, rank: int, watch: Watch) -> Self:
        transport = cls(rank, meeting.crew.size, watch)
        transport._meeting = meeting
        meeting.crew.watches.append(watch)
        return transport

    def share(self, what: str, value: Any) -> list[Any]:
        return self._meeting.swap(self.rank, what, value, self.watch)

    def fork(self, watch: Watch) -> Self:
        return self.at(self.share("fork", Meeting(self._meeting.crew))[0], self.rank, watch)


class CpuThreadTransport(ThreadTransport, SharingTransport):
    pass
