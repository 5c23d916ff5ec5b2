"""Prefill and decode a batch with every strategy, and compare with float64."""

import argparse
from typing import NamedTuple

import numpy as np

import dcp_cupy as dcp
from dcp_cupy._arrays import Array
from dcp_cupy._cli import common, layer_flags
from dcp_cupy._cli.common import on_every_rank, say, say_setting, to_host, worst_of_ranks
from dcp_cupy._cli.workload import Workload
from dcp_cupy._exchange.strategy import available
from dcp_cupy._groups.group import context_of

LIMITS = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-5}
LSE_LIMIT = 1e-3
FP8_LIMITS = 4e-2, 5e-2  # the same two, with fp8 queries
_HEADS_PER_RANK, _KV_HEADS, _TOPK = 4, 2, 64
_SCORE_SPREAD = 6  # peaked softmaxes, so that a wrong merge shows
# Each step's new tokens for three requests: prefill, then a mixed step, then decode.
_STEPS = (180, 1, 40), (75, 1, 3), (1, 1, 1)
_LENGTHS = np.sum(_STEPS, axis=0)


class _Request(NamedTuple):
    q: Array
    k: Array  # or MLA's latent
    v: Array  # or its rope part
    indices: Array
    out: Array  # the reference's, for this rank's heads
    lse: Array


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_group_arguments(parser)
    layer_flags.add_arguments(
        parser, q_heads=f"{_HEADS_PER_RANK} for each rank", kv_heads=str(_KV_HEADS), each_dtype=True
    )


@on_every_rank
def run(group: dcp.Group, args: argparse.Namespace) -> int:
    heads = group.size * _HEADS_PER_RANK, _KV_HEADS
    specs = [layer_flags.spec_of(args, dtype, *heads) for dtype in args.dtype or LIMITS]
    loads = [Workload(spec, group.size, args.page_size, _TOPK * args.sparse) for spec in specs]
    say_setting(group)
    say(
        group,
        f"{'device':8}{'transport':11}{'strategy':12}{'dtype':10}"
        f"{'error':>9}{'limit':>9}{'LSE error':>11}  result",
    )
    wrong = 0
    for load in loads:
        name, requests = load.spec.dtype.name, _requests(load, group.rank)
        for strategy in available(context_of(group)):
            error, lse_error = worst_of_ranks(group, _errors(group, load, strategy, requests))
            limit, lse_limit = FP8_LIMITS if load.fp8_queries else (LIMITS[name], LSE_LIMIT)
            right = bool(error < limit and lse_error < lse_limit)
            wrong += not right
            label = f"{group.device:8}{group.transport:11}{strategy:12}{name:10}"
            say(
                group,
                f"{label}{error:9.1e}{limit:9.0e}{lse_error:11.1e}  {'ok' if right else 'MISMATCH'}",
            )
    if context_of(group).transport.can_have_peers and "direct" not in available(context_of(group)):
        say(group, f"\ndirect was left out: {context_of(group).transport.no_peers_because}")
    if group.size == 1:
        say(group, f"\n{common.ONE_RANK}")
    say(group, f"\nFAILED: {wrong} rows do not match float64" if wrong else "\nall rows match float64")
    return 1 if wrong else 0


def _requests(load: Workload, rank: int) -> list[_Request]:
    """The same on every rank, but for the heads of `q`."""
    rng, requests = np.random.default_rng(0), []
    mine = slice(rank * load.heads_per_rank, (rank + 1) * load.heads_per_rank)
    for length in _LENGTHS:
        q = load.queries(rng, length, load.spec.q_heads, _SCORE_SPREAD)
        (k, v), indices = load.tokens(rng, length), load.indices(rng, range(length))
        out, lse = _reference(load, q, k, v, indices if load.topk else None)
        requests.append(_Request(q[:, mine], k, v, indices, out[:, mine], lse[:, mine]))
    return requests


def _reference(load: Workload, q: Array, k: Array, v: Array, indices: Array) -> tuple[Array, Array]:
    """A quantised layer is judged on the values that its bytes stand for."""
    spec = load.spec
    if spec.kv_format:
        _, (k, v) = load.stored((k, v))
    if isinstance(spec, dcp.GQA):
        return dcp.reference.attention(q, k, v, softcap=spec.softcap, indices=indices)
    rows = np.concatenate([k, v], axis=1)
    return dcp.reference.attention(q, rows[:, None], k[:, None], scale=spec.scale, indices=indices)


def _errors(group: dcp.Group, load: Workload, strategy: str, requests: list[_Request]) -> Array:
    """The worst step's relative error, and the worst LSE error."""
    maxima = {
        "max_tokens": max(map(sum, _STEPS)),
        "max_requests": len(requests),
        "max_context": max(_LENGTHS),
    }
    attn = load.attention(group, **maxima, strategy=strategy)
    num_pages = sum(length // attn.block_tokens + 1 for length in _LENGTHS)
    cache, pool = attn.new_cache(num_pages), dcp.PagePool(attn, num_pages)
    errors = []
    for q_lens, seq_lens in zip(_STEPS, np.cumsum(_STEPS, axis=0), strict=True):
        for i, length in enumerate(seq_lens):
            pool.resize(i, length)
        attn.plan(seq_lens, q_lens, pool.table(range(len(requests))))
        rows = [
            [x[end - n : end] for x in each] for each, n, end in zip(requests, q_lens, seq_lens, strict=True)
        ]
        q, k, v, indices, out, lse = map(np.concatenate, zip(*rows, strict=True))
        q, k, v = map(group.xp.asarray, (q, k, v))
        picks = group.xp.asarray(indices) if load.topk else None
        result = attn.run(q, (k, v), cache, indices=picks, return_lse=True)
        got, got_lse = (to_host(group, x).astype(np.float64) for x in result)
        errors.append((np.linalg.norm(got - out) / np.linalg.norm(out), np.abs(got_lse - lse).max()))
    return np.max(errors, axis=0)
