"""Recorded work that can be replayed."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self

from dcp_cupy._groups.transport import Transport
from dcp_cupy._ops.interface import Ops, Recording

recording: ContextVar["Graph | None"] = ContextVar("recording", default=None)


class Graph:
    """What `group.capture` returns. It is closed with any group that it uses."""

    def __init__(self, transport: Transport, begin: Callable[[], None]) -> None:
        self._transport, self._begin = transport, begin
        self._recording: Recording | None = None
        # Run before each replay. They also keep alive whatever the recorded kernels point to.
        self._guards: dict[Any, Callable[[], None]] = {}

    def _record(self, ops: Ops, fn: Callable[[], Any]) -> None:
        token = recording.set(self)
        try:
            self._recording = ops.record(fn)
        finally:
            recording.reset(token)

    def replay(self) -> Any:
        """Runs the work again, on the current stream, and returns what the captured function returned."""
        for guard in self._guards.values():
            guard()
        if self._recording is None:
            raise ValueError("the graph is closed")
        self._begin()
        with self._transport.together("a graph replay"):
            result = self._recording.launch()
        self._transport.launched()
        return result

    def close(self) -> None:
        """Frees the graph and what it allocated. Closing twice is fine."""
        recorded, self._recording = self._recording, None
        if recorded is not None:
            errors = self._transport.errors
            recorded.close(errors.timeout if errors.failure is None else 0)
        self._guards.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
