"""A run of global positions from each request, and how the ranks hold them."""

import math
from collections.abc import Sequence

import numpy as np

from dcp_cupy._arrays import Array, DType, Shape, round_up
from dcp_cupy._constants import MAX_RANKS
from dcp_cupy._layout import Layout, local_lens
from dcp_cupy._step import clip_runs, starts_of

_RANKS = np.arange(MAX_RANKS)[:, None]


class Spans:
    """Request i's positions `starts[i]` up to `starts[i] + lens[i]`.

    Attributes:
        firsts, local_ends: `[W, requests]`, where each span starts and ends among each rank's tokens.
        counts: `[W, requests]`, how many tokens of it the rank has.
        totals: how many tokens each rank has in all.
    """

    def __init__(self, layout: Layout, starts: Array, lens: Array) -> None:
        self.layout, self.starts, self.lens, self.ends = layout, starts, lens, starts + lens
        before = local_lens(layout, np.array((starts, self.ends))[:, None], _RANKS[: layout.size])
        self.firsts, self.local_ends = before[0], before[1]
        self.counts = self.local_ends - self.firsts
        self.totals: list[int] = np.add.reduce(self.counts, axis=1).tolist()
        self.tokens = sum(self.totals)

    @property
    def offsets(self) -> Array:
        """Where each span starts when they are laid end to end."""
        return starts_of(self.lens)

    @property
    def row_shifts(self) -> Array:
        """`[W, requests]`: what turns a local index into a row among its rank's tokens of all spans."""
        return np.add.accumulate(self.counts, 1) - self.local_ends

    def only_rows(self, first: int, count: int) -> "Spans":
        """What falls in these rows when the spans are laid end to end."""
        before, upto = clip_runs(self.offsets, self.lens, first, count)
        return Spans(self.layout, self.starts + before, upto - before)

    def slot_offsets(self, rows: Sequence[tuple[Shape, DType]]) -> list[int]:
        """Where each kind of row starts in a buffer slot, and last the size of the slot."""
        offsets, most = [0], max(self.totals)
        for shape, dtype in rows:
            offsets.append(round_up(offsets[-1] + most * math.prod(shape) * dtype.itemsize, 16))
        return offsets
