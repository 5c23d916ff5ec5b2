"""What the ranks of test_mpi.py run to meet MPI's limits, with the argument NAME."""

import sys

import numpy as np
import pytest
from mpi4py import MPI

import dcp_cupy as dcp
from dcp_cupy._groups import mpi
from tests.support.collectives import check_collectives
from tests.support.fault_program import say
from tests.support.lifetimes import check_closed_forks_are_freed


def null_communicators():
    freed = MPI.COMM_WORLD.Dup()
    freed.Free()
    for comm in MPI.COMM_NULL, MPI.COMM_WORLD.Split(MPI.UNDEFINED), freed:
        with pytest.raises(ValueError, match=r"comm is MPI\.COMM_NULL"):
            dcp.init(comm, device="cpu")


def after_finalize():
    def collective(group):
        return lambda: group.all_reduce(np.ones(1))

    def plan(group):
        attn = dcp.Attention(dcp.GQA(1, 1, 8), group, max_tokens=1, max_requests=1, max_context=1)
        return lambda: attn.plan([1], [1], [[0]])

    groups = [dcp.init(device="cpu") for _ in range(5)]
    calls = collective(groups[0]), plan(groups[1]), groups[2].fork
    MPI.Finalize()
    for call in calls:
        with pytest.raises(dcp.GroupError, match="MPI has been finalized"):
            call()
    for group in groups[:-1]:  # the exit closes the last
        group.close()


class SmallCounts(MPI.Intracomm):
    """As an MPI whose counts are 32 bits wide, but with a limit that a test can afford."""

    MOST = 100

    def __getattribute__(self, name):
        method = super().__getattribute__(name)

        def limited(x, out):
            if max(getattr(x, "size", 0), getattr(out, "size", 0)) > self.MOST:
                raise MPI.Exception(MPI.ERR_ARG)
            return method(x, out)

        return limited if name.startswith(("Iall", "Ireduce")) else method


def pieces():
    with dcp.init(device="cpu") as group:
        transport = group._context.transport
        transport.comm, mpi._PIECE_BYTES = SmallCounts(transport.comm), SmallCounts.MOST
        for dtype in "uint8", "bfloat16", "float64":
            inputs = np.random.default_rng(0).integers(0, 9, (group.size, group.size, 101)).astype(dtype)
            x, total = inputs[group.rank], inputs.sum(axis=0, dtype=dtype)
            assert np.array_equal(group.all_gather(x), np.concatenate(inputs))
            assert np.array_equal(group.all_to_all(x), inputs[:, group.rank])
            assert np.array_equal(group.reduce_scatter(x)[0], total[group.rank])
            assert np.array_equal(group.all_reduce(x), total)
            assert np.array_equal(group.all_reduce(x, out=x), total)
            check_collectives(group, dtype, "odd")


def an_error_of_mpi():
    with dcp.init(device="cpu") as group:
        transport = group._context.transport
        transport.comm = SmallCounts(transport.comm)
        with pytest.raises(dcp.GroupError, match=r"all_reduce of 101 float64 .* failed: "):
            group.all_reduce(np.ones(SmallCounts.MOST + 1))


def too_many_communicators():
    """With one left of MPI's supply, `init` can copy the communicator but not split the copy."""

    class Unsplittable(MPI.Intracomm):
        def Split(self, *_):
            raise MPI.Exception(MPI.ERR_OTHER)

    with pytest.raises(dcp.GroupError, match="forming the group failed: "):
        dcp.init(Unsplittable(MPI.COMM_WORLD), device="cpu")


def a_fork_on_one_rank():
    with dcp.init(device="cpu", timeout=5) as group, pytest.raises(dcp.GroupError, match="rank 1 in fork"):
        group.fork() if group.rank else group.all_reduce(np.ones(1))


def forks():
    with dcp.init(device="cpu") as group:
        check_closed_forks_are_freed(group)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    say("done")
