"""Several caches in one softmax."""

import dataclasses

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.harness import bits, put, refill, run
from tests.support.scenario import Counting, Scenario, row_values
from tests.support.shapes import check

STEPS = {"context": (700, 0, 31), "steps": ((8, 70, 1), (1, 1, 1)), "sinks": True, "padding": 1}
COMPRESSED = {"context": (200, 0, 0), "stores": ((2, 17, 0), (0, 1, 0)), "mask": "ranges", "window": None}
V4 = Scenario(**STEPS, mla=(512, 0), kv_heads=1, heads_per_kv=64, kv_format="fp8_ds_v4", window=128)


def test_every_strategy(device, strategy):
    check(Scenario(4, **STEPS, window=50, strategy=strategy).beside(**COMPRESSED), device)


@pytest.mark.parametrize("method", ["run", "prefill"])
@pytest.mark.parametrize(
    ("main", "extra"),
    [
        (V4, {"topk": 64, "page_size": 64}),
        (V4, {}),
        (dataclasses.replace(V4, q_scale=0.25), {"kv_format": "fp8"}),
        (Scenario(1, **STEPS, bias=20, mask="tree"), {"kv_format": "fp8", "interleave": 5}),
        (Scenario(**STEPS, workspace=150_000), {"workspace": None}),
        (Scenario(**STEPS, all_heads=True), {"workspace": 150_000}),
        (Scenario(3, **STEPS, dtype="float32").beside(context=(3000, 9, 0)), {}),
    ],
    ids=["V4 sparse", "V4 dense", "fp8 queries", "one rank", "row chunks", "its own row chunks", "three"],
)
def test_caches_that_differ(device, main, extra, method):
    check(dataclasses.replace(main, method=method).beside(**COMPRESSED | extra), device)


def test_a_graph_reads_a_shared_prefix_once_and_counts_the_sink_once(device, strategy):
    def body(group):
        prefix, own = Counting(group, strategy), Counting(group, strategy)
        prefix.step([20], [20]), own.step([4, 2], [4, 2])
        q, k, v = buffers = [group.xp.asarray(x) for x in own.inputs([], [], 3)]
        options = {"sinks": put(group, [0, 0]), "extra": [dcp.Source(prefix.attn, None, prefix.cache)]}
        prefix.plan([], []), own.plan([], [])
        graph = group.capture(lambda: own.attn.run(q, (k, v), own.cache, **options))
        own.plan([5, 3], [1, 1])
        with pytest.raises(ValueError, match=r"the plan has 2 queries, but that of extra\[0\] has 0"):
            graph.replay()
        prefix.plan([20], [2], store_lens=[0], key_range=(None, [20, 20]))
        refill(buffers, own.inputs([5, 3], [1, 1], 3))
        out = graph.replay()
        group.synchronize()
        assert row_values(out) == pytest.approx([(190 + 10) / 26, (190 + 3) / 24, 0], rel=3e-3)

    run(2, body, device)


def test_a_source_that_does_not_fit_is_refused_before_anything_is_stored(device):
    def body(group):
        layer, fork = Counting(group), group.fork()
        layer.plan([2], [2])
        before, inputs = bits(layer.cache.arrays[1]), layer.inputs([2], [2])
        for other, options, message in [
            (Counting(group, dim=32), {}, r"extra\[0\] has a head_dim of 32, but this layer has 64"),
            (Counting(group, variant={"scale": 1}), {}, "has a scale of 1"),
            (Counting(group, variant={"softcap": 1}), {}, "has a softcap of 1"),
            (Counting(fork), {}, "must be on the same group"),
            (
                Counting(group),
                {"indices": [[0], [0]]},
                r"extra\[0\].indices has 1 columns, but max_topk is 0",
            ),
            (Counting(group), {}, "plan must be called"),
        ]:
            with pytest.raises(ValueError, match=message):
                layer.run(*inputs, extra=[dcp.Source(other.attn, None, other.cache, **options)])
        with pytest.raises(TypeError, match="extra must be a list or a tuple of Source"):
            layer.run(*inputs, extra=dcp.Source(layer.attn, None, layer.cache))
        with pytest.raises(TypeError, match="attn must be an Attention"):
            dcp.Source(layer.cache, None, layer.cache)
        assert bits(layer.cache.arrays[1]) == before

    run(2, body, device)


def test_extra_excludes_up_proj():
    def body(group):
        spec = dcp.MLA(1, scale=1, latent_dim=8, rope_dim=0, dtype="float32")
        attn = dcp.Attention(spec, group, max_tokens=1, max_requests=1, max_context=1)
        cache, ones = attn.new_cache(1), np.ones((1, 8, 8), np.float32)
        with pytest.raises(ValueError, match="extra excludes up_proj"):
            attn.prefill(
                ones[:, :1], None, cache, up_proj=(ones, ones), extra=[dcp.Source(attn, None, cache)]
            )

    run(1, body, "cpu")
