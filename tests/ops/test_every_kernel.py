"""Every kernel once, on sizes that compute-sanitizer can bear: see `make sanitize`.

It runs one kernel at a time, so no ranks here wait for each other on the device.
"""

import dataclasses

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.harness import host, put, run, wide
from tests.support.scenario import Counting, Scenario, play, requests_of, row_values
from tests.support.selection import HEADS, check_topk, make_indexer

pytestmark = pytest.mark.gpu
GQA = Scenario(1, (300, 0), ((9, 2), (1, 1)), kv_heads=1, heads_per_kv=8, dim=128, padding=1)
MLA = {"mla": (512, 64), "steps": ((1, 2),)}
CASES = {
    "sm90_gqa and mma": {},
    "mma with tall units": {"page_size": 4, "window": 200, "alibi": True},
    "mma in fp8, sparse": {"kv_format": "fp8", "topk": 150},
    "portable": {"dtype": "float32"},
    "sm90_mla with twins": {**MLA, "heads_per_kv": 128},
    "sm90_mla with several pieces": {**MLA, "workspace": 200_000},
    "sm90_mla_rows": {**MLA, "page_size": 4},
    "sm90_mla_rows in fp8, sparse": {**MLA, "kv_format": "fp8_ds_mla", "topk": 300, "workspace": 200_000},
    "sm90_mla_any": {**MLA, "mla": (128, 24)},
    "4 bits": {**MLA, "kv_format": "nvfp4_ds_mla"},
    "prefill": {"method": "prefill", "kv_format": "fp8", "workspace": 150_000},
}


@pytest.mark.parametrize("name", CASES)
def test_attention(name):
    scenario = dataclasses.replace(GQA, **CASES[name])
    requests_of(scenario)
    run(1, lambda group: play(scenario, group), "cuda", timeout=300)


@pytest.mark.parametrize("strategy", ["direct", "a2a", "ag_rs"])
def test_exchanges(strategy):
    """Over a free wire this rank hears itself from every peer."""
    from bench.wire import free_wire_group

    with free_wire_group(2) as group:
        layer = Counting(group, strategy)
        assert layer.step([8], [8])[1::2] == [1, 2, 3, 4]
        ones, lse = put(group, np.ones((2, 4, 24)), "float16"), put(group, np.zeros((2, 4)))
        assert row_values(dcp.combine(ones, lse, group, strategy=strategy)) == [1, 1]
        assert (wide(dcp.gather_heads(ones, group, tokens=slice(1, 2), strategy=strategy)) == 1).all()
        assert row_values(dcp.merge_states([ones] * 2, [lse] * 2)[0]) == [1, 1]


@pytest.mark.parametrize("strategy", ["direct", "a2a"])
def test_a_merge_in_which_threads_take_several_messages(strategy):
    from bench.wire import free_wire_group

    with free_wire_group(8) as group:
        spec = dcp.GQA(128, 1, 128, dtype="float16")
        attn = dcp.Attention(spec, group, max_tokens=64, max_requests=1, max_context=8192, strategy=strategy)
        ones = put(group, np.ones((64, 16, 1, 128)), "float16")
        attn.plan([8192], [2], [range(64)])
        out = attn.run(ones[:, :, 0], None, attn.wrap_cache(ones, ones))
        assert row_values(out) == pytest.approx([1] * 2 + [0] * 62, abs=2e-3)


def test_the_collectives_of_thread_ranks():
    from dcp_cupy._ops.cuda import exchange

    def body(group):
        x, out = put(group, np.arange(70)), put(group, np.zeros(140))
        exchange.pull_concatenation([x.data.ptr] * 2, out)
        exchange.pull_sum([x.data.ptr] * 2, out[:70])
        assert host(out).tolist() == [*range(0, 140, 2), *range(70)]

    run(1, body, "cuda")


def test_a_plan_on_the_device():
    def body(group):
        layer = Counting(group)
        layer.step([9], [9])
        layer.attn.plan([9], [1], put(group, layer.table[:1], "int32"), rejected=put(group, [4], "int32"))
        assert row_values(layer.run(*layer.inputs([5], [1]))) == pytest.approx([2], rel=2e-3)

    run(1, body, "cuda", timeout=300)


def test_selection():
    check_topk("cuda", 1, np.random.default_rng(0).integers(0, 9, (2, 1500)).astype("f4"), [1500, 3], 70)

    def body(group):
        indexer = make_indexer(group, topk=5)
        indexer.plan([9], [2], [[0]])
        q = put(group, np.ones((2, HEADS, 128)), "bfloat16")
        assert host(indexer.run(q, q[..., 0], q[:, 0], indexer.new_cache(1)))[1].tolist() == [0, 1, 2, 7, 8]

    run(1, body, "cuda", timeout=300)
