"""`prefill`, `store` and `gather`: the calls that move KV."""

import dataclasses
import functools

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.harness import DTYPES, LIMITS, bits, mine, put, run, wide
from tests.support.scenario import Counting, Scenario, play, requests_of, row_values
from tests.support.shapes import MLA, PREFILL, check


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("workspace", [None, 60_000])
def test_accuracy_holds_over_many_chunks(device, dtype, workspace):
    check(dataclasses.replace(PREFILL, dtype=dtype, workspace=workspace), device)


@pytest.mark.parametrize("all_heads", [False, True])
def test_variants(device, all_heads):
    variants = {"window": 333, "softcap": 9, "alibi": True, "sinks": True, "interleave": 5, "strides": "odd"}
    check(dataclasses.replace(PREFILL, workspace=100_000, all_heads=all_heads, **variants), device)


@pytest.mark.parametrize(
    ("dtype", "workspace", "rope"),
    [("bfloat16", None, 64), ("float16", 2_000_000, 64), ("float32", 2_000_000, 0)],
)
def test_mla_in_the_expanded_form(device, dtype, workspace, rope):
    rng, heads, length, count = np.random.default_rng(0), 4, 700, 50

    def normal(*shape, spread=1):
        return (spread * rng.standard_normal(shape)).astype(dtype)

    q, kv = normal(count, heads, 128 + rope, spread=4), (normal(length, 512), normal(length, rope))
    up_proj = [normal(heads, 512, 128, spread=512**-0.5) for _ in "kv"]
    # The reference sees the expansion as it is rounded.
    k, v = ((wide(kv[0]) @ wide(w)).astype(dtype).swapaxes(0, 1) for w in up_proj)
    k = np.concatenate([k, np.broadcast_to(kv[1][:, None], (length, heads, rope))], axis=2)
    expected = dcp.reference.attention(q, k, v, scale=0.07)

    def body(group):
        spec, xp = dcp.MLA(heads, scale=0.07, rope_dim=rope, dtype=dtype), group.xp
        attn = dcp.Attention(
            spec, group, max_tokens=length, max_requests=1, max_context=length, workspace_bytes=workspace
        )
        cache, table = attn.new_cache(22), [range(22)]
        attn.plan([length - count], [length - count], table)
        attn.store([xp.asarray(x[:-count]) for x in kv], cache)
        attn.plan([length], [count], table)
        weights = [xp.asarray(np.split(w, 2)[group.rank]) for w in up_proj]
        new = xp.asarray(kv[0][-count:]), xp.asarray(kv[1][-count:]) if rope else None
        out, lse = attn.prefill(
            xp.asarray(mine(group, q).copy()), new, cache, up_proj=weights, return_lse=True
        )
        wanted, wanted_lse = (mine(group, x) for x in expected)
        assert np.linalg.norm(wide(out) - wanted) < LIMITS[dtype] * np.linalg.norm(wanted)
        # A product that lies near a tie may round the other way than in the reference.
        np.testing.assert_allclose(wide(lse), wanted_lse, rtol=0, atol=5e-2 if dtype == "bfloat16" else 5e-3)

    run(2, body, device)


def test_a_nan_key_is_not_lost_between_chunks(device):
    def body(group):
        layer = Counting(group, workspace_bytes=12_000)
        q, k, v = layer.inputs([60], [60])
        k[30] = np.nan
        layer.plan([60], [60])
        q, k, v = map(group.xp.asarray, (q, k, v))
        values = row_values(layer.attn.prefill(q, (k, v), layer.cache))
        assert values[:30] == pytest.approx(np.arange(30) / 2, rel=2e-3) and np.isnan(values[30:]).all()

    run(2, body, device)


def test_scratch_is_sized_by_the_chunk_and_refused_past_the_reservation(device):
    def body(group):
        attn = dcp.Attention(dcp.GQA(2, 1, 64), group, max_tokens=1, max_requests=1, max_context=2**20)
        cache, x = attn.new_cache(2**14), put(group, np.ones((1, 1, 64)), "bfloat16")
        attn.plan([100], [1], [range(2**14)])
        reserved = group.arena.capacity
        attn.prefill(x, (x, x), cache)
        assert group.arena.capacity <= 2 * reserved + 100_000
        group.arena.lock()
        attn.plan([2**19], [1], [range(2**14)])
        with pytest.raises(dcp.ArenaError, match="locked at"):
            attn.prefill(x, (x, x), cache)
        assert not wide(cache.arrays[0][-1]).any()

    run(2, body, device)


