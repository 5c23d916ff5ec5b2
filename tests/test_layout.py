import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dcp_cupy as dcp
from tests.support.harness import host, module_of


@given(st.integers(1, 9), st.integers(1, 20), st.integers(0, 300))
def test_against_dealing_tokens_out(size, interleave, length):
    layout, hands, rank = dcp.Layout(size, interleave), [[] for _ in range(size)], 0
    for position in range(length):
        hands[rank].append(position)
        if len(hands[rank]) % interleave == 0:
            rank = (rank + 1) % size
    for rank, hand in enumerate(hands):
        assert layout.local_len(length, rank) == len(hand)
        assert [layout.position(index, rank) for index in range(len(hand))] == hand
        assert [(layout.owner(p), layout.local_index(p)) for p in hand] == [
            (rank, i) for i in range(len(hand))
        ]


def test_ints_give_ints():
    lengths = [dcp.Layout(2, 8).local_len(20, rank) for rank in (0, 1)]
    assert lengths == [12, 8] and {type(length) for length in lengths} == {int}


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_arrays_give_arrays(device, dtype):
    lengths = dcp.Layout(2, 8).local_len(module_of(device).asarray(np.array([0, 3, 9, 20], dtype)), 1)
    assert host(lengths).tolist() == [0, 0, 1, 8] and lengths.dtype == dtype


def test_bad_sizes():
    with pytest.raises(ValueError, match="size"):
        dcp.Layout(0)
    with pytest.raises(TypeError, match="interleave"):
        dcp.Layout(2, 1.5)


def test_positions_past_the_arrays_type_do_not_wrap(device):
    layout, xp = dcp.Layout(8, 2), module_of(device)
    small, large = (layout.position(xp.asarray(np.array([3, x], "int32")), 1) for x in (4, 2**29))
    assert host(small).tolist() == [19, 34] and small.dtype == "int32"
    assert host(large).tolist() == [19, 2**32 + 2 if device == "cpu" else 2**31 - 1]
    assert host(dcp.Layout(2**16, 2**16).local_index(xp.asarray(np.array([5], "int32")))) == [5]


@pytest.mark.parametrize("rank", [-1, 2, np.int32(2), np.array([0, 2])])
def test_a_rank_that_does_not_exist_is_refused(rank):
    for method in dcp.Layout(2).position, dcp.Layout(2).local_len:
        with pytest.raises(ValueError, match="rank must be from 0 to 1, got"):
            method(5, rank)
