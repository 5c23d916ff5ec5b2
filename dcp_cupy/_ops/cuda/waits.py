"""Asks whether work on the GPU has ended.

After a CUDA fault, CuPy's `done` stays false for ever, so a wait would run out and blame another rank.
"""

import cupy
from cupy.cuda import runtime

_NOT_READY = 600


def has_ended(work: cupy.cuda.Stream | cupy.cuda.Event) -> bool:
    """Whether by finishing or by a fault."""
    query = runtime.eventQuery if isinstance(work, cupy.cuda.Event) else runtime.streamQuery
    return query(work.ptr) != _NOT_READY


def fault() -> Exception | None:
    """CUDA's error, if a kernel of this process has faulted. CUDA does not recover from that."""
    status = runtime.streamQuery(cupy.cuda.get_current_stream().ptr)
    return None if status in (0, _NOT_READY) else runtime.CUDARuntimeError(status)
