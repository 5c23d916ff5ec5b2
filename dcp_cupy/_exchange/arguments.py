"""Small arguments that callers give in many forms. They are converted in every call, before it is checked."""

from typing import Any

import numpy as np

from dcp_cupy import _arrays
from dcp_cupy._arrays import DATA_TYPES, FLOAT32, INT32, INT32_MAX, Array, DType, check_array, is_on_gpu
from dcp_cupy._groups.context import Context
from dcp_cupy._groups.graph import recording


def device_floats(ctx: Context, name: str, values: Any) -> Array:
    """As float32 on the device."""
    if isinstance(values, list | tuple | np.ndarray) and not isinstance(values, ctx.xp.ndarray):
        _refuse_upload(ctx, name, values)
        return ctx.xp.asarray(np.asarray(values, FLOAT32))
    if isinstance(values, ctx.xp.ndarray) and values.dtype == FLOAT32:
        return values
    check_array(ctx.xp, name, values, None, (*DATA_TYPES, np.dtype(np.float64)))
    _check_convertible(ctx, name, values, FLOAT32)
    return values.astype(FLOAT32)


def device_integers(ctx: Context, name: str, values: Any, ndim: int) -> Array:
    """As int32 on the device. What does not fit is clipped, and so stays out of any range."""
    if isinstance(values, ctx.xp.ndarray) and values.dtype == INT32:
        return values
    if not is_on_gpu(values):
        _refuse_upload(ctx, name, values)
        values = ctx.xp.asarray(_arrays.host_integers(name, values, ndim))
    check_array(ctx.xp, name, values, None)
    if values.dtype == INT32:
        return values
    if values.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {values.dtype}")
    _check_convertible(ctx, name, values, INT32)
    limits = np.iinfo(values.dtype)
    return values.clip(max(limits.min, -INT32_MAX), min(limits.max, INT32_MAX)).astype(INT32)


def row_lengths(ctx: Context, lengths: Any, most: int = INT32_MAX) -> Array:
    """`local_lens` as int32 on the device. Only those from the host can be checked here."""
    if not is_on_gpu(lengths):
        _refuse_upload(ctx, "local_lens", lengths)
        lengths = _arrays.host_lengths("local_lens", lengths).astype(INT32)
        if (lengths > most).any():
            raise ValueError(f"local_lens[{lengths.argmax()}] must be at most {most}, got {lengths.max()}")
    return device_integers(ctx, "local_lens", lengths, 1)


def _refuse_upload(ctx: Context, name: str, values: Any) -> None:
    if not isinstance(values, ctx.xp.ndarray):
        ctx.refuse_capture(f"a call with {name} that are not on the device")


def _check_convertible(ctx: Context, name: str, array: Array, dtype: DType) -> None:
    if ctx.ops.capturing() and recording.get() is None:  # nothing would keep the copy alive
        raise TypeError(f"{name} must be {dtype} in a capture by hand, got {array.dtype}")
