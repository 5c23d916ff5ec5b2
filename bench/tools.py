"""The kernels of tools.cu, on the current stream. They take addresses, so that the peers can use them too."""

import functools
import itertools
from pathlib import Path
from typing import Any

import cupy
import ml_dtypes

BF16 = ml_dtypes.bfloat16
_seeds = itertools.count()


@functools.cache
def kernel(name: str) -> Any:
    return cupy.RawKernel(Path(__file__).with_name("tools.cu").read_text(), name)


def spread(source: int, target: int, nbytes: int, copies: int = 1) -> None:
    kernel("spread")((-(-nbytes // 4096), copies), (256,), (source, target, nbytes))


def fold(source: int, target: int, nbytes: int, parts: int, fp16: bool = False) -> None:
    """Sums `parts` arrays of `nbytes` each, in bf16 or fp16."""
    kernel("fold_fp16" if fp16 else "fold_bf16")(
        (-(-nbytes // 2048),), (128,), (source, target, nbytes // 16, parts)
    )


def copy(source: Any, target: Any) -> None:
    spread(source.data.ptr, target.data.ptr, source.nbytes)


def normal(*shape: int, spread: float = 1.0, dtype: Any = BF16) -> Any:
    values = cupy.empty(shape, cupy.float32)
    kernel("normal")((-(-values.size // 256),), (256,), (values, values.size, next(_seeds), float(spread)))
    return values.astype(dtype, copy=False)
