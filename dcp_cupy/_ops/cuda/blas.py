"""A matrix product through cuBLAS, with float32 sums, for every data type."""

import cupy
import numpy as np

from dcp_cupy._arrays import BFLOAT16, FLOAT16, FLOAT32, Array
from dcp_cupy._ops.cuda import launcher

_CUDA_TYPES = {FLOAT32: 0, FLOAT16: 2, BFLOAT16: 14}  # cudaDataType
_ONE, _ZERO = np.ones(1, FLOAT32), np.zeros(1, FLOAT32)


def multiply(a: Array, b: Array, out: Array) -> None:
    if a.dtype == BFLOAT16 and launcher.device().arch < 80:  # cuBLAS has no bfloat16 there
        out[...] = a.astype(FLOAT32) @ b.astype(FLOAT32)
        return
    cublas, kind = cupy.cuda.cublas, _CUDA_TYPES[a.dtype]
    (rows, inner), columns = a.shape, b.shape[1]
    # cuBLAS is column-major, so it is given the transposes: out' = b' a'.
    cublas.gemmEx(
        cupy.cuda.device.get_cublas_handle(), cublas.CUBLAS_OP_N, cublas.CUBLAS_OP_N, columns, rows, inner,
        _ONE.ctypes.data, b.data.ptr, kind, columns, a.data.ptr, kind, inner,
        _ZERO.ctypes.data, out.data.ptr, kind, columns, cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT,
    )  # fmt: skip
