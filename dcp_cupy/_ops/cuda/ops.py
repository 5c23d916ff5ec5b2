"""Local work on the current GPU and stream."""

from typing import Any

import cupy

from dcp_cupy._arrays import Array
from dcp_cupy._error_state import ErrorState, Status
from dcp_cupy._ops.cuda import blas, capture, dispatch, exchange, gather, launcher, memory, select, waits
from dcp_cupy._ops.cuda.attention import CudaAttender
from dcp_cupy._ops.cuda.scorer import CudaScorer
from dcp_cupy._step import Geometry


class CudaOps:
    xp: Any = cupy
    ndarray = cupy.ndarray

    allocate = staticmethod(memory.allocate)
    view = staticmethod(memory.view)
    layout_of = staticmethod(memory.layout_of)
    resolve = staticmethod(memory.resolve)
    capturing = staticmethod(capture.capturing)
    has_ended = staticmethod(waits.has_ended)
    fault = staticmethod(waits.fault)
    record = staticmethod(capture.CudaRecording)
    current_gpu = staticmethod(cupy.cuda.runtime.getDevice)
    on_gpu = staticmethod(cupy.cuda.Device)
    attender = staticmethod(CudaAttender)
    scorer = staticmethod(CudaScorer)
    multiply = staticmethod(blas.multiply)
    warm_up = staticmethod(exchange.warm_up)
    copy = staticmethod(exchange.copy)
    store = staticmethod(exchange.store)
    send = staticmethod(exchange.send)
    reduce = staticmethod(exchange.reduce)
    pack = staticmethod(exchange.pack)
    unpack = staticmethod(exchange.unpack)
    exchange_direct = staticmethod(exchange.exchange_direct)
    rescale = staticmethod(exchange.rescale)
    accumulate = staticmethod(exchange.accumulate)
    absorb = staticmethod(exchange.absorb)
    merge_states = staticmethod(exchange.merge_states)
    deinterleave = staticmethod(gather.deinterleave)
    dequantise = staticmethod(gather.dequantise)
    topk = staticmethod(select.topk)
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
        return waits.has_ended(cupy.cuda.get_current_stream())

    def kernels_for(self, g: Geometry) -> dict[str, str]:
        return dispatch.describe(launcher.device(), g)
