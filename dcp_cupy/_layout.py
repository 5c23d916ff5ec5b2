"""Which rank holds which token."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dcp_cupy._arrays import integer, is_on_gpu


@dataclass(frozen=True)
class Layout:
    """Tokens dealt to `size` ranks in turn, `interleave` at a time.

    Every method takes ints or integer arrays (NumPy or CuPy) and returns the same. Ranks that are on the GPU
    are not checked.
    """

    size: int
    interleave: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", integer("size", self.size))
        object.__setattr__(self, "interleave", integer("interleave", self.interleave))

    def owner(self, pos: Any) -> Any:
        """The rank that holds global position `pos`."""
        return (pos if self.interleave == 1 else pos // self.interleave) % self.size

    def local_index(self, pos: Any) -> Any:
        """Where position `pos` lies among its owner's tokens."""
        return pos // self.interleave // self.size * self.interleave + pos % self.interleave

    def position(self, local_index: Any, rank: Any) -> Any:
        """The global position of `rank`'s token number `local_index`.

        If a position does not fit the arguments' type, NumPy's result is int64. On the GPU, finding that out
        would take a wait, so the position becomes the type's largest number.
        """
        self._check(rank)
        index, owner = (x.astype(np.int64) if _is_narrow(x) else x for x in (local_index, rank))
        turn = index // self.interleave * self.size + owner
        position = turn * self.interleave + index % self.interleave
        if index is local_index and owner is rank:
            return position
        dtype = np.result_type(*(getattr(x, "dtype", x) for x in (local_index, rank)))
        most = np.iinfo(dtype).max if dtype.kind in "iu" else np.inf
        if is_on_gpu(position):
            return position.clip(None, most).astype(dtype)
        return position if (position > most).any() else position.astype(dtype, copy=False)

    def local_len(self, length: Any, rank: Any) -> Any:
        """How many of the first `length` positions `rank` holds."""
        self._check(rank)
        whole_runs, last = length // self.interleave, self.owner(length)
        runs = whole_runs // self.size + (rank < last)
        return runs * self.interleave + (rank == last) * (length % self.interleave)

    def _check(self, rank: Any) -> None:
        if type(rank) is int and 0 <= rank < self.size:
            return
        if not is_on_gpu(rank) and (wrong := np.extract((rank < 0) | (rank >= self.size), rank)).size:
            raise ValueError(f"rank must be from 0 to {self.size - 1}, got {wrong[0]}")


def _is_narrow(value: Any) -> bool:
    return hasattr(value, "dtype") and value.dtype.kind in "iu" and value.dtype.itemsize < 8


def local_lens(layout: Layout, lengths: Any, rank: Any) -> Any:
    """`Layout.local_len` for int64 NumPy arrays, in few passes: it is on the path of every step."""
    size, interleave = layout.size, layout.interleave
    if interleave == 1:
        return (lengths + (size - 1 - rank)) // size
    turns, rest = np.divmod(lengths, size * interleave)
    return turns * interleave + np.minimum(np.maximum(rest - rank * interleave, 0), interleave)
