"""`run_local`: a group of threads."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from dcp_cupy._arrays import integer
from dcp_cupy._constants import MAX_RANKS
from dcp_cupy._error_state import poll
from dcp_cupy._groups.context import Context
from dcp_cupy._groups.cores import cap_blas
from dcp_cupy._groups.group import Group, check_pool
from dcp_cupy._groups.threads import CpuThreadTransport, Crew, Meeting, ThreadTransport
from dcp_cupy._groups.timeouts import check_timeout
from dcp_cupy._ops import for_device
from dcp_cupy._ops.devices import SHARED_GPU_WARNING, announce, choose_device

T = TypeVar("T")
_Place = tuple[type[ThreadTransport], contextlib.AbstractContextManager[Any]]


def run_local(
    size: int,
    fn: Callable[[Group], T],
    *,
    device: str = "auto",
    timeout: float = 60.0,
    check: bool = False,
    memory_pool: Any = None,
) -> list[T]:
    """Calls `fn(group)` on `size` ranks that are threads of this process, and returns the results by rank.

    It needs neither MPI nor NCCL. On the GPU each rank has a stream of its own on the current device.
    If a rank raises, the others are released and that exception is raised. The options are as for `init`.
    """
    size, timeout = integer("size", size, most=MAX_RANKS), check_timeout(timeout)
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    # Ranks that wait for each other on the device each need a hardware queue. CUDA reads this as it starts.
    if device != "cpu":
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    chosen = choose_device(device, needs_nccl=False)
    check_pool(memory_pool, chosen)
    if device == "auto":
        announce(chosen)
    if chosen == "cuda" and size > 1:
        warnings.warn(SHARED_GPU_WARNING, stacklevel=2)

    meeting = Meeting(Crew(size))
    results: list[Any] = [None] * size
    raised: list[BaseException] = []

    def run_rank(
        rank: int, kind: type[ThreadTransport], place: contextlib.AbstractContextManager[Any]
    ) -> None:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(place)
                transport = kind.at(meeting, rank, for_device(chosen).new_error_state(timeout))
                group = Group(context := Context(transport, check, memory_pool))
                stack.callback(group.close)
                results[rank] = fn(group)
                if not context.closed and not context.errors.reported:
                    group.synchronize()
            except BaseException as error:
                raised.append(error)
                meeting.crew.abort(f"rank {rank} raised {error!r}")
            meeting.crew.finish(rank)

    with _places(chosen, size) as places:
        threads = [
            threading.Thread(target=run_rank, args=(rank, *place), name=f"dcp-rank-{rank}", daemon=True)
            for rank, place in enumerate(places)
        ]
        for thread in threads:
            thread.start()
        _join(threads, meeting.crew, raised, timeout)
    if raised:
        raise raised[0]
    return results


def _join(threads: list[threading.Thread], crew: Crew, raised: list[BaseException], timeout: float) -> None:
    """Waits for the ranks: for as long as they take, but after an error only for `timeout`."""
    try:
        for thread in threads:
            while thread.is_alive() and not raised:
                thread.join(0.1)
    except BaseException:
        crew.abort("run_local was interrupted")
        raise
    poll(lambda: not any(thread.is_alive() for thread in threads), timeout)


@contextlib.contextmanager
def _places(device: str, size: int) -> Iterator[list[_Place]]:
    """For each rank its transport, and the context that its thread works in."""
    if device == "cpu":
        with cap_blas(size):
            yield [(CpuThreadTransport, contextlib.nullcontext())] * size
        return
    from dcp_cupy._groups.cuda_threads import CudaThreadTransport, rank_streams

    with rank_streams(size) as streams:
        yield [(CudaThreadTransport, stream) for stream in streams]
