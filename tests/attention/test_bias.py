"""`rel_bias`."""

import dataclasses

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.harness import assert_close, mine, put, refill, run
from tests.support.scenario import Counting, Scenario, row_values
from tests.support.shapes import LOOPS, check

STEPS = {"context": (700, 0, 31), "steps": ((8, 64, 100), (3, 2, 1)), "bias": 200, "padding": 1}


@pytest.mark.parametrize("options", [{"seed": 0}, {"seed": 7, "mask": "tree", "interleave": 3}], ids=str)
@pytest.mark.parametrize("loop", LOOPS)
def test_every_loop(device, loop, options):
    check(dataclasses.replace(LOOPS[loop], **STEPS, **options), device)


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"softcap": 9, "alibi": True, "sinks": True, "window": 2},
        {"mask": "ranges", "stores": ((0, 9, 70), (1, 0, 5)), "strides": "odd"},
        {"mask": "tree", "topk": 150},
        {"method": "prefill", "mask": "tree", "workspace": 150_000, "strides": "transposed"},
        {"workspace": 100_000, "all_heads": True},
    ],
    ids=["variants", "ranges", "indices", "prefill", "row chunks"],
)
def test_with_other_options(device, options, seed):
    check(Scenario(**STEPS, **options, seed=seed), device)


def test_a_graph_reads_the_bias_anew_and_it_may_hide_every_key(device, strategy):
    def body(group):
        layer, bias = Counting(group, strategy), put(group, np.zeros((2, 2, 4)))
        layer.step([4], [4])
        layer.plan([4], [2])
        q, *kv = map(group.xp.asarray, layer.inputs([4], [2]))
        graph = group.capture(lambda: layer.attn.run(q, kv, layer.cache, rel_bias=bias, return_lse=True))
        by_distance = np.float32([[-np.inf] * 4, [np.log(3), -np.inf, -np.inf, 0]])
        refill([bias], [by_distance[:, None].repeat(2, axis=1)])
        out, lse = graph.replay()
        group.synchronize()
        assert row_values(out) == pytest.approx([0, 2.25], rel=2e-3)
        assert row_values(lse) == pytest.approx([-np.inf, np.log(4)], rel=1e-3)

    run(2, body, device)


def test_mla_prefill_with_up_proj(device):
    rng = np.random.default_rng(0)
    shapes = (40, 4, 48), (40, 64), (40, 16), (2, 4, 64, 32), (40, 4, 9)
    q, latent, rope, up_proj, bias = (rng.standard_normal(shape, np.float32) for shape in shapes)
    k, v = np.einsum("tl,phlw->pthw", latent, up_proj)
    k = np.dstack([k, rope[:, None].repeat(4, axis=1)])
    expected = dcp.reference.attention(q, k, v, scale=0.05, window=20, rel_bias=bias)

    def body(group):
        spec = dcp.MLA(4, scale=0.05, latent_dim=64, rope_dim=16, dtype="float32", window=20)
        attn = dcp.Attention(spec, group, max_tokens=40, max_requests=1, max_context=40)
        attn.plan([40], [40], [range(2)])
        own_q, own_weights, *kv = map(group.xp.asarray, (mine(group, q), mine(group, up_proj), latent, rope))
        options = {"up_proj": tuple(own_weights), "rel_bias": put(group, bias), "return_lse": True}
        assert_close(
            *attn.prefill(own_q, kv, attn.new_cache(2), **options), *(mine(group, x) for x in expected)
        )

    run(2, body, device)


def test_a_wrong_bias_is_refused(device):
    def body(group):
        layer = Counting(group)
        layer.plan([2], [2])
        for shape, dtype, message in [
            ((3, 8), "float32", "rel_bias must have 2 or 4 heads, got 3"),
            ((3, 2, 8), "float32", r"rel_bias must have shape \[2, "),
            ((8,), "float32", "rel_bias must have shape"),
            ((2, 8), "float64", "rel_bias must be float32 or float16"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                layer.run(*layer.inputs([2], [2]), rel_bias=put(group, np.zeros(shape), dtype))

    run(2, body, device)
