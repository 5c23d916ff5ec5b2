"""Finds the guess that explains a wrong stage: each is tried on a few rows, and the best on all."""

from collections.abc import Iterable

import numpy as np

from dcp_cupy._arrays import Array
from dcp_cupy._verify import distances
from dcp_cupy._verify.causes import Guess
from dcp_cupy._verify.dump import Dump
from dcp_cupy._verify.fits import Fitter
from dcp_cupy._verify.model import Rules
from dcp_cupy._verify.target import Target, cost, sample_of, squares

_FINALISTS = 6
_AS_GOOD = 1.3  # costs within this factor differ by rounding alone
_SPARED_PERCENT = 3  # of the wrong rows: the engine's LSEs may round the other way


def explain(
    target: Target, dump: Dump, rules: Rules, before: Array, guesses: Iterable[Guess]
) -> Guess | None:
    """`before` are the errors under the stated rules."""

    def cut(whole: Dump) -> Dump:
        return whole if target.stage == "merge" else sample_of(whole, before)

    sample = cut(dump)
    to_beat = cost(target.errors(sample, rules)) / 2

    def best(*groups: Iterable[Guess]) -> Guess | None:
        tried = []
        for guess in (guess for group in groups for guess in group):
            found = cost(target.errors(sample if guess.dump is dump else cut(guess.dump), guess.rules))
            tried += [(found, guess)] * (found < to_beat)
        good = _AS_GOOD * min((found for found, _ in tried), default=0)
        finalists = sorted(tried, key=lambda each: max(each[0], good))[:_FINALISTS]
        return next((guess for _, guess in finalists if _explains(guess, target, before)), None)

    if target.stage == "merge":
        return best(guesses)
    fitter = Fitter(target, dump, sample, rules)
    return best(guesses, fitter.each_alone()) or best(fitter.window_and_softcap())


def _explains(guess: Guess, target: Target, before: Array) -> bool:
    if target.ranks and not guess.may_be_one_ranks:
        target = target._replace(ranks=range(guess.rules.ranks))
    wrong, after = before[before > 1], np.sort(target.errors(guess.dump, guess.rules), axis=None)
    if not guess.options:  # a suggested flag must mend every row
        after = after[: after.size - wrong.size * _SPARED_PERCENT // 100]
    return distances.passes(after) and squares(after[after > 1]) <= squares(wrong) / 10
