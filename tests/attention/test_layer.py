"""The layer against float64."""

import dataclasses
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dcp_cupy as dcp
from tests.support.harness import DTYPES, assert_close, run
from tests.support.scenario import Scenario
from tests.support.shapes import MIXED, MLA, SHAPES, check

MLA_SHAPES = {
    "24 heads": {"ranks": 4, "heads_per_kv": 24, "seed": 1},
    "96 heads": {"ranks": 3, "heads_per_kv": 96, "dtype": "float16", "page_size": 64},
    "odd pages": {"page_size": 5, "sinks": True},
    "many splits in a range": {
        "context": (200,) * 150,
        "steps": ((1,) * 150,),
        "heads_per_kv": 8,
        "page_size": 128,
    },
    "many splits in a cluster's range": {
        "context": (0, 70, 300) * 30,
        "steps": ((1,) * 90,),
        "page_size": 64,
    },
    "three lines": {"heads_per_kv": 192},
    "one block": {"context": (300, 0), "steps": ((1, 2),), "ranks": 1, "workspace": 380_000},
    "narrow rope": {"mla": (512, 24), "heads_per_kv": 16},
    "one head": {"ranks": 1, "heads_per_kv": 1},
    "many splits": {"context": (20000,), "steps": ((2,),), "sinks": True},
    "no rope": {"mla": (512, 0), "heads_per_kv": 16, "seed": 1},
    "small latent": {"mla": (128, 24), "heads_per_kv": 16},
    "odd latent": {"mla": (44, 6), "heads_per_kv": 16, "seed": 1},
    "float32": {"dtype": "float32", "heads_per_kv": 16},
    "unaligned": {"heads_per_kv": 16, "strides": "odd", "cache_strides": "odd", "seed": 1},
    "a wide latent": {"mla": (768, 64), "heads_per_kv": 40},
    "row chunks": {"workspace": 3_000_000, "padding": 3},
}


@pytest.mark.parametrize("dtype", DTYPES)
def test_accuracy(device, strategy, dtype):
    check(dataclasses.replace(MIXED, strategy=strategy, dtype=dtype), device)


@pytest.mark.parametrize("name", SHAPES)
def test_shapes(device, name):
    check(SHAPES[name], device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name, scenario in SHAPES.items() if scenario.page_size == 16])
def test_shapes_in_pages_too_small_for_tma(name):
    check(dataclasses.replace(SHAPES[name], page_size=4), "cuda")


@pytest.mark.parametrize(("ranks", "scatter"), [(2, False), (2, True), (3, False)])
def test_queries_with_all_heads(device, strategy, ranks, scatter):
    check(Scenario(ranks, (800, 0), strategy=strategy, all_heads=True, scatter=scatter, padding=2), device)


@pytest.mark.gpu
def test_a_million_tokens_on_eight_ranks():
    scenario = Scenario(ranks=8, context=(2**20 - 1,), steps=((1,),), kv_heads=1, heads_per_kv=16)
    for attn, _, table in check(scenario, "cuda"):
        assert (table >= 0).sum() * attn.page_size == 2**20 // 8


def test_mla(device, strategy):
    check(dataclasses.replace(MLA, ranks=8, strategy=strategy), device)


@pytest.mark.parametrize("name", MLA_SHAPES)
def test_mla_shapes(device, name):
    check(dataclasses.replace(MLA, **MLA_SHAPES[name]), device)


@pytest.mark.gpu
@pytest.mark.parametrize("scenario", [MIXED, SHAPES["every variant"], SHAPES["head of 256"], MLA])
def test_the_portable_kernel_can_be_forced(scenario, monkeypatch):
    monkeypatch.setenv("DCP_CUPY_PORTABLE", "1")
    for attn, *_ in check(scenario, "cuda"):
        assert {choice.program.path for choice in attn._pager.choices[0]} == {"attend/portable.cu"}


