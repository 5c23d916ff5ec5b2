import math

import numpy as np
import pytest

import dcp_cupy as dcp


def test_against_the_definition():
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((2, 4, 3)), rng.standard_normal((5, 2, 3)), rng.standard_normal((5, 2, 2))
    out, lse = dcp.reference.attention(q, k, v)
    for t, h in np.ndindex(2, 4):
        weights = [math.exp(q[t, h] @ k[p, h // 2] / math.sqrt(3)) for p in range(4 + t)]
        assert lse[t, h] == pytest.approx(math.log(sum(weights)))
        assert out[t, h] == pytest.approx(sum(w * v[p, h // 2] for p, w in enumerate(weights)) / sum(weights))


def test_more_queries_than_keys():
    with pytest.raises(ValueError, match="T at most L"):
        dcp.reference.attention(np.zeros((3, 1, 2)), np.zeros((2, 1, 2)), np.zeros((2, 1, 2)))
