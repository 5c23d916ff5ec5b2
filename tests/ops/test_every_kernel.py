"""Every kernel once, on sizes that compute-sanitizer can bear: see `make sanitize`.

It runs one kernel at a time, so no ranks here wait for each other on the device.
"""

import dataclasses
from pathlib import PurePath

import numpy as np
import pytest

import dcp_cupy as dcp
from dcp_cupy._ops.cuda.kernels import ATTENTION, MMA
from tests.support.harness import bits, host, put, run, wide
from tests.support.scenario import Counting, Scenario, play, requests_of, row_values
from tests.support.selection import HEADS, check_topk, make_indexer

pytestmark = pytest.mark.gpu
GQA = Scenario(1, (300, 0), ((9, 2), (1, 1)), kv_heads=1, heads_per_kv=8, dim=128, padding=1)
MLA = {"mla": (512, 64), "steps": ((1, 2),)}
V4 = {**MLA, "mla": (512, 0), "kv_format": "fp8_ds_v4"}
ROWS, TALL, BOTH = {"sm90_mla_rows"}, {"mma_tall"}, {"mma_tall", "mma"}
# What differs from GQA, and the files of kernels/attend/ that then run on Hopper, and elsewhere from sm_80.
CASES = {
    "tall and short steps": ({}, {"sm90_gqa", "mma"}, BOTH),
    "thin steps": ({"kv_heads": 4, "steps": ((1, 2), (1, 1))}, {"mma"}, {"mma"}),
    "small pages, a window and ALiBi": (
        {"page_size": 4, "window": 200, "alibi": True},
        {"sm90_gqa_rows", "mma"},
        BOTH,
    ),
    "fp8 and a softcap": ({"kv_format": "fp8", "softcap": 20}, {"sm90_gqa_rows", "mma"}, BOTH),
    "fp8, sparse": ({"kv_format": "fp8", "topk": 150}, {"mma"}, {"mma"}),
    "float32": ({"dtype": "float32"}, {"portable"}, {"portable"}),
    "an unaligned cache": ({"cache_strides": "odd"}, {"portable"}, {"portable"}),
    "a 2-CTA cluster": ({**MLA, "heads_per_kv": 128}, {"sm90_mla"}, TALL),
    "several splits in a range": ({**MLA, "workspace": 200_000}, {"sm90_mla"}, TALL),
    "MLA on small pages": ({**MLA, "page_size": 4}, ROWS, TALL),
    "MLA in fp8": ({**MLA, "kv_format": "fp8", "dtype": "float16"}, {"sm90_mla"}, TALL),
    "MLA in fp8 on small pages": ({**MLA, "kv_format": "fp8", "page_size": 4}, ROWS, TALL),
    "sparse fp8 MLA": ({**MLA, "kv_format": "fp8_ds_mla", "topk": 300, "workspace": 200_000}, ROWS, TALL),
    "4 bits": ({**MLA, "kv_format": "nvfp4_ds_mla"}, ROWS, TALL),
    "fp8 products": ({**MLA, "heads_per_kv": 128, "kv_format": "fp8", "q_scale": 0.25}, {"sm90_mla"}, TALL),
    "fp8 queries, widened": ({**MLA, "kv_format": "nvfp4_ds_mla", "q_scale": 0.25}, ROWS, TALL),
    "a small latent": ({**MLA, "mla": (128, 24)}, {"sm90_mla_any"}, {"mma"}),
    "a wide rope part": ({**MLA, "mla": (128, 320)}, {"sm90_mla_any"}, TALL),
    "the widest latent": ({**MLA, "mla": (960, 48), "kv_format": "fp8"}, TALL, TALL),
    "a tree with a bias": ({"mask": "tree", "bias": 40}, {"sm90_gqa", "mma"}, BOTH),
    "ranges, and scales for each head": (
        {
            "mask": "ranges",
            "stores": ((0, 7), (2, 0)),
            "kv_heads": 2,
            "kv_format": "fp8",
            "head_scales": True,
        },
        {"sm90_gqa_rows", "mma"},
        BOTH,
    ),
    "heads of 512": ({"dim": 512}, TALL, TALL),
    "DeepSeek V4": (
        {**V4, "window": 128, "extra": dataclasses.replace(GQA, **V4, topk=200, mask="ranges")},
        ROWS,
        TALL,
    ),
    "sparse prefill": ({**MLA, "method": "prefill", "topk": 300, "workspace": 600_000}, ROWS, TALL),
    "absorbed prefill": ({**MLA, "method": "prefill"}, {"sm90_mla"}, TALL),
    "prefill": (
        {"method": "prefill", "kv_format": "fp8", "workspace": 150_000},
        {"sm90_gqa", "mma"},
        BOTH,
    ),
}