def test_a_workspace_too_small_for_one_row(device):
    with pytest.raises(ValueError, match="workspace_bytes must be at least"):
        run(2, lambda group: Counting(group, workspace_bytes=100), device)


@pytest.mark.parametrize(("ranks", "sizes", "nbytes"), [(8, (8, 2, 64), 16384), (1, (64, 8, 128), 200_000)])
def test_one_row_may_take_the_room_of_the_splits(device, ranks, sizes, nbytes):
    def body(group):
        spec, maxima = dcp.GQA(*sizes), {"max_tokens": 3, "max_requests": 1, "max_context": 8}
        attn = dcp.Attention(spec, group, **maxima, strategy="a2a", workspace_bytes=nbytes)
        heads = spec.q_heads // ranks, spec.kv_heads, spec.kv_heads
        q, *kv = (put(group, np.ones((3, n, spec.head_dim)), "bfloat16") for n in heads)
        attn.plan([3], [3], [[0]])
        for method in (attn.run, attn.prefill):
            assert row_values(method(q, kv, attn.new_cache(1))) == pytest.approx([1] * 3, rel=1e-2)

    run(ranks, body, device)


def test_prefers_prefill():
    def body(group):
        attn = dcp.Attention(dcp.GQA(2, 1, 64), group, max_tokens=9999, max_requests=2, max_context=10**6)
        steps = [([9000], [1]), ([9000], [4096]), ([10**6, 4096], [1, 4096]), ([], [])]
        table = np.arange(2 * 10**5).reshape(2, -1)
        return [
            attn.plan(seq_lens, q_lens, table[: len(q_lens)]) or attn.prefers_prefill
            for seq_lens, q_lens in steps
        ]

    assert run(1, body, "cpu") == [[False, True, False, False]]


@pytest.mark.parametrize(
    "scenario", [Scenario(3, (300, 0, 0), ((9, 0, 2),), interleave=4, workspace=50_000), MLA]
)
def test_a_cache_moves_to_another_layout(device, scenario):
    expected = [
        np.concatenate(x)
        for x in zip(*(scenario.as_kv(k, v) for _, k, v, *_ in requests_of(scenario)), strict=True)
    ]
    lengths = scenario.lengths

    def gathered(attn, cache):
        return [bits(x) for x in attn.gather(cache)]

    def source(group):
        attn, cache, _ = play(scenario, group)
        return gathered(attn, cache)

    def target(group):
        maxima = {"max_tokens": sum(lengths), "max_requests": 3, "max_context": max(lengths)}
        attn = dcp.Attention(scenario.spec(), group, **maxima, page_size=3, interleave=7)
        cache = attn.new_cache(300)
        attn.plan(lengths, lengths, np.arange(300).reshape(3, -1))
        attn.store([group.xp.asarray(x) for x in expected], cache)
        return gathered(attn, cache)

    for result in run(scenario.ranks, source, device) + run(5, target, device):
        assert result == [x.tobytes() for x in expected]


def test_gather_gives_zeros_for_freed_pages(device):
    def body(group):
        layer = Counting(group, variant={"window": 2})
        layer.step([12], [12])
        layer.attn.plan([12], [1], [[-1, 1]])
        assert row_values(layer.attn.gather(layer.cache)[1]) == [0] * 8 + [8, 9, 10, 11]

    run(2, body, device)


def test_bad_input(device):
    def body(group):
        attn = dcp.Attention(
            dcp.MLA(2, scale=1, latent_dim=128), group, max_tokens=2, max_requests=1, max_context=2
        )
        zeros = functools.partial(group.xp.zeros, dtype="bfloat16")
        cache, q, w = attn.new_cache(1), zeros((2, 2, 72)), zeros((2, 128, 8))
        attn.plan([2], [2], [[0]])
        with pytest.raises(TypeError, match="needs up_proj"):
            attn.prefill(q, None, cache)
        with pytest.raises(ValueError, match=r"w_uk must have shape \[2, 128, width\]"):
            attn.prefill(q, None, cache, up_proj=(w[:1], w[:1]))
        with pytest.raises(ValueError, match="q must be 192 wide, got 72"):
            attn.run(q, None, cache)
        with pytest.raises(ValueError, match=r"sinks must have shape \[2\]"):
            attn.prefill(q, None, cache, up_proj=(w, w), sinks=[0])
        with pytest.raises(ValueError, match="the plan has 2 tokens, but kv has 1 rows"):
            attn.store((zeros((1, 128)), zeros((1, 64))), cache)
        with pytest.raises(TypeError, match="one array"):
            attn.wrap_cache(w, w)

    run(1, body, device)
