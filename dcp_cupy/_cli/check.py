"""Prefill and decode a batch with every strategy, and compare with float64."""

import argparse
from typing import NamedTuple

import numpy as np

import dcp_cupy as dcp
from dcp_cupy._arrays import Array, DType
from dcp_cupy._cli import common
from dcp_cupy._cli.common import on_every_rank, say, say_setting, to_host, worst_of_ranks
from dcp_cupy._exchange.strategy import available
from dcp_cupy._groups.group import context_of

LIMITS = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-5}
LSE_LIMIT = 1e-3
_HEADS_PER_RANK, _KV_HEADS, _DIM = 4, 2, 128
_SCORE_SPREAD = 6  # peaked softmaxes, so that a wrong merge shows
# Each step's new tokens for three requests: prefill, then a mixed step, then decode.
_STEPS = (180, 1, 40), (75, 1, 3), (1, 1, 1)
_LENGTHS = np.sum(_STEPS, axis=0)


class _Request(NamedTuple):
    q: Array
    k: Array
    v: Array
    out: Array  # the reference's, for this rank's heads
    lse: Array


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_group_arguments(parser)
    parser.add_argument(
        "--dtype", choices=list(LIMITS), action="append", help="may be repeated (default: all)"
    )


@on_every_rank
def run(group: dcp.Group, args: argparse.Namespace) -> int:
    say_setting(group)
    say(
        group,
        f"{'device':8}{'transport':11}{'strategy':12}{'dtype':10}"
        f"{'error':>9}{'limit':>9}{'LSE error':>11}  result",
    )
    wrong = 0
    for name in args.dtype or LIMITS:
        requests = _requests(group, np.dtype(name))
        for strategy in available(context_of(group)):
            error, lse_error = worst_of_ranks(group, _errors(group, strategy, requests))
            right = bool(error < LIMITS[name] and lse_error < LSE_LIMIT)
            wrong += not right
            label = f"{group.device:8}{group.transport:11}{strategy:12}{name:10}"
            say(
                group,
                f"{label}{error:9.1e}{LIMITS[name]:9.0e}{lse_error:11.1e}  {'ok' if right else 'MISMATCH'}",
            )
    if context_of(group).transport.can_have_peers and "direct" not in available(context_of(group)):
        say(group, f"\ndirect was left out: {context_of(group).transport.no_peers_because}")
    if group.size == 1:
        say(group, f"\n{common.ONE_RANK}")
    say(group, f"\nFAILED: {wrong} rows do not match float64" if wrong else "\nall rows match float64")
    return 1 if wrong else 0


def _requests(group: dcp.Group, dtype: DType) -> list[_Request]:
    """The same on every rank, but for the heads of `q`."""
    rng, requests = np.random.default_rng(0), []
    mine = slice(group.rank * _HEADS_PER_RANK, (group.rank + 1) * _HEADS_PER_RANK)
    for length in _LENGTHS:
        q = (_SCORE_SPREAD * rng.standard_normal((length, group.size * _HEADS_PER_RANK, _DIM))).astype(dtype)
        k, v = rng.standard_normal((2, length, _KV_HEADS, _DIM)).astype(dtype)
        out, lse = dcp.reference.attention(q, k, v)
        requests.append(_Request(q[:, mine], k, v, out[:, mine], lse[:, mine]))
    return requests


def _errors(group: dcp.Group, strategy: str, requests: list[_Request]) -> Array:
    """The worst step's relative error, and the worst LSE error."""
    spec = dcp.GQA(group.size * _HEADS_PER_RANK, _KV_HEADS, _DIM, dtype=requests[0].q.dtype)
    maxima = {
        "max_tokens": max(map(sum, _STEPS)),
        "max_requests": len(requests),
        "max_context": max(_LENGTHS),
    }
    attn = dcp.Attention(spec, group, **maxima, strategy=strategy)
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
        q, k, v, out, lse = map(np.concatenate, zip(*rows, strict=True))
        q, k, v = map(group.xp.asarray, (q, k, v))
        got, got_lse = (
            to_host(group, x).astype(np.float64) for x in attn.run(q, (k, v), cache, return_lse=True)
        )
        errors.append((np.linalg.norm(got - out) / np.linalg.norm(out), np.abs(got_lse - lse).max()))
    return np.max(errors, axis=0)
