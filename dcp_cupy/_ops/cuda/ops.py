"""Local work on the current GPU and stream."""

from collections.abc import Callable
from typing import Any

import cupy

from dcp_cupy._arrays import Array
from dcp_cupy._ops.cuda import blas, exchange, leases, memory, select, tokens
from dcp_cupy._ops.cuda.attention import CudaAttender
from dcp_cupy._ops.cuda.indexer import CudaScorer
from dcp_cupy._ops.cuda.recording import CudaRecording
from dcp_cupy._step import Geometry
from dcp_cupy._watch import STATUS_WORDS, Watch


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
    post = staticmethod(exchange.post)
    collect = staticmethod(exchange.collect)
    post_and_collect = staticmethod(exchange.post_and_collect)
    rescale = staticmethod(exchange.rescale)
    store = staticmethod(exchange.store)
    accumulate = staticmethod(exchange.accumulate)
    deinterleave = staticmethod(tokens.deinterleave)
    multiply = staticmethod(blas.multiply)
    merge = staticmethod(exchange.merge)
    dequantise = staticmethod(exchange.dequantise)
    nominate = staticmethod(select.nominate)
    elect = staticmethod(select.elect)
    localise = staticmethod(select.localise)

    def new_watch(self, timeout: float) -> Watch:
        status = memory.pinned_words(STATUS_WORDS)
        status[:] = 0
        return Watch(timeout, status)

    def to_host(self, array: Array) -> Array:
        return array.get()

    def idle(self) -> bool:
        return cupy.cuda.get_current_stream().done

    def record(self, fn: Callable[[], Any]) -> CudaRecording:
        return CudaRecording(fn)

    def attender(self, geometry: Geometry, watch: Watch) -> CudaAttender:
        return CudaAttender(geometry, watch)

    def scorer(self, geometry: Geometry, watch: Watch) -> CudaScorer:
        select.warm_up()
        return CudaScorer(geometry, watch)
