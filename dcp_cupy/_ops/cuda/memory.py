"""Host memory that the GPU can reach, and questions about device memory."""

import threading
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from typing import Any

import cupy
import numpy as np

from dcp_cupy._arrays import INT32, Array
from dcp_cupy._watch import Watch

Stage = tuple[Array, Any]  # pinned words, and the event after their last copy
_STEPS_AHEAD = 4  # how many uploads may be pending before the host has to wait


def pinned_words(count: int) -> Array:
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(4 * count), INT32, count)


def seen_from_device(pinned: Array) -> Array:
    """Pinned host memory has the same address on the GPU."""
    device = cupy.cuda.runtime.getDevice()
    memory = cupy.cuda.UnownedMemory(pinned.ctypes.data, pinned.nbytes, pinned, device)
    return cupy.ndarray(pinned.shape, pinned.dtype, cupy.cuda.MemoryPointer(memory, 0))


def layout_of(value: Any, addresses: list[int]) -> Hashable:
    """See `Ops.layout_of`."""
    if type(value) is cupy.ndarray:
        addresses.append(address := value.data.ptr)
        return address % 16, value.shape, value.strides, value.dtype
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
    interface: dict[str, Any] = {
        "version": 3,
        "data": (array.data.ptr, True),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": f"|V{array.itemsize}",
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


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

    def __init__(self, capacity: int, watch: Watch) -> None:
        self._watch = watch
        self.words = cupy.zeros(capacity, INT32)
        self._stages = deque(_stages.take(capacity) for _ in range(_STEPS_AHEAD))
        weakref.finalize(self, _stages.give_back, self.words.data.device_id, self._stages)

    def stage(self, count: int) -> Array:
        """Room for the first `count` words, to fill and then upload."""
        words, copied = self._stages[0]
        self._watch.wait(lambda: copied.done, "an earlier step")
        return words[:count]

    def upload(self, stage: Array) -> None:
        stream = cupy.cuda.get_current_stream()
        self.words.data.copy_from_host_async(stage.ctypes.data, stage.nbytes, stream)
        self._stages[0][1].record(stream)
        self._stages.rotate()
