"""Recorded work that can be replayed."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Self

from dcp_cupy._groups.transport import Transport
from dcp_cupy._ops import Ops

recording: ContextVar["Graph | None"] = ContextVar("recording", default=None)
warming_up = ContextVar("warming_up", default=False)  # during the call that comes before the recorded one
in_graph = ContextVar("in_graph", default=False)  # during both and, on the CPU, during a replay


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class Graph:
    """What `group.capture` returns. It is closed with any group that it uses."""

    def __init__(self, transport: Transport, begin: Callable[[], None]) -> None:
        self._transport, self._begin = transport, begin
        self._recording: Any = None
        # Run before each replay. They also keep alive whatever the recorded kernels point to.
        self._guards: dict[Any, Callable[[], None]] = {}

    def _record(self, ops: Ops, fn: Callable[[], Any]) -> None:
        fn = _setting(in_graph, True)(fn)
        with _setting(warming_up, True):
            fn()
        with _setting(recording, self):
            self._recording = ops.record(fn)

    def replay(self) -> Any:
        """Runs the work again, on the current stream, and returns what the captured function returned."""
        for guard in self._guards.values():
            guard()
        if self._recording is None:
            raise ValueError("the graph is closed")
        self._begin()
        self._transport.meet("a graph replay")
        result = self._recording.launch()
        self._transport.meet("a graph replay")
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
