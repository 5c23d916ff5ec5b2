"""`from_pointer`: arrays over a host's raw addresses."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from dcp_cupy._arrays import BYTE, Array, integer, one_of
from dcp_cupy._interop import keepalive
from dcp_cupy._ops import for_device
from dcp_cupy._ops.devices import usable_device

_MOST = 2**63 - 1
_HELD_AS_BYTES = "float8_e4m3fn", "float8_e8m0fnu"


def as_address(name: str, value: Any) -> int:
    return integer(name, (value.value or 0) if isinstance(value, ctypes.c_void_p) else value, 0, _MOST)


def _is_on_gpu(address: int) -> bool:
    runtime = for_device("cuda").xp.cuda.runtime
    found = runtime.pointerGetAttributes(address)
    if found.type == runtime.memoryTypeDevice and found.device != runtime.getDevice():
        raise ValueError(f"ptr lies on GPU {found.device}, but GPU {runtime.getDevice()} is current")
    return found.type in (runtime.memoryTypeDevice, runtime.memoryTypeManaged)


def from_pointer(
    ptr: Any,
    shape: Sequence[int] | int,
    dtype: Any,
    *,
    strides: Sequence[int] | None = None,
    owner: Any = None,
    device: str = "auto",
) -> Array:
    """An array over memory that the host allocated, with no copy and no wait.

    Args:
        ptr: the first element's address, as an int or a `ctypes.c_void_p`.
        strides: in bytes; by default those of a dense array in C order.
        owner: kept alive for as long as the array, and then until the current stream is done with it.
        device: "cuda" gives a CuPy array and "cpu" a NumPy one. "auto" asks the driver where `ptr` lies.
    """
    address, dtype = as_address("ptr", ptr), np.dtype(dtype)
    if dtype.hasobject or not dtype.itemsize:
        raise TypeError(f"dtype must be a type of plain data, got {dtype}")
    shape = tuple(integer("a size in shape", n, 0, _MOST) for n in ([shape] if np.isscalar(shape) else shape))  # type: ignore[union-attr]
    steps = None if strides is None else tuple(integer("a stride", step, -_MOST, _MOST) for step in strides)
    if steps is not None and len(steps) != len(shape):
        raise ValueError(f"strides must have an entry for each of {len(shape)} axes, got {len(steps)}")
    if any(value % dtype.itemsize for value in (address, *(steps or ()))):
        raise ValueError(
            f"ptr and strides, which count bytes, must be multiples of {dtype.itemsize} for {dtype}, "
            f"got {address:#x} and {steps}"
        )
    if not address and all(shape):
        raise ValueError(f"ptr must not be null for an array of shape {list(shape)}")
    chosen = usable_device(one_of("device", device, ("auto", "cuda", "cpu")))
    if chosen == "cuda" and address and not _is_on_gpu(address):
        if device == "cuda":
            raise ValueError(f"ptr must point to memory of the GPU, got {address:#x}")
        chosen = "cpu"
    ops, dtype = for_device(chosen), BYTE if dtype.name in _HELD_AS_BYTES else dtype
    return ops.view(address, shape, dtype, steps, keepalive.owner_for(chosen, owner))
