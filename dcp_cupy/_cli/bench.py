"""Time a decode layer with each strategy, and find the context length from which sharding pays."""

import argparse
import dataclasses
import itertools
import json
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import dcp_cupy as dcp
from dcp_cupy._arrays import Array, ceil_div
from dcp_cupy._cli import common, layer_flags
from dcp_cupy._cli.common import on_every_rank, positive, say, say_setting, worst_of_ranks
from dcp_cupy._cli.workload import Workload
from dcp_cupy._exchange.strategy import available
from dcp_cupy._groups.group import context_of

_SHORTEST = 1024
_WARM_UPS = 2
_TOPK = 2048  # as in DeepSeek's sparse attention


class _Counts(NamedTuple):
    batch: int
    layers: int
    samples: int


class _Row(NamedTuple):
    """The times are by column: "unsharded", and then each strategy."""

    context: int
    p50_us: dict[str, float]
    p99_us: dict[str, float]

    @property
    def pays(self) -> bool:
        return min(self.p50_us.values()) < self.p50_us["unsharded"]

    def __str__(self) -> str:
        cells = [f"{p50:.1f} / {self.p99_us[name]:.1f}" for name, p50 in self.p50_us.items()]
        return f"{self.context:9}" + "".join(f" {cell:>19}" for cell in cells)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_group_arguments(parser)
    add = parser.add_argument
    add("--batch", type=positive, default=8, help="requests (default 8)")
    add("--heads-per-rank", type=positive, default=8, help="query heads, without --q-heads (default 8)")
    add("--max-context", type=positive, help="default 131072 on GPUs, 4096 on the CPU")
    add("--layers", type=positive, help="in one graph, a cache each (default 8; 1 on the CPU)")
    add("--samples", type=positive, help="timed replays (default 200; 10 on the CPU)")
    add("--json", action="store_true", help="print the result as JSON")
    layer_flags.add_arguments(parser, q_heads="--heads-per-rank for each rank")
    parser.set_defaults(head_dim=layer_flags.HEAD_DIM)


@on_every_rank
def run(group: dcp.Group, args: argparse.Namespace) -> int:
    spec = layer_flags.spec_of(args, args.dtype, group.size * args.heads_per_rank)
    load = Workload.of(args, spec, group.size, _TOPK)
    longest, layers, samples = (131072, 8, 200) if group.device == "cuda" else (4096, 1, 10)
    counts = _Counts(args.batch, args.layers or layers, args.samples or samples)
    rows = _rows(group, load, counts, args.max_context or longest, args.timeout)
    (_say_json if args.json else _say_table)(group, load, counts, rows)
    return 0


def _say_json(group: dcp.Group, load: Workload, counts: _Counts, timed: Iterator[_Row]) -> None:
    rows = list(timed)
    report = {
        "device": group.device,
        "gpu": common.gpu_name(group),
        "transport": group.transport,
        "ranks": group.size,
        "layer": load.as_json(),
        **counts._asdict(),
        "rows": [row._asdict() for row in rows],
        "pays_from": _pays_from(group, rows),
    }
    say(group, json.dumps(report, indent=1))


def _say_table(group: dcp.Group, load: Workload, counts: _Counts, timed: Iterator[_Row]) -> None:
    say_setting(group)
    say(group, f"Microseconds a layer on the slowest rank, p50 / p99. {counts.batch} requests.")
    say(group, f"Layer: {', '.join(f'{name} {x}' for name, x in load.as_json().items() if x is not None)}.")
    say(group, "Unsharded: each rank attends with its own heads, and holds all tokens of their KV heads.\n")
    say(group, f"{'context':>9}" + "".join(f"{name:>20}" for name in _columns(group)))
    rows = []
    for row in timed:
        say(group, str(row))
        rows.append(row)
    if group.size == 1:
        say(group, f"\n{common.ONE_RANK}")
    elif context := _pays_from(group, rows):
        say(group, f"\nSharding pays from a context of {context} tokens.")
    else:
        saves = isinstance(load.spec, dcp.MLA) or load.spec.kv_heads < group.size
        memory = "; it still divides the memory" * saves
        say(group, f"\nSharding does not pay in time at a context of {rows[-1].context} tokens{memory}.")


