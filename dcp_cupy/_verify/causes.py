"""The usual mistakes, each as a change to the rules or to the dump that would make the two agree."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dcp_cupy._arrays import BFLOAT16, FLOAT16, INT32_MAX, Array
from dcp_cupy._verify import model
from dcp_cupy._verify.dump import Dump
from dcp_cupy._verify.model import INTERLEAVES, Rules, States
from dcp_cupy._verify.target import Target
from dcp_cupy._verify.visibility import Mask

_LN_2 = math.log(2)
_USUAL_RANKS = 2, 4, 8, 16, 3, 6
_SUSPECTS = 4  # ranks that are tried as the one left out


class Guess(NamedTuple):
    cause: str
    detail: str
    dump: Dump
    rules: Rules
    rank: int | None = None
    options: dict[str, Any] | None = None  # with which the dump would be right

    @property
    def may_be_one_ranks(self) -> bool:
        """Masks and layouts come from code that every rank runs, so they must explain the right ranks too."""
        return self.cause in (
            "wrong LSE base",
            "LSE rounded to 16 bits",
            "wrong scale",
            "a shard left out",
            "wrong head order",
        )


def guesses(target: Target, dump: Dump, rules: Rules, lse_unit: float) -> Iterator[Guess]:
    """The plainest first. A scale, a window and a softcap are fitted instead."""
    stage, right = target.stage, target.right
    if dump.lse is not None and stage in ("merge", "out"):
        for factor in (_LN_2, 1 / _LN_2):
            detail = "the final LSE is in the other base"
            yield Guess("wrong LSE base", detail, dump.but(lse=dump.lse * factor), rules)
    yield from _reordered_results(dump, rules, right, stage)
    if stage != "merge":
        yield from _misread_masks(dump, rules)
        yield from _misread_bias(dump, rules)
    for ranks in (dump.ranks,) if dump.ranks else _USUAL_RANKS:
        sharded = rules.but(ranks=ranks)
        found = [*_on_the_way(dump, sharded, stage, lse_unit), *_left_out(dump, sharded, right, target.ranks)]
        found += _nan(dump, sharded, stage)
        if stage != "merge":
            found += [*_masks(dump, sharded, stage), *_reordered_queries(dump, sharded)]
        for guess in found:
            yield (
                guess if dump.ranks else guess._replace(detail=f"{guess.detail}, if there are {ranks} ranks")
            )
    for ranks in () if stage == "merge" else (dump.ranks,) if dump.ranks else _USUAL_RANKS:
        yield from _interleaves(dump, rules.but(ranks=ranks), stage)


def _changing(dump: Dump, rules: Rules, cause: str) -> Callable[..., Guess]:
    def guess(detail: str, **changes: Any) -> Guess:
        return Guess(cause, detail, dump, rules.but(**changes), changes.get("left_out"))

    return guess


def _on_the_way(dump: Dump, rules: Rules, stage: str, lse_unit: float) -> Iterator[Guess]:
    base, merged = _changing(dump, rules, "wrong LSE base"), stage in ("merge", "out")
    in_base_2 = "LSEs in base 2 were merged as natural ones" if merged else "the LSEs are in base 2"
    natural = "natural LSEs were merged as if in base 2" if merged else "the LSEs are natural"
    for name in ("lse_factor", "shard_factor")[: 1 + (rules.new_apart or dump.sinks is not None)]:
        yield base(in_base_2, **{name: 1 / _LN_2})
        yield base(natural, **{name: _LN_2})
    rounded, units = (
        _changing(dump, rules, "LSE rounded to 16 bits"),
        (lse_unit, _LN_2 if lse_unit == 1 else 1),
    )
    for total, dtype, unit in itertools.product((False, True), (BFLOAT16, FLOAT16), units):
        detail = f"the LSEs went through {dtype}; keep them in float32"
        yield rounded(detail, lse_rounding=(dtype, unit), rounds_total=total)
    for where in ("shards", "shards with keys") if dump.sinks is not None else ():
        detail = "every rank added the sink; add it once, in the merge"
        yield _changing(dump, rules, "sink counted per rank")(detail, sinks_in=where)


def _left_out(dump: Dump, rules: Rules, right: States, suspects: Sequence[int]) -> Iterator[Guess]:
    left_out = _changing(dump, rules, "a shard left out")
    for stays in (False, True):
        ranks = suspects or range(rules.ranks)
        if len(ranks) > max(_USUAL_RANKS):  # trying them all would take W * W steps
            ranks = ranks[:_SUSPECTS] if suspects else _likeliest_lost(dump, rules, right, stays)
        for rank in ranks:
            detail = f"the {'output' if stays else 'state'} of rank {rank} is missing"
            yield left_out(detail, left_out=rank, stays_in_total=stays)
    if rules.new_apart:
        yield left_out("the new tokens are missing", left_out=rules.ranks)._replace(rank=None)
    yield left_out("each rank kept only its own shard's result", own_shard_only=True)


def _likeliest_lost(dump: Dump, rules: Rules, right: States, stays_in_total: bool) -> list[int]:
    """Without a rank's output the result lacks its weighted share; without its LSE the rest grows too."""
    expected, lse = model.merge(right, dump, rules)
    grown = 0 if stays_in_total else dump.out
    misses = [
        np.nansum(np.square(dump.out - expected + np.exp(own_lse - lse)[..., None] * (own - grown)))
        for own, own_lse in zip(right.outs[:-1], right.lses[:-1], strict=True)
    ]
    return np.argsort(misses)[:_SUSPECTS].tolist()


