"""Groups without MPI: in processes that cannot import mpi4py and, for the start-up, in threads."""

import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dcp_cupy as dcp
from dcp_cupy._error_state import poll
from tests.support.harness import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def launch(without_mpi4py):
    started = []

    def start(name, device, size):
        unique_id = dcp.unique_id().hex()
        for rank in range(size):
            program = [
                sys.executable,
                "-m",
                "tests.support.connect_program",
                name,
                device,
                unique_id,
                str(rank),
                str(size),
            ]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            started.append(subprocess.Popen(program, cwd=ROOT, env=os.environ | without_mpi4py, **pipes))
        return started

    yield start
    for process in started:
        process.kill()
        process.communicate()


def ending(process):
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 0 and output.endswith("done\n"), output
    return output


def test_a_layer_graphs_and_forks(device, launch):
    for process in launch("everything", device, 2):
        ending(process)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("raises", "has failed or left"), ("is killed", "has failed or left"), ("stalls", "took over 2 s")],
)
def test_the_others_learn_which_rank_failed(device, launch, fault, message):
    *others, failed = launch(fault, device, 3)
    for process in others:
        assert re.search(f"after [0-4] s: plan cannot finish: rank 2 {message}", ending(process))
    assert fault == "stalls" or failed.wait(30) != 0


def in_threads(*calls):
    """Each call's result, or its GroupError."""
    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(call) for call in calls]
        return [future.exception(30) or future.result() for future in futures]


def summing(unique_id, rank, size, timeout=20):
    def call():
        with dcp.connect(unique_id, rank, size, device="cpu", timeout=timeout) as group:
            return group.fork().all_reduce(np.full(300_000, rank + 1))[-1]

    return call


@pytest.fixture(autouse=True)
def no_cap_on_this_process(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", "1"))


def test_one_rank_and_two_groups_at_once():
    first, second = dcp.unique_id(), dcp.unique_id()
    assert first != second and len(first) == len(second)
    assert in_threads(summing(first, 1, 2), summing(second, 0, 1), summing(first, 0, 2)) == [3, 1, 3]


def test_over_tcp_with_callers_that_are_no_ranks():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    unique_id = dcp.unique_id(address)

    def knock():
        with socket.socket() as stranger:
            return stranger.connect_ex(address) == 0 and not stranger.sendall(b"GET / HTTP/1.0\r\n\r\n")

    def after_strangers():
        assert poll(knock, 10)
        with pytest.raises(dcp.GroupError, match="rank 0 did not answer"):
            summing(dcp.unique_id(address), 1, 2, timeout=0.3)()
        return summing(unique_id, 1, 2)()

    assert in_threads(summing(unique_id, 0, 2), after_strangers) == [3, 3]


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        ([(0, 3), (1, 3)], "rank 2 took over 1 s"),
        ([(1, 2)], "rank 0 did not answer in 1 s"),
        ([(0, 2), (1, 3)], "size is 2 on rank 0 and 3 on rank 1"),
        ([(0, 3), (1, 3), (1, 3)], "two processes are rank 1"),
    ],
)
def test_a_start_that_cannot_work_ends_on_every_rank(ranks, message):
    unique_id = dcp.unique_id()
    for error in in_threads(*(summing(unique_id, *each, timeout=1) for each in ranks)):
        assert isinstance(error, dcp.GroupError) and message in str(error)


def test_bad_arguments():
    for call, message in [
        (lambda: dcp.connect("id", 0, 1), "must be the bytes from"),
        (lambda: dcp.connect(bytes(128), 0, 1), "must come from dcp.unique_id"),
        (lambda: dcp.connect(dcp.unique_id(), 2, 2), "rank must be from 0 to 1"),
        (lambda: dcp.unique_id("node:1"), "a pair"),
        (lambda: dcp.unique_id(("node", 0)), "the port must be from 1"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
