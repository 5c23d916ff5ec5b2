"""The running softmax that CPU attention and every CPU merge share."""

import numpy as np

from dcp_cupy._arrays import Array, Shape
from dcp_cupy._ops.operands import LOG2_E


class Softmax:
    """One softmax for each element of `shape`. Use it under `np.errstate(all="ignore")`.

    A score of -inf has weight 0. A NaN score makes the sum NaN, and so the output and the LSE.
    """

    def __init__(self, shape: Shape, log2_base: float = LOG2_E) -> None:
        self._ln_base = np.float32(log2_base / LOG2_E)
        # Finite, so that -inf minus it is not NaN.
        self._peak = np.full((*shape, 1), np.finfo(np.float32).min, np.float32)
        self._sum = np.zeros((*shape, 1), np.float32)

    def add(self, scores: Array, counts: Array = None) -> Array:
        """Turns `scores` [*shape, n] into weights, in place. Returns what earlier weights shrink by.

        With `counts`, each score stands for that many equal ones.
        """
        peak = np.maximum(self._peak, scores.max(axis=-1, keepdims=True))
        factor = np.exp((self._peak - peak) * self._ln_base)
        scores -= peak
        if self._ln_base != 1:
            scores *= self._ln_base
        np.exp(scores, out=scores)
        if counts is not None:
            scores *= counts
        self._peak, self._sum = peak, self._sum * factor + scores.sum(axis=-1, keepdims=True)
        return factor

    def add_sinks(self, sinks: Array) -> Array:
        """Natural-log scores with no value, which leave an empty softmax empty. Returns as `add` does."""
        return self.add(np.where(self._sum == 0, -np.inf, sinks[..., None] / self._ln_base))

    def normalise(self, total: Array) -> Array:
        return np.where(self._sum == 0, np.float32(0), total / self._sum)

    def stats(self) -> Array:
        return np.concatenate([self._peak, self._sum], axis=-1)

    def lse(self) -> Array:
        return (self._peak + np.log(self._sum) / self._ln_base)[..., 0]
