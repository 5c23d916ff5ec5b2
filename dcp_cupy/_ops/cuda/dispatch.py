"""Chooses a layer's kernels from the table, and says why."""

import dataclasses
import os
from typing import NamedTuple

from dcp_cupy._arena import ALIGNMENT
from dcp_cupy._arrays import FLOAT16, ceil_div
from dcp_cupy._constants import STATS_BYTES
from dcp_cupy._formats import FP8
from dcp_cupy._ops.cuda import kernels, tilings
from dcp_cupy._ops.cuda.compiler import Program
from dcp_cupy._ops.cuda.kernels import (
    ATTENTION,
    MMA,
    MMA_PAIRED,
    PORTABLE,
    SCORERS,
    AttentionSource,
    ScorerSource,
)
from dcp_cupy._ops.cuda.tilings import Device, Tiling
from dcp_cupy._step import Geometry

# Kinds of step, by the most query rows that any request has for a KV head.
TALL, SHORT, THIN = range(3)
SHORT_ROWS, THIN_ROWS = 32, 16
_LEAST_THIN_TILES = 8  # with fewer work tiles, twice the CTAs would cut each into too many splits
_WIDEST = {"GQA": 512, "MLA": 1024}


class Choice(NamedTuple):
    source: AttentionSource
    program: Program
    tiling: Tiling
    why: str
    fp8_products: bool


def tensor_cores_need(device: Device, g: Geometry) -> list[str]:
    """What keeps this layer off all tensor cores."""
    needs = {
        "DCP_CUPY_PORTABLE to be unset": os.environ.get("DCP_CUPY_PORTABLE", "0") == "0",
        f"float16 or bfloat16, not {g.dtype}": g.dtype.itemsize == 2,
        f"a GPU from sm_80 on, not sm_{device.arch}": device.arch >= 80,
    }
    return [need for need, is_met in needs.items() if not is_met]


def _unmet_needs(source: AttentionSource, device: Device, g: Geometry) -> list[str]:
    if source.tensor_cores and (unmet := tensor_cores_need(device, g)):
        return unmet
    formats, (widths, takes_widths) = " or ".join(repr(each.name) for each in source.formats), source.widths
    needs = {
        f"an sm_{source.archs[0]} GPU": device.arch in source.archs,
        f"kv_format {formats}": g.format in source.formats,
        widths: takes_widths(g),
        "dense attention": not (source.tma and g.max_topk),
        "a page_size that is a multiple of 8": not (source.tma and g.paged and g.page_size % 8),
    }
    unmet = [need for need, is_met in needs.items() if not is_met]
    return unmet or ([] if source.tiling(device, g) else ["narrower heads, to fit this GPU's shared memory"])


def instantiate(source: AttentionSource, device: Device, g: Geometry, why: str = "") -> Choice:
    tiling = source.tiling(device, g)
    assert tiling is not None
    if g.split_bytes is not None:  # each CTA after the first needs room for a split
        split_bytes = tiling.work_rows * (g.padded_v_dim * g.dtype.itemsize + STATS_BYTES)
        room = max(0, g.split_bytes - 2 * ALIGNMENT) // split_bytes
        tiling = tiling._replace(ctas=min(tiling.ctas, 1 + room))
    divides_heads = g.head_group == source.cluster * tilings.work_heads(g, tiling.work_rows)
    fills_sms = device.sms % source.cluster == 0 and tiling.ctas >= source.cluster
    cluster = source.cluster if divides_heads and fills_sms else 1
    # The plain loop needs a scale above 0, in float32 and times any k_scale.
    biased = bool(g.scoring.softcap or g.scoring.slopes or g.rel_bias or g.scoring.scale < 2**-60)
    defines = {"QK_DIM": g.qk_dim, "V_DIM": g.v_dim, "BIASED": int(biased), "SPARSE": int(g.max_topk > 0)}
    defines |= {"REL_BIAS": int(g.rel_bias), "HEAD_SCALES": int(g.head_scales)}
    fp8_products = source.fp8_products and g.fp8_queries and g.format is FP8
    defines |= {"FP8_PRODUCTS": int(fp8_products)} if source.fp8_products else {}
    program = source.program(g.dtype, g.format, **defines, **dict(tiling.defines))
    program = dataclasses.replace(program, shared_bytes=tiling.shared_bytes, cluster=cluster)
    tiling = tiling._replace(ctas=tiling.ctas - tiling.ctas % cluster)
    return Choice(source, program, tiling, why, fp8_products)


