"""Local work in NumPy."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from dcp_cupy._arena import ALIGNMENT
from dcp_cupy._arrays import FLOAT32, Array, DType, Shape, host_view
from dcp_cupy._error_state import ErrorState
from dcp_cupy._messages import SymmetricBuffer
from dcp_cupy._ops.cpu import codecs, exchange, select
from dcp_cupy._ops.cpu.attention import CpuAttender
from dcp_cupy._ops.cpu.scoring import CpuScorer
from dcp_cupy._ops.interface import Store
from dcp_cupy._spans import Spans
from dcp_cupy._step import Geometry, ragged


class _Repeat:
    def __init__(self, fn: Callable[[], Any]) -> None:
        self._fn = fn

    def launch(self) -> Any:
        return self._fn()

    def close(self, timeout: float) -> None:
        del self._fn


class CpuOps:
    device = "cpu"
    xp: Any = np

    reduce = staticmethod(exchange.reduce)
    pack = staticmethod(exchange.pack)
    unpack = staticmethod(exchange.unpack)
    rescale = staticmethod(exchange.rescale)
    accumulate = staticmethod(exchange.accumulate)
    merge_states = staticmethod(exchange.merge_states)
    dequantise = staticmethod(codecs.dequantise)
    local_topk = staticmethod(select.local_topk)
    global_topk = staticmethod(select.global_topk)
    localise = staticmethod(select.localise)

    def new_error_state(self, timeout: float) -> ErrorState:
        return ErrorState(timeout)

    def allocate(self, nbytes: int, pool: Any = None) -> Array:
        block = np.empty(nbytes + ALIGNMENT, np.uint8)
        return block[-block.ctypes.data % ALIGNMENT :][:nbytes]

    def view(
        self,
        address: int,
        shape: Shape,
        dtype: DType,
        strides: Shape | None,
        owner: Any,
        writable: bool = True,
    ) -> Array:
        if not all(shape):
            return np.empty(shape, dtype)
        array = host_view(address, shape, dtype.itemsize, strides, owner).view(dtype)
        array.flags.writeable = writable
        return array

    def holds(self, address: int) -> bool:
        return True

    def stream_for_producer(self, device: int | None) -> None:
        return None

    def lease(self, holder: Any) -> Any:
        return holder

    def end_leases(self) -> None:
        pass

    def borrowed_work(self) -> Callable[[], bool]:
        return lambda: True

    def current_gpu(self) -> None:
        return None

    def on_gpu(self, index: int | None) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def layout_of(self, value: Any, addresses: list[int]) -> NoReturn:
        raise LookupError

    def overlap(self, a: Array, b: Array) -> bool:
        return np.shares_memory(a, b)

    def to_host(self, array: Array) -> Array:
        return array

    def idle(self) -> bool:
        return True

    def capturing(self) -> bool:
        return False

    def record(self, fn: Callable[[], Any]) -> _Repeat:
        return _Repeat(fn)

    def warm_up(self, dtype: DType) -> None:
        """NumPy has nothing to load."""

    def copy(self, source: Array, target: Array) -> None:
        target[:, : source.shape[1]], target[:, source.shape[1] :] = source, 0

    def send(
        self, parts: Sequence[Array], out: Array, buffer: SymmetricBuffer | None, store: Store | None
    ) -> None:
        np.concatenate(parts, axis=-1, out=out[0])
        if store:
            self.store(store)

    def store(self, store: Store) -> None:
        if store.parts:
            store.attender.store(store.pages, store.parts)

    def deinterleave(
        self, recv: Array, offsets: Sequence[int], spans: Spans, outs: Sequence[Array], out_starts: Array
    ) -> None:
        span, index = ragged(spans.lens)
        position = spans.starts[span] + index
        rank = spans.layout.owner(position)
        row = spans.row_shifts[rank, span] + spans.layout.local_index(position)
        where = slice(None) if out_starts is None else out_starts[span] + index
        for out, offset in zip(outs, offsets, strict=False):
            if out.size:
                rows = recv[:, offset : offset + max(spans.totals) * out[:1].nbytes].view(out.dtype)
                out[where] = rows.reshape(len(recv), -1, *out.shape[1:])[rank, row]

    def multiply(self, a: Array, b: Array, out: Array) -> None:
        with np.errstate(all="ignore"):
            out[...] = a.astype(FLOAT32, copy=False) @ b.astype(FLOAT32, copy=False)

    def exchange_direct(self, *_: Any) -> None:
        raise ValueError("peer memory needs CUDA")

    def attender(self, geometry: Geometry, errors: ErrorState) -> CpuAttender:
        return CpuAttender(geometry, errors)

    def scorer(self, geometry: Geometry, errors: ErrorState) -> CpuScorer:
        return CpuScorer(geometry)
