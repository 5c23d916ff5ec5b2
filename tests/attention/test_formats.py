"""Quantised caches: their bytes, and attention on what the bytes stand for."""

import dataclasses

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support import codecs
from tests.support.harness import DTYPES, LIMITS, assert_close, host, mine, put, run, wide
from tests.support.scenario import Scenario, requests_of
from tests.support.shapes import MIXED, MLA, PREFILL, SHAPES, check

MLA_FORMATS = ["fp8", "fp8_ds_mla", "nvfp4_ds_mla"]
FEW_HEADS = dataclasses.replace(MLA, heads_per_kv=16)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gqa(device, dtype):
    check(dataclasses.replace(MIXED, kv_format="fp8", dtype=dtype), device)


@pytest.mark.parametrize(
    "name",
    ["long chunk", "head of 256", "head of 20", "narrow values", "odd pages", "unaligned", "every variant"],
)
def test_gqa_shapes(device, name):
    check(dataclasses.replace(SHAPES[name], kv_format="fp8"), device)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "prefill"},
        {"topk": 100, "method": "prefill"},
        {"softcap": 9},
        {"dim": 512},
        {"dtype": "float32"},
    ],
    ids=str,
)
def test_gqa_with_scales_for_each_head(device, options):
    check(dataclasses.replace(MIXED, kv_format="fp8", head_scales=True, **options), device)


@pytest.mark.parametrize("method", ["run", "prefill"])
def test_heads_whose_scales_are_far_apart_are_both_exact(device, strategy, method):
    def body(group):
        spec, values = dcp.GQA(4, 2, 64, dtype="float16", kv_format="fp8"), [2**-14, 4096]
        attn, table = layer(group, spec, 3, strategy=strategy)
        cache = attn.new_cache(1, v_scale=[2**-14, 16])
        assert (cache.k_scale, cache.v_scale) == (1, (2**-14, 16))
        attn.plan([3], [3], table)
        v = put(group, np.ones((3, 2, 64)) * np.c_[values], "float16")
        out = getattr(attn, method)(0 * v, (0 * v, v), cache)
        assert (wide(out) == values[group.rank]).all() and (host(attn.gather(cache)[1]) == host(v)).all()
        with pytest.raises(ValueError, match="one for each of 2 KV heads, got 3"):
            attn.new_cache(1, k_scale=[1, 1, 1])

    run(2, body, device)


@pytest.mark.parametrize(
    "options",
    [
        {"heads_per_kv": 128},
        {"dtype": "float16"},
        {"dtype": "float32"},
        {"cache_strides": "odd"},
        {"method": "prefill"},
    ],
    ids=str,
)
def test_deepseek_v4(device, options):
    check(dataclasses.replace(FEW_HEADS, mla=(512, 0), kv_format="fp8_ds_v4", **options), device)


