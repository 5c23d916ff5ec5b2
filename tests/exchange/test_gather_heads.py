import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.harness import bits, mine, put, run, strided, wide


@pytest.mark.parametrize(
    ("ranks", "tokens", "heads", "widths", "dtype", "strides"),
    [
        (1, 3, 2, [64], "float16", "dense"),
        (2, 1, 8, [128], "bfloat16", "dense"),
        (3, 5, 7, [33], "float32", "odd"),
        (8, 70, 16, [512, 64], "bfloat16", "sliced"),
        (4, 2, 3, [5, 14, 3], "float16", "transposed"),
        (10, 40, 2, [256], "float16", "dense"),
        (2, 0, 3, [8], "float16", "dense"),
    ],
)
def test_heads_arrive_in_rank_order(device, strategy, ranks, tokens, heads, widths, dtype, strides):
    whole = np.random.default_rng(0).standard_normal((tokens, ranks * heads, sum(widths))).astype(dtype)

    def body(group):
        parts = tuple(
            strided(group.xp, x, strides)
            for x in np.split(mine(group, whole), np.cumsum(widths)[:-1], axis=2)
        )
        q = parts if len(parts) > 1 else parts[0]
        out = strided(group.xp, np.zeros_like(whole), strides)
        assert dcp.gather_heads(q, group, strategy=strategy, out=out) is out
        assert bits(out) == bits(dcp.gather_heads(q, group, strategy=strategy)) == whole.tobytes()

    run(ranks, body, device)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_nan_of_all_ones_arrives(device, strategy, dtype):
    def body(group):
        q = group.xp.asarray(np.full((1, 1, 32), 255, np.uint8).view(dtype))
        with np.errstate(invalid="ignore"):
            assert np.isnan(wide(dcp.gather_heads(q, group, strategy=strategy))).all()

    run(2, body, device)


@pytest.mark.parametrize("ranks", [1, 4])
def test_each_rank_keeps_its_own_tokens(device, strategy, ranks):
    whole = np.random.default_rng(0).standard_normal((5, 2 * ranks, 24)).astype("float16")
    padded = np.concatenate([whole, np.zeros_like(whole)])

    def body(group):
        q = group.xp.asarray(mine(group, whole).copy())
        for rows in (slice(2 * group.rank, 2 * group.rank + 2), slice(3, 9), slice(0, 5 * (group.rank % 2))):
            assert bits(dcp.gather_heads(q, group, tokens=rows, strategy=strategy)) == padded[rows].tobytes()
        with pytest.raises(ValueError, match=r"tokens\.stop"):
            dcp.gather_heads(q, group, tokens=slice(3, 2))

    run(ranks, body, device)


def test_bad_input(device):
    def body(group):
        q = put(group, np.zeros((2, 2, 8)))
        with pytest.raises(ValueError, match=r"q must have shape \[T, heads, D\]"):
            dcp.gather_heads(q[0], group)
        with pytest.raises(ValueError, match=r"q\[1\] must have shape"):
            dcp.gather_heads((q, q[:1]), group)
        with pytest.raises(ValueError, match="out must have shape"):
            dcp.gather_heads(q, group, out=q)
        with pytest.raises(TypeError, match="group must be a Group"):
            dcp.gather_heads(q, None)

    run(2, body, device)
