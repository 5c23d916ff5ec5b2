"""Local work in NumPy."""

import contextlib
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dcp_cupy._arena import ALIGNMENT
from dcp_cupy._arrays import FLOAT32, Array, DType, Shape, host_view
from dcp_cupy._error_state import ErrorState
from dcp_cupy._launches import LaunchList
from dcp_cupy._ops.cpu import codecs, exchange, select
from dcp_cupy._ops.cpu.attention import CpuAttender
from dcp_cupy._ops.cpu.select import CpuScorer
from dcp_cupy._ops.operands import Store
from dcp_cupy._refs import Ref
from dcp_cupy._step import Geometry


def _launched(kernel: Callable[..., None]) -> Any:
    """A NumPy kernel joins a launch list as it is, and gets arrays for its Refs when the list runs."""
    return staticmethod(lambda launches, *arguments: launches.call(kernel, *arguments))


class CpuOps:
    xp: Any = np
    ndarray = np.ndarray

    copy = _launched(exchange.copy)
    reduce = _launched(exchange.reduce)
    pack = _launched(exchange.pack)
    unpack = _launched(exchange.unpack)
    rescale = _launched(exchange.rescale)
    accumulate = _launched(exchange.accumulate)
    absorb = _launched(exchange.absorb)
    merge_states = _launched(exchange.merge_states)
    deinterleave = _launched(exchange.deinterleave)
    dequantise = _launched(codecs.dequantise)
    topk = _launched(select.topk)
    local_topk = _launched(select.local_topk)
    global_topk = _launched(select.global_topk)
    localise = _launched(select.localise)
    attender = staticmethod(CpuAttender)
    scorer = staticmethod(CpuScorer)

    def new_error_state(self, timeout: float) -> ErrorState:
        return ErrorState(timeout)

    def allocate(self, nbytes: int, pool: Any = None) -> Array:
        """Uninitialised bytes, aligned for the arena."""
        block = np.empty(nbytes + ALIGNMENT, np.uint8)
        return block[-block.ctypes.data % ALIGNMENT :][:nbytes]

    def view(
        self, address: int, shape: Shape, dtype: DType, strides: Shape | None, owner: Any,
        writable: bool = True,
    ) -> Array:  # fmt: skip
        """An array over someone else's memory, which keeps `owner` alive."""
        if not all(shape):
            return np.empty(shape, dtype)
        array = host_view(address, shape, dtype.itemsize, strides, owner).view(dtype)
        array.flags.writeable = writable
        return array

    def layout_of(self, array: Array, addresses: list[int]) -> tuple[Any, ...]:
        """The arguments of `Ref.new` that follow the slot. The array's address is added to the list."""
        addresses.append(array.ctypes.data)
        return array.shape, array.dtype, array.strides, array.flags.writeable

    def resolve(self, ref: Ref, address: int, owner: Array) -> Array:
        return self.view(address + ref.offset, ref.shape, ref.dtype, ref.strides, owner)

    def current_gpu(self) -> None:
        return None

    def on_gpu(self, index: int | None) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def to_host(self, array: Array) -> Array:
        return array

    def idle(self) -> bool:
        return True

    def has_ended(self, event: Any) -> bool:
        return True

    def fault(self) -> Exception | None:
        return None

    def capturing(self) -> bool:
        return False

    def record(self, fn: Callable[[], Any]) -> Any:
        return types.SimpleNamespace(launch=fn, close=lambda timeout: None)

    def warm_up(self, dtype: DType) -> None:
        """NumPy has nothing to load."""

    def kernels_for(self, g: Geometry) -> dict[str, str]:
        return {"every step": "NumPy, since the group is on the CPU"}

    @np.errstate(all="ignore")
    def multiply(self, a: Array, b: Array, out: Array) -> None:
        out[...] = a.astype(FLOAT32, copy=False) @ b.astype(FLOAT32, copy=False)

    def store(self, launches: LaunchList, store: Store) -> None:
        if store.parts:
            store.attender.store(launches, store.pages, *store.parts)

    def send(
        self, launches: LaunchList, parts: Sequence[Array], out: Array, buffer: Any, store: Store | None,
        scale: float | None = None,
    ) -> None:  # fmt: skip
        """Joins one or two `parts` of [T, heads, D] into `out`, and does `store`.

        `out` is [1, T, heads, D], or with a buffer in peer memory [W, T, heads, D], filled from every rank.
        With a `scale`, as in `Queries`, it gets e4m3, and its rows are padded to whole vectors of 16 bytes.
        """
        launches.call(exchange.join, parts, out[0], scale)
        if store:
            self.store(launches, store)

    def exchange_direct(self, *_: Any) -> None:
        """`pack` and `unpack` in one launch, over peer memory."""
        raise ValueError("peer memory needs CUDA")
