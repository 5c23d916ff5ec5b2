"""What the ranks of test_faults.py run, with the arguments NAME DEVICE FOLDER [ARGUMENT].

Each leaves its process id in FOLDER, and prints what it saw.
"""

import functools
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.disagreements import check_disagreement, check_one_rank_refusing_a_plan
from tests.support.harness import host, put, wide

FOREVER = 600
FAULTS = {
    "raises": lambda: {}["the cause"],
    "exits": lambda: sys.exit(3),
    "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "is interrupted": lambda: (os.kill(os.getpid(), signal.SIGINT), time.sleep(FOREVER)),
    "stalls": lambda: time.sleep(FOREVER),
}


def say(text):
    os.write(1, f"{text}\n".encode())


def start(device):
    """Starting takes longer than the faults should be waited for."""
    group = dcp.init(device=device)
    dcp.reserve(group, max_tokens=1, heads=2, q_dim=8, v_dim=8, dtype="float32")
    group._context.errors.timeout = 3
    return group


def report(wait):
    began = time.monotonic()
    with pytest.raises(dcp.GroupError) as caught:
        wait()
    say(f"after {time.monotonic() - began:.0f} s: {caught.value}")


def at_start_up(device, fault):
    """Rank 0 fails just before the ranks start NCCL."""
    from mpi4py import MPI

    from dcp_cupy._groups import bootstrap

    dcp.init(device=device, size=1).close()  # starting CUDA is not what is timed
    if MPI.COMM_WORLD.rank == 0:
        bootstrap.for_device = lambda _: FAULTS[fault]()
    MPI.COMM_WORLD.Barrier()
    report(lambda: dcp.init(device=device, timeout=5).all_reduce(np.ones(1)))


def in_mid_run(device, fault, how):
    """Rank 1 fails while rank 0 has a live graph. Rank 0 handles the error, and tries to end normally."""
    group = start(device)
    strategy = "direct" if "direct" in how else "a2a"
    partial, lse = put(group, np.ones((1, 2, 8))), put(group, np.zeros((1, 2)))
    call = functools.partial(dcp.combine, partial, lse, group, strategy=strategy)
    graph, outs = group.capture(call), []
    group.synchronize()
    if group.rank == 1:
        FAULTS[fault]()

    def wait():
        outs.append(graph.replay() if "graph" in how else call())
        if "copy" in how:  # a wait that is not ours
            host(outs[0])
        group.synchronize()

    report(wait)
    assert strategy != "direct" or np.isnan(wide(outs[0])).all()
    with pytest.raises(dcp.GroupError):
        call()
    group.close()
    group.close()
    say("closed")


def among_threads(device, fault):
    def body(group):
        group.all_reduce(put(group, [1]))
        if group.rank == 1:
            FAULTS[fault]()
        group.all_reduce(put(group, [1]))

    dcp.run_local(2, body, device=device, timeout=15 if device == "cuda" else 2)


def disagreements(device):
    with dcp.init(device=device) as plain, dcp.init(device=device, check=True) as checking:
        check_one_rank_refusing_a_plan(plain)
        for group, name in [
            (plain, "batches"),
            (plain, "a skipped call"),
            (checking, "kv"),
            (checking, "calls"),
        ]:
            check_disagreement(group.fork(), name)
    say("done")


if __name__ == "__main__":
    name, device, folder, *arguments = sys.argv[1:]
    Path(folder, str(os.getpid())).touch()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    globals()[name](device, *arguments)
