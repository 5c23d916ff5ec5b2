"""Times sparse fp8 decode on one rank against FlashMLA, and fp8 caches against our own bfloat16."""

import functools
from typing import Any

import cupy
import numpy as np

import dcp_cupy as dcp
from bench import command, timing, tools
from bench.shapes import MLA_SCALE, SHAPES
from bench.wire import free_wire_group
from bench.workload import Workload
from dcp_cupy._constants import LATENT_DIM, ROPE_DIM
from dcp_cupy._formats import FP8_DS_MLA

SPARSE_SHAPES = (16, 2048), (64, 2048), (64, 256)  # requests, and keys for each
DENSE_SHAPES = (
    ("gqa-1m", "fp8"),
    ("gqa-batch", "fp8"),
    ("mla-24h", "fp8"),
    ("mla-batch", "fp8"),
    ("mla-batch", "fp8_ds_mla"),
)
HEADS, CONTEXT, PAGE = 128, 32768, 64


def filled_cache(attn: dcp.Attention, table: Any) -> dcp.Cache:
    """Written by our own store, a request at a time."""
    cache = attn.new_cache(table.size)
    for pages in table:
        attn.plan([CONTEXT], [CONTEXT], [pages])
        attn.store((tools.normal(CONTEXT, LATENT_DIM), tools.normal(CONTEXT, ROPE_DIM)), cache)
    return cache


def sparse_row(requests: int, k: int, peers: Any, bandwidth: float, flop_rate: float) -> dict[str, Any]:
    rng, nbytes = np.random.default_rng(0), requests * k * FP8_DS_MLA.row_bytes
    table = rng.permutation(requests * CONTEXT // PAGE).astype(np.int32).reshape(requests, -1)
    # Each layer reads other keys, so that together they are several times the size of L2.
    layers = max(8, -(-300_000_000 // nbytes))
    tops = np.sort([[rng.choice(CONTEXT, k, replace=False) for _ in table] for _ in range(layers)]).astype(
        np.int32
    )
    projected = tools.normal(requests, HEADS, LATENT_DIM + ROPE_DIM, spread=4 / (MLA_SCALE * 24))
    q, new = cupy.empty_like(projected), tools.normal(requests, LATENT_DIM + ROPE_DIM)
    kv, out = (new[:, :LATENT_DIM], new[:, LATENT_DIM:]), cupy.empty((requests, HEADS, LATENT_DIM), q.dtype)
    write_q = functools.partial(tools.copy, projected, q)

    with free_wire_group(1) as group:
        spec = dcp.MLA(HEADS, scale=MLA_SCALE, kv_format="fp8_ds_mla")
        make = functools.partial(dcp.Attention, spec, group, max_context=CONTEXT, page_size=PAGE)
        cache = filled_cache(make(max_tokens=CONTEXT, max_requests=1, workspace_bytes=2**26), table)
        attn = make(max_tokens=requests, max_requests=requests, max_topk=k)
        attn.plan([CONTEXT], [1], table[:1])
        first_request = cupy.concatenate(attn.gather(cache), axis=1)
        attn.plan([CONTEXT] * requests, [1] * requests, table)
        for part, stored in zip(
            kv, (first_request[-1, :LATENT_DIM], first_request[-1, LATENT_DIM:]), strict=True
        ):
            part[0] = stored

        def layer(top: Any) -> None:
            write_q()
            attn.run(q, kv, cache, indices=top, out=out)

        calls = [functools.partial(layer, cupy.asarray(top)) for top in tops]
        calls[0]()
        rows = first_request[:, None]
        expected, _ = dcp.reference.attention(
            q[:1], rows, rows[..., :LATENT_DIM], scale=MLA_SCALE, indices=tops[0, :1]
        )
        timing.require_accuracy("our sparse layer", out[:1], cupy.asarray(expected))
        more, contenders = {}, {}
        if peers:
            slots = table[np.arange(requests)[:, None], tops // PAGE] * PAGE + tops % PAGE
            theirs = peers.sparse_layers(write_q, q, new, cache.arrays[0], cupy.asarray(slots))
            result = cupy.from_dlpack(theirs[0]().float())
            timing.require_accuracy("FlashMLA on our cache", out, result)
            more["difference"] = timing.relative_error(out, result)
            contenders["peer FlashMLA"] = peers.captured(theirs)
        times = timing.microseconds(contenders | {"ours local": timing.captured(group, calls)})
        group.synchronize()
    floor = max(nbytes / bandwidth, 2 * requests * k * HEADS * (2 * LATENT_DIM + ROPE_DIM) / flop_rate)
    return command.row(f"{requests}x{k}", times, floor) | more


def dense_row(name: str, kv_format: str, bandwidth: float) -> dict[str, Any]:
    """The peer here is our own layer on a bfloat16 cache."""
    shape = SHAPES[name]._replace(kv_format=kv_format)
    with free_wire_group(shape.ranks) as group:
        contenders = {
            label: timing.captured(group, timing.at_least(8, Workload(each, group).layers("direct")))
            for label, each in {"ours direct": shape, "peer our own bfloat16": SHAPES[name]}.items()
        }
        times = timing.microseconds(contenders)
        group.synchronize()
    return command.row(f"{name} {kv_format}", times, shape.kv_bytes / bandwidth)


def main() -> None:
    args, rows = command.parser(__doc__).parse_args(), []
    with command.bench_stream() as peers:
        bandwidth, flop_rate = timing.read_bandwidth(), timing.flop_rate()
        print("microseconds a layer:")
        jobs = [functools.partial(sparse_row, *shape, peers, bandwidth, flop_rate) for shape in SPARSE_SHAPES]
        for job in jobs + [functools.partial(dense_row, *shape, bandwidth) for shape in DENSE_SHAPES]:
            rows.append(row := job())
            note = f"; results differ by {row['difference']:.1e}" if "difference" in row else ""
            print(command.line(row) + note, flush=True)
    timing.write_report(args.json, rows, read_gb_s=bandwidth / 1e3, tflop_s=flop_rate / 1e6)


if __name__ == "__main__":
    main()