def _nan(dump: Dump, rules: Rules, stage: str) -> Iterator[Guess]:
    spoilt = ~np.isfinite(dump.out).all(axis=-1)
    if stage not in ("merge", "out") or not spoilt.any():
        return
    states = model.attend(dump, rules)
    empty = model.is_empty(states.lses[:-1])
    # With enough ranks any row has an empty shard, so a guessed number must explain the other rows too.
    if empty.any(axis=0)[spoilt].all() and (dump.ranks or (empty.any(axis=0) == spoilt).all()):
        rank, (out, lse) = int(empty[:, spoilt].any(axis=1).argmax()), model.merge(states, dump, rules)
        healed = dump.but(
            out=np.where(spoilt[..., None], out, dump.out),
            lse=None if dump.lse is None else np.where(spoilt, lse, dump.lse),
        )
        detail = f"rank {rank} has no keys for a row, and its state must then be skipped, not weighted by 0"
        yield Guess("NaN from an empty shard", detail, healed, rules, rank)


def _remasked(dump: Dump, change: Callable[[Mask], Mask]) -> Dump:
    """The same object if that changes nothing."""
    requests = [each._replace(mask=change(each.mask)) for each in dump.requests]
    pairs = zip(requests, dump.requests, strict=True)
    is_same = all(all(map(np.array_equal, new.mask, old.mask)) for new, old in pairs)
    return dump if is_same else dump.but(requests=requests)


def _misread_masks(dump: Dump, rules: Rules) -> Iterator[Guess]:
    """What an engine does that knows only causal attention, or only part of a mask's rules."""

    def guess(cause: str, detail: str, change: Callable[[Mask], Mask]) -> Iterator[Guess]:
        if (changed := _remasked(dump, change)) is not dump:
            yield Guess(cause, detail, changed, rules)

    causal = "each query saw all positions up to its own, and no others"
    if any(each.mask.tree is not None for each in dump.requests):
        yield from guess("tree ignored", causal, Mask.as_causal)
        yield from guess(
            "tree positions by index",
            "windows and biases counted from where a node is stored; count from its depth",
            lambda mask: mask._replace(positions=mask.as_causal().positions),
        )
    if any(each.mask.has_range for each in dump.requests):
        yield from guess("key range ignored", causal, Mask.as_causal)
        for detail, change in {
            "every range began at 0": lambda x: x._replace(first=0 * x.first),
            "each query also saw the key at its end": lambda x: x._replace(end=(x.end + 1).clip(0, x.length)),
            "the causal mask applied too": lambda x: x._replace(end=np.minimum(x.end, x.as_causal().end)),
        }.items():
            yield from guess("key range misread", detail, change)


def _misread_bias(dump: Dump, rules: Rules) -> Iterator[Guess]:
    if (bias := dump.rel_bias) is None:
        return
    yield Guess("bias left out", "rel_bias was not added to the scores", dump.but(rel_bias=None), rules)
    for detail, used in {
        "rel_bias was read from its far end; column 0 is for the query's own position": bias[..., ::-1],
        "rel_bias was added before the scale, not after it": bias * rules.scale,
        "rel_bias was added to scores in base 2; multiply it by log2(e) first": bias * _LN_2,
    }.items():
        yield Guess("bias misread", detail, dump.but(rel_bias=used), rules)


