"""`from_pointer` and `use_stream`: a host's raw addresses and streams."""

import contextlib
import ctypes
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dcp_cupy._arrays import BYTE, Array, integer, one_of
from dcp_cupy._ops import for_device
from dcp_cupy._ops.devices import choose_device, why_no_gpu

_MOST = 2**63 - 1
_HELD_AS_BYTES = "float8_e4m3fn", "float8_e8m0fnu"
_LEGACY_STREAMS, _PER_THREAD_STREAM = (0, 1), 2
_usable_device = functools.cache(functools.partial(choose_device, needs_nccl=False))


def _address(name: str, value: Any) -> int:
    return integer(name, (value.value or 0) if isinstance(value, ctypes.c_void_p) else value, 0, _MOST)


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
    address, dtype = _address("ptr", ptr), np.dtype(dtype)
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
    chosen = _usable_device(one_of("device", device, ("auto", "cuda", "cpu")))
    if chosen == "cuda" and address and not for_device("cuda").holds(address):
        if device == "cuda":
            raise ValueError(f"ptr must point to memory of the GPU, got {address:#x}")
        chosen = "cpu"
    ops, dtype = for_device(chosen), BYTE if dtype.name in _HELD_AS_BYTES else dtype
    return ops.view(address, shape, dtype, steps, None if owner is None else ops.lease(owner))


@contextlib.contextmanager
def use_stream(handle: Any) -> Iterator[None]:
    """Makes the host's stream current on this thread, so that our work is ordered with the host's.

    `handle` is a `cudaStream_t`, as an int or a `ctypes.c_void_p`, or has `__cuda_stream__`. Without a GPU
    only the default stream, 0, exists.
    """
    address = _address(
        "handle", handle.__cuda_stream__()[1] if hasattr(handle, "__cuda_stream__") else handle
    )
    if not address and why_no_gpu():
        yield
        return
    streams = for_device(_usable_device("cuda")).xp.cuda.Stream
    from dcp_cupy._ops.cuda import leases

    if address in _LEGACY_STREAMS:
        stream = streams.null
    elif address == _PER_THREAD_STREAM:
        stream = streams.ptds
    else:
        stream = streams.from_external(types.SimpleNamespace(__cuda_stream__=lambda: (0, address)))
    with stream:
        try:
            yield
        finally:  # the handle may be gone by the time a group closes or a cache is dropped
            leases.end_finished()
            leases.mark()
