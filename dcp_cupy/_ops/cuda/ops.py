"""Local work on the current GPU and stream."""

from collections.abc import Callable
from typing import Any

import cupy

from dcp_cupy._arrays import Array
from dcp_cupy._error_state import ErrorState, Status
from dcp_cupy._ops.cuda import blas, exchange, gather, leases, memory, select
from dcp_cupy._ops.cuda.attention import CudaAttender
from dcp_cupy._ops.cuda.capture import CudaRecording
from dcp_cupy._ops.cuda.scoring import CudaScorer
from dcp_cupy._step import Geometry


class CudaOps:
    device = "cuda"
    xp: Any = cupy

    allocate = staticmethod(memory.allocate)
    view = staticmethod(memory.view)
    holds = staticmethod(memory.holds)
    stream_for_producer = staticmethod(leases.stream_for_producer)
    lease = staticmethod(leases.Lease)
    end_leases = staticmethod(leases.end_finished)
    borrowed_work = staticmethod(leases.work_so_far)
    capturing = staticmethod(leases.capturing)
    current_gpu = staticmethod(cupy.cuda.runtime.getDevice)
    on_gpu = staticmethod(cupy.cuda.Device)
    layout_of = staticmethod(memory.layout_of)
    overlap = staticmethod(memory.overlap)
    warm_up = staticmethod(exchange.warm_up)
    copy = staticmethod(exchange.copy)
    send = staticmethod(exchange.send)
    reduce = staticmethod(exchange.reduce)
    pack = staticmethod(exchange.pack)
    unpack = staticmethod(exchange.unpack)
    exchange_direct = staticmethod(exchange.exchange_direct)
    rescale = staticmethod(exchange.rescale)
    store = staticmethod(exchange.store)
    accumulate = staticmethod(exchange.accumulate)
    deinterleave = staticmethod(gather.deinterleave)
    multiply = staticmethod(blas.multiply)
    merge_states = staticmethod(exchange.merge_states)
    dequantise = staticmethod(exchange.dequantise)
    local_topk = staticmethod(select.local_topk)
    global_topk = staticmethod(select.global_topk)
    localise = staticmethod(select.localise)

    def new_error_state(self, timeout: float) -> ErrorState:
        status = memory.pinned_words(len(Status))
        status[:] = 0
        return ErrorState(timeout, status)

    def to_host(self, array: Array) -> Array:
        return array.get()

    def idle(self) -> bool:
        return cupy.cuda.get_current_stream().done

    def record(self, fn: Callable[[], Any]) -> CudaRecording:
        return CudaRecording(fn)

    def attender(self, geometry: Geometry, errors: ErrorState) -> CudaAttender:
        return CudaAttender(geometry, errors)

    def scorer(self, geometry: Geometry, errors: ErrorState) -> CudaScorer:
        select.warm_up()
        return CudaScorer(geometry, errors)
