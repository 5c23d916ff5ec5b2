"""How a process that called `init` or `connect` ends, so that it never leaves the job hanging."""

import atexit
import functools
import signal
import sys
import time
from typing import Any

from dcp_cupy._error_state import ErrorState
from dcp_cupy._groups.group import Group

_FORWARDING_SECONDS = 0.2  # for the launcher to pass on the traceback; an abort drops what it has not
_FAREWELL_SECONDS = 10  # for the other ranks to come to their own end, after a failure that was handled

_groups: list[Group] = []  # the open ones are held, since collecting an NCCL communicator can block
_statuses: list[int] = []
_uses_mpi = False  # through us: a host that only calls `connect` keeps its MPI to itself


def keep(group: Group) -> Group:
    _groups[:] = [*(each for each in _groups if not each._closed), group]
    return group


def end_job_at_exit(status: int) -> None:
    """Makes this process abort the MPI job as it exits, or it would wait for ranks that wait for it."""
    _statuses.append(status)


def _at_exit() -> None:
    mpi: Any = sys.modules.get("mpi4py.MPI")
    has_peers = _uses_mpi and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1
    # Now, not in MPI's own exit handler: before that, collecting an NCCL communicator could block.
    if _statuses and has_peers:
        _flush()
        time.sleep(_FORWARDING_SECONDS)
        mpi.COMM_WORLD.Abort(_statuses[0])
    for group in reversed(_groups):
        if _statuses or (_uses_mpi and mpi.Is_finalized()):
            group._errors.mark_failed("the process is ending")  # so wait for nobody
        group.close()
    if has_peers and ErrorState.any_timed_out:
        # MPI's own exit waits for every rank, and one of them may never come. The alarm then ends this
        # process, and so the job.
        _flush()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_FAREWELL_SECONDS)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def hook_into_exit(*, with_mpi: bool) -> None:
    """Closes groups before MPI ends, and has an uncaught error end the whole job."""
    global _uses_mpi
    _uses_mpi |= with_mpi
    _install_hooks()


@functools.cache
def _install_hooks() -> None:
    report = sys.excepthook

    def on_uncaught(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        report(kind, error, traceback)
        end_job_at_exit(130 if kind is KeyboardInterrupt else 1)

    sys.excepthook = on_uncaught
    atexit.register(_at_exit)
