"""Scores and values at the edges of their types, through every attention loop."""

import functools

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.harness import LIMITS, bits, put, run, wide

# The layer's options, the page size, the queries in the step and the method.
LOOPS = {
    "decode": ({}, 16, 1, "run"),
    "tall": ({}, 16, 40, "run"),
    "prefill": ({}, 16, 1, "prefill"),
    "biased": ({"alibi_slopes": [0, 0]}, 16, 1, "run"),
    "fp8": ({"kv_format": "fp8"}, 16, 1, "run"),
    "mla": ({"latent_dim": 512}, 16, 1, "run"),
    "mla by rows": ({"latent_dim": 512}, 1, 1, "run"),
    "mla of 256": ({"latent_dim": 256}, 16, 1, "run"),
}
EXACT_LOOPS = [name for name in LOOPS if name != "fp8"]


def last_output(group, loop, dtype, query, keys, values, *, scale=0.125, requests=1, scales=(1, 1), **sizes):
    """What the last query of each request gets. All the requests read the same pages.

    `query` [64] meets `keys` [L, 64], which are MLA's rope part. `values` [L] fill whole rows.
    """
    options, page_size, queries, method = LOOPS[loop]
    length, width, is_mla = len(keys), options.get("latent_dim", 64), "latent_dim" in options
    options = {**options, "scale": scale, "dtype": dtype}
    spec = dcp.MLA(2, **options) if is_mla else dcp.GQA(2, 1, 64, **options)
    attn = dcp.Attention(
        spec, group, max_tokens=max(length, requests * queries), max_requests=requests, max_context=length,
        page_size=page_size, **sizes,
    )  # fmt: skip
    pages = list(range(-(-length // page_size)))
    scales = dict(zip(("k_scale", "v_scale"), scales, strict=True)) if spec.kv_format else {}
    cache = attn.new_cache(len(pages), **scales)
    k, v = put(group, keys, dtype), put(group, np.repeat(np.array(values, dtype)[:, None], width, 1), dtype)
    attn.plan([length], [length], [pages])
    attn.store((v, k) if is_mla else (k[:, None], v[:, None]), cache)

    # Requests may not share the slots of their new tokens, so a page table on the host would be refused.
    table = group.xp.asarray(np.array([pages] * requests, np.int32))
    attn.plan([length] * requests, [queries] * requests, table)
    q = np.zeros((requests * queries, 2, 64 + width * is_mla))
    q[..., -64:] = query
    out = getattr(attn, method)(put(group, q, dtype), None, cache)
    group.synchronize()
    return wide(out)[queries - 1 :: queries]


def check(device, ranks, expected, loop, dtype, *inputs, **options):
    for out in run(ranks, lambda group: last_output(group, loop, dtype, *inputs, **options), device):
        np.testing.assert_allclose(out, expected, rtol=LIMITS[dtype])


def column(values):
    """Rows of 64 with these values in the first column."""
    return np.multiply.outer(values, np.arange(64) == 0)


@pytest.mark.parametrize("loop", EXACT_LOOPS)
def test_equal_huge_scores_give_the_mean(device, loop):
    check(device, 2, 74.5, loop, "bfloat16", 8192, np.full((150, 64), -8192), range(150))


def test_ranks_with_equal_huge_scores_count_by_their_keys(device, strategy):
    """One rank has 128 keys and the other 22."""
    inputs = 8192, np.full((150, 64), -8192), range(150)
    check(device, 2, 74.5, "decode", "bfloat16", *inputs, interleave=128, strategy=strategy)


def test_chunks_with_equal_huge_scores_count_by_their_keys(device):
    inputs = 8192, np.full((1500, 64), 8192), np.arange(1500) >= 1400
    check(device, 2, 1 / 15, "prefill", "bfloat16", *inputs, workspace_bytes=2**19)


@pytest.mark.parametrize("loop", EXACT_LOOPS)
@pytest.mark.parametrize(("best", "scale"), [([7], 0.125), ([7, 9, 140], 0.3)])
def test_the_best_of_huge_scores_win(device, loop, best, scale):
    keys = np.full(150, -60000)
    keys[best] = 54000
    check(device, 2, np.mean(best), loop, "float16", column(60000), column(keys), range(150), scale=scale)


def test_the_best_of_huge_scores_wins_in_fp8(device):
    keys = column(np.where(np.arange(150) == 7, 54000, -60000))
    check(device, 2, 7, "fp8", "bfloat16", column(60000), keys, range(150), scales=(150, 1))


def tail_after_a_dominant_key(gap, count):
    """The result and the inputs: one key scores `gap` with value 0, and `count` score 0 with value 8."""
    is_first = np.arange(1 + count) == 0
    return 8 * count / (count + np.exp(gap)), column(8 * gap), column(is_first), 8 * ~is_first


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("gap", [18, 20])
def test_a_faint_tail_counts_behind_a_dominant_key(device, loop, gap):
    """The small workspace leaves one KV split, so that all the keys meet in one softmax."""
    expected, *inputs = tail_after_a_dominant_key(gap, 20000)
    workspace_bytes = 2**25 if loop == "prefill" else 2**16
    check(device, 1, expected, loop, "float16", *inputs, workspace_bytes=workspace_bytes)


@pytest.mark.gpu
@pytest.mark.parametrize(("loop", "dtype"), [("decode", "float16"), ("tall", "float16"), ("fp8", "bfloat16")])
def test_a_faint_tail_counts_in_a_large_batch(loop, dtype):
    """An fp8 cache has float16 weights whatever the layer's type."""
    expected, *inputs = tail_after_a_dominant_key(18, 60000)
    assert expected == pytest.approx(0.007304, rel=1e-4)
    check("cuda", 1, expected, loop, dtype, *inputs, requests=128)


@pytest.mark.parametrize("loop", EXACT_LOOPS)
def test_the_mean_of_the_largest_values_is_finite(device, loop):
    """Nearly all the weights are alike, and round up in float16."""
    keys = column(np.arange(150) % 16 > 0)
    check(device, 2, 65504, loop, "float16", column(-1), keys, [65504] * 150, scale=-np.log(0.5 + 2.6e-4))


@pytest.mark.parametrize("kv_format", ["fp8", "fp8_ds_mla"])
@pytest.mark.parametrize("portable", ["0", "1"])
def test_the_largest_value_stays_finite_when_its_format_rounds_it_up(
    device, kv_format, portable, monkeypatch
):
    monkeypatch.setenv("DCP_CUPY_PORTABLE", portable)

    def body(group):
        spec = dcp.MLA(2, scale=1, dtype="float16", kv_format=kv_format)
        attn = dcp.Attention(spec, group, max_tokens=1, max_requests=1, max_context=1)
        cache = attn.new_cache(1, k_scale=256 if kv_format == "fp8" else None)
        attn.plan([1], [1], [[0]])
        kv = [put(group, np.full((1, width), 65504), "float16") for width in (512, 64)]
        results = attn.run(group.xp.zeros((1, 2, 576), "float16"), kv, cache), *attn.gather(cache)
        group.synchronize()
        assert all((wide(each) == 65504).all() for each in results)

    run(1, body, device)


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [4, 64])
def test_the_bits_do_not_depend_on_what_an_earlier_kernel_left_in_shared_memory(page_size):
    """24 heads fill only half of a warp's rows, and 128 heads leave their keys in all of them."""
    length, rng = 65536, np.random.default_rng(0)
    rows, q = (rng.standard_normal(shape, np.float32) for shape in ((length, 576), (1, 128, 576)))

    def body(group):
        def attend(heads, keys):
            maxima = {"max_tokens": 1, "max_requests": 1, "max_context": length}
            attn = dcp.Attention(dcp.MLA(heads, scale=0.1), group, **maxima, page_size=page_size)
            cache = attn.wrap_cache(put(group, keys.reshape(-1, page_size, 576), "bfloat16"))
            attn.plan([length], [1], [range(length // page_size)])
            return functools.partial(attn.run, put(group, q[:, :heads], "bfloat16"), None, cache)

        few, results = attend(24, rows), []
        for earlier in (attend(128, 0 * rows), attend(128, 100 * rows)):
            earlier()
            results.append(bits(few()))
        assert results[0] == results[1]

    run(1, body, "cuda")
