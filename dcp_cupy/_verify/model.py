"""Sharded attention in float64, done right or with one of the usual mistakes."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dcp_cupy._arrays import INT32_MAX, Array, DType, ceil_div
from dcp_cupy._layout import Layout
from dcp_cupy._verify.dump import Dump, Options
from dcp_cupy._verify.visibility import Mask

INTERLEAVES = 1, 2, 4, 8, 16, 32, 64, 128, 256  # the usual ones
_SCORES, _KEYS = 2**23, 2**13  # that are held, and widened, at once
_EMPTY_BELOW = -1e4  # some kernels mark an empty shard with a finite LSE


@dataclass(frozen=True)
class Rules:
    """How the engine is supposed to have worked. The defaults are right."""

    scale: float
    window: int
    softcap: float | None
    ranks: int
    dealt: int  # the interleave of the caches
    believed: int  # and that of the lengths and masks
    new_apart: bool  # whether the step's new tokens have a state of their own
    local_causal: bool = False
    local_range: bool = False  # whether each rank takes a key range for its own local indices
    local_distances: bool = False  # whether biases count only the rank's own keys
    local_window: str | None = None  # counted back from the last key "seen", or "held"
    sinks_in: str = "merge"  # or "shards", or "shards with keys"
    lse_factor: float = 1
    shard_factor: float = 1  # the same, but not for the new tokens and the sinks
    lse_rounding: tuple[DType, float] | None = None  # a type, and the unit of the LSEs that it holds
    rounds_total: bool = False  # whether the merged LSE, which normalises, is rounded too
    left_out: int | None = None
    stays_in_total: bool = False  # whether that state's LSE still counts
    own_shard_only: bool = False  # whether each rank keeps its own state for its heads

    @classmethod
    def stated(cls, dump: Dump, options: Options) -> "Rules":
        scale = dump.q.shape[2] ** -0.5 if options.scale is None else options.scale
        layout = dump.ranks or 1, options.interleave, options.interleave
        return cls(scale, options.window or INT32_MAX, options.softcap, *layout, options.partials_exclude_new)

    def but(self, **changes: Any) -> "Rules":
        return dataclasses.replace(self, **changes)


class States(NamedTuple):
    """One for each rank, and last one for the new tokens. An empty one has 0 and -inf."""

    outs: Array  # [W + 1, T, H, Dv]
    lses: Array


def is_empty(lses: Array) -> Array:
    return ~((lses > _EMPTY_BELOW) & (lses < np.inf))


def dots(q: Array, k: Array) -> Array:
    """[..., D] and [L, D] -> [..., L]."""
    rows = q.reshape(-1, q.shape[-1]).astype(np.float64)
    parts = [rows @ k[at : at + _KEYS].astype(np.float64).T for at in range(0, len(k), _KEYS)]
    return np.concatenate(parts, axis=1).reshape(*q.shape[:-1], len(k))


def attend(dump: Dump, rules: Rules) -> States:
    shape = rules.ranks + 1, *dump.out.shape
    states = States(np.zeros(shape), np.full(shape[:-1], -np.inf))
    for request in dump.requests:
        group = dump.q.shape[1] // request.k.shape[1]
        step = max(1, _SCORES // (group * len(request.k)))
        for first in range(0, len(request.rows), step):
            rows, queries = request.rows[first : first + step], request.queries[first : first + step]
            shards = list(_shards(request.mask, rules, queries))
            for kv_head in range(request.k.shape[1]):
                heads = slice(kv_head * group, (kv_head + 1) * group)
                scores = scores_of(dump, rules, rows, heads, request.k[:, kv_head], request.mask, queries)
                for which, keys, seen in shards:
                    own = np.where(seen[:, None], scores[..., keys], -np.inf)
                    states.outs[which, rows, heads], states.lses[which, rows, heads] = _mix(
                        own, request.v[:, kv_head], keys
                    )
    return states


def _shards(mask: Mask, rules: Rules, queries: Array) -> Iterator[tuple[slice, Array, Array]]:
    """Some states, the positions of their keys [S, n], and which of those each query sees [T, S, n].

    The ranks that hold any keys come all at once, so that many ranks take no longer than few.
    """
    length, queries = mask.length, queries[:, None]
    sharded = max(0, length - mask.tokens * rules.new_apart)
    dealt, believed = Layout(rules.ranks, rules.dealt), Layout(rules.ranks, rules.believed)
    firsts, ends = mask.first_within(rules.window)[queries], mask.end[queries]
    if sharded:
        ranks = np.arange(min(rules.ranks, ceil_div(sharded, rules.dealt)))
        end = believed.local_len(np.minimum(ends, sharded), ranks)
        from_the_end = believed.local_len(sharded, ranks) - (mask.tokens - 1 - queries)
        end, begin = from_the_end if rules.local_causal else end, believed.local_len(firsts, ranks)
        if rules.local_range:
            begin, end = np.maximum(begin, mask.first[queries]), ends
        if rules.local_window:
            begin = (end if rules.local_window == "seen" else from_the_end) - rules.window
        end = np.minimum(end, dealt.local_len(sharded, ranks))
        local = np.arange(max(begin.min(), 0), end.max())
        keys = np.minimum(dealt.position(local, ranks[:, None]), length - 1)  # no query sees the padding
        yield slice(len(ranks)), keys, (local >= begin[..., None]) & (local < end[..., None])
    if rules.new_apart:
        new = np.arange(sharded, length)
        yield slice(rules.ranks, None), new[None], ((new >= firsts) & (new < ends))[:, None]


def scores_of(
    dump: Dump, rules: Rules, rows: Array, heads: slice, k: Array, mask: Mask, queries: Array
) -> Array:
    """[rows, heads, L]. Of the mask and the window, it applies only what a tree hides of the new tokens."""
    scores, keys = dots(dump.q[rows, heads], k) * rules.scale, np.arange(len(k))
    if rules.softcap:
        scores = rules.softcap * np.tanh(scores / rules.softcap)
    if dump.slopes is not None:
        scores -= dump.slopes[heads, None] * _distances(mask, rules, queries)[:, None]
    if dump.rel_bias is not None:
        for row_scores, row, behind in zip(scores, rows, _distances(mask, rules, queries), strict=True):
            is_near = (behind >= 0) & (behind < dump.rel_bias.shape[2])
            row_scores[:, is_near] += dump.rel_bias[row, heads][:, behind[is_near]]
    if mask.tree is not None:
        hidden = mask.hidden_nodes(queries, rules.window)
        np.copyto(scores[..., -mask.tokens :], -np.inf, where=hidden[:, None])
    for row_scores, picked in zip(scores, () if dump.indices is None else dump.indices[rows], strict=False):
        row_scores[:, ~np.isin(keys, picked)] = -np.inf
    return scores


def _distances(mask: Mask, rules: Rules, queries: Array) -> Array:
    """[queries, L], as biases count them."""
    if not rules.local_distances:
        return mask.behind(queries)
    layout, keys = Layout(rules.ranks, rules.dealt), np.arange(mask.length)
    held = layout.local_len(np.maximum(mask.positions[queries, None] + 1, 0), layout.owner(keys))
    return held - 1 - layout.local_index(keys)


def _softmax(scores: Array, axis: int) -> tuple[Array, Array]:
    peak = np.nan_to_num(scores.max(axis, keepdims=True, initial=-np.inf), neginf=0)
    weights = np.exp(scores - peak)
    total = weights.sum(axis, keepdims=True)
    with np.errstate(divide="ignore"):
        return weights / np.where(total == 0, 1, total), (peak + np.log(total)).squeeze(axis)


def _mix(scores: Array, values: Array, keys: Array) -> tuple[Array, Array]:
    """Scores [T, H, S, n] -> outputs [S, T, H, Dv] and their LSEs."""
    weights, lse = _softmax(np.moveaxis(scores, 2, 0), -1)
    flat, step = weights.reshape(len(keys), lse[0].size, -1), max(1, _KEYS // len(keys))
    out = np.zeros((*flat.shape[:2], values.shape[1]))
    for at in range(0, keys.shape[1], step):
        out += flat[..., at : at + step] @ values[keys[:, at : at + step]].astype(np.float64)
    return out.reshape(*lse.shape, -1), lse


def as_sent(states: States, dump: Dump, rules: Rules) -> States:
    """What the rules do to the states on their way to the merge."""
    outs, lses = states.outs, states.lses.copy()
    if dump.sinks is not None and rules.sinks_in != "merge":
        counted = np.logaddexp(lses, dump.sinks)
        if rules.sinks_in == "shards with keys":
            counted = np.where(is_empty(lses), lses, counted)
        counted[-1] = lses[-1]
        outs, lses = outs * np.exp(lses - np.where(is_empty(counted), 0, counted))[..., None], counted
    if rules.left_out is not None:
        outs = outs * (np.arange(len(outs)) != rules.left_out)[:, None, None, None]
        lses[rules.left_out] += 0 if rules.stays_in_total else -np.inf
    if rules.own_shard_only:
        places = np.arange(lses.shape[2]) / lses.shape[2] if dump.places is None else dump.places
        is_own = (places * rules.ranks + 1e-9).astype(int) == np.arange(rules.ranks)[:, None, None]
        lses[:-1] = np.where(is_own, lses[:-1], -np.inf)
    lses = _rounded(lses, rules)
    lses[:-1] *= rules.shard_factor
    return States(outs, lses * rules.lse_factor)


def _rounded(lses: Array, rules: Rules) -> Array:
    if rules.lse_rounding is None:
        return lses
    dtype, unit = rules.lse_rounding
    return (lses / unit).astype(np.float32).astype(dtype).astype(np.float64) * unit


def merge(states: States, dump: Dump, rules: Rules) -> tuple[Array, Array]:
    outs, lses = as_sent(states, dump, rules)
    if dump.sinks is not None and rules.sinks_in == "merge":
        sinks = np.where(is_empty(lses).all(axis=0), -np.inf, dump.sinks * rules.lse_factor)
        lses = np.concatenate([lses, sinks[None]])
    weights, lse = _softmax(lses, 0)
    if rules.rounds_total:
        weights, lse = weights * np.exp(np.nan_to_num(lse - _rounded(lse, rules))), _rounded(lse, rules)
    return np.einsum("sth,sthd->thd", weights[: len(outs)], outs), lse / rules.lse_factor


def engines_states(dump: Dump, right: States) -> States:
    """The engine's partial results as a merge must take them, with the right state of any new tokens."""
    empty = is_empty(dump.lses)
    outs, lses = np.where(empty[..., None], 0, dump.partials), np.where(empty, -np.inf, dump.lses)
    return States(np.concatenate([outs, right.outs[-1:]]), np.concatenate([lses, right.lses[-1:]]))
