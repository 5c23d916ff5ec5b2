"""Layers with two caches in one softmax, against the same result without `extra`."""

import functools
from typing import Any

import cupy
import numpy as np

import dcp_cupy as dcp
from bench import timing
from bench.command import Times
from bench.shapes import Shape, mla
from bench.wire import free_wire_group
from bench.workload import State, Workload

_V4 = mla(8, 64, 1, 8, 4096)._replace(rope_dim=0, kv_format="fp8_ds_v4")


def v4_layer(peers: Any) -> Times:
    """DeepSeek V4's window of 128, and its top 512 out of 32,768 compressed entries."""
    with free_wire_group(_V4.ranks) as group:
        near = Workload(_V4._replace(context=64, window=128), group)
        far = Workload(_V4._replace(topk=512), group)
        q, kv, out = near.q, near.kv, near.out
        far.q, window, sparse = q, near.attention("auto"), far.attention("auto")
        compressed = sparse.wrap_cache(*far.caches[0])
        outs, lses = cupy.empty((2, *out.shape), out.dtype), cupy.empty((3, *out.shape[:2]), cupy.float32)

        def at_once(cache: dcp.Cache, indices: Any) -> None:
            window.run(q, kv, cache, extra=[dcp.Source(sparse, None, compressed, indices=indices)], out=out)

        def in_turn(cache: dcp.Cache, indices: Any) -> None:
            window.run(q, kv, cache, return_lse=True, out=(outs[0], lses[0]))
            sparse.run(q, None, compressed, indices=indices, return_lse=True, out=(outs[1], lses[1]))
            dcp.merge_states(outs, lses[:2], out=(out, lses[2]))

        def reference(row: int) -> State:
            (a, a_lse), (b, b_lse) = near.reference(row), far.reference(row)
            lse = cupy.logaddexp(a_lse, b_lse)
            return a * cupy.exp(a_lse - lse)[..., None] + b * cupy.exp(b_lse - lse)[..., None], lse

        inputs = [
            (window.wrap_cache(*x), indices) for x, indices in zip(near.caches, far.indices, strict=False)
        ]
        layers = {
            name: near.checked([functools.partial(run, *each) for each in inputs], "auto", reference)
            for name, run in {"ours": at_once, "peer two runs and merge_states": in_turn}.items()
        }
        return timing.in_turns(group, layers)


def shared_prefix(base: Shape, peers: Any) -> Times:
    """16 requests share 131,072 tokens, and have 1,024 more each. The yardstick only shares the pages."""
    s = base._replace(requests=16, shared=131072 // base.ranks, context=(131072 + 1024) // base.ranks)
    with free_wire_group(s.ranks) as group:
        work = Workload(s, group)
        prefix, own = work.attention("auto"), work.attention("auto")
        length, pages, (seq_lens, q_lens) = s.shared * s.ranks, s.shared // s.page_size, work.lengths()
        everything = None, np.full(s.tokens, length)
        prefix.plan([length], [s.tokens], work.table[:1, :pages], store_lens=[0], key_range=everything)
        own.plan(seq_lens - length, q_lens, work.table[:, pages:])
        run = functools.partial(own.run, work.q, work.kv, out=work.out)
        caches = [own.wrap_cache(*arrays) for arrays in work.caches]
        runs = [functools.partial(run, cache, extra=[dcp.Source(prefix, None, cache)]) for cache in caches]
        ours = work.checked(runs, "auto", work.reference)
        return timing.in_turns(group, {"ours": ours, "peer ours with shared pages": work.layers("auto")})
