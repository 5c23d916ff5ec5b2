import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.harness import DTYPES, assert_close, merged, module_of, strided, wide
from tests.support.states import states


def merge(device, pairs, **options):
    xp = module_of(device)
    outs = [xp.asarray(np.full((1, 1, 3), out, np.float32)) for out, _ in pairs]
    o, lse = dcp.merge_states(
        outs, [xp.asarray(np.full((1, 1), lse, np.float32)) for _, lse in pairs], **options
    )
    return np.unique(wide(o)).item(), wide(lse).item()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("count", "strides"), [(1, "dense"), (5, "odd"), (70, "dense")])
def test_accuracy(device, dtype, count, strides):
    partials, lses = states(count, (6, 5, 76), dtype)
    outs, given = ([strided(module_of(device), x, strides) for x in each] for each in (partials, lses))
    assert_close(*dcp.merge_states(outs, given), *merged(partials, lses))


def test_empty_states(device):
    empty = merge(device, [(0, -np.inf)] * 2)
    assert empty == (0, -np.inf)
    assert merge(device, [empty, (3, 0)]) == (3, 0)
    assert merge(device, [(np.nan, np.nan), (np.nan, np.inf), (7, 1)]) == (7, 1)


def test_bases(device):
    assert merge(device, [(0, 0), (1, np.log(3))]) == pytest.approx((0.75, np.log(4)))
    assert merge(device, [(0, 0), (1, np.log2(3))], lse_base="2") == pytest.approx((0.75, 2))
    assert merge(device, [(0, 0), (1, np.log2(3))], lse_base=("e", "2")) == pytest.approx((0.75, np.log(4)))


def test_no_overflow(device):
    assert merge(device, [(1, 0), (2, 200)]) == merge(device, [(2, 200), (1, 0)]) == (2, 200)


def test_stacked_states_and_out(device):
    xp = module_of(device)
    partials, lses = states(3, (2, 2, 8), "float32")
    out = xp.empty((2, 2, 8), "float32"), xp.empty((2, 2), "float32")
    o, lse = dcp.merge_states(xp.asarray(partials), xp.asarray(lses), out=out)
    assert o is out[0] and lse is out[1]
    assert_close(o, lse, *merged(partials, lses))


def test_bad_input():
    out, lse = np.zeros((1, 1, 4), np.float32), np.zeros((1, 1), np.float32)
    for arguments, options, message in [
        (([], []), {}, "not none"),
        (([out], [lse, lse]), {}, "as many"),
        (([out, out[..., :2]], [lse, lse]), {}, r"partials\[1\] must have shape"),
        (([out], [lse]), {"lse_base": ["e", "2"]}, "a base for each"),
        (([out], [lse]), {"out": (out, lse.copy())}, "must not overlap"),
    ]:
        with pytest.raises(ValueError, match=message):
            dcp.merge_states(*arguments, **options)
