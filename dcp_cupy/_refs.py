"""`Ref`: an array's layout without its address. Calls are checked, and their launches built, on these."""

import operator
from typing import Any

import numpy as np

from dcp_cupy._arrays import BYTE, Array, DType, Shape, host_view, reach

# A Ref lets NumPy work out its views, on a shadow array in this make-believe memory. It is never read.
_NOWHERE = host_view(16, (2**62,), 1, None).view(BYTE)
_MIDDLE = 2**60  # leaves room for negative strides


def _of_shadow(name: str) -> Any:
    return property(operator.attrgetter(f"_shadow.{name}"))


class Ref:
    """The array that will be bound to a slot of a launch list, or a view of it.

    Attributes:
        offset: in bytes, from the slot's address.
        is_whole: whether it is that array itself.
        gpu: the GPU that a caller's array lies on.
    """

    __slots__ = ("_origin", "_shadow", "dtype", "gpu", "is_whole", "offset", "shape", "slot", "strides")
    ndim, size, itemsize, nbytes, flags = map(_of_shadow, ("ndim", "size", "itemsize", "nbytes", "flags"))

    def __init__(self, slot: int, shadow: Array, origin: int, offset: int | None, gpu: int | None) -> None:
        self.slot, self._shadow, self._origin = slot, shadow, origin
        self.offset, self.is_whole, self.gpu = offset or 0, offset is None, gpu
        self.shape, self.strides, self.dtype = shadow.shape, shadow.strides, shadow.dtype

    @staticmethod
    def new(
        slot: int, shape: Shape, dtype: DType, strides: Shape | None = None, writable: bool = True,
        misalignment: int = 0, gpu: int | None = None, *, offset: int | None = None,
    ) -> "Ref":  # fmt: skip
        """A slot's whole array or, with an `offset`, a part of its bytes."""
        shadow = np.ndarray(shape, dtype, _NOWHERE, _MIDDLE + misalignment + (offset or 0), strides)
        if not writable:
            shadow.flags.writeable = False
        return Ref(slot, shadow, 16 + _MIDDLE + misalignment, offset, gpu)

    @property
    def misalignment(self) -> int:
        """Its address modulo 16."""
        return (self._origin + self.offset) % 16

    def reach(self) -> tuple[int, int]:
        return reach(self.shape, self.strides, self.dtype.itemsize)

    def overlaps(self, other: "Ref", distance: int) -> bool:
        """Whether two whole arrays share a byte, if this one's address is the higher by `distance`."""
        moved = np.ndarray(self.shape, self.dtype, _NOWHERE, other._origin - 16 + distance, self.strides)
        return np.shares_memory(moved, other._shadow)

    def overlaps_itself(self) -> bool:
        """Whether two of its elements share a byte. Strides repeat, so the first row of each axis tells."""
        corners = (self._shadow[(0,) * axis] for axis in range(self.ndim if self.size else 0))
        return not self.flags.forc and any(np.shares_memory(each[:1], each[1:]) for each in corners)

    def __len__(self) -> int:
        return len(self._shadow)

    def __getitem__(self, index: Any) -> "Ref":
        """Integers and slices only. The added `...` keeps NumPy from reading a single element."""
        index = index if isinstance(index, tuple) else (index,)
        shadow = self._shadow[index if ... in index else (*index, ...)]
        # Asking NumPy where the view starts would take longer than working it out.
        offset, axis = self.offset, 0
        for each in index:
            if each is ...:
                axis += self.ndim - (len(index) - 1 - index.count(None))
            elif each is not None:
                size = self.shape[axis]
                first = each.indices(size)[0] if type(each) is slice else int(each) % size
                offset, axis = offset + first * self.strides[axis], axis + 1
        return Ref(self.slot, shadow, self._origin, offset, self.gpu)

    def reshape(self, *shape: int) -> "Ref":
        return self._view(self._shadow.reshape(shape, copy=False))

    def swapaxes(self, first: int, second: int) -> "Ref":
        return self._view(self._shadow.swapaxes(first, second))

    def view(self, dtype: DType) -> "Ref":
        return self._view(self._shadow.view(dtype))

    def broadcast_to(self, shape: Shape) -> "Ref":
        return self._view(np.broadcast_to(self._shadow, shape))

    def _view(self, shadow: Array) -> "Ref":
        """One that starts where this one does."""
        return Ref(self.slot, shadow, self._origin, self.offset, self.gpu)
