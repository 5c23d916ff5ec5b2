"""A call on arrays like those of an earlier one repeats its launches. Nothing else about it may differ."""

import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import dcp_cupy as dcp
from dcp_cupy._launches import Call, HostCall, LaunchList
from dcp_cupy._refs import Ref
from tests.support.harness import bits, put, refill, run, wide
from tests.support.scenario import Counting, row_values
from tests.support.selection import HEADS, make_indexer


def test_repeats_follow_the_plan_and_the_data(device, strategy):
    def body(group):
        layer = Counting(group, strategy, heads=8)
        q, k, v = buffers = [group.xp.asarray(x) for x in layer.inputs([], [], 8)]
        out, length = group.xp.empty_like(q), 0
        for queries in (8, 1, 1, 8, 2):  # tall and short steps have kernels of their own
            length += queries
            refill(buffers, layer.inputs([length], [queries], 8))
            layer.plan([length], [queries])
            expected = [p / 2 for p in range(length - queries, length)] + [0] * (8 - queries)
            assert layer.attn.run(q, (k, v), layer.cache, out=out) is out
            results = [out, *(layer.attn.run(q, None, layer.cache, return_lse=True)[0] for _ in range(2))]
            group.synchronize()
            for result in results:
                assert row_values(result) == pytest.approx(expected, rel=3e-3)

    run(2, body, device)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_repeat_follows_its_arrays_to_other_addresses(device, strategy, ranks):
    """The first call has one array as both k and v, and the last an output that is not aligned."""

    def body(group):
        xp, spec = group.xp, dcp.GQA(2 * ranks, 1, 8, dtype="float16")
        attn = dcp.Attention(
            spec, group, max_tokens=2, max_requests=1, max_context=2, max_topk=1, strategy=strategy
        )
        cache, kept = attn.new_cache(1), []
        attn.plan([2], [2], [[0]])
        for i in range(1, 6):
            q, v = xp.zeros((2, 2, 8), "f2"), put(group, np.full((2, 1, 8), i) * [[[1]], [[2]]], "f2")
            k, sinks = v if i == 1 else xp.zeros_like(v), put(group, [np.log(i)] * 2)
            out = xp.zeros(33, "f2")[i // 5 :][:32].reshape(2, 2, 8), xp.zeros((2, 2), "f4")
            indices = put(group, [[0], [i % 2]], "int32")
            attn.run(q, (k, v), cache, sinks=sinks, indices=indices, return_lse=True, out=out)
            kept.append((out, q, k, v, sinks, indices))
            group.synchronize()
            q.fill(np.nan)
        for i, ((o, lse), *_) in enumerate(kept, 1):
            assert row_values(o) == pytest.approx([i / (1 + i), (1 + i % 2) * i / (1 + i)], rel=3e-3)
            np.testing.assert_allclose(wide(lse), np.log(1 + i), atol=1e-3)

    run(ranks, body, device)


def test_a_repeat_is_still_checked(device):
    def body(group):
        layer = Counting(group)
        attn, cache = layer.attn, layer.cache
        q, k, v = map(group.xp.asarray, layer.inputs([2], [2]))
        out = group.xp.empty_like(q)
        layer.plan([2], [2])
        attn.run(q, (k, v), cache, out=out)
        with pytest.raises(ValueError, match="out must not overlap q"):
            attn.run(q, (k, v), cache, out=q)
        with pytest.raises(ValueError, match="out must not overlap the cache"):
            attn.run(q, (k, v), cache, out=cache.arrays[1].reshape(-1)[8 : 8 + q.size].reshape(q.shape))
        with pytest.raises(TypeError, match="None for one of them"):
            attn.run(q, (k, v), cache, return_lse=True, out=(out, None))
        with pytest.raises(TypeError, match="q must be float16"):
            attn.run(q.view("int16"), (k, v), cache, out=out)
        layer.plan([3], [3])
        with pytest.raises(ValueError, match="the plan has 3 tokens"):
            attn.run(q, (k, v), cache, out=out)
        attn.plan([2], [2], [[64]])
        with pytest.raises(ValueError, match="page 64"):
            attn.run(q, (k, v), cache, out=out)
        group.close()
        with pytest.raises(dcp.GroupError, match="closed"):
            attn.run(q, (k, v), cache, out=out)

    run(1, body, device)


def test_a_repeat_keeps_off_live_scratch_and_reads_its_sinks_anew(device, strategy):
    def body(group):
        layer = Counting(group, strategy)
        q, k, v = map(group.xp.asarray, layer.inputs([2], [2]))
        out, sinks = group.xp.empty_like(q), put(group, [-99, -99], "float16")
        layer.plan([2], [2])
        layer.attn.run(q, (k, v), layer.cache, out=out)
        layer.attn.run(q, (k, v), layer.cache, sinks=sinks, out=out)
        sinks.fill(0)
        layer.attn.run(q, (k, v), layer.cache, sinks=sinks, out=out)
        assert row_values(out) == pytest.approx([0, 1 / 3], rel=3e-3)
        with group.arena.scratch(((1024,), "float32")) as (mark,):
            mark.fill(5)
            layer.attn.run(q, (k, v), layer.cache, out=out)
            assert (wide(mark) == 5).all() and row_values(out) == [0, 0.5]

    run(2, body, device)


def test_nothing_of_the_callers_is_kept_alive(device, strategy):
    def body(group):
        layer = Counting(group, strategy)
        arrays = [group.xp.asarray(np.array(x)) for x in layer.inputs([2], [2])]
        layer.plan([2], [2])
        arrays += [layer.attn.run(arrays[0], arrays[1:], layer.cache), layer.cache]
        group.synchronize()
        references = [weakref.ref(each) for each in arrays]
        del arrays, layer.cache
        assert [reference() is None for reference in references] == [True] * 5  # without a collection too

    run(2, body, device)


@pytest.fixture
def built(monkeypatch):
    """The launch lists that calls have run, each once."""
    lists, real = [], LaunchList.run
    monkeypatch.setattr(LaunchList, "run", lambda x, *rest: real(x, *rest) or x in lists or lists.append(x))
    return lists


def every_call(group, strategy):
    """Each function that uses the launch cache, on new arrays at every call."""
    layer, indexer = Counting(group, strategy), make_indexer(group, topk=2, dtype="float32")
    layer.plan([2], [2]), indexer.plan([2], [2], [[0]])

    def ones(*shape):
        return put(group, np.ones(shape))

    return [
        lambda: layer.run(*layer.inputs([2], [2])),
        lambda: layer.attn.run(group.xp.zeros((2, 2, 64), "float16"), None, layer.attn.new_cache(64)),
        lambda: layer.attn.prefill(group.xp.zeros((2, 2, 64), "float16"), None, layer.cache),
        lambda: indexer.run(ones(2, HEADS, 128), ones(2, HEADS), ones(2, 128), indexer.new_cache(1)),
        lambda: dcp.combine(ones(3, 2, 8), ones(3, 2), group, strategy=strategy),
        lambda: dcp.gather_heads(ones(3, 2, 8), group, strategy=strategy),
        lambda: dcp.global_topk(ones(3, 5), [5] * 3, 2, group),
    ]


def test_each_kind_of_call_is_built_once(device, strategy, built):
    def body(group):
        calls = every_call(group, strategy)
        first = [bits(call()) for call in calls]
        assert [bits(call()) for call in calls] == first
        return len(calls)

    assert sum(run(2, body, device)) == len(built) and all(each.entries for each in built)


def test_a_new_plan_has_launches_built_again_but_not_checked_again(device, monkeypatch):
    checked, real = [], Call.__init__
    monkeypatch.setattr(
        Call, "__init__", lambda x, check, *rest: checked.append(check) or real(x, check, *rest)
    )

    def body(group):
        layer = Counting(group)
        for length in (2, 4, 6):
            q, *kv = map(group.xp.asarray, layer.inputs([length], [2]))
            layer.plan([length], [2])
            means = row_values(layer.attn.prefill(q, kv, layer.cache))
            assert means == pytest.approx([length / 2 - 1, length / 2 - 0.5], rel=3e-3)
            assert row_values(layer.attn.gather(layer.cache)[1]) == list(range(length))

    run(2, body, device)
    assert sorted(check.__name__ for check in checked) == ["_check_gather"] * 2 + ["_check_prefill"] * 2


def test_the_equal_chunks_of_a_context_share_their_launches(device, built):
    def body(group):
        for start in (1, 7, 13, 2):  # the last has its first token on the other rank
            own = put(group, [p for p in range(start, start + 6) if p % 2 == group.rank])
            assert wide(dcp.gather_kv(own, [6], group, starts=[start])).tolist() == [*range(start, start + 6)]

    run(2, body, device)
    assert len(built) == 2 * 2


@given(basic_indices((3, 4, 5), allow_newaxis=True), st.sampled_from([None, (-400, 4, 16)]))
def test_a_view_of_a_ref_lies_where_numpy_puts_it(index, strides):
    array = np.ndarray((3, 4, 5), "f4", bytes(2000), 1000, strides)
    ref = Ref.new(1, array.shape, array.dtype, strides)[index]
    index = index if isinstance(index, tuple) else (index,)
    view = array[index if ... in index else (*index, ...)]
    assert (ref.shape, ref.strides) == (view.shape, view.strides)
    assert not view.size or ref.offset == view.ctypes.data - array.ctypes.data


def test_a_launch_list_is_data(device, built):
    def name_of(entry):
        return entry.function.__name__ if isinstance(entry, HostCall) else entry.kernel.name

    run(2, lambda group: Counting(group, "a2a").step([2], [2]), device)
    first = ["send"] if device == "cuda" else ["join", "store"]
    names = [name_of(entry).removesuffix("_partials").lstrip("_") for entry in built[0].entries]
    assert names == [*first, "all_gather", "attend", "pack", "all_to_all", "unpack"]


def test_calls_that_differ_only_in_layout_or_option_are_told_apart(device, strategy):
    def body(group):
        values = put(group, np.arange(8).reshape(2, 2, 2) + 10 * group.rank)
        lse, mine = put(group, np.full((2, 2), group.rank)), slice(group.rank, group.rank + 1)
        for partial in (values, values.swapaxes(0, 2), values[::-1]):
            for base, weight in ("e", np.e), ("2", 2):
                out = dcp.combine(partial, lse, group, strategy=strategy, lse_base=base)
                expected = wide(partial)[:, mine] + 10 * (weight / (1 + weight) - group.rank)
                np.testing.assert_allclose(wide(out), expected, rtol=1e-5)

    run(2, body, device)


def test_views_of_arguments_follow_them_to_other_addresses(device, strategy):
    def body(group):
        parts = [put(group, np.full((2, 1, 4), i)) for i in range(6)]
        outs = [dcp.gather_heads(parts[i : i + 3], group, strategy=strategy) for i in (0, 3)]
        assert [wide(out)[1, 1, ::4].tolist() for out in outs] == [[0, 1, 2], [3, 4, 5]]

    run(2, body, device)


def test_caches_that_are_alike_share_launches_but_not_pages_or_scales(device):
    def body(group):
        attn = dcp.Attention(
            dcp.GQA(64, 1, 64, kv_format="fp8"), group, max_tokens=1, max_requests=1, max_context=1
        )
        attn.plan([1], [1], [[0]])
        for byte, scale, expected in (0x38, 1, 1), (0x40, 1, 2), (0x40, 4, 8):
            stored = put(group, np.full((1, 16, 1, 64), byte), "uint8")
            cache = attn.wrap_cache(stored, stored, v_scale=scale)
            assert row_values(attn.run(group.xp.zeros((1, 64, 64), "bfloat16"), None, cache)) == [expected]

    run(1, body, device)


def test_the_launch_cache_is_bounded(built):
    def body(group):
        for size in [*range(1, 1100), 1099, 1]:
            group.all_reduce(np.ones(size))

    run(1, body, "cpu")
    assert len(built) == 1100
