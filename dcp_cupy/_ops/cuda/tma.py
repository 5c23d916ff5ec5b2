"""Describes a cache to TMA, in tensor maps, as kernels/kv/tma.cuh expects."""

import array
import ctypes
import functools
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from dcp_cupy._arrays import Array, Shape
from dcp_cupy._ops.cuda.abi import Derived, Record

_MOST_STRIDE = 2**40


def maps(k: Array, v: Array, tma_rows: int, paged: bool) -> Record | None:
    """For aligned Refs of [pages, page size, KV heads, width]. None if TMA cannot walk them."""
    refs = (k, v) if paged else (k.swapaxes(0, 1), v.swapaxes(0, 1))
    k_map, v_map = [_encoder(ref.shape, ref.strides, tma_rows) for ref in refs]
    if not (k.size and k_map and v_map):
        return None
    return Record("TmaMaps", k=Derived(k, k_map), v=Derived(v, v_map), rows=tma_rows, padding=())


@functools.lru_cache(maxsize=64)
def _encoder(shape: Shape, strides: Shape, tma_rows: int) -> Callable[[int], Any] | None:
    """Encoding takes longer than a launch, so the map of each layer's cache is kept."""
    # Those of the KV heads, the slots and the pages. An axis of one may say anything, so it gets a valid one.
    strides = tuple(strides[axis] if shape[axis] > 1 else 16 for axis in (2, 1, 0))
    if not all(0 < stride < _MOST_STRIDE for stride in strides):
        return None
    return functools.lru_cache(maxsize=1024)(functools.partial(_encode, shape, strides, tma_rows))


def _encode(shape: Shape, strides: Shape, tma_rows: int, address: int) -> Any:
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
    return array.array("Q", ctypes.string_at(tensor_map.getPtr(), 128))
