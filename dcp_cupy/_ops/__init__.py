"""Local work: the same functions twice. `cpu` says what each does, and `cuda` does it with kernels.

A function that takes `launches` only adds to that list, and its arrays are Refs that have been checked.
"""

import functools
import importlib
import sys
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from dcp_cupy._ops.cpu.ops import CpuAttender, CpuOps, CpuScorer  # type: ignore[attr-defined]
    from dcp_cupy._ops.cuda.ops import CudaAttender, CudaOps, CudaScorer  # type: ignore[attr-defined]

# Unions, so that every call is type-checked against both devices.
Ops: TypeAlias = "CpuOps | CudaOps"
Attender: TypeAlias = "CpuAttender | CudaAttender"
Scorer: TypeAlias = "CpuScorer | CudaScorer"


@functools.cache
def for_device(device: str) -> Ops:
    module = importlib.import_module(f"dcp_cupy._ops.{device}.ops")  # CuPy is imported only if it is wanted
    return module.CudaOps() if device == "cuda" else module.CpuOps()


def for_array(array: Any) -> Ops:
    cupy = sys.modules.get("cupy")
    return for_device("cuda" if cupy and isinstance(array, cupy.ndarray) else "cpu")
