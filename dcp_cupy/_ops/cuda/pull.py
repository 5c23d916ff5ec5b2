"""Launches kernels/exchange/pull.cu at once: the collectives of ranks that share an address space."""

from collections.abc import Sequence

from dcp_cupy._arrays import BYTE, Array, DType, ceil_div
from dcp_cupy._constants import BLOCK_THREADS
from dcp_cupy._launches import AT_ONCE
from dcp_cupy._ops.cuda import kernels, launcher
from dcp_cupy._ops.cuda.abi import Record

_pull = launcher.loader(kernels.PULL.program)


def warm_up(dtype: DType) -> None:
    _pull(BYTE), _pull(dtype)


def add_up(addresses: Sequence[int], out: Array) -> None:
    """Sums arrays like the contiguous `out`, which lie at these addresses."""
    sources = Record("Sources", address=addresses, count=len(addresses))
    _pull(out.dtype)["sum"](AT_ONCE, ceil_div(out.size, BLOCK_THREADS), sources, out, out.size)


def concatenate(addresses: Sequence[int], out: Array) -> None:
    """Fills the contiguous `out` with an equal part from each address."""
    sources, nbytes = Record("Sources", address=addresses, count=len(addresses)), out.nbytes // len(addresses)
    grid = ceil_div(nbytes, 16 * BLOCK_THREADS), len(addresses)
    _pull(BYTE)["concatenate"](AT_ONCE, grid, sources, out, nbytes)