@st.composite
def caches(draw, steps, mla):
    """The options in which the caches of one call may differ."""

    def each(values):
        return st.tuples(*[values] * len(steps[0]))

    mask = draw(st.sampled_from([None, None, "ranges", "tree"]))
    has_stores = mask == "ranges" and draw(st.booleans())
    kv_format = draw(st.sampled_from([None, None, "fp8"]))
    return {
        "window": draw(st.sampled_from([None, None, 1, 7, 100])),
        "alibi": not mla and draw(st.booleans()),
        "context": draw(each(st.integers(0, 400))),
        "page_size": draw(st.sampled_from([1, 3, 16, 64])),
        "interleave": draw(st.sampled_from([1, 2, 5, 16, 64])),
        "workspace": draw(st.sampled_from([None, 200_000, 1_000_000])),
        "mask": mask,
        "mask_on_device": draw(st.booleans()),
        "stores": tuple(draw(each(st.sampled_from([0, 1, 50]))) for _ in steps) if has_stores else None,
        "topk": draw(st.sampled_from([0, 0, 0, 30])),
        "kv_format": kv_format,
        "head_scales": bool(kv_format) and not mla and draw(st.booleans()),
    }


@st.composite
def scenarios(draw, strategies):
    q_lens = st.tuples(*[st.sampled_from([0, 1, 1, 2, 5, 40, 64, 70])] * draw(st.integers(1, 4)))
    steps = tuple(draw(st.lists(q_lens, min_size=1, max_size=3)))
    mla = draw(st.sampled_from([None, None, None, (128, 64)]))
    scenario = Scenario(
        **draw(caches(steps, mla)),
        steps=steps,
        mla=mla,
        kv_heads=1 if mla else draw(st.integers(1, 3)),
        softcap=None if mla else draw(st.sampled_from([None, 10.0])),
        method=draw(st.sampled_from(["run", "prefill"])),
        bias=draw(st.sampled_from([0, 0, 3, 150])),
        sinks=draw(st.booleans()),
        ranks=draw(st.integers(1, 8)),
        heads_per_kv=draw(st.sampled_from([1, 3, 5, 7, 8, 12])),
        dtype=draw(st.sampled_from(DTYPES)),
        strategy=draw(st.sampled_from(strategies)),
        all_heads=draw(st.booleans()),
        scatter=draw(st.booleans()),
        padding=draw(st.integers(0, 2)),
        seed=draw(st.integers(0, 99)),
    )
    for _ in range(draw(st.sampled_from([0, 0, 0, 1, 2]))):
        scenario = scenario.beside(**draw(caches(steps, mla)))
    return scenario


@settings(max_examples=120)
@given(data=st.data())
def test_random_scenarios(device, data):
    strategies = ["auto", "a2a", "ag_rs", "all_reduce"] + ["direct"] * (device == "cuda")
    check(data.draw(scenarios(strategies)), device)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("rise", [0.02, 0.3])
def test_scores_that_keep_rising(device, dtype, queries, rise):
    """Fast kernels let a score exceed their running peak by a margin; these cross it again and again."""
    rng, length = np.random.default_rng(0), 2048
    q, k, v = (
        np.zeros((queries, 8, 64), dtype),
        np.zeros((length, 1, 64), dtype),
        rng.normal(size=(length, 1, 64)),
    )
    q[..., 0], k[:, 0, 0], v = 1, np.arange(length) * rise, v.astype(dtype)

    def body(group):
        spec = dcp.GQA(8, 1, 64, dtype=dtype, scale=1)
        attn = dcp.Attention(
            spec, group, max_tokens=queries, max_requests=1, max_context=length, workspace_bytes=90_000
        )
        cache = attn.wrap_cache(*(group.xp.asarray(x.reshape(-1, 16, 1, 64)) for x in (k, v)))
        attn.plan([length], [queries], [range(length // 16)])
        assert_close(
            *attn.run(group.xp.asarray(q), None, cache, return_lse=True),
            *dcp.reference.attention(q, k, v, scale=1),
        )

    run(1, body, device)


def test_cpu_working_memory_does_not_grow_with_the_context():
    def peak_bytes(group, context):
        attn = dcp.Attention(
            dcp.GQA(4, 1, 64, dtype="float32"), group, max_tokens=64, max_requests=1, max_context=context
        )
        cache, q = attn.new_cache(context // 16), np.ones((64, 4, 64), np.float32)
        attn.plan([context], [64], [np.arange(context // 16)])
        tracemalloc.start()
        attn.run(q, None, cache)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    [(short, long)] = run(1, lambda group: (peak_bytes(group, 4096), peak_bytes(group, 65536)), "cpu")
    assert long < 1.1 * short