@pytest.fixture
def ran(monkeypatch):
    """The kernels that have been launched: the file's name for attention, and else the kernel's own."""
    from dcp_cupy._ops.cuda.launcher import KernelLaunch, device

    names, real = set(), KernelLaunch.run

    def run_and_note(launch, slots):
        kernel = launch.kernel
        names.add(PurePath(kernel.program.path).stem if kernel.name == "attend" else kernel.name)
        if kernel.name == "attend" and kernel.program.path == MMA.path and launch._grid[0] > device().sms:
            names.add("paired CTAs")
        real(launch, slots)

    monkeypatch.setattr(KernelLaunch, "run", run_and_note)
    return names


@pytest.mark.parametrize("name", CASES)
def test_attention(name, ran):
    from dcp_cupy._ops.cuda import launcher

    (options, on_hopper, elsewhere), loops = CASES[name], {source.name for source in ATTENTION}
    scenario = dataclasses.replace(GQA, **options)
    requests_of(scenario)
    run(1, lambda group: play(scenario, group), "cuda", timeout=300)
    arch = launcher.device().arch
    assert ran & loops == (on_hopper if arch == 90 else elsewhere if arch >= 80 else {"portable"})
    assert {"schedule", "publish", "send", "reduce"} <= ran
    assert ("move_paths" in ran, "absorb" in ran) == (scenario.mask == "tree", bool(scenario.extra))
    assert name != "thin steps" or arch < 80 or "paired CTAs" in ran
    assert name != "prefill" or {"read_pages", "deinterleave", "dequantise", "accumulate"} <= ran


@pytest.mark.parametrize("strategy", ["direct", "a2a", "ag_rs"])
def test_exchanges(strategy, ran):
    """Over a free wire this rank hears itself from every peer."""
    from bench.wire import free_wire_group

    with free_wire_group(2) as group:
        layer = Counting(group, strategy)
        assert layer.step([8], [8])[1::2] == [1, 2, 3, 4]
        ones, lse = put(group, np.ones((2, 4, 24)), "float16"), put(group, np.zeros((2, 4)))
        assert row_values(dcp.combine(ones, lse, group, strategy=strategy)) == [1, 1]
        assert (wide(dcp.gather_heads(ones, group, tokens=slice(1, 2), strategy=strategy)) == 1).all()
        assert row_values(dcp.merge_states([ones] * 2, [lse] * 2)[0]) == [1, 1]
    merges = {
        "direct": {"exchange", "exchange_once"},
        "a2a": {"pack_partials", "unpack_partials"},
        "ag_rs": {"reduce", "rescale"},
    }
    assert ran - {"mma", "paired CTAs", "portable", "schedule", "publish"} == {
        "send",
        "copy",
        "merge_states",
        *merges[strategy],
    }


