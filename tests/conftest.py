import os

import pytest
from hypothesis import HealthCheck, settings

from dcp_cupy._groups.devices import why_no_gpu

# Thread ranks need a hardware queue each, and CUDA reads this once, as it starts.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
pytest.register_assert_rewrite("tests.harness", "tests.scenario")
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
COLLECTIVE_STRATEGIES = "a2a", "ag_rs", "all_reduce"


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail, not skip, the GPU tests if there is no GPU"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)(f"needs a GPU: {reason}")


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs on both, and with each of their strategies if it takes `strategy`."""
    if "device" not in metafunc.fixturenames:
        return
    if "strategy" not in metafunc.fixturenames:
        return metafunc.parametrize("device", ["cpu", CUDA])
    pairs = [("cpu", strategy) for strategy in COLLECTIVE_STRATEGIES]
    pairs += [
        pytest.param("cuda", each, marks=pytest.mark.gpu) for each in (*COLLECTIVE_STRATEGIES, "direct")
    ]
    metafunc.parametrize(("device", "strategy"), pairs)
