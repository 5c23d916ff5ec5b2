"""The inside of a `Group`: what the rest of the package works with."""

import contextlib
import functools
import logging
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from dcp_cupy._arena import Arena
from dcp_cupy._arrays import Array, is_ref
from dcp_cupy._error_state import poll
from dcp_cupy._errors import GroupError, log
from dcp_cupy._groups.agreement import Facts, agree
from dcp_cupy._groups.graph import Graph, recording, warming_up
from dcp_cupy._groups.transport import Transport
from dcp_cupy._interop import keepalive
from dcp_cupy._launches import Call, Check, LaunchCache, Slots
from dcp_cupy._ops import for_device

_GIVE_UP_SECONDS = 2.0  # for kernels that have been told to stop waiting


class Context:
    """One rank's transport, device, scratch memory, error state and launch caches.

    Attributes:
        compares_calls: the `check=` of the group.
        calls: the launch cache of the exchange functions and the collectives.
        step_calls: the same for calls that depend on a step's lengths, and so soon go out of date.
        kept: what a host's compiled programs refer to, until the group closes.
    """

    def __init__(self, transport: Transport, check: bool = False, memory_pool: Any = None) -> None:
        self.transport, self.errors = transport, transport.errors
        self.rank, self.size = transport.rank, transport.size
        self.ops = for_device(transport.device)
        self.xp, self.gpu = self.ops.xp, self.ops.current_gpu()
        self.compares_calls, self.closed, self._memory_pool = bool(check), False, memory_pool
        allocate = functools.partial(self.ops.allocate, pool=memory_pool)
        self.arena = Arena(allocate, keep_outgrown=self.gpu is not None)
        self._collectives = 0
        self._forks: list[Context] = []
        self._channels: list[Transport] = []
        self.kept: dict[Hashable, Any] = {}
        self._graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self._caches: weakref.WeakSet[LaunchCache] = weakref.WeakSet()
        self.calls, self.step_calls = self.new_launch_cache(1024), self.new_launch_cache(64)

    def new_launch_cache(self, capacity: int) -> LaunchCache:
        """It is emptied when the group closes, since launches hold the group's memory."""
        self._caches.add(cache := LaunchCache(self.ops, capacity))
        return cache

    def ready(self) -> None:
        """The start of every call."""
        if self.closed:
            raise GroupError("the group is closed")
        if self.ops.current_gpu() != self.gpu:
            raise ValueError(f"the group is on GPU {self.gpu}, but this thread's is {self.ops.current_gpu()}")
        self.errors.check()
        if (graph := recording.get()) is not None:
            self._join(graph)

    def call(self, check: Check, arguments: Sequence[Any], *options: Hashable) -> Any:
        """Checks a call, builds or finds its launches, and runs them. The check gets this context too."""
        call, slots = self.calls.find(check, arguments, (self, *options))
        return self.run(call, slots)

    def run(self, call: Call, slots: Slots, more_facts: Callable[..., Facts] = lambda *_: {}) -> Any:
        if call.operation:
            self.errors.operation, self._collectives = call.operation, self._collectives + 1
            if self.compares_calls and not self.ops.capturing():
                facts = {k: f"{x.dtype} {list(x.shape)}" if is_ref(x) else x for k, x in call.alike.items()}
                self.agree(call.operation, {**facts, **more_facts(call, slots)})
        return call.run(slots, self.arena)

    def _count_replay(self) -> None:
        self.errors.operation, self._collectives = "a graph replay", self._collectives + 1

    def agree(self, what: str, facts: Facts, refusal: Exception | None = None, remark: str = "") -> str:
        facts = {"the number of collective calls so far": self._collectives, **facts}
        return agree(self.transport, what, facts, refusal, remark)

    def refuse_capture(self, what: str, why: str = "it takes values from the host") -> None:
        """The CPU could capture anything, but a program that is tested there should run on the GPU too."""
        if self.ops.capturing():
            raise ValueError(f"{what} cannot be captured: {why}")
        if self.gpu is None and warming_up.get():
            self.log_once(f"{what} cannot be captured on a GPU: {why}")

    def log_once(self, message: str, level: int = logging.WARNING) -> None:
        """Once for the group in this process, even if several of its ranks are threads here."""
        if self.transport.logged.setdefault(message, token := object()) is token:
            log.log(level, "dcp_cupy: %s", message)

    def drain(self) -> bool:
        """Waits for the stream, marks the group as failed if need be, and returns whether it is idle."""
        errors, idle = self.errors, self.ops.idle
        poll(lambda: errors.failure is not None or idle(), errors.timeout)
        late = not idle()
        if late:
            errors.stop_kernels()
        drained = poll(idle, _GIVE_UP_SECONDS)
        keepalive.release_finished()
        if fault := self.ops.fault():
            errors.mark_failed(f"CUDA has failed on rank {self.rank}: {fault}")
        errors.look()
        if late:
            errors.mark_stuck()
        return drained

    def synchronize(self) -> None:
        self.drain()
        if self.errors.failure and (fault := self.ops.fault()):
            self.errors.reported = True
            raise fault
        self.ready()

    def fetch(self, array: Array) -> Array:
        """Its values on the host, after a wait for the GPU that is bounded."""
        self.synchronize()
        return self.ops.to_host(array)

    def capture(self, fn: Callable[[], Any]) -> Graph:
        graph = Graph(self.transport, self._count_replay)
        self._join(graph)
        graph._record(self.ops, fn)
        return graph

    def _join(self, graph: Graph) -> None:
        self._graphs.add(graph)
        graph._guards[self] = self.ready

    def fork(self) -> "Context":
        transport = self.transport.fork(self.ops.new_error_state(self.errors.timeout))
        self._forks = [fork for fork in self._forks if not fork.closed]
        self._forks.append(Context(transport, self.compares_calls, self._memory_pool))
        return self._forks[-1]

    def second_channel(self) -> Transport:
        """For host values that must not queue behind the group's own. Collective; it shares its failures."""
        self._channels.append(self.transport.fork_host())
        return self._channels[-1]

    def close(self) -> None:
        if failure := self._shut():
            warnings.warn(f"the group did not close cleanly: {failure}", stacklevel=3)

    def _shut(self) -> str | None:
        """Returns the failure, if it is one that closing has brought to light."""
        if self.closed:
            return None
        self.closed, healthy = True, self.errors.failure is None
        with self.ops.on_gpu(self.gpu):
            self._release()
        return self.errors.failure if healthy else None

    def _release(self) -> None:
        errors = self.errors
        others_done = (lambda: True) if self.gpu is None else keepalive.work_so_far()
        poll(lambda: errors.failure is not None or others_done(), errors.timeout)
        drained = self.drain() and others_done()
        for fork in self._forks:
            if errors.failure is not None:
                fork.errors.mark_failed(errors.failure)
            if failure := fork._shut():  # so that a late rank is waited for only once
                errors.mark_failed(failure)
        for graph in list(self._graphs):
            graph.close()
        with contextlib.suppress(GroupError):
            self.transport.take_leave()
        for transport in (*self._channels, self.transport):
            transport.close()
        if drained:
            self.kept.clear()
            self.arena._release()
            for cache in list(self._caches):
                cache.clear()
