"""No call writes over something that is still wanted."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dcp_cupy as dcp
from tests.support.harness import bits, put, run
from tests.support.scenario import Counting, row_values
from tests.support.selection import HEADS, make_indexer


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_store_over_an_earlier_token_is_refused_on_every_rank(device, strategy, ranks):
    """Only rank 0 has a new token, and its page is the request's first page again."""

    def body(group):
        layer, full = Counting(group, strategy), 4 * ranks
        attn, cache = layer.attn, layer.cache
        layer.step([full], [full])
        before = list(map(bits, cache.arrays))
        q, k, v = map(group.xp.asarray, layer.inputs([full + 1], [1]))
        attn.plan([], [], [])
        graph = group.capture(lambda: attn.run(q, (k, v), cache))

        attn.plan([full + 1], [1], [[0, 0]])
        stores = attn.run, attn.prefill, lambda _, *rest: attn.store(*rest), lambda *_: graph.replay()
        for store in stores:
            with pytest.raises(ValueError, match="slot 0 of page 0, which holds position 0 of that request"):
                store(q, (k, v), cache)
        assert row_values(attn.run(q, None, cache)) == pytest.approx([sum(range(full)) / (full + 1)], 2e-3)
        assert list(map(bits, cache.arrays)) == before
        assert layer.step([full + 1], [1]) == pytest.approx([full / 2], 2e-3)

    run(ranks, body, device)


def test_an_indexer_refuses_it_too_and_check_looks_at_a_table_on_the_device(device):
    def body(group):
        indexer = make_indexer(group, page_size=4)
        q, cache = group.xp.zeros((1, HEADS, 128), "bfloat16"), indexer.new_cache(1)
        indexer.plan([5], [1], put(group, [[0, 0]], "int32"))
        with pytest.raises(ValueError, match="holds position 0"):
            indexer.run(q, q[:, :, 0], q[:, 0], cache)

    dcp.run_local(1, body, device=device, check=True)


def test_a_ring_of_pages_behind_a_window_works(device, strategy):
    def body(group):
        layer = Counting(group, strategy, variant={"window": 15})
        layer.table = np.arange(16)[None] % 2
        for length in range(2, 41, 2):
            expected = [(max(0, p - 14) + p) / 2 for p in (length - 2, length - 1)]
            assert layer.step([length], [2]) == pytest.approx(expected, 2e-3)

    run(2, body, device)


@settings(max_examples=150)
@given(st.data(), st.integers(1, 3), st.sampled_from([None, 2, 5]))
def test_exactly_the_stores_that_destroy_a_seen_token_are_refused(data, page_size, window):
    lengths = data.draw(st.lists(st.integers(1, 8), min_size=2, max_size=2))
    queries = [data.draw(st.integers(0, min(3, length))) for length in lengths]
    table = [data.draw(st.lists(st.integers(i, i + 3), min_size=8, max_size=8)) for i in (0, 3)]
    new, destroys = [], False
    for row, length, count in zip(table, lengths, queries, strict=True):
        places = [(row[p // page_size], p % page_size) for p in range(length)]
        old, first = length - count, max(0, length - count + 1 - (window or 99))
        new += places[old:]
        destroys |= bool(set(places[old:]) & set(places[first:old]))

    def body(group):
        layer = Counting(group, variant={"window": window}, page_size=page_size)
        layer.attn.plan(lengths, queries, table)
        layer.attn.store(layer.inputs(lengths, queries)[1:], layer.cache)

    if len(set(new)) < len(new) or destroys:
        with pytest.raises(ValueError, match="two new tokens" if len(set(new)) < len(new) else "which holds"):
            run(1, body, "cpu")
    else:
        run(1, body, "cpu")


def with_strides(xp, shape, steps, dtype):
    strides = [step * np.dtype(dtype).itemsize for step in steps]
    return xp.lib.stride_tricks.as_strided(xp.zeros(4096, dtype), shape, strides)


def test_an_out_that_overlaps_itself_is_refused_and_one_that_interleaves_is_not(device):
    def body(group):
        layer, x = Counting(group), put(group, [[1, 2, 3], [4, 5, 6]])
        layer.plan([2], [2])
        with pytest.raises(ValueError, match="out must not overlap itself"):
            layer.run(*layer.inputs([2], [2]), out=with_strides(group.xp, (2, 2, 64), (64, 64, 1), "float16"))
        with pytest.raises(ValueError, match="out must not overlap itself"):
            group.all_reduce(x, out=with_strides(group.xp, (2, 3), (4, 2), "float32"))
        assert bits(group.all_reduce(x, out=with_strides(group.xp, (2, 3), (3, 2), "float32"))) == bits(x)

    run(1, body, device)


def test_a_cache_that_overlaps_itself_can_only_be_read(device):
    def body(group):
        layer = Counting(group)
        arrays = [with_strides(group.xp, (4, 4, 1, 64), (64, 64, 64, 1), "float16") for _ in "kv"]
        cache, (q, k, v) = layer.attn.wrap_cache(*arrays), map(group.xp.asarray, layer.inputs([2], [2]))
        layer.plan([2], [2])
        with pytest.raises(ValueError, match="the cache must not overlap itself"):
            layer.attn.run(q, (k, v), cache)
        assert row_values(layer.attn.run(q, None, cache)) == [0, 0]

    run(1, body, device)
