"""Times layers one step off the standard shapes, in turns with a yardstick: a peer, or our plain layer."""

import functools
from collections.abc import Callable
from typing import Any

import cupy

from bench import command, sources, timing, tools
from bench.command import Times
from bench.shapes import MLA_SCALE, SHAPES, Shape, mla
from bench.wire import free_wire_group
from bench.workload import Workload
from dcp_cupy._constants import LATENT_DIM, ROPE_DIM
from dcp_cupy._ops.cuda.launcher import acting_as

_BATCH, _CHUNK = SHAPES["mla-batch"], SHAPES["gqa-prefill"]
_GQA, _TREE = SHAPES["gqa-batch"], (-1, 0, 0, 1, 1, 2, 3, 5)
_SPARSE = mla(8, 64, 1, 16, 16384)._replace(topk=2048, kv_format="fp8_ds_mla")


def against_peer(shape: Shape, kernel: str, peers: Any) -> Times:
    with acting_as(shape.arch), free_wire_group(shape.ranks) as group:
        work = Workload(shape, group)
        contenders = {"ours": timing.captured(group, timing.at_least(8, work.layers("auto")))}
        times = timing.microseconds(contenders | (peers.contenders(work, kernel) if peers else {}))
        group.synchronize()
    return times


def against_ours(base: Shape, change: dict[str, Any], what: str, peers: Any) -> Times:
    with free_wire_group(base.ranks) as group:
        works = {"ours": Workload(base._replace(**change), group), f"peer ours {what}": Workload(base, group)}
        return timing.in_turns(group, {name: work.layers("auto") for name, work in works.items()})


def against_floor(shape: Shape, peers: Any) -> Times:
    with free_wire_group(shape.ranks) as group:
        times = timing.in_turns(group, {"ours": Workload(shape, group).layers("auto")})
    return times | {"peer its floor": shape.floor_us(timing.read_bandwidth(), timing.flop_rate())}


def short_prefill(peers: Any) -> Times:
    """64 queries at a context of 32,768, in a layer after the step's first."""
    s = mla(8, 1, 64, 16, 4096)
    with free_wire_group(s.ranks) as group:
        work = Workload(s, group)
        attn, q = work.attention("auto"), tools.normal(s.tokens, s.heads_per_rank, s.head_dim + ROPE_DIM)
        up_proj = tools.normal(2, s.heads_per_rank, LATENT_DIM, s.head_dim, spread=LATENT_DIM**-0.5)
        cache = attn.wrap_cache(*work.caches[0])
        call = functools.partial(attn.prefill, q, work.kv, cache, up_proj=tuple(up_proj))
        out = call()[-1]
        # Over a free wire every rank seems to hold these same rows, and the last query sees them all.
        rows, last, (w_uk, w_uv) = (x.astype(cupy.float64) for x in (work.tokens(0)[0][:, 0], q[-1], up_proj))
        absorbed = cupy.concatenate([(w_uk @ last[:, : s.head_dim, None])[..., 0], last[:, s.head_dim :]], 1)
        weights = cupy.exp(absorbed @ rows.T * MLA_SCALE)
        latent = weights @ rows[:, :LATENT_DIM] / weights.sum(axis=1, keepdims=True)
        timing.require_accuracy("prefill", out, (latent[:, None] @ w_uv)[:, 0])
        return {"ours": timing.wall_microseconds(call), "peer its GPU time": timing.gpu_microseconds(call)}


def ragged_plan(peers: Any) -> Times:
    """One request of 1,048,576 tokens among 255 of 2,048."""
    s = Shape(8, 256, 1, 8, 8, 256, first_context=131072)
    with free_wire_group(s.ranks) as group:
        work = Workload(s, group)
        work.layers("auto")  # which checks a layer after such a plan
        plan = functools.partial(work.attention("auto").plan, *work.lengths())
        tables = {"ours": work.table, "peer the table on the GPU": cupy.asarray(work.table)}
        return {name: timing.wall_microseconds(functools.partial(plan, x)) for name, x in tables.items()}


def _peer(base: Shape, kernel: str, **change: Any) -> Callable[[Any], Times]:
    return functools.partial(against_peer, base._replace(**change), kernel)


def _ours(base: Shape, what: str, **change: Any) -> Callable[[Any], Times]:
    return functools.partial(against_ours, base, change, what)


# Each row's goal for the yardstick's time over ours, and what measures them.
ROWS: dict[str, tuple[float | None, Callable[[Any], Times]]] = {
    **{
        f"{name}-sm80": (0.9, _peer(SHAPES[name], "FlashInfer", arch=80))
        for name in ("mla-short", "mla-1m", "mla-batch", "gqa-prefill")
    },
    **{
        f"{name}-fp8q": (1.1, _peer(SHAPES[name], "sgl-flash-mla", kv_format="fp8", q_format="fp8"))
        for name in ("mla-1m", "mla-batch", "mla-wide", "mla-mtp", "mla-24h")
    },
    "chunk-softcap": (0.9, _peer(_CHUNK, "FA3", softcap=50.0)),
    "chunk-fp8": (0.85, _peer(_CHUNK, "FA3", kv_format="fp8")),
    "chunk-page1": (0.85, _peer(_CHUNK, "FA3", page_size=1)),
    "mla-batch-fp8": (0.85, _ours(_BATCH, "in bfloat16", kv_format="fp8")),
    "mla-nvfp4": (0.65, _ours(_BATCH, "in bfloat16", kv_format="nvfp4_ds_mla")),
    "chunk-alibi": (0.75, _ours(_CHUNK, "without ALiBi", alibi=True)),
    "mla-workspace": (0.75, _ours(SHAPES["mla-1m"], "without a limit", workspace_bytes=8 << 20)),
    "mla-padded": (0.75, _ours(SHAPES["mla-short"], "without padding", padding=63)),
    "sparse-nvfp4": (0.75, _ours(_SPARSE, "on fp8_ds_mla", kv_format="nvfp4_ds_mla")),
    "mla-chunk64": (0.65, short_prefill),
    "plan-ragged": (0.4, ragged_plan),
    "gqa-tree": (0.9, _ours(_GQA._replace(q_len=8), "with 8 causal tokens", parents=_TREE)),
    "mla-tree": (0.9, _ours(_BATCH._replace(q_len=8), "with 8 causal tokens", parents=_TREE)),
    "gqa-bias": (0.8, _ours(_GQA, "without a bias", bias=1024)),
    "gqa-d512": (0.75, functools.partial(against_floor, _GQA._replace(head_dim=512))),
    "v4-layer": (1.1, sources.v4_layer),
    "gqa-prefix": (None, functools.partial(sources.shared_prefix, SHAPES["gqa-1m"])),
    "mla-prefix": (None, functools.partial(sources.shared_prefix, SHAPES["mla-1m"])),
}

if __name__ == "__main__":
    command.against_yardsticks(__doc__, ROWS)
