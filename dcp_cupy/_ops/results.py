"""The arrays that results go into: the caller's `out`, checked, or new ones."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from dcp_cupy._arrays import FLOAT32, Array, DType, Shape, check_array, check_writable
from dcp_cupy._errors import memory_for
from dcp_cupy._ops.interface import Ops


def allocated(ops: Ops, what: str, shape: Shape, dtype: DType) -> Array:
    try:
        return ops.xp.empty(shape, dtype)
    except MemoryError:
        with memory_for(what, math.prod(shape) * dtype.itemsize):  # only now, since it costs time
            raise


def result(ops: Ops, name: str, out: Array, shape: Shape, dtype: DType, inputs: Mapping[str, Array]) -> Array:
    if out is None:
        return allocated(ops, name.replace("out", "the result", 1), shape, dtype)
    check_array(ops.xp, name, out, shape, dtype)
    check_writable(name, out)
    for other, array in inputs.items():
        if ops.overlap(out, array):
            raise ValueError(f"{name} must not overlap {other}")
    return out


def pair(out: Any, what: str) -> Sequence[Array]:
    if out is not None and (not isinstance(out, tuple | list) or len(out) != 2):
        raise TypeError(f"out must be a pair {what}, got {type(out).__name__}")
    if out and (out[0] is None or out[1] is None):
        raise TypeError(f"out must be a pair {what}, got None for one of them")
    return out or (None, None)


def state_result(
    ops: Ops, out: Any, shape: Shape, dtype: DType, with_lse: bool, inputs: Mapping[str, Array]
) -> tuple[Array, Array]:
    """The output and, if it is wanted, the LSE."""
    if not with_lse:
        return result(ops, "out", out, shape, dtype, inputs), None
    out = pair(out, "(o, lse) when the LSE is returned")
    o = result(ops, "out[0]", out[0], shape, dtype, inputs)
    return o, result(ops, "out[1]", out[1], shape[:-1], FLOAT32, {**inputs, "out[0]": o})
