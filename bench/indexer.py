"""Times top-k, the indexer and whole sparse layers, each in turns with a yardstick."""

import functools
from collections.abc import Callable
from typing import Any

import cupy

import dcp_cupy as dcp
from bench import command, timing, tools
from bench.command import Times
from bench.index_workload import DIM, HEADS, TOPK, IndexWorkload, require_best
from bench.shapes import SHAPES, mla
from bench.wire import free_wire_group
from bench.workload import Workload

RANKS = 8
_SIZES = (1, 131072), (16, 16384), (64, 16384)  # requests, and keys of each
_CHUNK = mla(RANKS, 1, 2048, 16, 16384)._replace(topk=TOPK)


def topk(rows: int, width: int, peers: Any) -> Times:
    scores, lengths = tools.normal(rows, width, dtype=cupy.float32), cupy.full(rows, width, cupy.int32)
    with free_wire_group(1) as group:
        top = dcp.global_topk(scores, lengths, TOPK, group)
        for row in {0, rows - 1}:
            require_best("our top-k", top[row], scores[row], slack=0)
        call = functools.partial(dcp.global_topk, scores, lengths, TOPK, group, out=top)
        contenders = {"ours": timing.captured(group, [call] * 8)}
        for name, theirs in (peers.peer_sparse.topks(scores, lengths, TOPK) if peers else {}).items():
            require_best(name, cupy.from_dlpack(theirs())[0], scores[0])
            contenders[f"peer vLLM's {name}"] = peers.captured([theirs] * 8)
        return timing.microseconds(contenders)


def indexer(requests: int, context: int, peers: Any) -> Times:
    with free_wire_group(1) as group:
        work = IndexWorkload(group, requests, 1, context, fp8_queries=True)
        contenders = {"ours": timing.captured(group, timing.at_least(8, work.layers(stores=False)))}
        for name, calls in (peers.peer_sparse.indexers(work) if peers else {}).items():
            require_best(name, cupy.from_dlpack(calls[0]())[0], work.reference(0), slack=1e-2)
            contenders[f"peer DeepGEMM + {name}"] = peers.captured(timing.at_least(8, calls))
        return timing.microseconds(contenders)


def large_maxima(peers: Any) -> Times:
    """64 requests of 131,072 tokens, in an indexer that could take 16 million."""
    with free_wire_group(RANKS) as group:
        work = IndexWorkload(group, 64, 1, 16384)
        layers = {"ours": work.layers(max_context=2**24), "peer ours with the true maximum": work.layers()}
        return timing.in_turns(group, layers)


def sparse_layer(requests: int, context: int, peers: Any) -> Times:
    """DeepSeek V3.2's layer: attention over the keys that the indexer has just chosen, in `fp8_ds_mla`."""
    dense = SHAPES["mla-1m"]._replace(requests=requests, context=context // RANKS)
    with free_wire_group(RANKS) as group:
        index = IndexWorkload(group, requests, 1, dense.context)
        work = Workload(dense._replace(topk=TOPK, kv_format="fp8_ds_mla"), group)
        choices, work.indices = index.layers(), [index.top]
        # Each layer has a cache of its own, or the chosen keys would stay in L2.
        work.caches += [[x.copy() for x in work.caches[0]] for _ in choices[1:]]
        sparse = [call for pair in zip(choices, work.layers("auto"), strict=True) for call in pair]
        replay, calls = timing.captured(group, timing.at_least(16, sparse))
        whole = timing.captured(group, timing.at_least(8, Workload(dense, group).layers("auto")))
        return timing.microseconds({"ours": timing.Timed(replay, calls // 2), "peer our dense layer": whole})


def index_chunk(peers: Any) -> Times:
    """2,048 queries in bfloat16 at a context of 131,072. The floor is their FLOPs at cuBLAS's rate."""
    with free_wire_group(RANKS) as group:
        layers = IndexWorkload(group, 1, _CHUNK.q_len, _CHUNK.context).layers()
        times = timing.microseconds({"ours": timing.captured(group, timing.at_least(4, layers))})
    return times | {"peer its floor": 2 * _CHUNK.q_len * _CHUNK.context * HEADS * DIM / timing.flop_rate()}


def sparse_chunk(peers: Any) -> Times:
    """The same queries attend, by `prefill`. Both sides are eager, and their hosts run ahead."""
    with free_wire_group(RANKS) as group:
        work = Workload(_CHUNK, group)
        attn, indices, rows = work.attention("auto"), work.indices[0], work.tokens(0)[0]
        cache = attn.wrap_cache(*work.caches[0])

        def ours() -> Any:
            work.write_q()
            return attn.prefill(work.q, None, cache, indices=indices, out=work.out)

        calls = {"ours": ours}
        if peers:
            calls["peer gather_kv + FlashMLA"] = peers.peer_sparse.on_gathered_kv(work, rows, indices)
        for name, call in calls.items():
            out = cupy.from_dlpack(call())
            for row in (0, len(out) - 1):  # over a free wire, every rank seems to hold this rank's keys
                timing.require_accuracy(name, out[row], work.reference(row)[0][0, : _CHUNK.heads_per_rank])
        return timing.microseconds({name: timing.Timed(call, 1) for name, call in calls.items()})


# Each row's goal for the yardstick's time over ours, if it has one, and what measures them.
ROWS: dict[str, tuple[float | None, Callable[[Any], Times]]] = {
    **{f"topk-{n}x{width}": (0.75, functools.partial(topk, n, width)) for n, width in _SIZES},
    **{f"indexer-{n}x{width}": (0.9, functools.partial(indexer, n, width)) for n, width in _SIZES},
    "index-maxima": (None, large_maxima),
    "index-chunk": (0.45, index_chunk),
    "sparse-chunk": (0.9, sparse_chunk),
    "sparse-layer-1m": (1.3, functools.partial(sparse_layer, 1, 2**20)),
    **{
        f"sparse-layer-{n}x{context}k": (None, functools.partial(sparse_layer, n, 1024 * context))
        for n, contexts in {1: (128, 256, 512), 16: (16, 32, 64, 128), 64: (8, 16, 32)}.items()
        for context in contexts
    },
}

if __name__ == "__main__":
    command.against_yardsticks(__doc__, ROWS)
