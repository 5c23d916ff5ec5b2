"""The steps that `check` takes three requests through, and what float64 makes of each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import dcp_cupy as dcp
from dcp_cupy._arrays import Array
from dcp_cupy._cli.workload import Workload

_SCORE_SPREAD = 6  # peaked softmaxes, so that a wrong merge shows
_BIAS_SPREAD = 3
# Each request's new tokens. The second request stays short, so that every one of its keys counts.
_Q_LENS = {
    "prefill": (180, 1, 40),
    "mixed": (75, 1, 3),
    "decode": (1, 1, 1),
    "key range": (20, 2, 5),
    "tree": (8, 8, 1),
    "decode after accept": (1, 1, 1),
}
_PARENTS = (-1, 0, 0, 1, 2, 2, 4, 5), (-1, -1, 0, 1, 1, 3, 4, 6), (-1,)
_PATHS = (0, 2, 5, 7), (1, 4, 6, 7), (-1, -1, -1, -1)


class CheckedStep(NamedTuple):
    """It is the same on every rank, but that the arrays with query heads have this rank's."""

    name: str
    seq_lens: Sequence[int]
    q_lens: Sequence[int]
    mask: dict[str, Any]  # for `plan`
    q: Array
    kv: Sequence[Array]
    options: dict[str, Array]  # for `run`
    out: Array  # the reference's
    lse: Array
    path: Any  # for `accept`, or None


def steps_for(load: Workload, rank: int) -> list[CheckedStep]:
    rng, heads, steps = np.random.default_rng(0), load.spec.q_heads, []
    mine = slice(rank * load.heads_per_rank, (rank + 1) * load.heads_per_rank)
    held: list[Array] = [np.arange(0)] * len(_PATHS)  # the token at each position of each request
    tokens, used = load.tokens(rng, int(np.sum([*_Q_LENS.values()]))), 0
    # A quantised layer is judged on the values that its bytes stand for.
    meant = load.stored(tokens)[1] if load.spec.kv_format else tokens
    for name, q_lens in _Q_LENS.items():
        kv, seq_lens, masks, rows = [part[used : used + sum(q_lens)] for part in tokens], [], [], []
        for i, count in enumerate(q_lens):
            context, used = len(held[i]), used + count
            own = held[i] = np.append(held[i], np.arange(used - count, used))
            mask = _mask(rng, name, i, count, len(own))
            q, bias = (
                load.queries(rng, count, heads, _SCORE_SPREAD),
                load.bias(rng, count, heads, _BIAS_SPREAD),
            )
            indices = load.indices(rng, [len(own) - 1] * count if mask else range(context, len(own)))
            state = _reference(load, q, meant[0][own], meant[1][own], mask | load.call_options(indices, bias))
            seq_lens.append(len(own))
            masks.append(mask)
            rows.append((indices, *(x[:, mine] for x in (bias, q, *state))))
            if name == "tree":
                held[i] = np.append(own[:context], own[context:][[j for j in _PATHS[i] if j >= 0]])
        indices, bias, q, out, lse = map(np.concatenate, zip(*rows, strict=True))
        options, path = load.call_options(indices, bias), _PATHS if name == "tree" else None
        steps.append(CheckedStep(name, seq_lens, q_lens, _joined(masks), q, kv, options, out, lse, path))
    return steps


def _mask(rng: np.random.Generator, step: str, request: int, queries: int, length: int) -> dict[str, Any]:
    if step == "tree":
        return {"parents": _PARENTS[request]}
    if step != "key range":
        return {}
    first, end = np.sort(rng.integers(0, length + 1, (2, queries)), axis=0)
    # The first query sees all keys, those after it too, and the last sees none.
    first[0], end[0], end[-1] = 0, length, first[-1]
    return {"key_range": (first, end)}


def _joined(masks: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The requests' masks as one batch's."""
    return {name: np.hstack([mask[name] for mask in masks]).tolist() for name in masks[0]}


def _reference(load: Workload, q: Array, k: Array, v: Array, options: dict[str, Any]) -> tuple[Array, Array]:
    """For MLA, `k` and `v` are the latent and its rope part."""
    spec = load.spec
    if isinstance(spec, dcp.GQA):
        return dcp.reference.attention(q, k, v, window=spec.window, softcap=spec.softcap, **options)
    rows = np.concatenate([k, v], axis=1)[:, None]
    return dcp.reference.attention(q, rows, k[:, None], scale=spec.scale, window=spec.window, **options)
