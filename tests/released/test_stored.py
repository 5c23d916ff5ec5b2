"""What users stored in format version 1 reads as it did. The files in data/ must never be written again.

Each cache holds 5 tokens of one request, in pages of 3 with the table [1, 0].
"""

import pickle
from pathlib import Path

import numpy as np
import pytest

import dcp_cupy as dcp
from dcp_cupy._cli import main
from tests.support.harness import assert_close, host, run, wide

DATA = Path(__file__).parent / "data"
SIZES = {"max_tokens": 64, "max_requests": 64, "max_context": 5, "page_size": 3}
LAYERS = {
    "gqa-bfloat16": (dcp.GQA(2, 2, 32), {}),
    "gqa-float16": (dcp.GQA(2, 2, 32, dtype="float16"), {}),
    "gqa-float32": (dcp.GQA(2, 2, 32, dtype="float32"), {}),
    "gqa-fp8": (dcp.GQA(2, 2, 32, kv_format="fp8"), {"k_scale": 0.25, "v_scale": 0.5}),
    "mla-bfloat16": (dcp.MLA(2, scale=0.1), {}),
    "mla-fp8": (dcp.MLA(2, scale=0.1, kv_format="fp8"), {"k_scale": 0.25}),
    "mla-fp8_ds_mla": (dcp.MLA(2, scale=0.1, kv_format="fp8_ds_mla"), {}),
    "mla-nvfp4_ds_mla": (dcp.MLA(2, scale=0.1, kv_format="nvfp4_ds_mla"), {}),
}


def stored(name, kind):
    with np.load(DATA / "caches.npz") as arrays:
        return [arrays[key] for key in sorted(arrays) if key.startswith(f"{name}.{kind}")]


@pytest.mark.parametrize("name", LAYERS)
def test_a_cache_reads_as_its_values(device, name):
    (spec, scales), values = LAYERS[name], stored(name, "values")
    k, v = (np.hstack(values)[:, None], values[0][:, None]) if isinstance(spec, dcp.MLA) else values
    q = np.random.default_rng(0).normal(size=(5, 2, k.shape[2])).astype(spec.dtype)

    def body(group):
        attn = dcp.Attention(spec, group, **SIZES)
        arrays = [x.view("uint8" if spec.kv_format else spec.dtype) for x in stored(name, "bytes")]
        cache = attn.wrap_cache(*map(group.xp.asarray, arrays), **scales)
        attn.plan([5], [5], [[1, 0]])
        for got, expected in zip(attn.gather(cache), values, strict=True):
            np.testing.assert_array_equal(wide(got), expected)
        got = attn.run(group.xp.asarray(q), None, cache, return_lse=True)
        assert_close(*got, *dcp.reference.attention(q, k, v, scale=spec.scale))

    run(1, body, device)


@pytest.mark.parametrize("kv_format", ["fp8", "mxfp4"])
def test_an_indexers_cache_reads_as_its_values(device, kv_format):
    """An indexer shows its keys only by what it selects, so 64 queries each rank them."""
    [keys] = stored(f"index-{kv_format}", "values")
    q = np.random.default_rng(0).integers(-3, 4, (64, 1, 64)).astype("bfloat16")
    scores = np.maximum(q[:, 0].astype(np.float64) @ keys.T, 0)

    def body(group):
        indexer = dcp.Indexer(group, heads=1, head_dim=64, topk=2, kv_format=kv_format, **SIZES)
        cache = indexer.wrap_cache(*map(group.xp.asarray, stored(f"index-{kv_format}", "bytes")))
        tops = []
        for query in q:
            indexer.plan([5], [1], [[1, 0]])
            tops += host(indexer.run(group.xp.asarray(query[None]), [[1]], None, cache)).tolist()
        assert tops == np.sort(np.argsort(-scores, kind="stable")[:, :2]).tolist()

    run(1, body, device)


@pytest.mark.parametrize("names", [["request.npz"], ["rank0.safetensors", "rank1.safetensors"]])
def test_a_dump_is_still_judged(names):
    paths = [str(DATA / name) for name in names]
    assert (main(["verify", *paths]), main(["verify", "--scale", "0.5", *paths])) == (0, 1)


def test_pickled_specs_equal_new_ones():
    specs = [dcp.MLA(128, scale=0.1, kv_format="fp8"), dcp.GQA(8, 2, 64, window=9)]
    assert list(map(vars, pickle.loads((DATA / "specs.pickle").read_bytes()))) == list(map(vars, specs))
