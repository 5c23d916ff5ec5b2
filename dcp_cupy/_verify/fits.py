"""Guesses that have a number to find: the scale, the window and the softcap that fit the results best."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dcp_cupy._arrays import INT32_MAX, Array
from dcp_cupy._verify import distances, model
from dcp_cupy._verify.causes import Guess
from dcp_cupy._verify.dump import Dump
from dcp_cupy._verify.model import Rules
from dcp_cupy._verify.target import Target, sample_of, squares

_SCALE_FACTORS = np.arange(-7, 7.5, 0.5).tolist()  # as powers of two
_SOFTCAPS = np.arange(-2.0, 11).tolist()  # the same
_ROUGH_SOFTCAPS = 2, 8, 32  # one of which is near enough to show the window
_WINDOW_SAMPLES, _WINDOW_COLUMNS = 3, 16
_LARGEST_EXPONENT = 600  # whose exponential still leaves room for sums in float64


class Fitter(NamedTuple):
    target: Target
    dump: Dump
    sample: Dump
    stated: Rules

    def each_alone(self) -> Iterator[Guess]:
        rules = self.stated
        scale = rules.scale * self._factor(lambda x: rules.but(scale=rules.scale * x), _SCALE_FACTORS)
        detail = f"the scale was {scale:.4g}, not {rules.scale:.4g}"
        yield Guess("wrong scale", detail, self.dump, rules.but(scale=scale))
        yield from self._suggestion(self._with_window(rules))
        yield from self._suggestion(self._with_softcap(rules))

    def window_and_softcap(self) -> Iterator[Guess]:
        """Some models have both. Each fit is rough until the other is right, so they take turns."""
        starts = [self.stated.but(softcap=x) for x in _ROUGH_SOFTCAPS]
        rules = self._with_window(min(starts, key=lambda x: self._misses_by_window(self.sample, x).min()))
        for _ in range(2):
            rules, before = self._with_window(self._with_softcap(rules)), rules
            if rules.window == before.window:
                break
        yield from self._suggestion(rules)

    def _suggestion(self, rules: Rules) -> Iterator[Guess]:
        """It says "if", since the engine may have a window or a softcap that its layer should not."""
        values = {"window": None if rules.window == INT32_MAX else rules.window, "softcap": rules.softcap}
        options = {
            name: x for name, x in values.items() if getattr(rules, name) != getattr(self.stated, name)
        }
        if options:
            found = " and ".join(
                f"a {name} of {x:.10g}" if x else f"no {name}" for name, x in options.items()
            )
            flags = [f"give --{name} {x:.10g}" if x else f"leave out --{name}" for name, x in options.items()]
            detail = f"the results fit {found}; if that is meant, {' and '.join(flags)}"
            yield Guess(f"{' and '.join(options)} not as stated", detail, self.dump, rules, options=options)

    @property
    def _longest(self) -> int:
        return max(len(request.k) for request in self.dump.requests)

    def _miss(self, rules: Rules) -> float:
        """The final result does not depend on the ranks, and is quicker to make with one."""
        return squares(self.target.errors(self.sample, rules if self.target.ranks else rules.but(ranks=1)))

    def _factor(self, rules_with: Callable[[float], Rules], exponents: list[float]) -> float:
        """A search over a number's logarithm, on a grid and then by halving."""

        def tried(exponent: float) -> tuple[float, float]:
            return self._miss(rules_with(math.exp2(exponent))), exponent

        best, step = min(map(tried, exponents)), (exponents[1] - exponents[0]) / 2
        while step > self.target.limits.out / 256:
            best, step = min(best, tried(best[1] - step), tried(best[1] + step)), step / 2
        return math.exp2(best[1])

    def _with_softcap(self, rules: Rules) -> Rules:
        """Of those that fit alike: the one that is given, none, or the one with the fewest digits."""
        best = self._factor(lambda x: rules.but(softcap=x), _SOFTCAPS)
        rounded = [float(f"{best:.{digits}g}") for digits in range(1, 7)]
        candidates = [rules.but(softcap=x) for x in (self.stated.softcap, None, *rounded)]
        return candidates[_as_good(np.array([self._miss(each) for each in candidates]))[0]]

    def _with_window(self, rules: Rules) -> Rules:
        """A few rows may not feel the keys at the window's edge, so rows that stay wrong join the sample."""
        longest, sample = self._longest, self.sample
        misses = np.zeros(longest)
        for _ in range(_WINDOW_SAMPLES):
            misses += self._misses_by_window(sample, rules)
            windows = _as_good(misses) + 1
            if min(self.stated.window, longest) in windows:
                return rules.but(window=self.stated.window)
            roundness = np.maximum(
                np.gcd(windows, 2**30), 10 ** sum(windows % 10**i == 0 for i in range(1, 9))
            )
            fitted = rules.but(window=INT32_MAX if longest in windows else int(windows[roundness.argmax()]))
            if not distances.passes(self.target.errors(sample, fitted)):
                break
            if distances.passes(errors := self.target.errors(self.dump, fitted)):
                break
            sample = sample_of(self.dump, errors)
        return fitted

    def _misses_by_window(self, sample: Dump, rules: Rules) -> Array:
        """The output's squared error with each window from 1 on, by sums that run back from the query."""
        [request], misses = sample.requests, np.zeros(self._longest)
        mask, windows = request.mask, np.arange(self._longest) + 1
        keys, unbounded = request.k[:, 0], rules.but(window=INT32_MAX)
        scores = model.scores_of(sample, unbounded, request.rows, slice(None), keys, mask, request.queries)
        behind = mask.behind(request.queries)
        for row, head in np.ndindex(scores.shape[:2]):
            query, got = request.queries[row], sample.out[row, head, :_WINDOW_COLUMNS]
            backwards = np.arange(mask.first[query], mask.end[query])[::-1]
            backwards = backwards[np.isfinite(scores[row, head, backwards])]
            own = scores[row, head, backwards]
            # Slots behind the window may hold anything, so weights are relative to the nearest key's.
            nearest = own[0] if len(own) else 0
            weights = np.exp(np.minimum(own - nearest, _LARGEST_EXPONENT))
            sink = 0 if sample.sinks is None else np.exp(sample.sinks[head] - nearest)
            outs = np.zeros((len(own) + 1, len(got)))  # by the number of keys in the window
            np.cumsum(weights[:, None] * request.v[backwards, 0, :_WINDOW_COLUMNS], axis=0, out=outs[1:])
            outs[1:] /= np.maximum(weights.cumsum() + sink, 1e-300)[:, None]
            found = np.square(outs - got).sum(axis=1) / max(got @ got, 1e-60) / self.target.limits.out**2
            misses += np.nan_to_num(found, nan=np.inf)[behind[row, backwards].searchsorted(windows)]
        return misses


def _as_good(misses: Array) -> Array:
    """The places of the least, and of those that differ from it by rounding alone."""
    return np.flatnonzero(misses <= 1.1 * misses.min() + 0.01)
