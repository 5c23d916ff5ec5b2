"""Cuts a step's attention evenly over a fixed grid. kernels/common/work.cuh reads the result.

A unit is a block of query rows that read the same keys. The units' keys are laid end to end, with a fixed
charge at the start of each, and that line is cut into equal lengths, one for each block of the grid.
"""

from typing import NamedTuple

import numpy as np

from dcp_cupy._arrays import INT32, Array, ceil_div
from dcp_cupy._ops.cuda.programs import Loop
from dcp_cupy._step import Geometry, Step, ragged

_GRAIN = 16  # keys; cuts fall on multiples of it
_CHARGE = 8  # what it costs to start and finish a piece, in grains
_LEAST_SHARE = 4  # grains; thinner pieces cost more to merge than they save
_UNIT_WORDS = 8


class WorkList(NamedTuple):
    """The int32 arrays of `Plan` in kernels/common/args.cuh."""

    tokens: Array
    cuts: Array
    units: Array
    table: Array
    slots: Array
    splits: Array


class Scheduler:
    def __init__(self, geometry: Geometry, loop: Loop) -> None:
        self._geometry, self._loop = geometry, loop
        self.heads_per_kv = geometry.q_heads // geometry.kv_heads
        self.unit_heads = max(n for n in range(1, loop.unit_rows + 1) if self.heads_per_kv % n == 0)
        self._unit_tokens = loop.unit_rows // self.unit_heads
        self._first_heads = np.arange(0, geometry.q_heads, self.unit_heads)

    def capacities(self) -> WorkList:
        """The most words that each array can have."""
        g, groups = self._geometry, len(self._first_heads)
        runs = min(g.max_tokens, g.max_requests + g.max_tokens // self._unit_tokens)
        return WorkList(
            tokens=1,
            cuts=2 * (self._loop.blocks + 1),
            units=_UNIT_WORDS * runs * groups,
            table=g.max_requests * g.pages_for(g.max_context, 0),
            slots=2 * g.max_tokens,
            splits=2 * g.max_tokens * groups,
        )

    def schedule(self, step: Step) -> WorkList:
        g, groups = self._geometry, len(self._first_heads)
        # A run is the tokens of a unit. It has one unit for each group of heads.
        request, index = ragged(ceil_div(step.q_lens, self._unit_tokens))
        offset = index * self._unit_tokens
        tokens = np.minimum(step.q_lens[request] - offset, self._unit_tokens)
        position = (step.seq_lens - step.q_lens)[request] + offset

        units: Array = np.empty((len(request), groups, _UNIT_WORDS), INT32)
        units[..., 0] = (request * step.table.shape[1])[:, None]
        units[..., 1] = (step.first_rows[request] + offset)[:, None]
        units[..., 2] = (tokens * self.unit_heads)[:, None]
        units[..., 3] = self._first_heads
        units[..., 4] = position[:, None]
        units[..., 5] = 0
        units[..., 6] = g.layout.local_len(position + tokens, g.rank)[:, None]
        units[..., 7] = self._first_heads // self.heads_per_kv
        units = units.reshape(-1, _UNIT_WORDS)
        cuts = self._cut(keys=units[:, 6] - units[:, 5], rows=units[:, 2])

        # The blocks that continue a unit are consecutive, and the last is the last to start in it.
        continued = np.bincount(cuts[cuts[:, 1] > 0, 0], minlength=len(units)).reshape(-1, groups)
        second_block = (
            np.searchsorted(cuts[:, 0], np.arange(len(units)), "right").reshape(-1, groups) - continued
        )
        run, token = ragged(tokens)
        splits = np.empty((step.tokens, groups, 2), INT32)
        splits[..., 0] = second_block[run] * self._loop.unit_rows + (token * self.unit_heads)[:, None]
        splits[..., 1] = continued[run] + 1
        return WorkList(np.array([step.tokens], INT32), cuts, units, step.table, step.slots, splits)

    def _cut(self, keys: Array, rows: Array) -> Array:
        """Where each block starts, and the last ends, as (unit, key offset)."""
        weights = np.ones(len(keys) + 1, np.int64)
        weights[:-1] = ceil_div(rows, self._loop.free_rows)
        starts = np.zeros(len(keys) + 1, np.int64)
        np.cumsum(_CHARGE + ceil_div(keys, _GRAIN) * weights[:-1], out=starts[1:])
        share = max(_LEAST_SHARE, weights.max(), ceil_div(starts[-1], self._loop.blocks))
        marks = np.minimum(np.arange(self._loop.blocks + 1) * share, starts[-1])
        cuts = np.empty((len(marks), 2), INT32)
        cuts[:, 0] = unit = np.searchsorted(starts, marks, "right") - 1
        cuts[:, 1] = np.maximum(marks - starts[unit] - _CHARGE, 0) // weights[unit] * _GRAIN
        return cuts
