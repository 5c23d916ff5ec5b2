"""examples/deepseek_v4.py, which checks its last query of each step against float64."""

import pytest

from tests.support.harness import LIMITS, assert_succeeded, mpiexec

pytestmark = pytest.mark.slow


def test_the_layer_is_within_bfloat16_rounding(device):
    result = mpiexec(2, "examples/deepseek_v4.py", "--device", device)
    assert_succeeded(result)
    assert "read 128 of 604 tokens and 32 of 151 compressed entries" in result.stdout
    assert 0 < float(result.stdout.split()[-1]) < LIMITS["bfloat16"]
