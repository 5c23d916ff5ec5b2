"""Small arguments that callers give in many forms, and what a capture allows of them."""

from typing import Any

import numpy as np

from dcp_cupy._arrays import DATA_TYPES, FLOAT32, INT32, Array, DType, check_array, host_lengths
from dcp_cupy._groups.graph import recording
from dcp_cupy._groups.group import Group


def refuse_capture(group: Group, what: str) -> None:
    if group._ops.capturing():
        raise ValueError(f"{what} cannot be captured: it takes values from the host")


def sink_logits(group: Group, sinks: Any, heads: int) -> Array:
    """float32 [heads] on the device."""
    if isinstance(sinks, list | tuple | np.ndarray) and not isinstance(sinks, group.xp.ndarray):
        refuse_capture(group, "a call with sinks that are not on the device")
        sinks = group.xp.asarray(np.asarray(sinks, FLOAT32))
    check_array(group.xp, "sinks", sinks, (heads,), (*DATA_TYPES, np.dtype(np.float64)))
    return _converted(group, "sinks", sinks, FLOAT32)


def row_lengths(group: Group, lengths: Any, tokens: int) -> Array:
    """int32 [tokens] on the device."""
    if not hasattr(lengths, "__cuda_array_interface__"):
        refuse_capture(group, "a call with local_lens that are not on the device")
        lengths = group.xp.asarray(host_lengths("local_lens", lengths).astype(INT32))
    check_array(group.xp, "local_lens", lengths, (tokens,))
    if lengths.dtype.kind not in "iu":
        raise TypeError(f"local_lens must hold integers, got {lengths.dtype}")
    return _converted(group, "local_lens", lengths, INT32)


def _converted(group: Group, name: str, array: Array, dtype: DType) -> Array:
    if array.dtype == dtype:
        return array
    if group._ops.capturing() and recording.get() is None:  # nothing would keep the copy alive
        raise TypeError(f"{name} must be {dtype} in a capture by hand, got {array.dtype}")
    return array.astype(dtype)
