"""A `run` on arrays like those of an earlier one skips its checks. Nothing else about it may differ."""

import gc
import weakref

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.harness import put, refill, run, wide
from tests.support.scenario import Counting, row_values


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
        gc.collect()
        assert [reference() for reference in references] == [None] * 5

    run(2, body, device)
