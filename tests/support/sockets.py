"""Ranks of `connect` as threads of the test, on this machine only."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import dcp_cupy as dcp
from dcp_cupy._error_state import poll


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()


def dial(address):
    """A connection to a listener of the test's own, as soon as that listens."""
    made = []

    def attempt():
        with contextlib.suppress(ConnectionRefusedError):
            made.append(socket.create_connection(address, 20))
        return made

    assert poll(attempt, 20)
    return made[0]


@contextlib.contextmanager
def ranks_of(unique_id, size, fn, timeout=20, check=False):
    """Gives a function that starts a rank, and returns the future of `fn(group)`."""

    def run(rank):
        with dcp.connect(unique_id, rank, size, device="cpu", timeout=timeout, check=check) as group:
            return fn(group)

    # The variable keeps `connect` from capping the BLAS threads of this process.
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"), ThreadPoolExecutor(size) as pool:
        yield lambda rank: pool.submit(run, rank)


def connected(size, fn, **options):
    """As `run_local`, over sockets."""
    with ranks_of(dcp.unique_id(), size, fn, **options) as start:
        return [future.result() for future in [start(rank) for rank in range(size)]]
