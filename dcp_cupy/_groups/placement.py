"""Gives each process its GPU."""

import os
import socket
import warnings
from typing import Any, NamedTuple

from dcp_cupy._groups.transport import Transport
from dcp_cupy._ops.devices import SHARED_GPU_WARNING


class Sight(NamedTuple):
    """What one rank can see."""

    host: str
    gpus: list[Any]  # an identity for each visible GPU
    current: int | None  # None if the host has not chosen one


def assign_gpus(sights: list[Sight]) -> list[int]:
    """Each rank's GPU: the host's choice, or else by local rank."""
    chosen = []
    for rank, sight in enumerate(sights):
        local_rank = sum(other.host == sight.host for other in sights[:rank])
        chosen.append(local_rank % len(sight.gpus) if sight.current is None else sight.current)
    return chosen


def place_on_gpu(world: Transport, may_move: bool) -> None:
    from cuda.bindings import driver
    from cupy.cuda import runtime

    # Choosing a GPU, or using one, gives the thread a context.
    is_free = may_move and not int(driver.cuCtxGetCurrent()[1] or 0)
    gpus = [bytes(driver.cuDeviceGetUuid(index)[1].bytes) for index in range(runtime.getDeviceCount())]
    sight = Sight(socket.gethostname(), gpus, None if is_free else runtime.getDevice())
    sights = [Sight(*each) for each in world.share("choosing GPUs", sight)]
    indices = assign_gpus(sights)
    runtime.setDevice(indices[world.rank])
    places = [(sight.host, sight.gpus[index]) for sight, index in zip(sights, indices, strict=True)]
    if len(set(places)) == len(places):
        return
    if world.rank == 0:
        hint = "; their GPU was current before the group was formed, so it was kept"
        warnings.warn(SHARED_GPU_WARNING + hint * (not is_free and len(gpus) > 1), stacklevel=4)
    # NCCL refuses two ranks on one GPU, unless it takes them for separate hosts joined by sockets.
    # It reads these settings once in a process, so they are made even if this group does not need them.
    os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.getpid()}"
    os.environ.setdefault("NCCL_NET", "Socket")
    os.environ.setdefault("NCCL_IB_DISABLE", "1")
    if len({sight.host for sight in sights}) == 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
