"""What the ranks of test_closing.py run, with the argument NAME."""

import contextlib
import sys
import time

from mpi4py import MPI

import dcp_cupy as dcp
from dcp_cupy._groups import exit
from tests.support.fault_program import say
from tests.support.lifetimes import warnings_of_closing


def start(timeout, forks=0):
    """Starting takes longer than a stall should be waited for."""
    group = dcp.init(device="cpu")
    for each in group, *(group.fork() for _ in range(forks)):
        each._context.errors.timeout = timeout
    MPI.COMM_WORLD.Barrier()
    return group


def a_stall(forks=0):
    group = start(1, forks)
    if group.rank != 2:
        warning = "the group did not close cleanly: close cannot finish: rank 2 took over 1 s"
        assert warnings_of_closing(group) == [warning]
    MPI.COMM_WORLD.Barrier()
    assert warnings_of_closing(group) == []


def a_stall_with_forks():
    a_stall(forks=3)


def a_stall_before_the_exit():
    exit._FAREWELL_SECONDS = 1
    time.sleep(2.5 * start(0.2).rank)


def a_failure_on_one_rank():
    group = start(20)
    with contextlib.suppress(KeyError), group:
        if group.rank == 1:
            raise KeyError
        assert warnings_of_closing(group) == []


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    say("done")