def choose(device: Device, g: Geometry) -> Choice:
    layer = "MLA" if g.values_in_keys else "GQA"
    if (width := max(g.qk_dim, g.v_dim)) > _WIDEST[layer]:
        raise ValueError(f"a head may be at most {_WIDEST[layer]} wide on the GPU, got {width}")
    passed_over: dict[str, list[str]] = {}
    for source in (each for each in ATTENTION if layer in each.layers):
        if unmet := _unmet_needs(source, device, g):
            passed_over[source.name] = unmet
            continue
        fewest = min(map(len, passed_over.values()), default=0)  # only the nearest misses are worth naming
        misses = {" and ".join(unmet): name for name, unmet in passed_over.items() if len(unmet) == fewest}
        why = "; ".join(f"{name} needs {needs}" for needs, name in misses.items())
        return instantiate(source, device, g, why or f"it is the first choice for {layer}")
    raise ValueError(f"no kernel takes kv_format {g.format.name!r} on this GPU")


def for_steps(device: Device, g: Geometry) -> tuple[Choice, Choice, Choice]:
    """The kernels for tall, short and thin steps. Each is right for any step."""
    tall = choose(device, g)
    if not tall.source.tall or _unmet_needs(MMA, device, g):
        return tall, tall, tall
    short = instantiate(MMA, device, g, "these have few rows, and are bound by reading")
    if device.arch == 90 and short.tiling.work_rows < tall.tiling.work_rows and not g.max_topk:
        return tall, tall, tall  # such wide heads leave MMA few warps, and wgmma then reads faster
    thin = instantiate(MMA_PAIRED, device, g, short.why) if MMA_PAIRED.tiling(device, g) else short
    return short if g.max_topk else tall, short, thin  # a sparse work tile is one token


def kind_of_step(rows: int) -> int:
    return THIN if rows <= THIN_ROWS else SHORT if rows <= SHORT_ROWS else TALL


def kind_of_launch(g: Geometry, planned: int, batch: int, has_bias: bool) -> int:
    """A graph follows any later plan, so the rows of its `batch` have a say besides the `planned` kind."""
    if g.max_topk:
        kind = kind_of_step(g.head_group)
    else:
        kind = min(planned, kind_of_step(ceil_div(batch * g.head_group, g.max_requests)))
    # A bias slows the CTA that has a request's last keys, so that one needs all of its SM's warps.
    may_pair = not has_bias and batch * g.q_heads >= _LEAST_THIN_TILES * g.head_group
    return kind if may_pair else min(kind, SHORT)


def for_odd_cache(device: Device, g: Geometry) -> Choice:
    return instantiate(PORTABLE, device, g, "tensor cores need positive strides and rows aligned to 16 bytes")


def kinds(g: Geometry) -> list[Geometry]:
    """Dense attention and, if it is wanted, sparse."""
    return [dataclasses.replace(g, max_topk=0), g][: 1 + bool(g.max_topk)]


def describe(device: Device, g: Geometry) -> dict[str, str]:
    found = {}
    for kind in kinds(g):
        tall, short, _ = for_steps(device, kind)
        steps = "steps with indices" if kind.max_topk else "dense steps"
        if short is not tall:
            found[f"{steps} of up to {SHORT_ROWS} query rows for a request and KV head"] = short
            steps = "taller steps"
        found[steps] = tall
    if found[steps].source.tensor_cores and g.paged:
        found["a cache with unaligned rows"] = for_odd_cache(device, g)
    return {
        steps: f"{x.source.name} ({x.source.how}{', with fp8 products' * x.fp8_products}), since {x.why}"
        for steps, x in found.items()
    }


def for_attention(device: Device, g: Geometry) -> list[Program]:
    """What a layer launches, besides the kernels of every exchange."""
    found = [choice.program for kind in kinds(g) for choice in for_steps(device, kind)]
    found += [kernels.SCHEDULE.program(), kernels.AMEND.program(), kernels.send(g.dtype, g.format)]
    if g.fp8_queries:
        found += [kernels.send(g.dtype, g.format, True), kernels.DEQUANTISE.program(g.dtype, FP8)]
    return [*found, kernels.combine(g.dtype, True, g.layout.size)]


def _scorer(device: Device, g: Geometry) -> ScorerSource:
    tensor_cores = not tensor_cores_need(device, g)
    return next(x for x in SCORERS if device.arch in x.archs and x.tensor_cores == tensor_cores)


def scorer_tiling(device: Device, g: Geometry) -> Tiling:
    return _scorer(device, g).tiling(device, g)


def for_indexer(device: Device, g: Geometry) -> tuple[Program, Program]:
    """What readies the queries and stores the keys, and what scores."""
    source, tiling = _scorer(device, g), scorer_tiling(device, g)
    sizes = {"DIM": g.qk_dim, "HELD_HEADS": tilings.held_heads(g)}
    dtype = FLOAT16 if source.tensor_cores else g.dtype  # which is what prepare.cu makes of any type
    score = source.program(dtype, g.format, **sizes, **dict(tiling.defines))
    prepare = kernels.INDEX_PREPARE.program(g.dtype, g.format, **sizes)
    return prepare, dataclasses.replace(score, shared_bytes=tiling.shared_bytes)
