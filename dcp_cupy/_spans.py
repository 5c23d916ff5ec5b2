"""A run of global positions from each request, and how the ranks hold them."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from dcp_cupy._arrays import Array, DType, Shape, round_up
from dcp_cupy._layout import Layout, local_lens


@functools.cache
def _column_of_ranks(size: int) -> Array:
    return np.arange(size)[:, None]


class Spans:
    """Request i's positions `starts[i]` up to `starts[i] + lens[i]`.

    Attributes:
        firsts: `[W, requests]`, the local index of each rank's first token of each span.
        counts: `[W, requests]`, how many tokens of it the rank has.
        totals: how many tokens each rank has in all.
    """

    def __init__(self, layout: Layout, starts: Array, lens: Array) -> None:
        self.layout, self.starts, self.lens = layout, starts, lens
        self.firsts = local_lens(layout, starts, _column_of_ranks(layout.size))
        self.counts = local_lens(layout, starts + lens, _column_of_ranks(layout.size)) - self.firsts
        self.totals: list[int] = np.add.reduce(self.counts, axis=1).tolist()
        self.tokens = sum(self.totals)

    def only_rows(self, first: int, count: int) -> "Spans":
        """What falls in these rows when the spans are laid end to end."""
        offsets = self.lens.cumsum() - self.lens
        before, upto = np.clip(np.stack([first - offsets, first + count - offsets]), 0, self.lens)
        return Spans(self.layout, self.starts + before, upto - before)

    def slot_offsets(self, rows: Sequence[tuple[Shape, DType]]) -> list[int]:
        """Where each kind of row starts in a mailbox slot, and last the size of the slot."""
        offsets = [0]
        for shape, dtype in rows:
            offsets.append(round_up(offsets[-1] + max(self.totals) * math.prod(shape) * dtype.itemsize, 16))
        return offsets
