import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from dcp_cupy._ops.devices import why_no_gpu

# Thread ranks need a hardware queue each, and CUDA reads this once, as it starts.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
pytest.register_assert_rewrite("tests.support")
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


COLLECTIVE_STRATEGIES = "a2a", "ag_rs", "all_reduce"


@pytest.fixture
def without_mpi4py(tmp_path):
    """Variables for `command` under which importing mpi4py fails."""
    (tmp_path / "mpi4py.py").write_text("raise ModuleNotFoundError('there is no mpi4py')")
    return {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(Path(__file__).parents[1]), *sys.path[1:]])}


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail, not skip, the GPU tests if there is no GPU"
    )
    parser.addoption("--arch", type=int, help="run the kernels of this older GPU, such as 80")


@pytest.fixture(scope="session", autouse=True)
def older_gpu(request):
    if (arch := request.config.getoption("--arch")) is None:
        yield
        return
    from dcp_cupy._ops.cuda import launcher

    with launcher.acting_as(arch):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)(f"needs a GPU: {reason}")


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs on both, and with each of their strategies if it takes `strategy`."""
    if "device" not in metafunc.fixturenames:
        return
    if "strategy" not in metafunc.fixturenames:
        return metafunc.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
    pairs = [("cpu", strategy) for strategy in COLLECTIVE_STRATEGIES]
    pairs += [
        pytest.param("cuda", each, marks=pytest.mark.gpu) for each in (*COLLECTIVE_STRATEGIES, "direct")
    ]
    metafunc.parametrize(("device", "strategy"), pairs)
