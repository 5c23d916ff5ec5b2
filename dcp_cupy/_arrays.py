"""Element types, and the checks that arguments pass before anything is written."""

import math
import numbers
import sys
import types
from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = Any  # a NumPy or a CuPy array or, while launches are built, a Ref
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

FLOAT32 = np.dtype(np.float32)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
INT32 = np.dtype(np.int32)
UINT64 = np.dtype(np.uint64)
BYTE = np.dtype(np.uint8)
DATA_TYPES = (BFLOAT16, FLOAT16, FLOAT32)
SUM_TYPES = (*DATA_TYPES, *map(np.dtype, ("float64", "int8", "uint8", "int32", "uint32", "int64", "uint64")))
INT32_MAX = 2**31 - 1
FLOAT32_MAX = float(np.finfo(FLOAT32).max)


def ceil_div(a: Any, b: Any) -> Any:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return a + -a % multiple


def largest(values: Array) -> int:
    """0 for none. Several times quicker than `max` on a short vector."""
    return values.item(values.argmax()) if len(values) else 0


def reach(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """Where an array's bytes start and end, from its address."""
    low, high = 0, itemsize
    for size, stride in zip(shape, strides, strict=True):
        if (step := (size - 1) * stride) < 0:
            low += step
        else:
            high += step
    return low, high


def host_view(address: int, shape: Shape, itemsize: int, strides: Shape | None, owner: Any = None) -> Array:
    """A NumPy array of untyped elements at any address."""
    interface = {"version": 3, "data": (address, False), "shape": shape, "strides": strides}
    interface["typestr"] = f"|V{itemsize}"
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner))


def address_of(array: Array) -> int:
    return array.ctypes.data if type(array) is np.ndarray else array.data.ptr


def is_ref(value: Any) -> bool:
    return hasattr(type(value), "overlaps_itself")


def type_name(value: Any) -> str:
    """For messages, in which a Ref is the caller's array."""
    return "ndarray" if is_ref(value) else type(value).__name__


def are_arrays(count: int, value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == count and all(each is not None for each in value)


def is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__cuda_array_interface__")


def data_type(name: str, value: Any) -> DType:
    """The attention element type that a string or a NumPy type names."""
    try:
        dtype = np.dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or dtype not in DATA_TYPES:
        raise TypeError(f"{name} must be bfloat16, float16 or float32, got {value!r}")
    return dtype


def integer(name: str, value: Any, least: int = 1, most: int = INT32_MAX) -> int:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, got {value}")
    return int(value)


def real(name: str, value: Any, *, positive: bool = False, most: float = sys.float_info.max) -> float:
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    size: Any = abs(value)  # which, for an int, may be too large for a float
    if not size < math.inf or (positive and value <= 0):
        raise ValueError(f"{name} must be finite{' and above 0' * positive}, got {value}")
    if size > most:
        raise ValueError(f"{name} must be at most {most:g} in size, got {value}")
    return float(value)


def one_of(name: str, value: Any, choices: Sequence[str | None]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def host_integers(name: str, values: Any, ndim: int) -> Array:
    """A NumPy array of some integer type, from a list, a tuple or an array. It may be the caller's own."""
    if is_on_gpu(values):
        raise TypeError(f"{name} must be on the host, got a device array")
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, got rows of different lengths") from error
    if array.size == 0:
        array = np.zeros(array.shape + (0,) * (ndim - array.ndim), np.int64)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    if array.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} {'axes' if ndim > 1 else 'axis'}, got shape {array.shape}")
    return array


def host_lengths(name: str, values: Any) -> Array:
    """A new int64 vector of lengths, each of which fits an int32."""
    array = host_integers(name, values, 1)
    lengths = array.astype(np.int64)
    if largest(lengths.view(UINT64)) > INT32_MAX:  # one pass finds both the negative and the huge
        at = int(np.argmax((array < 0) | (array > INT32_MAX)))
        raise ValueError(f"{name}[{at}] must be from 0 to {INT32_MAX}, got {array[at]}")
    return lengths


def check_array(
    xp: Any, name: str, array: Any, shape: tuple[int | str, ...] | None, dtype: Any = None
) -> None:
    """Checks an array or a Ref. A string in `shape` stands for any size; `dtype` may be a tuple."""
    if not (by_ref := is_ref(array)) and not isinstance(array, xp.ndarray):
        got = f"{type(array).__module__}.{type(array).__name__}".removeprefix("builtins.")
        raise TypeError(f"{name} must be a {xp.__name__} array, got {got}")
    if xp is not np and array.size:
        gpu, current = array.gpu if by_ref else array.data.device_id, xp.cuda.runtime.getDevice()
        if gpu != current:
            raise ValueError(f"{name} must be on GPU {current}, got one on GPU {gpu}")
    if shape is not None and array.shape != shape and not _fits(array.shape, shape):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(array.shape)}")
    if dtype is not None and array.dtype not in (allowed := dtype if type(dtype) is tuple else (dtype,)):
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, got {array.dtype}")


def _fits(shape: Shape, wanted: tuple[int | str, ...]) -> bool:
    for size, n in zip(shape, wanted, strict=False):
        if size != n and type(n) is not str:
            return False
    return len(shape) == len(wanted)


def check_writable(name: str, ref: Any) -> None:
    if not ref.flags.writeable:
        raise ValueError(f"{name} must be writable, got a read-only array")
    if ref.size and any(n > 1 and not stride for n, stride in zip(ref.shape, ref.strides, strict=True)):
        raise ValueError(f"{name} must be writable, got a broadcast view")


def check_no_self_overlap(name: str, ref: Any) -> None:
    if ref.overlaps_itself():
        raise ValueError(f"{name} must not overlap itself, got strides {ref.strides} for {list(ref.shape)}")