@pytest.mark.parametrize("strategy", ["direct", "a2a"])
def test_a_merge_in_which_threads_take_several_messages(strategy, ran):
    from bench.wire import free_wire_group

    with free_wire_group(8) as group:
        spec = dcp.GQA(128, 1, 128, dtype="float16")
        attn = dcp.Attention(spec, group, max_tokens=64, max_requests=1, max_context=8192, strategy=strategy)
        ones = put(group, np.ones((64, 16, 1, 128)), "float16")
        attn.plan([8192], [2], [range(64)])
        out = attn.run(ones[:, :, 0], None, attn.wrap_cache(ones, ones))
        assert row_values(out) == pytest.approx([1] * 2 + [0] * 62, abs=2e-3)
    assert {"direct": "exchange", "a2a": "pack_partials"}[strategy] in ran


# For each of Hopper's loops: a layer that it takes, the queries of a request, and the page size.
LAYERS = {
    "mma": (dcp.GQA(32, 1, 128), 1, 16),
    "sm90_gqa": (dcp.GQA(32, 1, 128), 3, 16),
    "sm90_gqa_rows": (dcp.GQA(32, 1, 128), 3, 4),
    "mma_tall": (dcp.GQA(32, 1, 512), 1, 16),
    "sm90_mla": (dcp.MLA(128, scale=0.1), 1, 16),
    "sm90_mla_rows": (dcp.MLA(32, scale=0.1), 1, 4),
    "sm90_mla_any": (dcp.MLA(32, scale=0.1, latent_dim=128, rope_dim=24), 1, 16),
}


