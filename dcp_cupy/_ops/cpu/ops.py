"""Local work in NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dcp_cupy._arena import ALIGNMENT
from dcp_cupy._arrays import Array, DType
from dcp_cupy._mailbox import Mailbox
from dcp_cupy._ops.cpu import states
from dcp_cupy._ops.cpu.attention import CpuAttender
from dcp_cupy._ops.interface import Store
from dcp_cupy._step import Geometry
from dcp_cupy._watch import Watch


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

    reduce = staticmethod(states.reduce)
    post = staticmethod(states.post)
    collect = staticmethod(states.collect)
    rescale = staticmethod(states.rescale)
    merge = staticmethod(states.merge)

    def new_watch(self, timeout: float) -> Watch:
        return Watch(timeout)

    def allocate(self, nbytes: int) -> Array:
        block = np.empty(nbytes + ALIGNMENT, np.uint8)
        return block[-block.ctypes.data % ALIGNMENT :][:nbytes]

    def overlap(self, a: Array, b: Array) -> bool:
        return np.shares_memory(a, b)

    def idle(self) -> bool:
        return True

    def capturing(self) -> bool:
        return False

    def record(self, fn: Callable[[], Any]) -> _Repeat:
        return _Repeat(fn)

    def warm_up(self, dtype: DType) -> None:
        """NumPy has nothing to load."""

    def copy(self, source: Array, target: Array) -> None:
        target[...] = source

    def send(self, parts: Sequence[Array], out: Array, mailbox: Mailbox | None, store: Store | None) -> None:
        np.concatenate(parts, axis=-1, out=out[0])
        if store:
            store.attender.store(store.pages, store.k, store.v)

    def post_and_collect(self, *_: Any) -> None:
        raise ValueError("peer memory needs CUDA")

    def attender(self, geometry: Geometry, watch: Watch) -> CpuAttender:
        return CpuAttender(geometry)
