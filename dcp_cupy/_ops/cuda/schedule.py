"""Cuts a step's attention evenly over a fixed grid. kernels/common/work.cuh reads the result.

A unit is a block of query rows that read the same keys. The units' keys are laid end to end, with a fixed
charge at the start of each, and that line is cut into equal lengths, one for each block of the grid.

When a KV head has too many query heads for one unit, each of those sibling units lies on a line of its own.
The lines are cut alike, so siblings read the same keys at the same time, and all but one read them from L2.
"""

from typing import NamedTuple

import numpy as np

from dcp_cupy._arrays import INT32, Array, ceil_div
from dcp_cupy._ops.cuda.programs import Loop, unit_heads
from dcp_cupy._step import Geometry, Step, ragged, starts_of

_CHARGE = 128  # what it costs to start and finish a piece, in keys
_LEAST_SHARE = 64  # keys; thinner pieces cost more to merge than they save
_UNIT_WORDS = 8
_NOTHING = np.empty(0, INT32)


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
        self.unit_heads = unit_heads(geometry, loop.unit_rows)
        self._unit_tokens = loop.unit_rows // self.unit_heads
        siblings = geometry.head_group // self.unit_heads
        self._lines = siblings if siblings <= loop.blocks else 1
        # [line, 1, unit of a run on that line]
        self._first_heads = (
            np.arange(0, geometry.q_heads, self.unit_heads).reshape(-1, self._lines).T[:, None]
        )
        self._kv_heads = geometry.kv_head(self._first_heads)

    def capacities(self) -> WorkList:
        """The most words that each array can have."""
        g, groups = self._geometry, self._first_heads.size
        chunks = ceil_div(g.max_tokens, g.chunk_rows)
        runs = min(g.max_tokens, g.max_requests + chunks + g.max_tokens // self._unit_tokens)
        return WorkList(
            tokens=1,
            cuts=2 * chunks * (self._loop.blocks + 1),
            units=_UNIT_WORDS * runs * groups,
            table=g.max_requests * g.pages_for(g.max_context, 0) if g.paged else 0,
            slots=2 * g.max_tokens if g.paged else 0,
            splits=2 * g.max_tokens * groups,
        )

    def schedule(self, step: Step, loop: Loop) -> WorkList:
        """`loop` says what keys cost. It has the grid and the units of the loop given at construction."""
        g = self._geometry
        chunks, earlier_units = [], 0
        for first in range(0, max(1, step.tokens), g.chunk_rows):
            cuts, units, splits = self._schedule_chunk(step.only_rows(first, g.chunk_rows), loop)
            cuts[:, 0] += earlier_units
            earlier_units += len(units)
            chunks.append((cuts, units, splits))
        cuts, units, splits = (
            chunks[0] if len(chunks) == 1 else map(np.concatenate, zip(*chunks, strict=True))
        )
        table, slots = (step.table, step.slots) if g.paged else (_NOTHING, _NOTHING)
        return WorkList(np.array([step.tokens], INT32), cuts, units, table, slots, splits)

    def _schedule_chunk(self, step: Step, loop: Loop) -> tuple[Array, Array, Array]:
        g, (lines, _, per_run) = self._geometry, self._first_heads.shape
        # A run is the tokens of a unit. It has one unit for each group of heads.
        request, index = ragged(ceil_div(step.q_lens, self._unit_tokens))
        offset = index * self._unit_tokens
        tokens = np.minimum(step.q_lens[request] - offset, self._unit_tokens)
        position = (step.seq_lens - step.q_lens)[request] + offset
        begins, ends = step.visible_keys(g, request, np.array([position, position + tokens - 1]))
        table = request * step.table.shape[1] if g.paged else starts_of(step.key_counts)[request]

        units = np.empty((lines, len(request), per_run, _UNIT_WORDS), INT32)
        units[..., 0] = table[:, None]
        units[..., 1] = (step.first_rows[request] + offset)[:, None]
        units[..., 2] = (tokens * self.unit_heads)[:, None]
        units[..., 3] = self._first_heads
        units[..., 4] = position[:, None]
        units[..., 5] = begins[0, :, None]
        units[..., 6] = ends[1, :, None]
        units[..., 7] = self._kv_heads
        line = units[0].reshape(-1, _UNIT_WORDS)
        blocks, line_numbers = self._loop.blocks // lines, np.arange(lines)
        line_cuts = self._cut(loop, keys=line[:, 6] - line[:, 5], rows=line[:, 2], blocks=blocks)
        cuts = np.zeros((self._loop.blocks + 1, 2), INT32)
        cuts[:, 0] = lines * len(line)
        by_line = cuts[: lines * blocks].reshape(lines, blocks, 2)
        by_line[...] = line_cuts
        by_line[..., 0] += (line_numbers * len(line))[:, None]

        # The blocks that continue a unit are consecutive, and the last is the last to start in it.
        continued = np.bincount(line_cuts[line_cuts[:, 1] > 0, 0], minlength=len(line))
        second_block = np.searchsorted(line_cuts[:, 0], np.arange(len(line)), "right") - continued
        run, token = ragged(tokens)
        splits = np.empty((step.tokens, per_run, lines, 2), INT32)
        extra_block = second_block.reshape(-1, per_run, 1)[run] + (line_numbers * blocks - 1)
        splits[..., 0] = extra_block * self._loop.unit_rows + (token * self.unit_heads)[:, None, None]
        splits[..., 1] = continued.reshape(-1, per_run, 1)[run] + 1
        return cuts, units.reshape(-1, _UNIT_WORDS), splits.reshape(step.tokens, per_run * lines, 2)

    @staticmethod
    def _cut(loop: Loop, keys: Array, rows: Array, blocks: int) -> Array:
        """Where each block starts, as (unit, key offset). Costs are counted in grains of keys."""
        grain = loop.grain
        charge = _CHARGE // grain
        weights = np.ones(len(keys) + 1, np.int64)
        weights[:-1] = ceil_div(rows, loop.free_rows)
        starts = np.zeros(len(keys) + 1, np.int64)
        np.cumsum(charge + ceil_div(keys, grain) * weights[:-1], out=starts[1:])
        share = max(_LEAST_SHARE // grain, weights.max(), ceil_div(starts[-1], blocks))
        marks = np.minimum(np.arange(blocks) * share, starts[-1])
        cuts = np.empty((blocks, 2), INT32)
        cuts[:, 0] = unit = np.searchsorted(starts, marks, "right") - 1
        cuts[:, 1] = np.maximum(marks - starts[unit] - charge, 0) // weights[unit] * grain
        return cuts
