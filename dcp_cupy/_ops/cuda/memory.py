"""Host memory that the GPU can reach, and questions about device memory."""

import math
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from typing import Any

import cupy
import numpy as np

from dcp_cupy._arena import ALIGNMENT
from dcp_cupy._arrays import BYTE, INT32, Array, DType, Shape, host_view, reach
from dcp_cupy._error_state import ErrorState

Stage = tuple[Array, Any]  # pinned words, and the event after their last copy
_STEPS_AHEAD = 4  # how many uploads may be pending before the host has to wait


def pinned_words(count: int) -> Array:
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(4 * count), INT32, count)


def allocate(nbytes: int, pool: Any = None) -> Array:
    # Not the current allocator: during a capture that is a pool which ends with its graph.
    malloc = (cupy.get_default_memory_pool() if pool is None else pool).malloc
    if (block := malloc(nbytes)).ptr % ALIGNMENT:
        del block
        block = malloc(nbytes + ALIGNMENT)
    return cupy.ndarray(
        nbytes, BYTE, cupy.cuda.MemoryPointer(block.mem, block.ptr - block.mem.ptr + -block.ptr % ALIGNMENT)
    )


class _ReadOnlyMemory(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    is_read_only = True  # CuPy's arrays have no such flag


def view(
    address: int, shape: Shape, dtype: DType, strides: Shape | None, owner: Any, writable: bool = True
) -> Array:
    """See `Ops.view`."""
    if not all(shape):
        return cupy.empty(shape, dtype)
    low, high = reach(shape, strides, dtype.itemsize) if strides else (0, math.prod(shape) * dtype.itemsize)
    kind = cupy.cuda.UnownedMemory if writable else _ReadOnlyMemory
    memory = kind(address + low, high - low, owner, cupy.cuda.runtime.getDevice())
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, -low), strides)


def holds(address: int) -> bool:
    runtime = cupy.cuda.runtime
    found = runtime.pointerGetAttributes(address)
    if found.type == runtime.memoryTypeDevice and found.device != runtime.getDevice():
        raise ValueError(f"ptr lies on GPU {found.device}, but GPU {runtime.getDevice()} is current")
    return found.type in (runtime.memoryTypeDevice, runtime.memoryTypeManaged)


def seen_from_device(pinned: Array) -> Array:
    """Pinned host memory has the same address on the GPU."""
    return view(pinned.ctypes.data, pinned.shape, pinned.dtype, None, pinned)


def layout_of(value: Any, addresses: list[int]) -> Hashable:
    """See `Ops.layout_of`."""
    if type(value) is cupy.ndarray:
        addresses.append(address := (data := value.data).ptr)
        return (
            address % 16,
            value.shape,
            value.strides,
            value.dtype,
            data.device_id,
            type(data.mem) is _ReadOnlyMemory,
        )
    if type(value) is tuple or type(value) is list:
        return tuple([layout_of(each, addresses) for each in value])
    if value is None:
        return None
    raise LookupError


def overlap(a: Array, b: Array) -> bool:
    first, second = a.data.mem, b.data.mem
    if first.size and second.size and not -second.size < second.ptr - first.ptr < first.size:
        return False
    return bool(a.size and b.size) and np.shares_memory(_shadow(a), _shadow(b))


def _shadow(array: Array) -> Array:
    """A NumPy array over the same addresses, for NumPy to reason about. It must never be read."""
    return host_view(array.data.ptr, array.shape, array.itemsize, array.strides)


class _Stages:
    """Pinned buffers, each held until its last copy is done: CuPy's pinned pool knows nothing of streams."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[int, deque[Stage]] = defaultdict(deque)  # for each GPU, oldest first

    def take(self, words: int) -> Stage:
        with self._lock:
            queue = self._queues[cupy.cuda.runtime.getDevice()]
            while queue and queue[0][1].done:
                if len((stage := queue.popleft())[0]) >= words:
                    return stage
        return pinned_words(words), cupy.cuda.Event(disable_timing=True)

    def give_back(self, device: int, stages: Sequence[Stage]) -> None:
        self._queues[device].extend(stages)  # no lock: a finalizer may call this at any moment


_stages = _Stages()


def upload(table: Array) -> Array:
    """A device copy of a small contiguous int64 array. Far quicker on the host than `cupy.asarray`."""
    words = table.reshape(-1).view(INT32)
    stage, copied = _stages.take(len(words))
    stage[: len(words)] = words
    stream, target = cupy.cuda.get_current_stream(), cupy.empty(table.shape, table.dtype)
    target.data.copy_from_host_async(stage.ctypes.data, table.nbytes, stream)
    copied.record(stream)
    _stages.give_back(target.data.device_id, [(stage, copied)])
    return target


class Uploader:
    """Fixed int32 `words` on the GPU, rewritten from the host in stream order."""

    def __init__(self, capacity: int, errors: ErrorState) -> None:
        self._errors = errors
        self.words = cupy.zeros(capacity, INT32)
        self._stages = deque(_stages.take(capacity) for _ in range(_STEPS_AHEAD))
        weakref.finalize(self, _stages.give_back, self.words.data.device_id, self._stages)

    def stage(self, count: int) -> Array:
        """Room for the first `count` words, to fill and then upload."""
        words, copied = self._stages[0]
        self._errors.wait(lambda: copied.done, "an earlier step")
        return words[:count]

    def upload(self, stage: Array) -> None:
        stream = cupy.cuda.get_current_stream()
        self.words.data.copy_from_host_async(stage.ctypes.data, stage.nbytes, stream)
        self._stages[0][1].record(stream)
        self._stages.rotate()
