"""`init` and `connect`: groups of processes."""

from typing import TYPE_CHECKING, Any

from dcp_cupy._arrays import integer, one_of
from dcp_cupy._constants import MAX_RANKS
from dcp_cupy._error_state import ErrorState
from dcp_cupy._errors import GroupError
from dcp_cupy._groups.agreement import agree
from dcp_cupy._groups.context import Context
from dcp_cupy._groups.cores import share_cores
from dcp_cupy._groups.exit import hook_into_exit, keep
from dcp_cupy._groups.group import Group, check_pool
from dcp_cupy._groups.launchers import foreign_launcher
from dcp_cupy._groups.machine import this_machine
from dcp_cupy._groups.placement import place_on_gpu
from dcp_cupy._groups.sockets import SocketTransport, read_id
from dcp_cupy._groups.timeouts import check_timeout
from dcp_cupy._groups.transport import Transport
from dcp_cupy._ops import for_device
from dcp_cupy._ops.devices import announce, choose_device

if TYPE_CHECKING:
    from mpi4py import MPI


def init(
    comm: "MPI.Intracomm | None" = None,
    *,
    size: int | None = None,
    device: str = "auto",
    timeout: float = 60.0,
    check: bool = False,
    memory_pool: Any = None,
) -> Group:
    """Forms a group from the ranks of `comm` (by default MPI's world). Every rank of `comm` must call it.

    Args:
        size: cuts `comm` into groups of this many consecutive ranks, and returns this rank's.
        device: "cuda" (NCCL), "cpu" (NumPy over MPI), or "auto" for the GPU if there is one.
        timeout: the longest that any wait for another rank may take, in seconds.
        check: compares every eager collective's arguments across the ranks first. It is slow.
        memory_pool: the CuPy pool that the arena draws on; by default CuPy's default one.
    """
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        advice = 'Install an MPI or the "mpich" extra, or use connect or run_local'
        raise RuntimeError(f"init needs mpi4py and an MPI library. {advice}") from error
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise RuntimeError("init needs MPI to have been started, and not yet finalized")

    from dcp_cupy._groups.mpi import MpiTransport

    hook_into_exit(with_mpi=True)
    comm = MPI.COMM_WORLD if comm is None else comm
    if isinstance(comm, MPI.Comm) and comm == MPI.COMM_NULL:
        raise ValueError("comm is MPI.COMM_NULL: it has been freed, or this rank is not one of its members")
    if not isinstance(comm, MPI.Intracomm):
        raise TypeError(f"comm must be an mpi4py intracommunicator, got {type(comm).__name__}")
    if problem := foreign_launcher(MPI.COMM_WORLD.size, wants_peers=size != 1 and comm != MPI.COMM_SELF):
        raise RuntimeError(problem)
    size = integer("size", comm.size if size is None else size, most=MAX_RANKS)
    if comm.size % size:
        raise ValueError(f"size must divide the communicator's {comm.size} ranks, got {size}")
    one_of("device", device, ("auto", "cuda", "cpu"))
    timeout = check_timeout(timeout)

    world = MpiTransport.over_copy_of(comm, ErrorState(timeout))
    try:
        chosen = _settle(world, device, size, bool(check), memory_pool, may_move=True)
        host = world.split(size, ErrorState(timeout))
    finally:
        world.close()
    host.errors = for_device(chosen).new_error_state(timeout)
    return _group(host, chosen, check, memory_pool)


def connect(
    unique_id: bytes,
    rank: int,
    size: int,
    *,
    device: str = "auto",
    timeout: float = 60.0,
    check: bool = False,
    memory_pool: Any = None,
) -> Group:
    """Forms a group of processes that the host has launched, on the current GPU, without MPI.

    Every rank gives the same `unique_id()`. The options are as for `init`.
    """
    rendezvous, size = read_id(unique_id), integer("size", size, most=MAX_RANKS)
    rank, timeout = integer("rank", rank, 0, size - 1), check_timeout(timeout)
    one_of("device", device, ("auto", "cuda", "cpu"))
    hook_into_exit(with_mpi=False)
    host = SocketTransport.at(rendezvous, rank, size, ErrorState(timeout))
    try:
        chosen = _settle(host, device, size, bool(check), memory_pool, may_move=False)
        host.errors = for_device(chosen).new_error_state(timeout)
        return _group(host, chosen, check, memory_pool)
    except BaseException:
        host.close()
        raise


def _group(host: Transport, device: str, check: bool, memory_pool: Any) -> Group:
    if device == "cuda":
        from dcp_cupy._groups.nccl import NcclTransport

        host = NcclTransport(host)
    return Group(keep(Context(host, check, memory_pool)))


def _settle(
    world: Transport, device: str, size: int, check: bool, memory_pool: Any, *, may_move: bool
) -> str:
    """Agrees on the device, and takes this rank's place on it."""
    problem: Exception | None = None
    try:
        chosen = choose_device(device, needs_nccl=size > 1)
        check_pool(memory_pool, chosen)
    except (RuntimeError, TypeError, ValueError) as error:
        problem = error
    reasons = world.share("choosing the device", problem and str(problem))
    if problem:
        raise problem
    for rank, reason in enumerate(reasons):
        if reason:
            raise GroupError(f"rank {rank} could not start: {reason}")
    agree(world, "forming the group", {"device": chosen, "size": size, "check": check})
    if device == "auto" and world.rank == 0:
        announce(chosen)
    if chosen == "cuda":
        from cupy.cuda import runtime

        runtime.setDevice(place_on_gpu(world, this_machine(), may_move))
    else:
        share_cores(world)
    return chosen
