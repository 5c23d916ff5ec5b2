"""Local work: the same functions twice, in `cpu` and in `cuda`. Arguments have been checked."""

import functools
import sys
from typing import Any

from dcp_cupy._ops.interface import Ops


@functools.cache
def for_device(device: str) -> Ops:
    if device == "cuda":
        from dcp_cupy._ops.cuda.ops import CudaOps

        return CudaOps()
    from dcp_cupy._ops.cpu.ops import CpuOps

    return CpuOps()


def for_array(array: Any) -> Ops:
    cupy = sys.modules.get("cupy")
    return for_device("cuda" if cupy and isinstance(array, cupy.ndarray) else "cpu")
