"""Host memory that the GPU can reach, and questions about device memory."""

import functools
import math
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from dcp_cupy._arena import ALIGNMENT
from dcp_cupy._arrays import BYTE, FLOAT32, INT32, Array, DType, Shape, reach
from dcp_cupy._error_state import ErrorState
from dcp_cupy._errors import memory_for
from dcp_cupy._ops.cuda.waits import has_ended
from dcp_cupy._refs import Ref

Stage = tuple[Array, Any, int]  # pinned words, the event after their last copy, and their address
_STEPS_AHEAD = 4  # how many uploads may be pending before the host has to wait
_FIRST_STAGE_WORDS = 2**24  # pinning is slow, so more is pinned only for a step that needs it


def pinned_words(count: int) -> Array:
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(4 * count), INT32, count)


def zeroed_words(what: str, count: int) -> Array:
    with memory_for(what, 4 * count):
        return cupy.zeros(count, INT32)


def allocate(nbytes: int, pool: Any = None) -> Array:
    # Not the current allocator: during a capture that is a pool which ends with its graph.
    malloc = (cupy.get_default_memory_pool() if pool is None else pool).malloc
    if (block := malloc(nbytes)).ptr % ALIGNMENT:
        del block
        block = malloc(nbytes + ALIGNMENT)
    return cupy.ndarray(nbytes, BYTE, block + -block.ptr % ALIGNMENT)


class _ReadOnlyMemory(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    """CuPy's arrays have no such flag."""


def view(
    address: int, shape: Shape, dtype: DType, strides: Shape | None, owner: Any, writable: bool = True
) -> Array:
    if not all(shape):
        return cupy.empty(shape, dtype)
    low, high = reach(shape, strides, dtype.itemsize) if strides else (0, math.prod(shape) * dtype.itemsize)
    kind = cupy.cuda.UnownedMemory if writable else _ReadOnlyMemory
    memory = kind(address + low, high - low, owner, cupy.cuda.runtime.getDevice())
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, -low), strides)


def seen_from_device(pinned: Array) -> Array:
    """Pinned host memory has the same address on the GPU."""
    return view(pinned.ctypes.data, pinned.shape, pinned.dtype, None, pinned)


def layout_of(array: Array, addresses: list[int]) -> tuple[Any, ...]:
    addresses.append(address := (data := array.data).ptr)
    writable = type(data.mem) is not _ReadOnlyMemory
    return array.shape, array.dtype, array.strides, writable, address % 16, data.device_id


def resolve(ref: Ref, address: int, owner: Array) -> Array:
    """The view does not hold `owner`: the stream has its work before the call that owns it returns."""
    return _kept_view(address + ref.offset, ref.shape, ref.dtype, ref.strides)


@functools.lru_cache(maxsize=4096)
def _kept_view(address: int, shape: Shape, dtype: DType, strides: Shape) -> Array:
    if not all(shape):
        return cupy.empty(shape, dtype)
    memory = _all_memory(cupy.cuda.runtime.getDevice())
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, address - memory.ptr), strides)


@functools.cache
def _all_memory(device: int) -> Any:
    """It spares each view that holds nothing alive a memory object of its own."""
    return cupy.cuda.UnownedMemory(ALIGNMENT, 2**62, None, device)


class _Stages:
    """Pinned buffers, each held until its last copy is done: CuPy's pinned pool knows nothing of streams."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[int, deque[Stage]] = defaultdict(deque)  # for each GPU, oldest first

    def take(self, words: int) -> Stage:
        with self._lock:
            queue = self._queues[cupy.cuda.runtime.getDevice()]
            while queue and has_ended(queue[0][1]):
                if len((stage := queue.popleft())[0]) >= words:
                    return stage
        return (fresh := pinned_words(words)), cupy.cuda.Event(disable_timing=True), fresh.ctypes.data

    def give_back(self, device: int, stages: Sequence[Stage]) -> None:
        self._queues[device].extend(stages)  # no lock: a finalizer may call this at any moment


_stages = _Stages()


def upload(table: Array) -> Array:
    """A device copy of a small contiguous array of words. Far quicker on the host than `cupy.asarray`."""
    words = table.reshape(-1).view(INT32)
    staged, copied, address = stage = _stages.take(len(words))
    staged[: len(words)] = words
    stream, target = cupy.cuda.get_current_stream(), cupy.ndarray(table.shape, table.dtype)
    target.data.copy_from_host_async(address, table.nbytes, stream)
    copied.record(stream)
    _stages.give_back(target.data.device_id, [stage])
    return target


def constants(values: tuple[float, ...]) -> Array:
    """float32 values on the current GPU, which any stream may read. The same ones are uploaded once."""
    return _constants(cupy.cuda.runtime.getDevice(), values)


@functools.lru_cache(maxsize=4096)
def _constants(device: int, values: tuple[float, ...]) -> Array:
    with cupy.cuda.Stream(non_blocking=True):  # so that it waits for no earlier work
        return cupy.asarray(np.array(values, FLOAT32), blocking=True)


class Uploader:
    """Fixed int32 `words` on the GPU, rewritten from the host in stream order."""

    def __init__(self, words: Array, errors: ErrorState) -> None:
        self.words, self._errors = words, errors
        self._stages = deque(_stages.take(min(len(words), _FIRST_STAGE_WORDS)) for _ in range(_STEPS_AHEAD))
        weakref.finalize(self, _stages.give_back, self.words.data.device_id, self._stages)

    def stage(self, count: int) -> Array:
        """Room for the first `count` words, to fill and then upload."""
        words, copied, _ = self._stages[0]
        if not has_ended(copied):
            self._errors.wait(lambda: has_ended(copied), "an earlier step")
        if count > len(words):
            words, *_ = self._stages[0] = _stages.take(min(2 * count, len(self.words)))
        return words[:count]

    def upload(self, stage: Array) -> None:
        stream, (_, copied, address) = cupy.cuda.get_current_stream(), self._stages[0]
        self.words.data.copy_from_host_async(address, stage.nbytes, stream)
        copied.record(stream)
        self._stages.rotate()