def test_deepseek_v4_in_one_packed_array(device):
    """The blocks range from below the least scale to far above e4m3."""
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(32, 512)) * np.exp2(rng.integers(-20, 12, (32, 8))).repeat(64, 1)).astype(
        "bfloat16"
    )
    stored, meant = codecs.fp8_ds_v4(rows)

    def body(group):
        attn, table = layer(group, dcp.MLA(16, scale=1, rope_dim=0, kv_format="fp8_ds_v4"), 32)
        cache = attn.wrap_cache(packed := put(group, np.full((2, 16, 584), 127), "uint8"))
        attn.plan([32], [32], table)
        attn.store((group.xp.asarray(rows), None), cache)
        assert attn.page_bytes == 16 * 584 and (wide(attn.gather(cache)[0]) == meant).all()
        pages = np.hstack([part.reshape(2, -1) for part in np.split(stored, [576], axis=1)])
        assert host(packed).tobytes() == pages.tobytes()

    run(1, body, device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kv_format", MLA_FORMATS)
def test_mla(device, kv_format, dtype):
    check(
        dataclasses.replace(MLA if dtype == "bfloat16" else FEW_HEADS, kv_format=kv_format, dtype=dtype),
        device,
    )


@pytest.mark.parametrize(
    "options",
    [
        {"kv_format": "fp8", "mla": (512, 16)},
        {"kv_format": "fp8", "mla": (128, 32)},
        {"kv_format": "fp8_ds_mla", "context": (0, 200, 500) * 50, "steps": ((1,) * 150,), "page_size": 5},
        {"kv_format": "fp8_ds_mla", "cache_strides": "odd", "strides": "odd"},
        {"kv_format": "nvfp4_ds_mla", "cache_strides": "odd", "ranks": 4},
    ],
    ids=["narrow rope", "small latent", "many pieces", "unaligned fp8", "unaligned fp4"],
)
def test_mla_shapes(device, options):
    check(dataclasses.replace(FEW_HEADS, **options), device)


@pytest.mark.parametrize("workspace", [None, 60_000])
def test_gqa_prefill(device, workspace):
    check(dataclasses.replace(PREFILL, kv_format="fp8", workspace=workspace), device)


def layer(group, spec, length, **options):
    attn = dcp.Attention(spec, group, max_tokens=length, max_requests=1, max_context=length, **options)
    return attn, [range(-(-length // 16))]


@pytest.mark.parametrize("kv_format", MLA_FORMATS)
def test_mla_prefill_resumes_in_mid_context(device, kv_format):
    s = Scenario(2, (650,), ((50,),), 4, 1, mla=(512, 64), kv_format=kv_format, dtype="float32")
    [(_, k, v, *_)], rng = requests_of(s), np.random.default_rng(0)
    q, up_proj = 4 * rng.normal(size=(50, 4, 96)), rng.normal(size=(2, 4, 512, 32)) / 512**0.5
    rows = s.quantised(k, v)[1][0][:, 0]
    keys, values = (rows[:, :512] @ up_proj.astype("f4")).swapaxes(1, 2)
    keys = np.concatenate([keys, np.broadcast_to(rows[:, None, 512:], (700, 4, 64))], axis=2)
    expected = dcp.reference.attention(q.astype("f4"), keys, values, scale=s.spec().scale)

    def body(group):
        attn, table = layer(group, s.spec(), 700, workspace_bytes=2_000_000)
        cache, kv = attn.new_cache(44, **s.scales()), [group.xp.asarray(x.copy()) for x in s.as_kv(k, v)]
        attn.plan([650], [650], table)
        attn.store([x[:650] for x in kv], cache)
        attn.plan([700], [50], table)
        weights = [put(group, np.split(w, 2)[group.rank]) for w in up_proj]
        new = [x[650:] for x in kv]
        results = attn.prefill(put(group, mine(group, q)), new, cache, up_proj=weights, return_lse=True)
        assert_close(*results, *(mine(group, x) for x in expected))

    run(2, body, device)


def awkward_rows(dtype):
    """Rows of 576 with every finite float16, ties of both small types, and wild ranges within a block."""
    rng = np.random.default_rng(0)
    every = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    every = every[np.abs(every) < 2**15]
    spread = rng.normal(size=(40, 576)) * np.exp2(rng.integers(-20, 12, (40, 1)))
    ties = np.resize([6, 0.25, 0.75, -1.25, 1.75, 2.5, 3.5, 5, -0.0, 0, 1, 2, 3, 4, -5, 0.1], (1, 576))
    rows = [np.resize(x, (112, 576)) for x in (every, rng.permutation(every))]
    return np.vstack([*rows, spread, ties, 0 * ties]).astype(np.float32).astype(dtype)


def stored_and_gathered(device, ranks, spec, rows, **scales):
    def body(group):
        attn, table = layer(group, spec, len(rows), interleave=3)
        cache, sent = attn.new_cache(len(table[0]), **scales), []
        attn.plan([len(rows)], [len(rows)], table)
        attn.store([group.xp.asarray(x.copy()) for x in (rows[:, :512], rows[:, 512:])], cache)
        all_gather = group._context.transport.all_gather
        group._context.transport.all_gather = lambda x, out: sent.append(x.nbytes) or all_gather(x, out)
        gathered = np.hstack([host(x) for x in attn.gather(cache)])
        return host(cache.arrays[0]).reshape(-1, attn.page_bytes // 16), gathered, sum(sent)

    return run(ranks, body, device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kv_format", MLA_FORMATS)
def test_bytes_match_ml_dtypes_and_travel_as_they_are(device, kv_format, dtype):
    rows, scales = awkward_rows(dtype), {"k_scale": 0.37} if kv_format == "fp8" else {}
    expected, meant = getattr(codecs, kv_format)(rows, *scales.values())
    spec = dcp.MLA(2, scale=1, dtype=dtype, kv_format=kv_format)
    for rank, (stored, gathered, sent) in enumerate(stored_and_gathered(device, 2, spec, rows, **scales)):
        own = expected[np.arange(len(rows)) // 3 % 2 == rank]
        np.testing.assert_array_equal(stored[: len(own)], own)
        np.testing.assert_array_equal(gathered, meant.astype(np.float32).astype(dtype))
        assert sent <= (len(rows) // 2 + 3) * expected.shape[1]


@pytest.mark.parametrize("kv_format", MLA_FORMATS)
def test_nan_stays_visible_and_overflow_saturates(device, kv_format):
    rows = np.ones((3, 576), np.float32)
    rows[0, 37], rows[1, 570], rows[2, :512] = np.nan, np.nan, -1e9
    spec = dcp.MLA(2, scale=1, dtype="float32", kv_format=kv_format)
    [(_, gathered, _)] = stored_and_gathered(device, 1, spec, rows)
    assert np.isnan(gathered[0, 37]) and np.isnan(gathered[1, 570]) and np.isnan(gathered).sum() <= 17
    limit = {"fp8": 448, "nvfp4_ds_mla": 6 * 448}.get(kv_format, 1e9)
    assert gathered[2, :512] == pytest.approx(-limit, rel=0.07)


@pytest.mark.parametrize("kv_format", [*MLA_FORMATS, "GQA"])
def test_a_nan_key_gives_nan(device, kv_format):
    def body(group):
        mla = kv_format != "GQA"
        spec = dcp.MLA(2, scale=1, kv_format=kv_format) if mla else dcp.GQA(2, 1, 64, kv_format="fp8")
        attn, table = layer(group, spec, 10)
        k, v = (np.ones((10, *shape)) for shape in ([(512,), (64,)] if mla else [(1, 64)] * 2))
        k[3, ..., 5] = np.nan
        attn.plan([10], [10], table)
        q = put(group, np.zeros((10, 1, 576 if mla else 64)), "bfloat16")
        out = attn.run(q, (put(group, k, "bfloat16"), put(group, v, "bfloat16")), attn.new_cache(1))
        assert np.isnan(wide(out)[3:]).all()

    run(2, body, device)


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_scale_is_read(device, dtype):
    """Other writers do not round theirs to a power of two."""
    rng = np.random.default_rng(0)
    stored, meant = codecs.fp8_ds_mla(rng.normal(size=(160, 576)), rule=lambda scales: scales)
    q, rows = (6 * rng.normal(size=(1, 16, 576))).astype(dtype), meant.astype("f4").astype(dtype)[:, None]

    def body(group):
        attn, table = layer(group, dcp.MLA(16, scale=1 / 24, dtype=dtype, kv_format="fp8_ds_mla"), 160)
        cache = attn.wrap_cache(group.xp.asarray(stored.reshape(10, 16, 656)))
        attn.plan([160], [1], table)
        results = attn.run(group.xp.asarray(q), None, cache, return_lse=True)
        assert_close(*results, *dcp.reference.attention(q, rows, rows[..., :512], scale=1 / 24))

    run(1, body, device)


@pytest.mark.parametrize("magnitude", [2.0**-60, 2.0**60])
def test_bfloat16_queries_beyond_float16(device, magnitude):
    rng = np.random.default_rng(0)
    q, (stored, kv) = rng.normal(size=(1, 4, 64)) * magnitude, codecs.fp8(rng.normal(size=(48, 1, 64)), 1)

    def body(group):
        attn, table = layer(group, dcp.GQA(4, 1, 64, scale=0.5 / magnitude, kv_format="fp8"), 48)
        attn.plan([48], [1], table)
        cache = attn.wrap_cache(*[group.xp.asarray(stored.reshape(3, 16, 1, 64))] * 2)
        expected = dcp.reference.attention(q.astype("bfloat16"), kv, kv, scale=0.5 / magnitude)
        assert_close(*attn.run(put(group, q, "bfloat16"), None, cache, return_lse=True), *expected)

    run(1, body, device)


def test_the_scale_applies_to_old_and_new_values(device, strategy):
    def body(group):
        attn, table = layer(group, dcp.GQA(2, 1, 64, kv_format="fp8"), 4, strategy=strategy)
        k, v = (group.xp.asarray(codecs.fp8(np.full((1, 16, 1, 64), x), 1)[0]) for x in (0, 2))
        cache = attn.wrap_cache(k, v, k_scale=0.25, v_scale=put(group, [0.25]))
        zeros, new = (put(group, np.full((1, 1, 64), x), "bfloat16") for x in (0, 1.5))
        attn.plan([4], [1], table)
        assert (cache.k_scale, cache.v_scale) == (0.25, 0.25)
        np.testing.assert_allclose(wide(attn.run(zeros, (zeros, new), cache)), 0.75, rtol=LIMITS["bfloat16"])

    run(2, body, device)


def test_bad_input(device):
    for make, message in [
        (lambda: dcp.GQA(2, 1, 64, kv_format="fp8_ds_mla"), "kv_format must be one of 'fp8'"),
        (lambda: dcp.MLA(2, scale=1, kv_format="int8"), "kv_format must be one of"),
        (lambda: dcp.MLA(2, scale=1, rope_dim=32, kv_format="fp8_ds_mla"), "rope_dim of 64"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()

    def body(group):
        plain, fp8 = (layer(group, dcp.MLA(2, scale=1, kv_format=each), 4)[0] for each in (None, "fp8"))
        for attn, scales, message in [
            (plain, {"k_scale": 2}, 'only for kv_format="fp8"'),
            (fp8, {"k_scale": 0}, "above 0"),
            (fp8, {"v_scale": 1e30}, "v_scale must be from"),
            (fp8, {"k_scale": 2, "v_scale": 3}, "must be equal"),
        ]:
            with pytest.raises(ValueError, match=message):
                attn.new_cache(1, **scales)
        with pytest.raises(TypeError, match="rows must be uint8"):
            fp8.wrap_cache(*plain.new_cache(1).arrays)
        fp8.plan([1], [1], [[0]])
        with pytest.raises(ValueError, match="cache was made for"):
            fp8.gather(plain.new_cache(1))

    run(1, body, device)
