"""A CUDA fault is reported as itself, and not as a rank that has stalled."""

import sys

import pytest

import dcp_cupy as dcp
from dcp_cupy._ops import for_device
from tests.support.harness import assert_succeeded, command, run

FAULTING_PROGRAM = """
import cupy, pytest
import dcp_cupy as dcp

def body(group):
    x = cupy.ones(1)
    graph = group.capture(lambda: group.all_reduce(x))
    cupy.RawKernel('extern "C" __global__ void bad(int* x) { *x = 1; }', "bad")((1,), (1,), (8,))
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="illegal memory access"):
        group.synchronize()
    with pytest.raises(dcp.GroupError, match="CUDA has failed on rank 0"):
        graph.replay()

dcp.run_local(1, body, device="cuda", timeout=600)
"""


@pytest.mark.gpu
def test_synchronize_raises_a_kernels_fault_without_waiting_for_the_timeout():
    """It has a process of its own, since CUDA does not recover."""
    assert_succeeded(command(sys.executable, "-c", FAULTING_PROGRAM, seconds=40))


def test_a_fault_fails_the_group_and_leaves_it_able_to_close(monkeypatch):
    monkeypatch.setattr(for_device("cpu"), "fault", lambda: RuntimeError("an illegal address"), raising=False)

    def body(group):
        with pytest.raises(RuntimeError, match=r"^an illegal address"):
            group.synchronize()
        with pytest.raises(dcp.GroupError, match="CUDA has failed on rank 0: an illegal address"):
            group.fork()

    run(1, body, "cpu")
