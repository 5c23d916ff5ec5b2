"""`init`: a group from an MPI communicator."""

import os
import socket
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

from dcp_cupy._arrays import integer, one_of, real
from dcp_cupy._errors import GroupError
from dcp_cupy._groups.agreement import agree
from dcp_cupy._groups.devices import SHARED_GPU_WARNING, announce, choose_device, log
from dcp_cupy._groups.exit import hook_into_exit, keep
from dcp_cupy._groups.group import Group
from dcp_cupy._groups.transport import MAX_RANKS, Transport
from dcp_cupy._ops import for_device
from dcp_cupy._watch import Watch

if TYPE_CHECKING:
    from mpi4py import MPI


def init(
    comm: "MPI.Intracomm | None" = None,
    *,
    size: int | None = None,
    device: str = "auto",
    timeout: float = 60.0,
    check: bool = False,
) -> Group:
    """Forms a group from the ranks of `comm` (by default MPI's world). Every rank of `comm` must call it.

    Args:
        size: cuts `comm` into groups of this many consecutive ranks, and returns this rank's.
        device: "cuda" (NCCL), "cpu" (NumPy over MPI), or "auto" for the GPU if there is one.
        timeout: the longest that any wait for another rank may take, in seconds.
        check: compares every eager collective's arguments across the ranks first. It is slow.
    """
    from mpi4py import MPI

    from dcp_cupy._groups.mpi import MpiTransport

    hook_into_exit()
    comm = MPI.COMM_WORLD if comm is None else comm
    if not isinstance(comm, MPI.Intracomm):
        raise TypeError(f"comm must be an mpi4py intracommunicator, got {type(comm).__name__}")
    _check_launcher(MPI.COMM_WORLD.size)
    size = integer("size", comm.size if size is None else size, most=MAX_RANKS)
    if comm.size % size:
        raise ValueError(f"size must divide the communicator's {comm.size} ranks, got {size}")
    one_of("device", device, ("auto", "cuda", "cpu"))
    timeout = real("timeout", timeout, positive=True)

    world = MpiTransport.over_copy_of(comm, Watch(timeout))
    try:
        chosen = _agree_on_device(world, device, size, bool(check))
        if chosen == "cuda":
            _place_on_gpu(world)
        else:
            _share_cores(world)
        own = world.comm.Split(world.rank // size, world.rank)
    finally:
        world.close()
    transport: Transport = MpiTransport(MPI.Intracomm(own), for_device(chosen).new_watch(timeout))
    if chosen == "cuda":
        from dcp_cupy._groups.nccl import NcclTransport

        transport = NcclTransport(transport)
    return keep(Group(transport, check))


def _check_launcher(world_size: int) -> None:
    """Under another MPI's launcher, every process believes that it is alone."""
    for variable in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        if world_size == 1 and os.environ.get(variable, "1") != "1":
            raise RuntimeError(
                f"the launcher started {os.environ[variable]} ranks, but MPI sees 1: "
                "use the mpiexec of the MPI library that mpi4py loads"
            )


def _agree_on_device(world: Transport, device: str, size: int, check: bool) -> str:
    problem = None
    try:
        chosen = choose_device(device, needs_nccl=size > 1)
    except RuntimeError as error:
        problem = error
    reasons = world.share("choosing the device", problem and str(problem))
    if problem:
        raise problem
    for rank, reason in enumerate(reasons):
        if reason:
            raise GroupError(f"rank {rank} could not start: {reason}")
    agree(world, "init", {"device": chosen, "size": size, "check": check})
    if device == "auto" and world.rank == 0:
        announce(chosen)
    return chosen


def _share_cores(world: Transport) -> None:
    """Caps BLAS at this rank's share of the node. Its threads spin, so too many are ruinously slow."""
    neighbours = world.share("counting local ranks", socket.gethostname()).count(socket.gethostname())
    if neighbours == 1 or {"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
        return
    try:
        from threadpoolctl import ThreadpoolController
    except ImportError:
        if world.rank == 0:
            log.warning(
                "dcp_cupy: ranks share this node's cores; set OMP_NUM_THREADS or install threadpoolctl"
            )
        return
    share = max(1, (os.cpu_count() or 1) // neighbours)
    for library in ThreadpoolController().select(user_api="blas").lib_controllers:
        library.set_num_threads(min(share, library.num_threads))


class Sight(NamedTuple):
    """What one rank can see."""

    host: str
    gpus: list[Any]  # an identity for each visible GPU
    current: int


def assign_gpus(sights: list[Sight]) -> list[int]:
    """Each rank's GPU: by local rank, unless the ranks of its node already sit on GPUs of their own."""
    chosen = []
    for rank, sight in enumerate(sights):
        local = [other for other in sights if other.host == sight.host]
        apart = len({other.gpus[other.current] for other in local}) == len(local)
        local_rank = sum(other.host == sight.host for other in sights[:rank])
        chosen.append(sight.current if apart else local_rank % len(sight.gpus))
    return chosen


def _place_on_gpu(world: Transport) -> None:
    from cuda.bindings import driver
    from cupy.cuda import runtime

    gpus = [bytes(driver.cuDeviceGetUuid(index)[1].bytes) for index in range(runtime.getDeviceCount())]
    sights = world.share("choosing GPUs", Sight(socket.gethostname(), gpus, runtime.getDevice()))
    indices = assign_gpus(sights)
    runtime.setDevice(indices[world.rank])
    places = [(sight.host, sight.gpus[index]) for sight, index in zip(sights, indices, strict=True)]
    if len(set(places)) == len(places):
        return
    if world.rank == 0:
        warnings.warn(SHARED_GPU_WARNING, stacklevel=3)
    # NCCL refuses two ranks on one GPU, unless it takes them for separate hosts joined by sockets.
    # It reads these settings once in a process, so they are made even if this group does not need them.
    os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.getpid()}"
    os.environ.setdefault("NCCL_NET", "Socket")
    os.environ.setdefault("NCCL_IB_DISABLE", "1")
    if len({sight.host for sight in sights}) == 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
