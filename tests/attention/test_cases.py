"""Small layers with known answers, one for each kind of fault that sharded attention is prone to."""

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.harness import bits, host, put, run, wide
from tests.support.scenario import Counting, row_values


def near(values):
    """fp16 partial results are rounded before they are merged."""
    return pytest.approx(values, rel=2e-3)


def test_ranks_without_keys(device, strategy):
    def body(group):
        layer = Counting(group, strategy)
        q, k, v = layer.inputs([1], [1])
        layer.plan([1], [1])
        assert row_values(layer.run(q, k, v + 7)) == [7]

    run(4, body, device)


@pytest.mark.parametrize("ranks", [1, 2])
def test_stale_page_tail(device, strategy, ranks):
    assert run(ranks, lambda group: Counting(group, strategy).step([13], [13])[-1], device) == near(
        [6] * ranks
    )


def test_offsets_past_32_bits(device):
    def body(group):
        attn = dcp.Attention(
            dcp.GQA(8, 8, 128, dtype="float16"), group, max_tokens=1, max_requests=1, max_context=16
        )
        cache = attn.new_cache(131073)
        attn.plan([1], [1], [[131072]])
        zeros, sevens = (put(group, np.full((1, 8, 128), value), "float16") for value in (0, 7))
        assert row_values(attn.run(zeros, (zeros, sevens), cache)) == [7]
        assert (wide(cache.arrays[1][131072, 0]) == 7).all()
        assert not wide(cache.arrays[1][0]).any()

    run(1, body, device)


def test_speculative_tokens_are_masked_by_global_position(device, strategy):
    def body(group):
        layer = Counting(group, strategy)
        layer.step([7], [7])
        assert layer.step([10], [3]) == near([3.5, 4, 4.5])

    run(2, body, device)


def test_the_window_is_over_global_positions(device, strategy):
    results = run(
        2, lambda group: Counting(group, strategy, variant={"window": 4}).step([10], [10])[-1], device
    )
    assert results == near([7.5] * 2)


def test_a_sink_counts_once(device, strategy):
    def body(group):
        layer = Counting(group, strategy)
        q, k, v = layer.inputs([2], [2], rows=3)
        layer.plan([2], [2])
        out, lse = layer.run(q, k, np.ones_like(v), sinks=[0, 0], return_lse=True)
        assert row_values(out) == near([1 / 2, 2 / 3, 0])
        assert row_values(lse) == pytest.approx([np.log(2), np.log(3), -np.inf])

    run(2, body, device)


def test_heads_read_their_own_kv_head(device, strategy):
    def body(group):
        layer = Counting(group, strategy, heads=8, kv_heads=2)
        q, k, v = layer.inputs([8], [8])
        v[:, 0], v[:, 1] = 0, 1
        layer.plan([8], [8])
        return row_values(layer.run(q, k, v))[-1]

    assert run(4, body, device) == [0, 0, 1, 1]


def test_odd_sizes(device, strategy):
    results = run(3, lambda group: Counting(group, strategy, heads=21, dim=96).step([10], [10])[-1], device)
    assert results == near([4.5] * 3)


def test_interleave_above_the_page_size(device, strategy):
    def body(group):
        layer = Counting(group, strategy, interleave=8)
        assert layer.step([20], [20])[-1] == near(9.5)
        return np.isfinite(wide(layer.cache.arrays[1])[:, :, 0, 0]).sum()

    assert run(2, body, device) == [12, 8]


def test_table_too_short_for_rank_0_raises_on_every_rank(device, strategy):
    def body(group):
        layer = Counting(group, strategy)
        layer.step([16], [16])
        before = [bits(array) for array in layer.cache.arrays]
        with pytest.raises(ValueError, match="at least 3 wide"):
            layer.attn.plan([17], [1], [[0, 1]])
        assert [bits(array) for array in layer.cache.arrays] == before
        assert layer.step([17], [1]) == near([8])

    run(2, body, device)


def test_padding_rows(device, strategy):
    def body(group):
        layer = Counting(group, strategy)
        layer.step([1, 5, 2], [1, 5, 2])
        values = layer.step([5, 9, 6], [4, 4, 4], rows=16)
        assert values == near([0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4, 1, 1.5, 2, 2.5, 0, 0, 0, 0])
        assert not (wide(layer.cache.arrays[1]) == 99).any()

    run(2, body, device)


@pytest.mark.parametrize("kind", [float, np.float32, np.float64, np.array])
def test_scale_of_any_float_type(device, strategy, kind):
    def body(group):
        layer = Counting(group, strategy, variant={"scale": kind(0.5)})
        q, k, v = layer.inputs([2], [2])
        q[..., 0], k[1, :, 0] = 1, 2
        layer.plan([2], [2])
        assert row_values(layer.run(q, k, v))[1] == pytest.approx(0.731, abs=5e-4)

    run(2, body, device)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("where", ["q", "k", "v"])
def test_nan_is_never_hidden(device, strategy, where, dtype):
    def body(group):
        layer = Counting(group, strategy, dtype=dtype)
        inputs = dict(zip("qkv", layer.inputs([10], [10]), strict=True))
        inputs[where][9 if where == "q" else 3] = np.nan
        layer.plan([10], [10])
        out, lse = layer.run(**inputs, return_lse=True)
        assert np.isnan(wide(out)[9]).all()
        assert np.isnan(host(lse)[9]).all() == (where != "v")
        if where != "v":
            assert row_values(out[:3]) == near([0, 0.5, 1])

    run(2, body, device)


def test_lengths_may_shrink(device, strategy):
    def body(group):
        layer = Counting(group, strategy)
        layer.step([30], [30])
        assert layer.step([5], [1]) == near([2])

    run(2, body, device)


def test_no_kv_stores_nothing(device):
    def body(group):
        layer = Counting(group)
        layer.step([9], [9])
        before = bits(layer.cache.arrays[1])
        layer.plan([9], [2])
        q = group.xp.asarray(layer.inputs([9], [2])[0])
        assert row_values(layer.attn.run(q, None, layer.cache)) == near([3.5, 4])
        assert bits(layer.cache.arrays[1]) == before

    run(2, body, device)


def test_a_prefix_may_be_shared_in_the_step_that_writes_it(device, strategy):
    def body(group):
        layer = Counting(group, strategy)
        assert layer.attn.block_tokens == 8
        layer.table[1, 0] = layer.table[0, 0]
        assert layer.step([9, 11], [9, 3])[8:] == near([4, 4, 4.5, 5])

    run(2, body, device)


def test_plan_copies_its_arguments(device):
    def body(group):
        layer = Counting(group)
        seq_lens, q_lens, table = np.array([6]), np.array([6]), np.array([[3]], np.int32)
        layer.attn.plan(seq_lens, q_lens, table)
        seq_lens[0] = q_lens[0] = table[0, 0] = 1
        assert row_values(layer.run(*layer.inputs([6], [6]))) == near([0, 0.5, 1, 1.5, 2, 2.5])
        assert np.isnan(wide(layer.cache.arrays[1][1])).all()

    run(2, body, device)


def test_results_are_not_scratch(device):
    def body(group):
        layer = Counting(group)
        layer.plan([4], [4])
        first = layer.run(*layer.inputs([4], [4]))
        before = bits(first)
        layer.step([20], [16])
        assert bits(first) == before

    run(2, body, device)
