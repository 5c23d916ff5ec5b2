"""`indices`, in `run` and in `prefill`."""

import dataclasses

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.harness import DTYPES, assert_close, mine, put, refill, run
from tests.support.scenario import Counting, Scenario, batch, batch_indices, requests_of, row_values, set_up
from tests.support.shapes import MIXED, MLA, PREFILL, SHAPES, check


def test_gqa(device, strategy):
    check(dataclasses.replace(MIXED, topk=150, strategy=strategy, padding=2), device)


@pytest.mark.parametrize("name", ["many splits", "every variant", "row chunks", "odd pages", "unaligned"])
def test_gqa_shapes(device, name):
    check(dataclasses.replace(SHAPES[name], topk=2500 if name == "many splits" else 90), device)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gqa_in_fp8(device, dtype):
    check(dataclasses.replace(MIXED, topk=150, kv_format="fp8", dtype=dtype), device)


@pytest.mark.parametrize("kv_format", [None, "fp8", "fp8_ds_mla", "nvfp4_ds_mla"])
def test_mla(device, kv_format):
    check(dataclasses.replace(MLA, topk=400, kv_format=kv_format, sinks=True), device)


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_any_number_of_ranks(device, ranks):
    options = {"heads_per_kv": 24, "kv_format": "fp8_ds_mla", "interleave": 3}
    check(dataclasses.replace(MLA, ranks=ranks, context=(3000, 0, 63), topk=2048, **options), device)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kv_format": "fp8", "workspace": 300_000, "interleave": 5},
        {"window": 300, "softcap": 9, "alibi": True, "sinks": True, "workspace": 300_000, "strides": "odd"},
        {"dtype": "float32", "all_heads": True},
    ],
    ids=str,
)
def test_gqa_by_prefill(device, options):
    check(dataclasses.replace(PREFILL, topk=150, **options), device)


@pytest.mark.parametrize("topk", [0, 400])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kv_format": "fp8", "q_scale": 0.25, "ranks": 8},
        {"kv_format": "fp8_ds_mla", "workspace": 900_000, "sinks": True},
        {"kv_format": "nvfp4_ds_mla", "ranks": 1, "seed": 1},
    ],
    ids=str,
)
def test_absorbed_mla_by_prefill(device, topk, options):
    check(
        dataclasses.replace(MLA, method="prefill", heads_per_kv=32, topk=topk, padding=1, **options), device
    )


def test_prefill_moves_the_stored_tokens_and_no_queries(device):
    def body(group):
        spec, transport, sent = dcp.MLA(8, scale=1, kv_format="fp8_ds_mla"), group._context.transport, []
        attn = dcp.Attention(spec, group, max_tokens=64, max_requests=1, max_context=64, max_topk=2)
        attn.plan([64], [64], [[0, 1]])
        real = transport.all_gather
        transport.all_gather = lambda x, out: sent.append(x.nbytes) or real(x, out)
        q, indices = put(group, np.ones((64, 4, 576)), "bfloat16"), put(group, [[0, 5]] * 64, "int32")
        attn.prefill(q, None, cache := attn.new_cache(2), indices=indices)
        assert sent == [32 * 656]
        with pytest.raises(ValueError, match="indices exclude up_proj"):
            attn.prefill(q, None, cache, indices=indices, up_proj=(q, q))
        with pytest.raises(ValueError, match="3 columns, but max_topk is 2"):
            attn.prefill(q, None, cache, indices=[[0, 1, 2]] * 64)
        attn.prefill(q, None, cache, indices=indices - 2)
        with pytest.raises(ValueError, match="below -1"):
            group.synchronize()

    run(2, body, device)


def test_a_small_latent(device):
    check(dataclasses.replace(MLA, mla=(128, 24), heads_per_kv=16, topk=100), device)


@pytest.mark.parametrize(
    "options",
    [{"kv_format": "fp8"}, {"mla": (512, 64), "kv_heads": 1, "kv_format": "fp8_ds_mla"}],
    ids=["gqa", "mla"],
)
def test_under_a_graph_beside_dense_attention(device, strategy, options):
    sparse = Scenario(2, (300, 0), ((3, 5), (1, 1), (0, 2)), strategy=strategy, topk=70, **options)
    dense = dataclasses.replace(sparse, topk=0)
    requests_of(sparse), requests_of(dense)

    def body(group):
        attn, cache, table = set_up(sparse, group)

        def inputs(seq_lens, q_lens):
            q, k, v, *_ = batch(sparse, seq_lens, q_lens, 8)
            return mine(group, q), *sparse.as_kv(k, v), batch_indices(sparse, seq_lens, q_lens, 8)

        q, k, v, indices = buffers = [group.xp.asarray(x.copy()) for x in inputs(sparse.context, (0, 0))]
        attn.plan([], [], [])
        graph = group.capture(lambda: (attn.run(q, (k, v), cache, indices=indices), attn.run(q, None, cache)))
        for q_lens, seq_lens in zip(
            sparse.steps, sparse.context + np.cumsum(sparse.steps, axis=0), strict=True
        ):
            refill(buffers, inputs(seq_lens, q_lens))
            attn.plan(seq_lens, q_lens, table)
            for out, s in zip(graph.replay(), (sparse, dense), strict=True):
                assert_close(out, None, mine(group, batch(s, seq_lens, q_lens, 8)[3]), None)

    run(2, body, device)


def test_only_the_chosen_keys_are_read(device):
    def body(group):
        layer = Counting(group, max_topk=5)
        q, k, v = layer.inputs([12], [12])
        k[4], v[4] = np.nan, np.nan
        layer.plan([12], [12])
        indices = put(group, [[9, 1, -1, 2**40]] * 12, "int64")
        assert row_values(layer.run(q, k, v, indices=indices)) == [0] + [1] * 8 + [5] * 3
        assert row_values(layer.run(q, k, v, indices=indices[:, :0])) == [0] * 12
        assert row_values(layer.run(q, k, v, indices=[[0, 2]] * 12))[2] == 1

    run(2, body, device)


def test_bad_input(device):
    def body(group):
        layer, dense = Counting(group, max_topk=2), Counting(group)
        inputs = layer.inputs([1], [1])
        for each, error, message, indices in [
            (layer, ValueError, "3 columns, but max_topk is 2", [[0, 1, 2]]),
            (layer, ValueError, r"indices must have shape \[1, k\]", [[0], [0]]),
            (layer, TypeError, "indices must hold integers", put(group, [[0]])),
            (dense, ValueError, "max_topk is 0", [[0]]),
            (layer, ValueError, "below -1", put(group, [[0, -(2**31)]], "int32")),
        ]:
            each.plan([1], [1])
            with pytest.raises(error, match=message):
                each.run(*inputs, indices=indices)
        assert layer.step([2], [2]) == [0, 0.5]

    run(2, body, device)


def test_the_reference_by_hand():
    v = np.arange(6.0).reshape(6, 1, 1)
    out, lse = dcp.reference.attention(
        np.zeros((2, 1, 1)), v, v, indices=[[5, -1, -1], [5, 0, 1]], sinks=[-99]
    )
    assert out.ravel() == pytest.approx([0, 2]) and lse.ravel() == pytest.approx([-np.inf, np.log(3)])
