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


def hard_rows(ranks, length):
    """All equal; differing in the last bit; all winners on one rank; those tied too; rising; and random."""
    usual = np.random.default_rng(0).standard_normal(length, np.float32)
    on_last_rank = np.arange(length) % ranks == ranks - 1
    rows = (
        np.ones(length),
        1 + 2.0**-23 * (usual > 0),
        usual + 100 * on_last_rank,
        on_last_rank,
        np.arange(length),
    )
    return np.float32([*rows, usual])


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
@pytest.mark.parametrize("k", [1, 7, 2048, 4096])
def test_crowded_and_lopsided_scores(device, ranks, k):
    check_topk(device, ranks, hard_rows(ranks, 20000 * ranks), [20000 * ranks] * 6, k)


@pytest.mark.parametrize("k", [3, 4096])
def test_rows_that_are_narrowed_never_once_and_several_times(device, k):
    lengths = [300_000, 0, 16384, 16385, 65537, 5]
    check_topk(device, 1, hard_rows(1, max(lengths))[::-1], lengths, k)


@pytest.mark.parametrize("interleave", [2**16, 2**22, 2**28])
def test_positions_far_apart_are_sorted(device, interleave):
    scores = np.random.default_rng(0).standard_normal((4, 300), np.float32)

    def body(group):
        top = dcp.global_topk(put(group, scores[group.rank][None]), [300], 700, group, interleave=interleave)
        ranks, indices = np.divmod(best(scores.ravel(), 700), 300)
        assert host(top)[0].tolist() == (ranks * interleave + indices).tolist()

    run(4, body, device)


def test_more_rows_than_a_block_has_threads(device):
    scores, lengths = np.tile(hard_rows(2, 33000)[-1], (1030, 1)), [9] * 1028 + [33000] * 2
    check_topk(device, 2, scores.astype("bfloat16"), lengths, 4)


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "k"), [(2, 1), (3, 100), (8, 2048), (8, 4096)])
def test_without_peer_memory(ranks, k, monkeypatch):
    from dcp_cupy._groups import peers

    monkeypatch.setattr(peers, "MAX_PEERS", 1)
    check_topk("cuda", ranks, hard_rows(ranks, 20000 * ranks), [20000 * ranks] * 5 + [50], k)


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