@pytest.mark.parametrize("strategy", ["direct", "a2a"])
@pytest.mark.parametrize("loop", LAYERS)
def test_the_outbox_changes_no_bit(loop, strategy, ran, monkeypatch):
    """Only the second request has KV splits, and the last row is padding."""
    from bench.wire import free_wire_group
    from dcp_cupy._ops.cuda import exchange, launcher

    (spec, queries, page_size), lengths = LAYERS[loop], [3, 1200, *range(4, 13)]
    table, rows = np.arange(len(lengths) * 640 // page_size).reshape(len(lengths), -1), 11 * queries + 1
    sizes = {"max_tokens": rows, "max_requests": rows, "max_context": 1280, "page_size": page_size}

    def output_with(outbox_record):
        monkeypatch.setattr(exchange, "outbox_record", outbox_record)
        with free_wire_group(2) as group:
            attn, rng = dcp.Attention(spec, group, strategy=strategy, **sizes), np.random.default_rng(0)
            like = attn.new_cache(table.size).arrays
            cache = attn.wrap_cache(*(put(group, rng.normal(size=x.shape), x.dtype) for x in like))
            q = put(group, rng.normal(size=(rows, spec.q_heads // 2, like[0].shape[-1])), spec.dtype)
            attn.plan(lengths, [queries] * len(lengths), table)
            return bits(attn.run(q, None, cache))

    def always_open(*arguments, real=exchange.outbox_record):
        record = real(*arguments)
        assert record
        return record

    assert output_with(always_open) == output_with(lambda *_: None)
    assert loop in ran or launcher.device().arch != 90


def test_the_collectives_of_thread_ranks(ran):
    from dcp_cupy._ops.cuda import pull

    def body(group):
        x, out = put(group, np.arange(70)), put(group, np.zeros(140))
        pull.concatenate([x.data.ptr] * 2, out)
        pull.add_up([x.data.ptr] * 2, out[:70])
        assert host(out).tolist() == [*range(0, 140, 2), *range(70)]

    run(1, body, "cuda")
    assert ran == {"concatenate", "sum"}


def test_moving_stored_tokens(ran):
    def body(group):
        indexer, keys = make_indexer(group, kv_format="mxfp4"), put(group, np.ones((3, 128)), "bfloat16")
        first, second = indexer.new_cache(2), indexer.new_cache(2)
        indexer.plan([3], [3], [[0]])
        indexer.store(keys, first)
        indexer.store(indexer.gather(first, raw=True), second, raw=True)
        indexer.copy_pages([second], [[0, 1]])
        indexer.plan([3], [0], [[1]])
        assert row_values(indexer.gather(second)) == [1, 1, 1]

    run(1, body, "cuda", timeout=300)
    assert {"write_pages", "copy_pages", "dequantise"} <= ran


def test_a_layer_of_a_stack(ran):
    from dcp_cupy._launches import AT_ONCE
    from dcp_cupy._ops.cuda.stack import Stack

    def body(group):
        layer = Counting(group)
        stack = Stack(layer.attn._pager, 5, [(1.0, 2.0), (3.0, 4.0)])
        layer.attn.plan([9], [1], [[4, 7, 2]])
        stack.select(AT_ONCE, put(group, 1, "int32"))
        moved = stack.attender.plan_record.fields
        assert host(moved["table"])[:3].tolist() == [9, 10, 7] and host(moved["slots"])[:2].tolist() == [7, 0]
        assert host(stack.attender.given_scales).tolist() == [[3, 4]]

    run(1, body, "cuda", timeout=300)
    assert "select_layer" in ran


def test_a_plan_on_the_device(ran):
    def body(group):
        layer = Counting(group)
        layer.step([9], [9])
        layer.attn.plan([9], [1], put(group, layer.table[:1], "int32"), rejected=put(group, [4], "int32"))
        assert row_values(layer.run(*layer.inputs([5], [1]))) == pytest.approx([2], rel=2e-3)

    run(1, body, "cuda", timeout=300)
    assert "amend" in ran


def test_topk(ran):
    """A long row with ties and a short one."""
    check_topk("cuda", 1, np.random.default_rng(0).integers(0, 9, (2, 17000)).astype("f4"), [17000, 3], 70)
    assert ran == {"narrow", "global_topk", "localise"}


@pytest.mark.parametrize("has_peers", [True, False])
def test_topk_with_other_ranks(has_peers, ran, monkeypatch):
    """Over a free wire every rank seems to have these scores. The winners take several rounds."""
    from bench.wire import FreeWire, free_wire_group

    if not has_peers:
        monkeypatch.setattr(FreeWire, "peer_buffer", lambda self: None)
    with free_wire_group(2) as group:
        scores = put(group, [np.arange(17000), np.zeros(17000)])
        top = host(dcp.global_topk(scores, [17000, 5000], 4096, group))
    for row, first in zip(
        top, (14952, 0), strict=True
    ):  # a free wire's all-gather repeats this rank's positions
        expected = (
            range(2 * first, 2 * first + 4096) if has_peers else range(2 * first + 1, 2 * first + 4096, 2)
        )
        assert row[: len(expected)].tolist() == list(expected)
    assert ran - {"send"} == {"narrow", *(["exchange_topk"] if has_peers else ["local_topk", "global_topk"])}


def test_the_indexer_under_a_tree(ran):
    def body(group):
        indexer, q = make_indexer(group, topk=3), put(group, np.ones((2, HEADS, 128)), "bfloat16")
        indexer.plan([600], [2], [range(38)], parents=[-1, -1])
        top = indexer.run(q, q[..., 0], q[:, 0], indexer.new_cache(38))
        assert host(top).tolist() == [[0, 1, 598], [0, 1, 599]]

    run(1, body, "cuda", timeout=300)
    assert "amend" in ran


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("kv_format", ["fp8", "mxfp4"])
def test_the_indexer(dtype, kv_format, ran):
    def body(group):
        indexer = make_indexer(group, topk=5, dtype=dtype, kv_format=kv_format, max_context=40000)
        indexer.plan([40000], [2], [range(2500)])
        q = put(group, np.ones((2, HEADS, 128)), dtype)
        top = indexer.run(q, q[..., 0], q[:, 0], indexer.new_cache(2500))
        assert host(top)[1].tolist() == [0, 1, 2, 39998, 39999]

    run(1, body, "cuda", timeout=300)
    assert ran == {"schedule", "publish", "prepare", "score", "narrow", "global_topk"}
