import numpy as np
import pytest

from tests.support.collectives import check_collectives
from tests.support.harness import host, put, run

NAMES = "all_gather", "reduce_scatter", "all_reduce", "all_to_all"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64", "int64", "uint8"])
@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_values(device, ranks, dtype):
    run(ranks, lambda group: check_collectives(group, dtype), device)


@pytest.mark.parametrize("strides", ["odd", "transposed"])
def test_strided(device, strides):
    run(3, lambda group: check_collectives(group, "float32", strides), device)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", NAMES)
def test_contiguous_arrays_need_no_scratch_and_results_are_new(device, ranks, name):
    def body(group):
        group.arena.lock()
        x = put(group, [1, 1])
        getattr(group, name)(x).fill(5)
        assert host(x).tolist() == [1, 1]
        assert getattr(group, name)(put(group, np.zeros((0, 3)))).shape == (0, 3)

    run(ranks, body, device)


def test_16_bit_sums_are_float32(device):
    results = run(3, lambda g: host(g.all_reduce(put(g, [[256, 1, 1][g.rank]], "bfloat16"))).item(), device)
    assert results == [258] * 3


def test_bad_input(device):
    def body(group):
        x = put(group, np.zeros((4, 2)))
        with pytest.raises(ValueError, match="must divide by the 2 ranks, got 3"):
            group.all_to_all(x[:3])
        with pytest.raises(ValueError, match=r"out must have shape \[8, 2\]"):
            group.all_gather(x, out=x)
        with pytest.raises(ValueError, match="out must not overlap x"):
            group.all_to_all(x, out=x)
        with pytest.raises(TypeError, match="got bool"):
            group.all_reduce(put(group, [1], "bool"))
        with pytest.raises(TypeError, match="array, got list"):
            group.all_gather([1])

    run(2, body, device)
