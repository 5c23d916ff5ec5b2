"""Describes a cache to Hopper's tensor copy engine, as kernels/kv/tma.cuh expects."""

import ctypes
import functools

from cuda.bindings import driver

from dcp_cupy._arrays import Array, Shape
from dcp_cupy._ops.cuda.abi import Record

_MOST_STRIDE = 2**40


def boxes(k: Array, v: Array, tma_rows: int, paged: bool) -> Record | None:
    """For aligned arrays of [pages, page size, KV heads, width]. None if the engine cannot walk them."""
    arrays = (k, v) if paged else (k.swapaxes(0, 1), v.swapaxes(0, 1))
    if not k.size or not all(0 < stride < _MOST_STRIDE for array in arrays for stride in _strides(array)):
        return None
    k_map, v_map = (
        Record("TensorMap", words=_encode(array.data.ptr, array.shape, _strides(array), tma_rows))
        for array in arrays
    )
    return Record("TmaMaps", k=k_map, v=v_map, rows=tma_rows, padding=())


def _strides(array: Array) -> tuple[int, ...]:
    """Of the KV heads, the slots and the pages. An axis of one may say anything, so it gets a valid one."""
    return tuple(array.strides[axis] if array.shape[axis] > 1 else 16 for axis in (2, 1, 0))


@functools.lru_cache(maxsize=256)  # prefill describes the same scratch for every layer
def _encode(address: int, shape: Shape, strides: tuple[int, ...], tma_rows: int) -> list[int]:
    status, tensor_map = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        len(shape),
        address,
        [driver.cuuint64_t(size) for size in reversed(shape)],
        [driver.cuuint64_t(stride) for stride in strides],
        [driver.cuuint32_t(size) for size in (64, 1, tma_rows, 1)],
        [driver.cuuint32_t(1) for _ in shape],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status:
        raise RuntimeError(f"describing a cache of {shape}, {strides} failed: {status!r}")
    return list((ctypes.c_uint64 * 16).from_address(tensor_map.getPtr()))
