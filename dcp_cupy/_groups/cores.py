"""Divides a node's cores among CPU ranks. BLAS threads spin, so too many are ruinously slow."""

import contextlib
import os
import socket

from dcp_cupy._errors import log
from dcp_cupy._groups.transport import Transport


def share_cores(world: Transport) -> None:
    """Caps this process's BLAS for good."""
    neighbours = world.share("counting local ranks", socket.gethostname()).count(socket.gethostname())
    cap_blas(neighbours, may_warn=world.rank == 0)


def cap_blas(ranks: int, may_warn: bool = True) -> contextlib.ExitStack:
    """Caps BLAS at the share of one among so many ranks. Closing the result lifts the cap."""
    caps = contextlib.ExitStack()
    if ranks == 1 or {"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
        return caps
    try:
        from threadpoolctl import ThreadpoolController
    except ImportError:
        if may_warn:
            log.warning(
                "dcp_cupy: ranks share this node's cores; set OMP_NUM_THREADS or install threadpoolctl"
            )
        return caps
    share = max(1, (os.cpu_count() or 1) // ranks)
    for library in ThreadpoolController().select(user_api="blas").lib_controllers:
        caps.callback(library.set_num_threads, library.num_threads)
        library.set_num_threads(min(share, library.num_threads))
    return caps
