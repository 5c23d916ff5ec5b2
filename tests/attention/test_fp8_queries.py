"""`q_format="fp8"`, against float64 on the rounded queries and keys."""

import dataclasses
import types

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support import codecs
from tests.support.harness import assert_close, bits, mine, put, run, wide
from tests.support.shapes import MLA, check

FP8 = dataclasses.replace(MLA, heads_per_kv=16, kv_format="fp8", q_scale=0.25)
# An odd seed gives the queries in two parts, and seeds 2 and 3 give them rounded.
SHAPES = {
    "128 heads": {"heads_per_kv": 128, "page_size": 64, "sinks": True},
    "float16, in parts": {"dtype": "float16", "seed": 1},
    "float32": {"dtype": "float32"},
    "rounded": {"seed": 2, "ranks": 1},
    "rounded, in unaligned parts": {"seed": 3, "strides": "odd"},
    "saturated": {"q_scale": 0.03},
    "no rope": {"mla": (512, 0)},
    "odd latent": {"mla": (44, 6), "seed": 1},
    "all heads": {"ranks": 3, "padding": 2},
    "many splits in a range": {"context": (0, 70, 400) * 50, "steps": ((1,) * 150,)},
    "row chunks": {"workspace": 400_000, "padding": 3},
    "sparse": {"kv_format": "fp8_ds_mla", "topk": 200},
    "4 bits": {"kv_format": "nvfp4_ds_mla"},
}


def test_every_strategy(device, strategy):
    check(dataclasses.replace(FP8, ranks=4, strategy=strategy), device)


@pytest.mark.parametrize("name", SHAPES)
def test_shapes(device, name):
    check(dataclasses.replace(FP8, **SHAPES[name]), device)


def layer(group, length, heads=2, **options):
    spec = dcp.MLA(heads, scale=1, kv_format="fp8", q_format="fp8")
    return dcp.Attention(spec, group, max_tokens=8, max_requests=1, max_context=length, **options)


@pytest.mark.parametrize("gap", [0, 11, 30])
def test_a_long_tail_behind_a_dominant_key_is_not_lost(device, gap):
    """On few SMs, so that one split is long. Weights and sums in fp8 would each lose it."""
    length = 65536
    rows, q = np.zeros((length, 576), np.float32), np.zeros((1, 2, 576), np.float32)
    rows[1:, :512], rows[0, 512], q[..., 512] = 1, gap, 1
    expected = dcp.reference.attention(q, rows[:, None], rows[:, None, :512], scale=1)

    def body(group):
        attn = layer(group, length, page_size=64, workspace_bytes=200_000)
        cache = attn.wrap_cache(group.xp.asarray(codecs.fp8(rows, 1)[0].reshape(-1, 64, 576)))
        attn.plan([length], [1], [range(length // 64)])
        results = attn.run(put(group, q, "bfloat16"), None, cache, return_lse=True)
        assert_close(*results, *expected, fp8_products=True)

    run(1, body, device)


def test_prefill_rounds_its_queries_too(device):
    rng, count = np.random.default_rng(0), 8
    q = (4 * rng.standard_normal((count, 2, 192))).astype("bfloat16")
    kv = [rng.standard_normal((count, dim)) for dim in (512, 64)]
    up_proj = rng.standard_normal((2, 1, 512, 128)) / 512**0.5
    stored, meant = codecs.fp8(q, 0.5)

    def body(group):
        def prefill(q_format, queries, **options):
            spec = dcp.MLA(2, scale=0.07, kv_format="fp8", q_format=q_format)
            attn = dcp.Attention(spec, group, max_tokens=count, max_requests=1, max_context=count)
            attn.plan([count], [count], [[0]])
            new, weights = ([put(group, x, "bfloat16") for x in each] for each in (kv, up_proj))
            own = group.xp.asarray(mine(group, queries).copy())
            return attn.prefill(own, new, attn.new_cache(1), up_proj=weights, **options)

        out, expected = prefill("fp8", q, q_scale=0.5), wide(prefill(None, meant.astype("bfloat16")))
        assert_close(out, None, expected, None)
        assert bits(out) == bits(prefill("fp8", stored, q_scale=0.5)) != bits(prefill(None, q))

    run(2, body, device)


def test_layers_that_differ_only_in_their_queries_share_a_cache(device):
    def body(group):
        rounding, spec = layer(group, 1), dcp.MLA(2, scale=1, kv_format="fp8")
        plain = dcp.Attention(spec, group, max_tokens=1, max_requests=1, max_context=1)
        cache, threes = plain.new_cache(1), put(group, np.full((1, 2, 576), 3), "bfloat16")
        for attn in (plain, rounding):
            attn.plan([1], [1], [[0]])
        plain.store((threes[:, 0, :512], threes[:, 0, 512:]), cache)
        assert wide(rounding.run(threes, None, cache)) == pytest.approx(3, rel=4e-2)

    run(1, body, device)


def test_check_compares_the_scale_of_prefills_queries():
    def body(group):
        attn, up_proj = layer(group, 1), list(put(group, np.ones((2, 1, 512, 128)), "bfloat16"))
        attn.plan([1], [1], [[0]])
        q = put(group, np.ones((1, 1, 192)), "bfloat16")
        attn.prefill(q, None, attn.new_cache(1), up_proj=up_proj, q_scale=1 + group.rank)

    with pytest.raises(dcp.GroupError, match="q_scale"):
        dcp.run_local(2, body, device="cpu", check=True)


def test_bad_input(device):
    with pytest.raises(ValueError, match="needs a quantised cache"):
        dcp.MLA(2, scale=1, q_format="fp8")
    with pytest.raises(ValueError, match="q_format must be"):
        dcp.MLA(2, scale=1, kv_format="fp8", q_format="e5m2")

    def body(group):
        plain = dcp.Attention(dcp.MLA(2, scale=1), group, max_tokens=1, max_requests=1, max_context=1)
        rounding, q = layer(group, 1), put(group, np.ones((1, 2, 576)), "bfloat16")
        for attn, queries, q_scale, error, message in [
            (plain, q, 2, ValueError, "q_scale is only for"),
            (plain, put(group, np.ones(q.shape), "uint8"), None, TypeError, "uint8"),
            (rounding, q, types.SimpleNamespace(__cuda_array_interface__={}), TypeError, "on the host"),
            (rounding, q, 0, ValueError, "q_scale"),
            (rounding, q, float("nan"), ValueError, "q_scale"),
        ]:
            attn.plan([1], [1], [[0]])
            with pytest.raises(error, match=message):
                attn.run(queries, None, attn.new_cache(1), q_scale=q_scale)
        with pytest.raises(ValueError, match="q_scale times k_scale must be from"):
            rounding.run(q, None, rounding.new_cache(1, k_scale=2**-40), q_scale=2**-40)

    run(1, body, device)
