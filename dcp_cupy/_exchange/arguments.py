"""Small arguments that callers give in many forms, and what a capture allows of them."""

from typing import Any

import numpy as np

from dcp_cupy._arrays import (
    DATA_TYPES,
    FLOAT32,
    INT32,
    INT32_MAX,
    Array,
    DType,
    Shape,
    check_array,
    host_integers,
    host_lengths,
    is_on_gpu,
)
from dcp_cupy._groups.graph import recording
from dcp_cupy._groups.group import Group
from dcp_cupy._ops.interface import Result
from dcp_cupy._ops.results import state_result


def refuse_capture(group: Group, what: str) -> None:
    if group._ops.capturing():
        raise ValueError(f"{what} cannot be captured: it takes values from the host")


def device_floats(group: Group, name: str, values: Any, shape: Shape) -> Array:
    """As float32 on the device."""
    if isinstance(values, list | tuple | np.ndarray) and not isinstance(values, group.xp.ndarray):
        refuse_capture(group, f"a call with {name} that are not on the device")
        values = group.xp.asarray(np.asarray(values, FLOAT32))
    check_array(group.xp, name, values, shape, (*DATA_TYPES, np.dtype(np.float64)))
    if values.dtype == FLOAT32:
        return values
    _check_convertible(group, name, values, FLOAT32)
    return values.astype(FLOAT32)


def device_integers(group: Group, name: str, values: Any, shape: tuple[int | str, ...]) -> Array:
    """As int32 on the device. What does not fit is clipped, and so stays out of any range."""
    if not is_on_gpu(values):
        refuse_capture(group, f"a call with {name} that are not on the device")
        values = group.xp.asarray(host_integers(name, values, len(shape)))
    check_array(group.xp, name, values, shape)
    if values.dtype == INT32:
        return values
    if values.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {values.dtype}")
    _check_convertible(group, name, values, INT32)
    limits = np.iinfo(values.dtype)
    return values.clip(max(limits.min, -INT32_MAX), min(limits.max, INT32_MAX)).astype(INT32)


def row_lengths(group: Group, lengths: Any, tokens: int, most: int = INT32_MAX) -> Array:
    """int32 [tokens] on the device. Only those from the host can be checked here."""
    if not is_on_gpu(lengths):
        lengths = host_lengths("local_lens", lengths).astype(INT32)
        if (lengths > most).any():
            raise ValueError(f"local_lens[{lengths.argmax()}] must be at most {most}, got {lengths.max()}")
    return device_integers(group, "local_lens", lengths, (tokens,))


def _check_convertible(group: Group, name: str, array: Array, dtype: DType) -> None:
    if group._ops.capturing() and recording.get() is None:  # nothing would keep the copy alive
        raise TypeError(f"{name} must be {dtype} in a capture by hand, got {array.dtype}")


def merged_result(
    group: Group, shape: Shape, dtype: DType, sinks: Any, with_lse: bool, out: Any, inputs: dict[str, Array]
) -> Result:
    """Where a merge of `shape` goes, with its sinks."""
    if sinks is not None:
        inputs["sinks"] = sinks = device_floats(group, "sinks", sinks, shape[1:2])
    return Result(*state_result(group._ops, out, shape, dtype, with_lse, inputs), sinks)
