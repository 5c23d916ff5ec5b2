"""Wrong input is refused before anything is written, and ordinary input is taken."""

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.harness import bits, put, run, wide
from tests.support.scenario import Counting, row_values

TABLE = [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("seq_lens", "q_lens", "table", "error", "message"),
    [
        ([-1], [0], TABLE, ValueError, r"seq_lens\[0\] must be from 0"),
        ([2.5], [1], TABLE, TypeError, "seq_lens must hold integers"),
        ([2], [3], TABLE, ValueError, r"q_lens\[0\] is 3"),
        ([2, 2], [1], TABLE, ValueError, "an entry for each request"),
        ([65], [1], [range(16)], ValueError, "max_context is 64"),
        ([40, 40], [40, 40], [range(5), range(5, 10)], ValueError, "max_tokens is 64"),
        ([1] * 5, [1] * 5, [[i] for i in range(5)], ValueError, "max_requests is 4"),
        ([12], [1], [[0, -1]], ValueError, r"page_table\[0, 1\] must be a page id"),
        ([12], [1], np.array([[0, -1]], np.int8), ValueError, "must be a page id"),
        ([2], [1], [[2**32]], ValueError, "must be a page id"),
        ([2], [1], [0], ValueError, "page_table must have 2 axes"),
        ([2, 2], [1, 1], [[0], [1, 2]], ValueError, "rectangular"),
        ([2, 2], [2, 2], [[5], [5]], ValueError, "slot 0 of page 5"),
    ],
)
def test_bad_plan_leaves_the_last_one(device, seq_lens, q_lens, table, error, message):
    def body(group):
        layer = Counting(group)
        layer.plan([3], [3])
        with pytest.raises(error, match=message):
            layer.attn.plan(seq_lens, q_lens, table)
        assert row_values(layer.run(*layer.inputs([3], [3]))) == [0, 0.5, 1]

    run(2, body, device)


@pytest.mark.parametrize("kind", [tuple, np.uint8, np.int16, np.uint64])
def test_any_integers_will_do(device, kind):
    def body(group):
        layer = Counting(group)
        arguments = [3, 0], [3, 0], [[9, 100], [100, 100]]
        layer.attn.plan(*(tuple(x) if kind is tuple else np.array(x, kind) for x in arguments))
        assert row_values(layer.run(*layer.inputs([3], [3]))) == [0, 0.5, 1]
        layer.attn.plan([], [], [])
        assert row_values(layer.run(*layer.inputs([3], [3]))) == [0, 0, 0]

    run(2, body, device)


def test_bad_run_writes_nothing(device):
    def body(group):
        layer = Counting(group)
        attn, cache = layer.attn, layer.cache
        q, k, v = map(group.xp.asarray, layer.inputs([3], [3]))
        before = [bits(array) for array in cache.arrays]
        with pytest.raises(ValueError, match="plan must be called before run"):
            attn.run(q, (k, v), cache)
        layer.plan([3], [3])
        other = Counting(group, dim=128).cache
        for error, message, arguments, options in [
            (ValueError, "the plan has 3 tokens, but q has 2 rows", (q[:2], (k[:2], v[:2]), cache), {}),
            (ValueError, "q must have 2 or 4 heads, got 1", (q[:, :1], (k, v), cache), {}),
            (ValueError, "max_tokens is 64", (put(group, np.zeros((65, 2, 64)), "float16"), None, cache), {}),
            (ValueError, r"v must have shape \[3, 1, 64\]", (q, (k, v[:2]), cache), {}),
            (TypeError, "q must be float16, got float32", (put(group, np.zeros(q.shape)), (k, v), cache), {}),
            (TypeError, "q must be a .* array, got float", (1.0, (k, v), cache), {}),
            (TypeError, "kv must be a pair", (q, k, cache), {}),
            (TypeError, "cache must come from", (q, (k, v), cache.arrays), {}),
            (ValueError, "cache was made for", (q, (k, v), other), {}),
            (ValueError, "out must not overlap q", (q, (k, v), cache), {"out": q}),
            (ValueError, "out must have shape", (q, (k, v), cache), {"out": k}),
            (TypeError, "out must be a pair", (q, (k, v), cache), {"out": q, "return_lse": True}),
        ]:
            with pytest.raises(error, match=message):
                attn.run(*arguments, **options)
        attn.plan([3], [3], [[64]])
        with pytest.raises(ValueError, match="page 64, but the cache has 64 pages"):
            attn.run(q, (k, v), cache)
        assert [bits(array) for array in cache.arrays] == before
        assert layer.step([3], [3]) == [0, 0.5, 1]

    run(2, body, device)


