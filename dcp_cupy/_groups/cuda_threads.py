"""Ranks that are threads with a stream each on one GPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

import cupy

from dcp_cupy._arrays import FLOAT32, Array, DType
from dcp_cupy._error_state import ErrorState
from dcp_cupy._errors import GroupError
from dcp_cupy._groups.peers import CudaTransport
from dcp_cupy._groups.threads import ThreadTransport
from dcp_cupy._launches import AT_ONCE
from dcp_cupy._ops.cuda import pull

# Streams are kept: each has its own hardware queue and its own free list in CuPy's memory pool.
_spare_streams: dict[int, list[Any]] = {}


@contextlib.contextmanager
def _using(device: int, stream: Any) -> Iterator[None]:
    cupy.cuda.runtime.setDevice(device)
    with stream:
        yield


@contextlib.contextmanager
def rank_streams(count: int) -> Iterator[list[Any]]:
    """For each rank's thread a context with this GPU and a stream that follows the caller's work so far."""
    device = cupy.cuda.runtime.getDevice()
    spare = _spare_streams.setdefault(device, [])
    streams = [spare.pop() if spare else cupy.cuda.Stream(non_blocking=True) for _ in range(count)]
    ready = cupy.cuda.get_current_stream().record()
    for stream in streams:
        stream.wait_event(ready)
    try:
        yield [_using(device, stream) for stream in streams]
    finally:
        spare.extend(stream for stream in reversed(streams) if stream.done)


class CudaThreadTransport(ThreadTransport, CudaTransport):
    ranks_share_process = must_meet = True

    def __init__(self, rank: int, size: int, errors: ErrorState) -> None:
        super().__init__(rank, size, errors)
        self._recv_buffers: list[Array] = []
        self._events = [cupy.cuda.Event(disable_timing=True) for _ in range(2)]
        self._knocks = cupy.zeros((size + 1, 1, 1, 4), FLOAT32)

    def _map_peers(self, recv: Array) -> list[int]:
        self._recv_buffers = self.share("peer set-up", recv)
        return [each.data.ptr + self.rank * recv.shape[1] for each in self._recv_buffers]

    def _unmap_peers(self) -> None:
        self._recv_buffers = []

    def prepare(self, dtype: DType) -> None:
        pull.warm_up(dtype)
        self.peer_buffer()

    def meet(self, what: str) -> None:
        """Between two meetings the ranks do nothing but launch.

        Loading a module or allocating can wait for a spinning kernel while it holds the driver's lock, and
        so keep the peer that the kernel waits for from launching. If a meeting fails the launch still goes
        ahead, gives up and writes NaN, as it would between processes.
        """
        if not self._ops.capturing():
            with contextlib.suppress(GroupError):
                self.share(what, None)

    def _fence(self, what: str, value: Any, event: Any) -> list[Any]:
        """Swaps values, and holds this rank's stream until every rank's has got this far."""
        if self._ops.capturing():
            # Events cannot order separate graphs, so the ranks knock at each other on the device.
            if (buffer := self.peer_buffer()) is None:
                raise ValueError(f"thread ranks cannot be captured: {self.no_peers_because}")
            self._ops.send(AT_ONCE, [self._knocks[-1]], self._knocks[:-1], buffer, None)
            return self.share(f"{what}, captured", value)
        stream = cupy.cuda.get_current_stream()
        event.record(stream)
        values, events = zip(*self.share(what, (value, event)), strict=True)
        for other in events:
            stream.wait_event(other)
        return list(values)

    def _pull(self, what: str, x: Array, out: Array, scatters: bool, sums: bool) -> None:
        self.peer_buffer()  # now, in case the next call is captured
        offset = self.rank * (x.nbytes // self.size) if scatters else 0
        addresses = [address + offset for address in self._fence(what, x.data.ptr, self._events[0])]
        (pull.add_up if sums else pull.concatenate)(addresses, out)
        self._fence(what, None, self._events[1])

    def close(self) -> None:
        super().close()
        self._unmap_peers()
