"""What the host spends on constructing an `Attention`, on `plan`, and on each eager call."""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

import dcp_cupy as dcp
from bench import command, timing, tools
from bench.shapes import SHAPES
from bench.wire import free_wire_group
from bench.workload import Workload

REQUESTS, PAGES, RANKS = 256, 1024, 8
LENGTH = PAGES * 16 * RANKS
SPECS: dict[str, dcp.GQA | dcp.MLA] = {"GQA": dcp.GQA(64, 8, 128), "MLA": dcp.MLA(128, scale=0.1)}


def attention(kind: str, group: dcp.Group) -> dcp.Attention:
    return dcp.Attention(SPECS[kind], group, max_tokens=REQUESTS, max_requests=REQUESTS, max_context=LENGTH)


def construct(kind: str) -> None:
    """Prints how long this process's first `Attention` takes, once CUDA has started."""
    cupy.cuda.runtime.free(0)
    with free_wire_group(RANKS) as group:
        start = time.perf_counter()
        attention(kind, group)
        group.synchronize()
        print(1e6 * (time.perf_counter() - start))


def constructions() -> Iterator[tuple[str, float]]:
    for kind in SPECS:
        with tempfile.TemporaryDirectory() as folder:
            caches = {"DCP_CUPY_CACHE_DIR": folder, "CUPY_CACHE_DIR": folder, "CUDA_CACHE_PATH": folder}
            program = [sys.executable, "-c", f"from bench.host import construct; construct({kind!r})"]
            for state in ("empty", "filled"):
                printed = subprocess.check_output(program, env=os.environ | caches, timeout=120)
                yield f"constructing {kind}, disk cache {state}", float(printed)


def plans() -> Iterator[tuple[str, float]]:
    rng = np.random.default_rng(0)
    lengths, ones = LENGTH - rng.integers(0, 100, REQUESTS), np.ones(REQUESTS, np.int64)
    table = rng.permutation(REQUESTS * PAGES).reshape(REQUESTS, PAGES)
    with free_wire_group(RANKS) as group:
        attn = attention("GQA", group)
        for dtype in ("int32", "int64"):
            plan = functools.partial(attn.plan, lengths, ones, table.astype(dtype))
            yield f"plan, {REQUESTS} x {PAGES} pages of {dtype}", timing.host_microseconds(plan)
        yield "plan, one request", timing.host_microseconds(lambda: attn.plan([100], [1], [[0]]))


def runs(name: str, strategy: str) -> Iterator[tuple[str, float]]:
    with free_wire_group(SHAPES[name].ranks) as group:
        work = Workload(SHAPES[name], group)
        attn = work.attention(strategy)
        run = functools.partial(attn.run, work.q, work.kv, attn.wrap_cache(*work.caches[0]))
        fresh = itertools.cycle(list(cupy.empty((1000, *work.out.shape), work.out.dtype)))
        calls: dict[str, timing.Call] = {
            "out=": lambda: run(out=work.out),
            "no out=": run,
            "arrays at new addresses": lambda: run(out=next(fresh)),
        }
        for how, call in calls.items():
            yield f"run, {name}, {strategy}, {how}", timing.host_microseconds(call)


def exchanges() -> Iterator[tuple[str, float]]:
    partial, lse = tools.normal(1, 128, 512), tools.normal(1, 128, dtype=cupy.float32)
    q, scores, lengths = tools.normal(1, 16, 576), tools.normal(1, 4096), cupy.full(1, 4096, cupy.int32)
    with free_wire_group(RANKS) as group:
        top, calls = dcp.global_topk(scores, lengths, 2048, group), dict[str, timing.Call]()
        for strategy in command.STRATEGIES:
            options: dict[str, Any] = {"group": group, "strategy": strategy}
            calls[f"combine, {strategy}"] = functools.partial(dcp.combine, partial, lse, **options)
            calls[f"gather_heads, {strategy}"] = functools.partial(dcp.gather_heads, q, **options)
        rows = tools.normal(1000, 576)
        growing = iter([(rows[:n], [RANKS * n]) for n in range(2, 1000)])
        calls |= {
            "merge_states": lambda: dcp.merge_states([partial] * 2, [lse] * 2),
            "global_topk": lambda: dcp.global_topk(scores, lengths, 2048, group),
            "local_indices": lambda: dcp.local_indices(top, group),
            "all_gather": lambda: group.all_gather(q),
            "gather_kv": lambda: dcp.gather_kv(q, [RANKS], group),
            "gather_kv, new lengths": lambda: dcp.gather_kv(*next(growing), group),
        }
        for what, call in calls.items():
            yield what, timing.host_microseconds(call)


def other_calls() -> Iterator[tuple[str, float]]:
    with free_wire_group(RANKS) as group:
        attn = attention("GQA", group)
        indexer = dcp.Indexer(
            group, heads=8, head_dim=128, topk=64, max_tokens=8, max_requests=1, max_context=1024
        )
        x, cache, keys = tools.normal(8, 8, 128), attn.new_cache(8), indexer.new_cache(8)
        indexed = x, tools.normal(8, 8, dtype=cupy.float32), x[:, 0], keys
        planned = [1024], [8], np.arange(8, dtype=np.int32)[None]
        attn.plan(*planned)
        calls: dict[str, timing.Call] = {
            "store": lambda: attn.store((x, x), cache),
            "gather": lambda: attn.gather(cache),
            "prefill": lambda: attn.prefill(x, (x, x), cache),
            "Indexer.plan": lambda: indexer.plan(*planned),
            "Indexer.run": lambda: indexer.run(*indexed),
            "Indexer.prefill": lambda: indexer.prefill(*indexed),
            "plan, and a step's first prefill": lambda: (attn.plan(*planned), calls["prefill"]()),
        }
        for what, call in calls.items():
            yield what, timing.host_microseconds(call, burst=4)


def main() -> None:
    parser = command.parser(__doc__)
    parser.add_argument(
        "--calls-only", action="store_true", help="leave out the constructions, which compile"
    )
    args, rows = parser.parse_args(), []
    with command.bench_stream(with_peers=False):
        layers = itertools.starmap(runs, itertools.product(("gqa-short", "mla-short"), command.STRATEGIES))
        builds = () if args.calls_only else constructions()
        for what, microseconds in itertools.chain(plans(), *layers, exchanges(), other_calls(), builds):
            rows.append({"what": what, "host_us": microseconds})
            print(f"{what:55} {microseconds:12,.1f} us", flush=True)
    timing.write_report(args.json, rows)


if __name__ == "__main__":
    main()
