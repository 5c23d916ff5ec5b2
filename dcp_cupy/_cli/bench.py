"""Time a decode layer with each strategy, and find the context length from which sharding pays."""

import argparse
import itertools
import time
from typing import Any

import numpy as np

import dcp_cupy as dcp
from dcp_cupy._arrays import Array, ceil_div
from dcp_cupy._cli import common
from dcp_cupy._cli.common import DTYPES, on_every_rank, positive, say, say_setting, worst_of_ranks
from dcp_cupy._exchange.strategy import available
from dcp_cupy._groups.group import context_of

_SHORTEST = 1024
_WARM_UPS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_group_arguments(parser)
    parser.add_argument("--batch", type=positive, default=8, help="requests (default 8)")
    parser.add_argument("--heads-per-rank", type=positive, default=8, help="query heads (default 8)")
    parser.add_argument("--head-dim", type=positive, default=128, help="default 128")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--max-context", type=positive, help="default 131072 on GPUs, 4096 on the CPU")
    parser.add_argument(
        "--layers", type=positive, help="in one graph, a cache each (default 8; 1 on the CPU)"
    )
    parser.add_argument("--samples", type=positive, help="timed replays (default 200; 10 on the CPU)")


@on_every_rank
def run(group: dcp.Group, args: argparse.Namespace) -> int:
    on_gpu = group.device == "cuda"
    longest = args.max_context or (131072 if on_gpu else 4096)
    layers, samples = args.layers or (8 if on_gpu else 1), args.samples or (200 if on_gpu else 10)
    contexts = [n for n in (_SHORTEST << i for i in range(longest.bit_length())) if n < longest] + [longest]
    strategies = available(context_of(group))
    _settle_malloc()

    say_setting(group)
    say(group, f"Microseconds a layer on the slowest rank, p50 / p99. {args.batch} requests, one KV head.")
    say(group, "Unsharded: each rank holds the whole KV cache and attends with its own heads.\n")
    say(group, f"{'context':>9}" + "".join(f"{name:>20}" for name in ("unsharded", *strategies)))
    pays_from = None
    for context in contexts:

        def times(ranks: dcp.Group, strategy: str = "auto", context: int = context) -> Array:
            return _layer_times(ranks, args, strategy, context, layers, samples)

        columns = dcp.run_local(1, times, device=group.device, timeout=args.timeout)
        columns += [times(group, strategy) for strategy in strategies]
        p50, p99 = np.percentile(worst_of_ranks(group, columns), (50, 99), axis=1)
        say(
            group,
            f"{context:9}" + "".join(f" {f'{a:.1f} / {b:.1f}':>19}" for a, b in zip(p50, p99, strict=True)),
        )
        pays_from = (pays_from or context) if p50[1:].min() < p50[0] else None

    if group.size == 1:
        say(group, f"\n{common.ONE_RANK}")
    elif pays_from:
        say(group, f"\nSharding pays from a context of {pays_from} tokens.")
    else:
        say(
            group,
            f"\nSharding does not pay in time at a context of {longest} tokens; it still divides the memory.",
        )
    return 0


def _settle_malloc() -> None:
    """Frees one large block, as any process that has run for a while has done.

    glibc keeps freed memory in proportion to the largest block of up to 32 MiB that it has freed so far.
    Without this, the layer that is timed first would take a page fault for every page of its temporaries.
    """
    np.empty(31 * 2**20, np.uint8)


def _layer_times(
    group: dcp.Group, args: argparse.Namespace, strategy: str, context: int, layers: int, samples: int
) -> Array:
    spec = dcp.GQA(group.size * args.heads_per_rank, 1, args.head_dim, dtype=args.dtype)
    batch = args.batch
    attn = dcp.Attention(
        spec, group, max_tokens=batch, max_requests=batch, max_context=context, strategy=strategy
    )
    rng = np.random.default_rng(group.rank)

    def random(*shape: int) -> Array:
        return group.xp.asarray(rng.standard_normal(shape).astype(spec.dtype))

    pages = batch * ceil_div(context, attn.block_tokens)
    caches = [attn.new_cache(pages) for _ in range(layers)]
    page = random(attn.page_size, 1, args.head_dim)
    for array in (array for cache in caches for array in cache.arrays):
        array[...] = page
    q, k, v = (random(batch, heads, args.head_dim) for heads in (args.heads_per_rank, 1, 1))
    out = group.xp.empty_like(q)
    attn.plan([context] * batch, [1] * batch, rng.permutation(pages).reshape(batch, -1))
    with group.capture(lambda: [attn.run(q, (k, v), cache, out=out) for cache in caches]) as graph:
        return _replay_microseconds(group, graph, _WARM_UPS + samples)[_WARM_UPS:] / layers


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
