"""What the host spends on constructing an `Attention`, on `plan`, and on an eager `run`."""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import cupy
import numpy as np

import dcp_cupy as dcp
from bench import command, timing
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


def main() -> None:
    args, rows = command.parser(__doc__).parse_args(), []
    with command.bench_stream(with_peers=False):
        layers = itertools.starmap(runs, itertools.product(("gqa-short", "mla-short"), ("direct", "a2a")))
        for what, microseconds in itertools.chain(plans(), *layers, constructions()):
            rows.append({"what": what, "host_us": microseconds})
            print(f"{what:55} {microseconds:12,.1f} us", flush=True)
    timing.write_report(args.json, rows)


if __name__ == "__main__":
    main()