def _pays_from(group: dcp.Group, rows: list[_Row]) -> int | None:
    """The shortest context at which sharding is faster, and stays so."""
    paying = list(itertools.takewhile(lambda row: row.pays, reversed(rows)))
    return paying[-1].context if paying and group.size > 1 else None


def _columns(group: dcp.Group) -> list[str]:
    return ["unsharded", *available(context_of(group))]


def _rows(group: dcp.Group, load: Workload, counts: _Counts, longest: int, timeout: float) -> Iterator[_Row]:
    _settle_malloc()
    names = _columns(group)
    for context in [n for n in (_SHORTEST << i for i in range(longest.bit_length())) if n < longest] + [
        longest
    ]:

        def unsharded(alone: dcp.Group, context: int = context) -> Array:
            return _layer_times(alone, _one_ranks_heads(load), counts, context, "auto")

        times = dcp.run_local(1, unsharded, device=group.device, timeout=timeout)
        times += [_layer_times(group, load, counts, context, strategy) for strategy in names[1:]]
        percentiles = np.percentile(worst_of_ranks(group, times), (50, 99), axis=1).tolist()
        yield _Row(context, *(dict(zip(names, each, strict=True)) for each in percentiles))


def _settle_malloc() -> None:
    """Frees one large block, as any process that has run for a while has done.

    glibc keeps freed memory in proportion to the largest block of up to 32 MiB that it has freed so far.
    Without this, the layer that is timed first would take a page fault for every page of its temporaries.
    """
    np.empty(31 * 2**20, np.uint8)


def _one_ranks_heads(load: Workload) -> Workload:
    """What a rank does under tensor parallelism alone. Its KV heads must divide its query heads."""
    heads: dict[str, Any] = {"q_heads": (own := load.heads_per_rank)}
    if isinstance(load.spec, dcp.GQA):
        share = ceil_div(load.spec.kv_heads, load.ranks)
        heads["kv_heads"] = next(n for n in itertools.count(share) if own % n == 0)
    return dataclasses.replace(load, spec=dataclasses.replace(load.spec, **heads), ranks=1)


def _layer_times(group: dcp.Group, load: Workload, counts: _Counts, context: int, strategy: str) -> Array:
    batch, on_device, rng = counts.batch, group.xp.asarray, np.random.default_rng(0)
    attn = load.attention(group, max_tokens=batch, max_requests=batch, max_context=context, strategy=strategy)
    pages = batch * ceil_div(context, attn.block_tokens)
    caches = [load.new_cache(attn, pages) for _ in range(counts.layers)]
    page, _ = load.stored(load.tokens(rng, attn.page_size))
    for cache in caches:
        for array, part in zip(cache.arrays, page, strict=True):
            array[...] = on_device(part)
    q, *kv = map(on_device, (load.queries(rng, batch, load.heads_per_rank), *load.tokens(rng, batch)))
    indices, bias = load.indices(rng, [context - 1] * batch), load.bias(rng, batch, load.heads_per_rank)
    options = {name: on_device(x) for name, x in load.call_options(indices, bias).items()}
    out = group.xp.empty((*q.shape[:2], load.spec._geometry()["v_dim"]), q.dtype)
    attn.plan([context] * batch, [1] * batch, rng.permutation(pages).reshape(batch, -1))
    with group.capture(lambda: [attn.run(q, kv, each, out=out, **options) for each in caches]) as graph:
        return _replay_microseconds(group, graph, _WARM_UPS + counts.samples)[_WARM_UPS:] / counts.layers


def _replay_microseconds(group: dcp.Group, graph: dcp.Graph, count: int) -> Array:
    """The time between the ends of replays that follow each other with no pause."""
    on_gpu = group.device == "cuda"

    def mark() -> Any:
        return (
            group.xp.cuda.get_current_stream().record(group.xp.cuda.Event())
            if on_gpu
            else time.perf_counter()
        )

    marks = [mark()]
    for _ in range(count):
        graph.replay()
        marks.append(mark())
    group.synchronize()
    if on_gpu:
        return 1e3 * np.array([group.xp.cuda.get_elapsed_time(*pair) for pair in itertools.pairwise(marks)])
    return 1e6 * np.diff(marks)
