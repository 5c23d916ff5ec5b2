"""Which rank holds which token."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dcp_cupy._arrays import integer


@dataclass(frozen=True)
class Layout:
    """Tokens dealt to `size` ranks in turn, `interleave` at a time.

    Every method takes ints or integer arrays (NumPy or CuPy) and returns the same.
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
        return pos // (self.size * self.interleave) * self.interleave + pos % self.interleave

    def position(self, local_index: Any, rank: Any) -> Any:
        """The global position of `rank`'s token number `local_index`."""
        turn = local_index // self.interleave * self.size + rank
        return turn * self.interleave + local_index % self.interleave

    def local_len(self, length: Any, rank: Any) -> Any:
        """How many of the first `length` positions `rank` holds."""
        whole_runs, last = length // self.interleave, self.owner(length)
        runs = whole_runs // self.size + (rank < last)
        return runs * self.interleave + (rank == last) * (length % self.interleave)


def local_lens(layout: Layout, lengths: Any, rank: Any) -> Any:
    """`Layout.local_len` for int64 NumPy arrays, in few passes: it is on the path of every step."""
    size, interleave = layout.size, layout.interleave
    if interleave == 1:
        return (lengths + (size - 1 - rank)) // size
    turns, rest = np.divmod(lengths, size * interleave)
    return turns * interleave + np.minimum(np.maximum(rest - rank * interleave, 0), interleave)
