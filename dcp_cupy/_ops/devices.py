"""Finds out whether there is a GPU, and whether it can be used."""

import ctypes
import functools
import glob
import importlib
from typing import Any

from dcp_cupy._arrays import one_of
from dcp_cupy._errors import log

SHARED_GPU_WARNING = "several ranks share one GPU: results are right, but timings mean nothing"
_STUB_LIBRARY, _NO_DEVICE = 34, 100  # from cuInit
_ADVICE = 'Install the "cuda12" or "cuda13" extra to match the driver, or pass device="cpu".'


@functools.cache
def why_no_gpu() -> str | None:
    """None if the driver shows a GPU. Raises RuntimeError if there seems to be one that does not work."""
    try:
        status = ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError:
        status = _STUB_LIBRARY
    if status == _STUB_LIBRARY and not glob.glob("/dev/nvidia[0-9]*"):
        return "there is no NVIDIA driver"
    if status == _NO_DEVICE:
        return "the driver shows no GPU"
    if status:
        raise RuntimeError(
            f'the NVIDIA driver does not start (CUDA error {status}). Repair it, or pass device="cpu".'
        )
    return None


def choose_device(device: Any, *, needs_nccl: bool) -> str:
    """ "cuda" or "cpu". A GPU that is there but cannot be used is an error, never a reason for the CPU."""
    if one_of("device", device, ("auto", "cuda", "cpu")) == "cpu":
        return "cpu"
    if reason := why_no_gpu():
        if device == "cuda":
            raise RuntimeError(f'device="cuda" needs a GPU, but {reason}')
        return "cpu"
    try:
        importlib.import_module("cupy").cuda.runtime.getDeviceCount()
        importlib.import_module("dcp_cupy._ops.cuda.compiler").architectures()
        if needs_nccl and not importlib.import_module("cupy.cuda.nccl").available:
            raise ImportError("NCCL is not installed")
    except Exception as error:
        raise RuntimeError(f"there is a GPU, but it cannot be used: {error}. {_ADVICE}") from error
    return "cuda"


usable_device = functools.cache(functools.partial(choose_device, needs_nccl=False))


@functools.cache
def announce(device: str) -> None:
    """Says, once, what "auto" chose."""
    if device == "cuda":
        log.info('dcp_cupy: device="auto" chose the GPU')
    else:
        log.warning('dcp_cupy: device="auto" chose the CPU, since %s', why_no_gpu())
