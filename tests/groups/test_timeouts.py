"""Any finite timeout works, however large."""

import sys
import time

import pytest

import dcp_cupy as dcp
from tests.support.harness import assert_succeeded, host, mpiexec, put
from tests.support.sockets import connected

HUGE = pytest.mark.parametrize("timeout", [1e10, sys.float_info.max, 10**400], ids=["1e10", "float", "int"])


def sum_after_a_wait(group):
    time.sleep(0.05 * group.rank)
    return host(group.fork().all_reduce(put(group, [1]))).item()


@HUGE
def test_run_local(device, timeout):
    assert dcp.run_local(2, sum_after_a_wait, device=device, timeout=timeout) == [2, 2]


@HUGE
def test_connect(timeout):
    assert connected(2, sum_after_a_wait, timeout=timeout) == [2, 2]


def test_init(device):
    program = f"""
import dcp_cupy as dcp
for timeout in 1e10, 1e308, 10**400:
    with dcp.init(device="{device}", timeout=timeout) as group:
        q = dcp.gather_heads(group.xp.ones((1, 1, 8), "float32"), group)
        group.synchronize()
        assert q.sum() == 16
"""
    assert_succeeded(mpiexec(2, "-c", program))


@pytest.mark.parametrize("timeout", [float("inf"), float("nan"), -1e10])
def test_what_is_no_time_is_refused(timeout):
    with pytest.raises(ValueError, match="timeout must be finite and above 0"):
        dcp.run_local(1, print, timeout=timeout)
