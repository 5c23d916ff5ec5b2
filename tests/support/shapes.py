"""Attention scenarios that several test files vary, and the check of one against float64."""

import functools

from tests.support.harness import run
from tests.support.scenario import Scenario, play, requests_of

MIXED = Scenario(ranks=4, context=(700, 0, 31, 2, 9), steps=((1, 70, 4, 1, 0), (1, 1, 3, 1, 1)), dim=128)


SHAPES = {
    "one rank": Scenario(ranks=1, context=(3000, 0)),
    "eight ranks": Scenario(ranks=8, context=(900, 0), heads_per_kv=8),
    "many splits": Scenario(context=(40000,), steps=((1,), (2,)), kv_heads=1, heads_per_kv=16, dim=128),
    "long among short": Scenario(context=(9000, *range(40)), steps=((1,) * 41,), heads_per_kv=8),
    "more work tiles than CTAs": Scenario(
        context=(150,) * 80, steps=((1,) * 80,), kv_heads=8, heads_per_kv=1
    ),
    "32 and 64 rows": Scenario(
        context=(2500, 1800), steps=((2, 4), (3, 1)), kv_heads=1, heads_per_kv=16, dim=128
    ),
    "long chunk": Scenario(context=(600,), steps=((300,),), heads_per_kv=3, dim=128, dtype="float16"),
    "heads over a work tile": Scenario(context=(300, 1), steps=((2, 1),), kv_heads=1, heads_per_kv=192),
    "head of 256": Scenario(context=(900, 0), dim=256),
    "head of 512": Scenario(context=(900, 0), dim=512, kv_heads=1, heads_per_kv=16),
    "head of 72": Scenario(context=(900, 0), dim=72, dtype="float16"),
    "head of 20": Scenario(context=(300, 0), dim=20),
    "narrow values": Scenario(context=(900, 0), dim=192, v_dim=128),
    "odd pages": Scenario(ranks=3, context=(500, 0), heads_per_kv=3, page_size=5, interleave=7),
    "pages of 24": Scenario(context=(900, 0), page_size=24, window=333, dim=128),
    "pages of 256": Scenario(context=(3000, 0), page_size=256, window=1111, dim=128),
    "pages of one": Scenario(context=(500, 0), page_size=1, interleave=3),
    "sliced": Scenario(context=(400, 0), strides="sliced", cache_strides="sliced"),
    "unaligned": Scenario(context=(400, 0), strides="odd", cache_strides="odd"),
    "transposed": Scenario(context=(400, 0), strides="transposed"),
    "only padding": Scenario(context=(5, 0), steps=((0, 0), (1, 0)), padding=3),
    "long window": Scenario(context=(5000, 3), steps=((150, 2), (1, 1)), window=777, heads_per_kv=2),
    "window of one": Scenario(ranks=4, context=(50, 0), window=1),
    "every variant": Scenario(context=(900, 0), window=300, softcap=9, alibi=True, sinks=True, interleave=3),
    "row chunks": Scenario(
        context=(900, 0, 5), steps=((70, 33, 1), (1, 1, 1)), workspace=150_000, padding=40
    ),
    "negative scale": Scenario(context=(300, 0), scale=-0.125),
    "scale of zero": Scenario(context=(300, 0), scale=0.0),
    "no rows": Scenario(context=(5, 0), steps=((0, 0), (1, 0))),
}


MLA = Scenario(
    context=(700, 0, 63), steps=((1, 9, 2), (2, 1, 1)), kv_heads=1, heads_per_kv=128, mla=(512, 64)
)


# Between them, these reach every attention kernel of a GPU.
_LATENT = {"kv_heads": 1, "heads_per_kv": 16}
LOOPS = {
    "GQA": Scenario(dim=128),
    "GQA in fp8": Scenario(dim=128, page_size=4, kv_format="fp8", head_scales=True),
    "GQA of 512": Scenario(dim=512, kv_heads=1, heads_per_kv=8),
    "MLA": Scenario(mla=(512, 64), kv_heads=1, heads_per_kv=128),
    "MLA with fp8 products": Scenario(mla=(512, 64), **_LATENT, kv_format="fp8", q_scale=0.25),
    "MLA of V4": Scenario(mla=(512, 0), **_LATENT, kv_format="fp8_ds_v4"),
    "a small latent": Scenario(mla=(128, 24), **_LATENT),
    "float32": Scenario(dtype="float32"),
}


def check(scenario, device):
    requests_of(scenario)  # once, not on every rank
    return run(scenario.ranks, functools.partial(play, scenario), device)


PREFILL = Scenario(
    3, (1500, 0, 40, 7), ((60, 90, 0, 1), (1, 1, 1, 1)), heads_per_kv=3, method="prefill", padding=2
)
