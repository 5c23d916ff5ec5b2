"""The one form that every mask takes: for each query, a range of positions and a word of holes in it.

Causal attention, windows and `key_range` need only the range. A draft tree is the causal range, with the
nodes that are no ancestors of the query as holes. kernels/plan/amend.cu works the same out on the GPU.
"""

from typing import NamedTuple

import numpy as np

from dcp_cupy._arrays import UINT64, Array
from dcp_cupy._constants import MAX_TREE

_ALL = UINT64.type(2**64 - 1)


class MaskRule(NamedTuple):
    """What `plan` was given, on the host or the GPU: a `key_range`, or `parents`."""

    first: Array = None
    end: Array = None
    parents: Array = None


class Masks(NamedTuple):
    """Query t lies at `position[t]`, and sees the positions from `begin[t]` up to `end[t]`.

    If bit i of `holes[t]` is set, it does not see `end[t] - 1 - i`.
    """

    position: Array
    begin: Array
    end: Array
    holes: Array

    def rows(self, rows: slice) -> "Masks":
        return Masks(*(each[rows] for each in self))

    def counted_from(self, start: Array) -> "Masks":
        return Masks(self.position - start, self.begin - start, self.end - start, self.holes)

    def sees(self, positions: Array) -> Array:
        """`[T, positions]`"""
        seen = (positions >= self.begin[:, None]) & (positions < self.end[:, None])
        if self.holes.any():  # NumPy shifts a word by 64 or more to 0
            seen &= self.holes[:, None] >> (self.end[:, None] - 1 - positions).astype(UINT64) & 1 == 0
        return seen

    def distances(self, positions: Array) -> Array:
        """How far each position lies behind each query. Holes do not count, so in a tree it is by depth."""
        apart = self.position[:, None] - positions
        return apart - np.bitwise_count(self.holes[:, None] & _lowest_bits(apart))

    def words(self) -> Array:
        """int32 `[T, 4]`, as the struct `Mask` of kernels/common/mask.cuh."""
        bounds = np.stack([self.begin, self.end], axis=1, dtype=np.int32, casting="unsafe")
        return np.hstack([bounds, self.holes[:, None].view(np.int32)])

    @staticmethod
    def of_words(position: Array, words: Array) -> "Masks":
        begin, end = words[:, :2].T.astype(np.int64)
        return Masks(position, begin, end, np.ascontiguousarray(words[:, 2:]).view(UINT64)[:, 0])


def _lowest_bits(count: Array) -> Array:
    return ~(_ALL << np.maximum(count, 0).astype(UINT64))


def resolve(rule: MaskRule, position: Array, index: Array, length: Array, window: int) -> Masks:
    """For each query: its position, its index among its request's queries, and the request's length."""
    begin, end, holes = position + 1 - window, position + 1, np.zeros(len(position), UINT64)
    if rule.first is not None:
        begin = np.maximum(begin, rule.first)
    if rule.end is not None:
        end = np.minimum(rule.end, length)
    if rule.parents is not None:
        holes = ~_lineage(rule.parents, index) & _lowest_bits(index + 1)
        begin = position - _reach(holes, window)
    end = np.maximum(end, 0)
    return Masks(position, begin.clip(0, end), end, holes)


def _lineage(parents: Array, index: Array) -> Array:
    """Bit i says whether the query i rows earlier is this or an ancestor. Each round doubles the reach."""
    rows = np.arange(len(index))
    above, bits = np.where(parents < 0, rows, rows - index + parents), np.ones(len(rows), UINT64)
    for _ in range((MAX_TREE - 1).bit_length()):
        bits |= bits[above] << (rows - above).astype(UINT64)
        above = above[above]
    return bits


def _reach(holes: Array, window: int) -> Array:
    """How far back the oldest key of a window lies, if holes do not count."""
    if window > MAX_TREE:
        return window - 1 + np.bitwise_count(holes).astype(np.int64)
    is_key = holes[:, None] >> np.arange(2 * MAX_TREE, dtype=UINT64) & 1 == 0
    return (is_key.cumsum(axis=1) < window).sum(axis=1)
