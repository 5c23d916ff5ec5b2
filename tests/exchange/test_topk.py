"""`global_topk` and `local_indices`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dcp_cupy as dcp
from tests.support.harness import DTYPES, host, put, refill, run
from tests.support.selection import best, check_topk, shard


def test_not_the_union_of_local_winners(device):
    check_topk(device, 2, np.float32([[1, 0.9, 0.95, 0.85]]), [4], 2)


def test_both_zeros_tie_and_nan_comes_after_minus_infinity(device):
    check_topk(device, 2, np.float32([[-0.0, 0.0, -0.0, 0.0], [np.nan, -np.nan, -np.inf, np.nan]]), [4, 4], 2)


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
@pytest.mark.parametrize("k", [1, 100, 4096])
def test_every_width_of_group_selects_the_same(device, ranks, k):
    rng = np.random.default_rng(0)
    specials = rng.choice(
        [np.nan, -np.nan, -np.inf, np.inf, 0.0, -0.0, 1e-45], 9000, p=[0.3] * 3 + [0.001] + [0.033] * 3
    )
    rows = [rng.normal(size=9000), rng.integers(-2, 3, 9000), np.ones(9000), specials, *[specials[::-1]] * 2]
    check_topk(device, ranks, np.float32(rows), [9000, 8999, 7000, 9000, 70, 0], k, interleave=5)


@settings(max_examples=25)
@given(data=st.data())
def test_random_rows(device, data):
    lengths = data.draw(st.lists(st.integers(0, 300), min_size=1, max_size=3))
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    scores = rng.normal(size=(len(lengths), max(lengths))).round(data.draw(st.integers(0, 3)))
    ranks, k, interleave = (data.draw(st.integers(1, most)) for most in (5, 200, 20))
    dtype, strides = data.draw(st.sampled_from(DTYPES)), data.draw(st.sampled_from(["dense", "odd"]))
    check_topk(device, ranks, scores.astype(dtype), lengths, k, interleave, strides)


def test_a_graph_follows_scores_and_lengths(device):
    rng = np.random.default_rng(0)
    steps = [(rng.normal(size=(2, 50)).astype("f4"), lengths) for lengths in ([50, 3], [0, 41])]

    def body(group):
        buffers = put(group, np.zeros((2, 25))), put(group, [0, 0], "int64")
        graph = group.capture(lambda: dcp.global_topk(*buffers, 7, group))
        for scores, lengths in steps:
            refill(buffers, shard(group, scores, lengths))
            assert host(graph.replay()).tolist() == [
                best(row[:n], 7) for row, n in zip(scores, lengths, strict=True)
            ]

    run(2, body, device)


def test_local_indices_keep_their_order_and_skip_holes(device):
    def body(group):
        out = put(group, np.zeros((4, 2)), "int32").T, put(group, [9, 9], "int32")
        results = dcp.local_indices(put(group, [[7, -1, 2, 3], [-1] * 4], "int64"), group, out=out)
        assert results[0] is out[0] and results[1] is out[1]
        return [host(x).tolist() for x in results]

    assert run(2, body, device) == [
        [[[1, -1, -1, -1], [-1] * 4], [1, 0]],
        [[[3, 1, -1, -1], [-1] * 4], [2, 0]],
    ]


def test_bad_input(device):
    def body(group):
        scores = put(group, np.zeros((1, 4)))
        for error, message, arguments in [
            (ValueError, "k must be from 1 to 4096", (scores, [4], 4097)),
            (ValueError, r"local_lens\[0\] must be at most 4", (scores, [5], 2)),
            (ValueError, r"local_lens must have shape \[1\]", (scores, [1, 1], 2)),
            (TypeError, "scores must be", (scores.astype("int32"), [4], 2)),
        ]:
            with pytest.raises(error, match=message):
                dcp.global_topk(*arguments, group)
        with pytest.raises(TypeError, match="top must hold integers"):
            dcp.local_indices(scores, group)
        assert dcp.global_topk(scores[:0], [], 2, group).shape == (0, 2)

        assert host(dcp.local_indices(put(group, [[-2, 5]], "int32"), group)[0]).tolist() == [[5, -1]]
        with pytest.raises(ValueError, match="below -1"):
            group.synchronize()
        if device == "cuda":
            assert host(dcp.global_topk(scores, put(group, [2**30], "int32"), 5, group)).tolist() == [
                [0, 1, 2, 3, -1]
            ]
            with pytest.raises(ValueError, match="local_lens must be from 0"):
                group.synchronize()

    run(1, body, device)
