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


def test_variants_against_the_definition():
    rng = np.random.default_rng(0)
    q, (k, v) = rng.standard_normal((1, 2, 3)), rng.standard_normal((2, 5, 1, 3))
    slopes, sinks = [0.5, 0.1], [1.0, -1.0]
    out, lse = dcp.reference.attention(
        q, k, v, scale=2, window=3, softcap=1.5, alibi_slopes=slopes, sinks=sinks
    )
    for h in range(2):
        weights = {
            p: math.exp(1.5 * math.tanh(2 * q[0, h] @ k[p, 0] / 1.5) + slopes[h] * (p - 4)) for p in (2, 3, 4)
        }
        total = sum(weights.values()) + math.exp(sinks[h])
        assert lse[0, h] == pytest.approx(math.log(total))
        assert out[0, h] == pytest.approx(sum(w * v[p, 0] for p, w in weights.items()) / total)


def test_more_queries_than_keys():
    with pytest.raises(ValueError, match="T at most L"):
        dcp.reference.attention(np.zeros((3, 1, 2)), np.zeros((2, 1, 2)), np.zeros((2, 1, 2)))


@pytest.mark.parametrize(
    "option",
    [
        {"scale": np.nan},
        {"scale": np.inf},
        {"softcap": np.inf},
        {"window": np.nan},
        {"indices": [[0, np.nan]]},
    ],
)
def test_an_option_that_is_not_finite(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} .*must be .* got (nan|inf)"):
        dcp.reference.attention(np.ones((1, 1, 2)), np.ones((2, 1, 2)), np.ones((2, 1, 2)), **option)


def test_a_nan_key_reaches_only_the_queries_that_see_it():
    k = np.array([np.nan, 0, 0]).reshape(3, 1, 1)
    out, _ = dcp.reference.attention(np.ones((2, 1, 1)), k, np.full((3, 1, 1), 7), window=2)
    np.testing.assert_array_equal(out.ravel(), [np.nan, 7])
