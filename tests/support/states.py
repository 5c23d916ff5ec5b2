"""Random attention states, and the check of `combine` on them."""

import numpy as np

import dcp_cupy as dcp
from tests.support.harness import assert_close, bits, merged, mine, run, strided


def states(ranks, shape, dtype, seed=0):
    """Every rank's state. About one shard in five is empty, and holds NaN."""
    rng = np.random.default_rng(seed)
    partials = rng.standard_normal((ranks, *shape), np.float32).astype(dtype)
    lses = (20 + 3 * rng.standard_normal((ranks, *shape[:2]))).astype(np.float32)
    empty = rng.random(lses.shape) < 0.2
    partials[empty], lses[empty] = np.nan, -np.inf
    return partials, lses


def check_combine(ranks, shape, dtype, device, strategy, scatter=True, strides="dense"):
    partials, lses = states(ranks, shape, dtype)
    expected = merged(partials, lses)

    def body(group):
        wanted = [mine(group, x) if scatter else x for x in expected]
        inputs = [strided(group.xp, x[group.rank], strides) for x in (partials, lses)]
        out = [
            strided(group.xp, np.full(x.shape, np.nan, t), strides)
            for x, t in zip(wanted, (dtype, "f4"), strict=True)
        ]
        o, lse = dcp.combine(*inputs, group, strategy=strategy, scatter=scatter, return_lse=True, out=out)
        group.synchronize()
        assert o is out[0] and lse is out[1]
        assert_close(o, lse, *wanted)
        assert (
            bits(inputs[0]) == partials[group.rank].tobytes()
            and bits(inputs[1]) == lses[group.rank].tobytes()
        )
        return bits(o)

    return run(ranks, body, device)
