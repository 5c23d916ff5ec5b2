"""Dumps of quantised caches, of wide heads, and of MLA with a window or without a rope part."""

import ml_dtypes
import numpy as np
import pytest

import dcp_cupy as dcp
from dcp_cupy.testing import assert_attention_close
from tests.support import codecs
from tests.support.dumps import refusal, save, save_ranks, verify
from tests.support.harness import host, mine, run
from tests.support.scenario import Scenario, inputs_of, set_up

MLA = {"kv_heads": 1, "heads_per_kv": 4}
LAYERS = {
    "heads of 512": {"dim": 512},
    "fp8": {"kv_format": "fp8"},
    "fp8 by head": {"kv_format": "fp8", "head_scales": True},
    "MLA with a window": MLA | {"mla": (64, 32), "window": 9},
    "MLA in fp8": MLA | {"mla": (64, 32), "kv_format": "fp8"},
    "fp8_ds_mla": MLA | {"mla": (512, 64), "kv_format": "fp8_ds_mla"},
    "nvfp4_ds_mla": MLA | {"mla": (512, 64), "kv_format": "nvfp4_ds_mla"},
    "fp8_ds_v4": MLA | {"mla": (512, 0), "kv_format": "fp8_ds_v4", "window": 20},
}


def scenario(name):
    return Scenario(context=(40,), steps=((3,),), page_size=4, **LAYERS[name])


def flags_of(s):
    return ["--window", s.window] * bool(s.window) + ["--kv-format", s.kv_format] * bool(s.kv_format)


def whole_request(s):
    """Its keys and values are as the cache stores them."""
    [(q, k, v)] = inputs_of(s)
    stored, meant = s.quantised(k, v)
    out = dcp.reference.attention(q, *meant, window=s.window)[0].astype(s.dtype)
    return {"out": out, "q": q, "k": stored[0]} | ({} if s.mla else {"v": stored[1]}) | s.scales()


def our_ranks(s, device="cpu"):
    """What each rank of our own layer holds after the step."""

    def body(group):
        (attn, cache, table), [(q, k, v)] = set_up(s, group), inputs_of(s)
        attn.plan([43], [3], table)
        q, *kv = map(group.xp.asarray, (mine(group, q), *s.as_kv(k[-3:], v[-3:])))
        out = attn.run(q, kv, cache)
        group.synchronize()
        names = ("kv_cache", "k_scale") if s.mla else ("k_cache", "v_cache")
        arrays = dict(zip(("q", "out", *names), map(host, (q, out, *cache.arrays)), strict=False))
        return arrays | s.scales() | {"page_table": table, "seq_lens": [43]}

    return run(s.ranks, body, device)


@pytest.mark.parametrize("name", LAYERS)
def test_one_request(tmp_path, name):
    arrays = whole_request(s := scenario(name))
    assert verify(save(tmp_path / "dump.npz", arrays), *flags_of(s))[0] == 0
    options = {"v": None, "window": s.window, "kv_format": s.kv_format} | arrays
    assert_attention_close(**options)
    with pytest.raises(AssertionError, match="cause: wrong scale"):
        assert_attention_close(**options, scale=0.2)


@pytest.mark.parametrize("name", LAYERS)
def test_our_own_ranks(tmp_path, device, name):
    paths = save_ranks(tmp_path, our_ranks(s := scenario(name), device))
    status, found = verify(*paths, *flags_of(s))
    assert (status, found.get("dtype")) == (0, "bfloat16"), found
    assert verify(*paths, *flags_of(s), "--scale", 0.2)[1]["cause"] == "wrong scale"


def test_scales_follow_the_heads_in_either_layout(tmp_path):
    shards = our_ranks(s := scenario("fp8 by head"))
    swapped = [x | {name: x[name].swapaxes(1, 2) for name in ("k_cache", "v_cache")} for x in shards]
    assert verify(*save_ranks(tmp_path, swapped), *flags_of(s), "--heads-first")[0] == 0
    for name in ("k_scale", "v_scale"):
        assert (
            verify(*save_ranks(tmp_path, [x | {name: x[name][::-1]} for x in shards]), *flags_of(s))[0] == 1
        )


def test_a_packed_page_has_its_rows_and_then_its_scales(tmp_path):
    shards = our_ranks(s := scenario("fp8_ds_v4"))
    for each in shards:
        parts = [x.reshape(len(x), -1) for x in (each["kv_cache"], each.pop("k_scale"))]
        each["kv_cache"] = np.hstack(parts).reshape(-1, s.page_size, 584)
    assert verify(*save_ranks(tmp_path, shards), *flags_of(s))[0] == 0


def test_e4m3_arrays_are_their_bytes(tmp_path):
    arrays = whole_request(scenario("fp8"))
    arrays |= {name: arrays[name].view(codecs.E4M3) for name in "kv"}
    assert_attention_close(**arrays, kv_format="fp8")
    assert verify(path := save(tmp_path / "dump.npz", arrays), "--kv-format", "fp8")[0] == 0
    assert "give its kv_format" in refusal(path)


def test_scales_beside_a_dequantised_cache_are_not_read(tmp_path):
    status, found = verify(
        save(tmp_path / "dump.npz", whole_request(scenario("heads of 512")) | {"k_scale": 9})
    )
    assert (status, found["notes"]) == (0, ["not used: k_scale"])


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("fp8", lambda a: {"k": a["k"].astype("f4")}, "with a kv_format, k in the call must be uint8"),
        ("fp8", lambda a: {"k": a["k"].view(ml_dtypes.float8_e5m2)}, "must be uint8, got float8_e5m2"),
        ("fp8", lambda a: {"k_scale": [1, 2, 3]}, "one for each of 2 KV heads, got 3"),
        ("fp8", lambda a: {"v_scale": [1, np.nan]}, "v_scale in the call must be finite and above 0"),
        ("fp8", lambda a: {"kv_format": "int8"}, "kv_format must be one of"),
        ("heads of 512", lambda a: {"k_scale": 2}, "k_scale has no meaning .* kv_format=None"),
        ("MLA in fp8", lambda a: {"v_scale": 2}, "the scales must be equal"),
        ("fp8_ds_mla", lambda a: {"k": a["k"][..., 1:]}, "must have 656 bytes for each token"),
        ("fp8_ds_v4", lambda a: {"k": a["k"][..., 1:]}, "must have 576 or 584 bytes for each token"),
        ("fp8_ds_v4", lambda a: {"k": a["k"][..., :576]}, "no array named k_scale"),
        (
            "fp8_ds_v4",
            lambda a: {"k": a["k"][..., :576], "k_scale": a["k"][..., 577:]},
            r"shape \[43, 1, 8\]",
        ),
    ],
)
def test_bytes_and_scales_that_cannot_be_used(name, spoil, message):
    arrays = whole_request(s := scenario(name))
    with pytest.raises(ValueError, match=message):
        assert_attention_close(**{"v": None, "kv_format": s.kv_format} | arrays | spoil(arrays))