def _masks(dump: Dump, rules: Rules, stage: str) -> Iterator[Guess]:
    if any(each.mask.has_range for each in dump.requests):
        detail = "each rank took the range for its own local indices; it holds global positions"
        yield _changing(dump, rules, "key range in local indices")(detail, local_range=True)
    if dump.rel_bias is not None or dump.slopes is not None:
        detail = "each rank counted only its own keys back from the query; count in global positions"
        yield _changing(dump, rules, "bias by local distances")(detail, local_distances=True)
    causal = _changing(_remasked(dump, Mask.as_causal), rules, "causal mask from local lengths")
    detail = "each rank took the queries for its own last tokens; mask by global position"
    yield causal(detail, local_causal=True)
    if rules.window < INT32_MAX:
        per_shard = "each rank kept a whole window of its own keys; count it in global positions"
        for start in ("seen", "held"):
            yield _changing(dump, rules, "window per shard")(per_shard, local_window=start)
        yield causal(f"{detail}, the window too", local_causal=True, local_window="seen")
    if stage != "out":
        detail = f"the partials {'include' if rules.new_apart else 'leave out'} this step's new tokens"
        guess = _changing(dump, rules, "new tokens not as stated")
        yield guess(f"{detail}; see partials_exclude_new", new_apart=not rules.new_apart)


def _interleaves(dump: Dump, rules: Rules, stage: str) -> Iterator[Guess]:
    guess = _changing(dump, rules, "wrong interleave")
    among = "" if dump.ranks else f", if there are {rules.ranks} ranks"
    one_block_each = -(-len(dump.requests[0].k) // rules.ranks)
    others = [n for n in dict.fromkeys((*INTERLEAVES, one_block_each)) if n != rules.dealt]
    for other in others if stage != "out" or dump.redeal else ():
        dealt = guess(f"the tokens were dealt with an interleave of {other}", dealt=other, believed=other)
        try:
            yield dealt._replace(dump=dump.but(requests=dump.redeal(other))) if dump.redeal else dealt
        except ValueError:  # the page tables are too short for it
            continue
    for other in others:
        yield guess(
            f"lengths and masks follow an interleave of {other}, unlike the cache{among}", believed=other
        )
        if not dump.redeal:
            yield guess(
                f"the cache has an interleave of {other}, unlike lengths and masks{among}", dealt=other
            )


def _transposed(count: int, ways: int) -> Array:
    return np.arange(count).reshape(ways, -1).T.reshape(-1)


def _reordered_queries(dump: Dump, rules: Rules) -> Iterator[Guess]:
    heads = dump.q.shape[1]
    if heads % rules.ranks:
        return
    orders = [("interleaved", _transposed(heads, ways)) for ways in {rules.ranks, heads // rules.ranks}]
    for how, order in *orders, ("in reverse", np.arange(heads).reshape(rules.ranks, -1)[::-1].reshape(-1)):
        detail = f"the queries were gathered with the ranks' heads {how}"
        yield Guess("wrong head order", detail, dump.but(q=dump.q[:, order]), rules)


def _reordered_results(dump: Dump, rules: Rules, right: States, stage: str) -> Iterator[Guess]:
    (tokens, heads, _), kv_heads = dump.out.shape, dump.requests[0].k.shape[1]

    def taking(order: Array, *names: str) -> Dump:
        axes = {"q": 1, "out": 1, "lse": 1, "partials": 2, "lses": 2, "sinks": 0, "slopes": 0, "rel_bias": 1}
        present = [name for name in names or axes if getattr(dump, name) is not None]
        return dump.but(**{name: getattr(dump, name).take(order, axes[name]) for name in present})

    if stage in ("merge", "out"):
        got, expected, names = dump.out[None], model.merge(right, dump, rules)[0][None], ("out", "lse")
        swapped = dump.out.reshape(heads, tokens, -1).swapaxes(0, 1)
        yield Guess("wrong head order", "out lies head after head", dump.but(out=swapped), rules)
    elif dump.partials is not None:
        got, expected, names = dump.partials, right.outs[:-1], ("partials", "lses")
        got = np.where(model.is_empty(right.lses[:-1])[..., None], 0, got)
    else:
        got, expected, names = dump.lses[..., None], right.lses[:-1, ..., None], ("partials", "lses")
    a, b = (np.moveaxis(np.where(np.isfinite(x), x, 0), 2, 0).reshape(heads, -1) for x in (expected, got))
    nearest = ((b * b).sum(axis=1) - 2 * a @ b.T).argmin(axis=1)  # the place of each head
    if len(set(nearest)) == heads and (nearest != np.arange(heads)).any():
        head = int((nearest != np.arange(heads)).argmax())
        detail = f"the heads are right but out of order: head {head} is in place {nearest[head]}"
        yield Guess("wrong head order", detail, taking(nearest, *names), rules)
    if stage != "merge" and 1 < kv_heads < heads:
        detail = f"query head h read KV head h % {kv_heads}, not h // {heads // kv_heads}"
        yield Guess("wrong head order", detail, taking(_transposed(heads, heads // kv_heads)), rules)
