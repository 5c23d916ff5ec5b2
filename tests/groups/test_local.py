"""`run_local`, the life of a group, and the choice of device."""

import ctypes
import logging
import os
import sys
import threading
import time
import types

import pytest
import threadpoolctl

import dcp_cupy as dcp
from dcp_cupy._ops import devices
from tests.support.harness import host, module_of, put, run


def test_results_come_by_rank(device):
    results = run(3, lambda group: (group.rank, group.size, group.device, group.xp), device)
    assert results == [(rank, 3, device, module_of(device)) for rank in range(3)]


def test_an_exception_releases_the_others(device):
    def body(group):
        if group.rank == 1:
            raise KeyError("the cause")
        group.all_reduce(put(group, [1]))

    with pytest.raises(KeyError, match="the cause"):
        run(3, body, device, timeout=1000)


def test_a_rank_that_returns_early_is_named(device):
    with pytest.raises(dcp.GroupError, match="rank 1 has returned"):
        run(2, lambda group: group.rank or group.all_reduce(put(group, [1])), device, timeout=1000)


def test_a_stalled_rank_is_named_and_the_group_stays_failed():
    released = threading.Event()

    def body(group):
        if group.rank == 1:
            return released.wait(30)
        for _ in range(2):
            with pytest.raises(dcp.GroupError, match=r"rank 1 took over 0.2 s"):
                group.all_reduce(put(group, [1]))
        released.set()

    assert run(2, body, "cpu", timeout=0.2) == [None, True]


def test_ranks_that_disagree_on_a_size(device):
    with pytest.raises(dcp.GroupError, match=r"of 2 float32.* of 3 float32"):
        run(2, lambda group: group.all_gather(put(group, [1] * (2 + group.rank))), device)


def test_closing(device):
    def body(group):
        fork = group.fork()
        group.close()
        group.close()
        for closed in (group, fork):
            with pytest.raises(dcp.GroupError, match="closed"):
                closed.all_reduce(put(group, [1]))

    run(2, body, device)


def test_a_fork_is_independent(device):
    def body(group):
        with group.fork() as fork:
            assert (fork.rank, fork.size) == (group.rank, group.size) and fork.arena is not group.arena
            assert host(fork.all_gather(put(group, [group.rank]))).tolist() == [0, 1]
        assert host(group.all_reduce(put(group, [1]))).tolist() == [2]

    run(2, body, device)


@pytest.mark.parametrize("options", [{"size": 0}, {"size": 65}, {"device": "tpu"}, {"timeout": 0}])
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        dcp.run_local(**{"size": 1, "fn": print, **options})


@pytest.fixture
def driver(monkeypatch):
    """Stands in for a driver whose cuInit returns the given status."""

    def install(status):
        monkeypatch.setattr(ctypes, "CDLL", lambda _: types.SimpleNamespace(cuInit=lambda _: status))
        devices.why_no_gpu.cache_clear()
        devices.announce.cache_clear()

    yield install
    devices.why_no_gpu.cache_clear()


def test_auto_says_that_it_chose_the_cpu(driver, caplog):
    driver(100)
    with caplog.at_level(logging.INFO):
        assert dcp.run_local(1, lambda group: group.device) == ["cpu"]
    assert "chose the CPU, since the driver shows no GPU" in caplog.text
    with pytest.raises(RuntimeError, match="needs a GPU"):
        dcp.run_local(1, print, device="cuda")


@pytest.mark.parametrize(("status", "message"), [(0, "there is a GPU, but"), (803, "driver does not start")])
def test_auto_never_hides_a_broken_gpu(driver, monkeypatch, status, message):
    driver(status)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match=message):
        dcp.run_local(1, print)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["direct", "a2a"])
def test_thread_ranks_may_compile_and_free_while_others_wait(strategy):
    import cupy

    def body(group):
        partial, lse = put(group, [[[group.rank]] * 4]), put(group, [[0] * 4])
        graph = group.capture(lambda: dcp.combine(partial, lse, group, strategy=strategy))
        for turn in range(8):
            if turn % 4 == group.rank:
                source = f'extern "C" __global__ void k() {{}} // {turn} {time.time()}'
                cupy.RawKernel(source, "k")((1,), (1,), ())
                cupy.cuda.Memory(2**24)
            out = graph.replay() if turn < 4 else dcp.combine(partial, lse, group, strategy=strategy)
        group.synchronize()
        return host(out).item()

    assert run(4, body, "cuda") == [1.5] * 4


def test_cpu_ranks_divide_the_cores_while_they_run(monkeypatch):
    def blas_threads(group=None):
        return [each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"]

    for name in ("OMP", "OPENBLAS", "MKL"):
        monkeypatch.delenv(f"{name}_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    with threadpoolctl.threadpool_limits(2):
        before = blas_threads()
        assert dcp.run_local(2, blas_threads, device="cpu") == [[1] * len(before)] * 2
        assert blas_threads() == before and 2 in before
