"""Gives each process its GPU. GPUs are known by their UUIDs, since indices differ between processes."""

import collections
import os
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from dcp_cupy._groups.launchers import local_rank
from dcp_cupy._groups.machine import Machine, Place
from dcp_cupy._groups.transport import Transport
from dcp_cupy._ops.devices import SHARED_GPU_WARNING

_OUR_HOST_ID = "dcp_cupy-"
_MIG_WARNING = "several ranks are on MIG instances of one GPU, so NCCL goes over sockets, which is slow"


class Sight(NamedTuple):
    """What one rank can see."""

    gpus: list[str]  # UUIDs, by CUDA index
    local_rank: int
    current: int | None  # None if the host has not chosen a GPU

    def wishes(self) -> list[str]:
        """The GPUs that it may take, the best first. Groups that do not see each other differ in that."""
        if self.current is not None:
            return [self.gpus[self.current]]
        first = self.local_rank % len(self.gpus)
        return self.gpus[first:] + self.gpus[:first]


def assign_gpus(sights: Sequence[Sight]) -> list[int]:
    """Each rank's GPU, by its own index. As many ranks as possible get one to themselves."""
    wishes, holders = [sight.wishes() for sight in sights], dict[str, int]()

    def take_one(rank: int, asked: set[str]) -> bool:
        """A free GPU, or else one whose holder can move: an augmenting path of a bipartite matching."""
        for gpu in sorted(wishes[rank], key=holders.__contains__):
            if gpu not in asked:
                asked.add(gpu)
                if gpu not in holders or take_one(holders[gpu], asked):
                    holders[gpu] = rank
                    return True
        return False

    # Those with no choice go first, so that the others see which GPUs they load.
    by_choice = sorted(range(len(sights)), key=lambda rank: len(wishes[rank]) > 1)
    left_over = [rank for rank in by_choice if not take_one(rank, set())]
    taken, load = {rank: gpu for gpu, rank in holders.items()}, collections.Counter(holders.keys())
    for rank in left_over:
        taken[rank] = min(wishes[rank], key=load.__getitem__)
        load[taken[rank]] += 1
    return [sight.gpus.index(taken[rank]) for rank, sight in enumerate(sights)]


def choose_gpu(world: Transport, machine: Machine, may_move: bool = True) -> int:
    """Collective. A thread that may not move and has chosen no GPU is on the first, as CUDA has it."""
    current = machine.current() if may_move else machine.current() or 0
    sight = Sight([gpu.uuid for gpu in machine.gpus()], local_rank(machine.environ), current)
    return assign_gpus([Sight(*each) for each in world.share("choosing GPUs", sight)])[world.rank]


def share_places(world: Transport, machine: Machine, gpu: int) -> list[Place]:
    """Every rank's GPU. Collective."""
    return [Place(*each) for each in world.share("comparing GPUs", machine.gpus()[gpu])]


def share_a_card(places: Sequence[Place]) -> bool:
    """Whether NCCL would see two of the ranks on one GPU."""
    return len({(place.host, place.bus) for place in places}) < len(places)


def place_on_gpu(world: Transport, machine: Machine, may_move: bool) -> int:
    """Chooses this rank's GPU, warns of sharing, and makes the settings that NCCL needs. Collective."""
    gpu = choose_gpu(world, machine, may_move)
    places = share_places(world, machine, gpu)
    if world.rank == 0 and len({place.uuid for place in places}) < len(places):
        was_kept = (not may_move or machine.current() is not None) and places[0].visible > 1
        hint = "; their GPU was current before the group was formed, so it was kept"
        warnings.warn(SHARED_GPU_WARNING + hint * was_kept, stacklevel=4)
    elif world.rank == 0 and share_a_card(places):
        warnings.warn(_MIG_WARNING, stacklevel=4)
    for name, value in _nccl_settings(places, machine.host).items():
        given = machine.nccl_setting(name)
        if given is None or given.startswith(_OUR_HOST_ID):  # a parent process may have left its own
            machine.environ[name] = value
    return gpu


def _nccl_settings(places: Sequence[Place], host: str) -> dict[str, str]:
    """NCCL reads them once in a process, so they are made even if this group does not need them."""
    settings = {"NCCL_RUNTIME_CONNECT": "0"}  # or the first large message connects, with no time limit
    # NCCL refuses two ranks on one GPU, unless it takes them for separate hosts joined by sockets.
    if share_a_card(places):
        settings["NCCL_HOSTID"] = f"{_OUR_HOST_ID}{host}-{os.getpid()}"
        settings |= {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
        if len({place.host for place in places}) == 1:
            settings["NCCL_SOCKET_IFNAME"] = "lo"
    return settings
