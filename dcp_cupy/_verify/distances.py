"""How far a stage's results are from the expected, by token and head, in units of the tolerance."""

from typing import NamedTuple

import numpy as np

from dcp_cupy._arrays import Array
from dcp_cupy._verify.dump import Dump
from dcp_cupy._verify.model import States, is_empty

# Other kernels round their softmax weights, and sum in other orders, so float32 gets more room than our own.
_LIMITS = {"bfloat16": (1e-2, 3e-3), "float16": (2e-3, 1e-3), "float32": (1e-4, 3e-4)}
ROW_SLACK = 3  # one row's error varies more than the mean of all
_SMALL_ROW = 0.25  # of a typical row; smaller ones have cancelled, and are measured against this


class Limits(NamedTuple):
    out: float  # relative
    lse: float  # absolute

    @classmethod
    def of(cls, dump: Dump, tolerance: float | None) -> "Limits":
        out, lse = _LIMITS[dump.dtype.name]
        return cls(out, lse) if tolerance is None else cls(tolerance, lse * max(1, tolerance / out))


def rms(errors: Array) -> float:
    return float(np.sqrt(np.square(errors).mean()))


def passes(errors: Array) -> bool:
    return rms(errors) <= 1 and float(errors.max()) <= ROW_SLACK


def of_output(got: Array, expected: Array, limits: Limits) -> Array:
    """[..., T, H, Dv] -> [..., T, H]."""
    sizes, misses = np.linalg.norm(expected, axis=-1), np.linalg.norm(got - expected, axis=-1)
    typical = np.sqrt(np.square(sizes).mean(axis=(-2, -1), keepdims=True))
    errors = misses / np.maximum(sizes, np.maximum(_SMALL_ROW * typical, 1e-30)) / limits.out
    return np.where(np.isnan(errors), np.inf, errors)


def of_lse(got: Array, expected: Array, limits: Limits) -> Array:
    errors = np.abs(got - expected) / (limits.lse + 1e-6 * np.abs(expected))
    return np.where(
        is_empty(expected), np.where(is_empty(got), 0, np.inf), np.where(is_empty(got), np.inf, errors)
    )


def of_partial(dump: Dump, states: States, ranks: int | list[int], limits: Limits) -> Array:
    """An empty shard's output may hold anything."""
    expected = states.outs[ranks]
    got = np.where(is_empty(states.lses[ranks])[..., None], expected, dump.partials[ranks])
    return of_output(got, expected, limits)


def of_shards(dump: Dump, states: States, ranks: list[int], limits: Limits) -> Array:
    """The worst of these ranks' outputs and LSEs, of those that the dump has."""
    found = [] if dump.partials is None else [of_partial(dump, states, ranks, limits)]
    found += [] if dump.lses is None else [of_lse(dump.lses[ranks], states.lses[ranks], limits)]
    return np.max(found, axis=(0, 1))


def of_result(dump: Dump, out: Array, lse: Array, limits: Limits) -> Array:
    errors = of_output(dump.out, out, limits)
    return errors if dump.lse is None else np.maximum(errors, of_lse(dump.lse, lse, limits))
