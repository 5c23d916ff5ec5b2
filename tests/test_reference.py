import math
import re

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


def by_position(tokens, length, **options):
    """With q = 0 and V[p] = p, an output is the weighted mean of the positions that its query sees.

    Returns the outputs of one head, and the sums of their weights.
    """
    v = np.arange(length).reshape(length, 1, 1)
    out, lse = dcp.reference.attention(np.zeros((tokens, 1, 1)), np.ones_like(v), v, **options)
    return pytest.approx(out.ravel().tolist()), pytest.approx(np.exp(lse).ravel().tolist())


def test_a_key_range_takes_the_place_of_the_causal_mask():
    assert by_position(4, 6, key_range=([0, 4, 3, 5], [6, 6, 3, 2])) == ([2.5, 4.5, 0, 0], [6, 2, 0, 0])
    assert by_position(2, 6, key_range=(None, [1, 4])) == ([0, 1.5], [1, 4])


def test_a_key_range_allows_more_queries_than_keys():
    assert by_position(3, 2, key_range=([0, 1, 0], [2, 2, 1])) == ([0.5, 1, 0], [2, 1, 1])
    assert by_position(2, 0, key_range=(None, [0, 0])) == ([0, 0], [0, 0])


def test_under_a_key_range_a_window_hides_only_what_lies_behind():
    # The queries are at 3, 4 and 5. They see 2 to 5, nothing, and 4.
    assert by_position(3, 6, key_range=(None, [6, 3, 5]), window=2) == ([3.5, 0, 4], [4, 0, 1])
    # These are at -1, 0 and 1.
    assert by_position(3, 2, key_range=(None, [2, 2, 2]), window=1) == ([0.5, 0.5, 1], [2, 2, 1])


def test_an_empty_range_has_no_sink():
    assert by_position(2, 3, key_range=([1, 1], [3, 1]), sinks=[0]) == ([1, 0], [3, 0])


# After a context of two, the nodes are stored at 2 to 6. Their paths are 2; 2, 3; 2, 4; 5; and 2, 4, 6.
TREE = [-1, 0, 0, -1, 2]


def test_a_node_sees_the_context_its_ancestors_and_itself():
    assert by_position(5, 7, parents=TREE) == ([1, 6 / 4, 7 / 4, 2, 13 / 5], [3, 4, 4, 3, 5])
    assert by_position(3, 5, parents=[-1, 0, 1]) == ([1, 1.5, 2], [3, 4, 5])


def test_in_a_tree_windows_and_biases_count_by_depth():
    assert by_position(5, 7, parents=TREE, window=2) == ([1.5, 2.5, 3, 3, 5], [2] * 5)
    two_behind = [[-np.inf, -np.inf, 0, -np.inf, -np.inf]]
    assert by_position(5, 7, parents=TREE, rel_bias=two_behind) == ([0, 1, 1, 0, 2], [1] * 5)
    # The second node is at 2 and stored at 3, so the positions 0, 1 and 3 weigh 1/4, 1/2 and 1.
    halving = by_position(2, 4, parents=[-1, -1], alibi_slopes=[math.log(2)])
    assert halving == ([2.5 / 1.75, 3.5 / 1.75], [1.75, 1.75])


def test_in_a_tree_indices_are_stored_positions():
    assert by_position(5, 7, parents=TREE, indices=[[3, 4, 6]] * 5) == ([0, 3, 4, 0, 5], [0, 1, 1, 0, 2])


def test_a_relative_bias_counts_back_from_the_query_and_then_ends():
    # The weights of the positions are 1, 3, 2 for the first query, and 1, 1, 3, 2 for the second.
    assert by_position(2, 4, rel_bias=np.log([[2, 3]])) == ([7 / 6, 13 / 7], [6, 7])
    assert by_position(2, 4, rel_bias=np.log([[[2, 3]], [[5, 1]]])) == ([7 / 6, 18 / 8], [6, 8])


def test_keys_after_the_query_get_no_bias():
    # The weights are 2, 1 for the query at 0, and 3, 2 for the one at 1.
    assert by_position(2, 2, key_range=(None, [2, 2]), rel_bias=np.log([[2, 3]])) == ([1 / 3, 2 / 5], [3, 5])


def test_the_bias_comes_after_the_softcap_and_may_hide_all_keys_of_one_head():
    q, kv = np.full((1, 2, 1), 1e3), np.ones((1, 1, 1))
    out, lse = dcp.reference.attention(q, kv, kv, softcap=2, rel_bias=[[5], [-np.inf]], sinks=[-np.inf, 0])
    assert (out.ravel().tolist(), lse.ravel().tolist()) == ([1, 0], [7, -np.inf])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key_range": (None, [1])}, "key_range[1] must have shape [2], got [1]"),
        ({"key_range": (None, [1, 4])}, "key_range[1][1] must be an integer from 0 to 3, got 4"),
        ({"key_range": (None, [1.5, 2])}, "key_range[1][0] must be an integer from 0 to 3, got 1.5"),
        ({"key_range": ([0, -1], [1, 2])}, "key_range[0][1] must be an integer from 0 to"),
        ({"parents": [-1, 1]}, "parents[1] must be an integer from -1 to 0, got 1"),
        ({"parents": [-2, 0]}, "parents[0] must be an integer from -1 to -1, got -2"),
        ({"parents": [-1]}, "parents must have shape [2], got [1]"),
        ({"parents": [-1, 0], "key_range": (None, [1, 1])}, "parents excludes key_range"),
        ({"rel_bias": [1, 2]}, "rel_bias must have shape [1, n] or [2, 1, n], got [2]"),
        ({"rel_bias": np.ones((3, 1, 2))}, "rel_bias must have shape [1, n] or [2, 1, n], got [3, 1, 2]"),
        ({"rel_bias": [[0, np.inf]]}, "rel_bias must be finite, or -inf to hide a key, got inf at 1"),
        ({"rel_bias": [[np.nan]]}, "rel_bias must be finite, or -inf to hide a key, got nan at 0"),
    ],
)
def test_a_mask_or_a_bias_that_cannot_be(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        by_position(2, 3, **options)


@pytest.mark.parametrize("key_range", [3, ([0, 0],), ([0, 0], None), (None, [1, 1], None)])
def test_a_key_range_is_a_pair(key_range):
    with pytest.raises(TypeError, match="key_range must be a pair"):
        by_position(2, 3, key_range=key_range)