def test_an_idle_request_with_a_window_needs_no_pages(device):
    def body(group):
        layer = Counting(group, variant={"window": 4})
        layer.attn.plan([40, 2], [0, 2], [[-1] * 5, [0] * 5])
        assert row_values(layer.run(*layer.inputs([2], [2]))) == [0, 0.5]

    run(2, body, device)


def test_too_little_scratch_is_refused_before_the_store(device):
    def body(group):
        layer = Counting(group, "a2a", heads=3, max_tokens=4)
        group.arena.lock()
        _, k, v = layer.inputs([4], [4])
        layer.plan([4], [4])
        with group.arena.scratch(((512,), "uint8")), pytest.raises(dcp.ArenaError):
            layer.run(np.zeros((4, 3, 64), "float16"), k, v)
        assert np.isnan(wide(layer.cache.arrays[1])).all()

    run(2, body, device)


def test_wrap_cache_makes_no_copy_and_checks_its_arrays(device):
    def body(group):
        attn = Counting(group).attn
        both = group.xp.zeros((3, 2, 4, 1, 64), "float16")
        k, v = both[:, 0], both[:, 1]
        cache = attn.wrap_cache(k, v)
        assert cache.arrays[0] is k and cache.arrays[1] is v and cache.num_pages == 3
        assert sum(array.nbytes for array in attn.new_cache(5).arrays) == 5 * attn.page_bytes
        with pytest.raises(TypeError, match="two arrays"):
            attn.wrap_cache(k)
        with pytest.raises(ValueError, match="v must have shape"):
            attn.wrap_cache(k, v[:2])
        with pytest.raises(ValueError, match="last axis of k must be contiguous"):
            attn.wrap_cache(k[..., ::-1], v)

    run(1, body, device)


@pytest.mark.parametrize(
    ("arguments", "options", "error"),
    [
        ((7, 2, 64), {}, ValueError),
        ((8, 0, 64), {}, ValueError),
        ((8.0, 2, 64), {}, TypeError),
        ((8, 2, 64), {"dtype": "float64"}, TypeError),
        ((8, 2, 64), {"dtype": "nonsense"}, TypeError),
        ((8, 2, 64), {"window": 0}, ValueError),
        ((8, 2, 64), {"softcap": -1}, ValueError),
        ((8, 2, 64), {"alibi_slopes": [1, 2]}, ValueError),
        ((8, 2, 64), {"scale": float("nan")}, ValueError),
    ],
)
def test_bad_spec(arguments, options, error):
    with pytest.raises(error):
        dcp.GQA(*arguments, **options)


def test_spec_defaults():
    spec = dcp.GQA(8, 2, 64, dtype=np.float16)
    assert spec == dcp.GQA(8, 2, 64, dtype="float16", scale=0.125, v_dim=64)
    assert dcp.GQA(8, 2, 64).dtype == "bfloat16"


def test_running_out_of_memory_says_for_what(device):
    def body(group):
        layer, huge = Counting(group, page_size=4096), 2**31 - 1
        with pytest.raises(MemoryError, match=f"a cache needs {huge * layer.attn.page_bytes} bytes"):
            layer.attn.new_cache(huge)
        with pytest.raises(MemoryError, match=f"scratch memory needs {2**50} bytes"):
            group.arena.reserve(2**50)
        with pytest.raises(MemoryError, match=f"the result needs {2**50} bytes"):
            group.all_gather(group.xp.broadcast_to(put(group, [1]), (2**48,)))
        assert layer.step([2], [2]) == [0, 0.5]

    run(1, body, device)


@pytest.mark.gpu
def test_the_wrong_device_and_a_head_too_wide():
    def body(group):
        layer = Counting(group)
        layer.plan([1], [1])
        with pytest.raises(TypeError, match=r"q must be a cupy array, got numpy\.ndarray"):
            layer.attn.run(layer.inputs([1], [1])[0], None, layer.cache)
        with pytest.raises(ValueError, match="at most 512 wide on the GPU, got 520"):
            Counting(group, dim=520)

    run(1, body, "cuda")
