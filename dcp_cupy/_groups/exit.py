"""How a process that called `init` or `connect` ends, so that it never leaves the job hanging."""

import atexit
import functools
import signal
import sys
import time
from typing import Any

from dcp_cupy._error_state import ErrorState
from dcp_cupy._groups.context import Context

_FORWARDING_SECONDS = 0.2  # for the launcher to pass on the traceback; an abort drops what it has not
_FAREWELL_SECONDS = 10  # for the other ranks to come to their own end, after a failure that was handled

_contexts: list[Context] = []  # the open ones are held, since collecting an NCCL communicator can block
_statuses: list[int] = []
_uses_mpi = False  # through us: a host that only calls `connect` keeps its MPI to itself


def keep(context: Context) -> Context:
    _contexts[:] = [*(each for each in _contexts if not each.closed), context]
    return context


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
    for context in reversed(_contexts):
        if _statuses or (_uses_mpi and mpi.Is_finalized()):
            context.errors.mark_failed("the process is ending")  # so wait for nobody
        context.close()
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
