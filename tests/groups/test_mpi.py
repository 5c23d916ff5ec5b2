"""Real processes: MPI on the CPU; NCCL and CUDA IPC on the GPU."""

import sys

import pytest

from tests.support.harness import assert_succeeded, command, mpiexec


@pytest.mark.parametrize(
    ("name", "ranks"), [("everything", 2), ("everything", 4), ("split", 4), ("embedded", 2)]
)
def test_program(device, name, ranks):
    result = mpiexec(ranks, "-m", "tests.support.mpi_program", name, device)
    assert_succeeded(result)
    assert result.stdout.split() == ["done"] * ranks
    assert (
        result.stderr.count("UserWarning") == result.stderr.count("share one GPU") <= 1 + (name == "embedded")
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("forks_in_one_order", {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}),
        ("one_host_id", {"NCCL_HOSTID": "the-users", "CUDA_VISIBLE_DEVICES": "0"}),
    ],
)
def test_with_the_users_settings(name, variables):
    result = mpiexec(2, "-m", "tests.support.mpi_program", name, "cuda", **variables)
    assert_succeeded(result)
    assert result.stdout.split().count("done") == 2


def test_slurm_without_pmi_is_noticed_unless_the_tasks_are_to_be_alone():
    program = "import dcp_cupy as dcp; dcp.init(size=1, device='cpu'); print('alone'); dcp.init(device='cpu')"
    result = command(sys.executable, "-uc", program, SLURM_STEP_NUM_TASKS="8")
    assert result.returncode and result.stdout == "alone\n" and "give srun --mpi=pmix" in result.stderr


def test_a_launcher_from_another_mpi_is_noticed():
    program = "import os, dcp_cupy, mpi4py.MPI; os.environ['OMPI_COMM_WORLD_SIZE'] = '4'; "
    program += "dcp_cupy.init(device='cpu')"
    assert "started 4 ranks, but MPI sees 1" in command(sys.executable, "-c", program).stderr


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("null_communicators", 2),
        ("after_finalize", 2),
        ("pieces", 3),
        ("an_error_of_mpi", 2),
        ("too_many_communicators", 2),
        ("a_fork_on_one_rank", 2),
        ("forks", 2),
    ],
)
def test_limits(name, ranks):
    result = mpiexec(ranks, "-m", "tests.support.mpi_limits_program", name)
    assert_succeeded(result)
    assert result.stdout.split() == ["done"] * ranks and "Warning" not in result.stderr
