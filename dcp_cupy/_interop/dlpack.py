"""Reads DLPack capsules. NumPy's own reader refuses bfloat16, and CuPy's drops the read-only mark."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from dcp_cupy._arrays import BFLOAT16, BYTE, DType, Shape

MANAGED = 13
DEVICES = {1: "cpu", 2: "cuda", 3: "cpu", MANAGED: "cuda"}  # 3 is pinned memory
_KINDS = {0: "int", 1: "uint", 2: "float", 5: "complex"}
_BFLOAT, _BOOL, _FLOAT8_E4M3, _FLOAT8_E8M0, _FLOAT4_E2M1 = 4, 6, 10, 14, 17
_READ_ONLY, _COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_content_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Export(NamedTuple):
    capsule: Any  # it is never marked as consumed, so the memory is the producer's again when it goes
    address: int
    shape: Shape
    dtype: DType
    strides: Shape | None  # in bytes
    writable: bool | None  # capsules from before DLPack had versions do not say


def export(producer: Any, stream: int | None) -> Export:
    """The producer makes `stream` wait for the array's values."""
    options = {} if stream is None else {"stream": stream}
    try:
        capsule = producer.__dlpack__(max_version=(1, 1), **options)
    except TypeError:  # from before DLPack had versions
        capsule = producer.__dlpack__(**options)
    name = _name_of(capsule)
    if name == b"dltensor":
        tensor, writable = _Tensor.from_address(_content_of(capsule, name)), None
    else:
        versioned = _Versioned.from_address(_content_of(capsule, b"dltensor_versioned"))
        if versioned.major != 1:
            raise BufferError(f"it has version {versioned.major} of DLPack")
        tensor, writable = versioned.tensor, not versioned.flags & (_READ_ONLY | _COPIED)
    dtype, ndim = _dtype(tensor.code, tensor.bits, tensor.lanes), tensor.ndim
    shape = tuple(tensor.shape[:ndim]) if ndim else ()
    strides = tuple([step * dtype.itemsize for step in tensor.strides[:ndim]]) if tensor.strides else None
    address = tensor.data + tensor.byte_offset
    return Export(capsule, address, shape, dtype, strides, writable)


def _dtype(code: int, bits: int, lanes: int) -> DType:
    if code in (_FLOAT8_E4M3, _FLOAT8_E8M0, _FLOAT4_E2M1) and bits * lanes == 8:
        return BYTE
    if lanes == 1 and (code, bits) in ((_BFLOAT, 16), (_BOOL, 8)):
        return BFLOAT16 if code == _BFLOAT else np.dtype(bool)
    if lanes == 1 and code in _KINDS and bits >= 8:
        return np.dtype(f"{_KINDS[code]}{bits}")
    raise BufferError(f"its elements have DLPack's type {code}, with {lanes} of {bits} bits")
