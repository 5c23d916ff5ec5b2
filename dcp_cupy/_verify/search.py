"""Finds the guess that explains a wrong stage: each is tried on a few rows, and the best on all."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dcp_cupy._arrays import Array
from dcp_cupy._verify import distances, model
from dcp_cupy._verify.causes import Guess
from dcp_cupy._verify.distances import Limits
from dcp_cupy._verify.dump import Dump
from dcp_cupy._verify.model import Rules, States

_TOKENS, _HEADS, _COLUMNS = 4, 4, 64  # of the sample
_FINALISTS = 6
_AS_GOOD = 1.3  # costs within this factor differ by rounding alone
_HUGE = 1e12  # in the place of an infinite error
_SPARED_PERCENT = 3  # of the wrong rows: the engine's LSEs may round the other way


class Target(NamedTuple):
    """The first wrong stage."""

    stage: str
    ranks: Sequence[int]  # whose shards are wrong, if any
    limits: Limits
    right: States

    def errors(self, dump: Dump, rules: Rules) -> Array:
        if self.stage == "merge":
            states = model.engines_states(dump, self.right)
        else:
            states = model.attend(dump, rules)
        if not self.ranks:
            return distances.of_result(dump, *model.merge(states, dump, rules), self.limits)
        sent = model.as_sent(states, dump, rules)
        return np.max([distances.of_shard(dump, sent, rank, self.limits) for rank in self.ranks], axis=0)


def explain(
    target: Target, dump: Dump, rules: Rules, before: Array, guesses: Iterable[Guess]
) -> Guess | None:
    """`before` are the errors under the stated rules."""
    wrong = before[before > 1]

    def cut(whole: Dump) -> Dump:
        return whole if target.stage == "merge" else _sample(whole, before)

    sample = cut(dump)
    to_beat, tried = _cost(target.errors(sample, rules)) / 2, []
    fitted = [] if target.stage == "merge" else [_fitted_scale(target, dump, sample, rules)]
    for group in (guesses, fitted):
        for guess in group:
            cost = _cost(target.errors(sample if guess.dump is dump else cut(guess.dump), guess.rules))
            tried += [(cost, guess)] * (cost < to_beat)
    good = _AS_GOOD * min((cost for cost, _ in tried), default=0)
    for _, guess in sorted(tried, key=lambda each: max(each[0], good))[:_FINALISTS]:
        judged = (
            target
            if guess.may_be_one_ranks or not target.ranks
            else target._replace(ranks=range(rules.ranks))
        )
        after = np.sort(judged.errors(guess.dump, guess.rules), axis=None)
        after = after[: after.size - wrong.size * _SPARED_PERCENT // 100]
        if distances.passes(after) and _squares(after[after > 1]) <= _squares(wrong) / 10:
            return guess
    return None


def _squares(found: Array) -> float:
    return float(np.square(np.minimum(found, _HUGE)).sum())


def _cost(found: Array) -> float:
    """It grows slowly, so that one stubborn row does not outweigh the rest."""
    return float(np.log1p(np.square(np.minimum(found, _HUGE))).mean()) + 1e-3


def _sample(dump: Dump, found: Array) -> Dump:
    """The worst rows of one request and KV head."""
    token, head = np.unravel_index(found.argmax(), found.shape)
    request = next(each for each in dump.requests if token in each.rows)
    group = dump.q.shape[1] // request.k.shape[1]
    siblings = head // group * group + np.arange(group)
    heads = siblings[np.argsort(-found[token, siblings])[:_HEADS]]
    chosen = np.argsort(-found[request.rows][:, heads].max(axis=1))[:_TOKENS]
    rows = request.rows[chosen]

    def taken(array: Array, *, wide: bool = False) -> Array:
        if array is None:
            return None
        return array[..., rows[:, None], heads, :_COLUMNS] if wide else array[..., rows[:, None], heads]

    # With the dot products as keys and unit vectors as queries, the scores cost little to make again.
    keys = model.dots(dump.q[rows[:, None], heads], request.k[:, head // group]).reshape(-1, len(request.k)).T
    values = request.v[:, head // group, None, :_COLUMNS].astype(np.float64)
    return Dump(
        np.eye(keys.shape[1]).reshape(len(rows), len(heads), -1),
        [
            request._replace(
                k=keys[:, None], v=values, rows=np.arange(len(rows)), positions=request.positions[chosen]
            )
        ],
        taken(dump.out, wide=True),
        taken(dump.lse),
        taken(dump.partials, wide=True),
        taken(dump.lses),
        None if dump.sinks is None else dump.sinks[heads],
        None if dump.slopes is None else dump.slopes[heads],
        None if dump.indices is None else dump.indices[rows],
        places=heads / dump.q.shape[1],
    )


def _fitted_scale(target: Target, dump: Dump, sample: Dump, rules: Rules) -> Guess:
    """A search over the factor's logarithm, on a grid and then by halving."""

    def cost(exponent: float) -> float:
        return _squares(target.errors(sample, rules.but(scale=rules.scale * 2**exponent)))

    cost_of_best, best = min((cost(exponent), exponent) for exponent in np.arange(-7, 7.5, 0.5).tolist())
    step = 0.25
    while step > target.limits.out / 256:
        cost_of_best, best = min((cost_of_best, best), *((cost(x), x) for x in (best - step, best + step)))
        step /= 2
    scale = rules.scale * math.exp2(best)
    return Guess(
        "wrong scale", f"the scale was {scale:.4g}, not {rules.scale:.4g}", dump, rules.but(scale=scale)
    )
