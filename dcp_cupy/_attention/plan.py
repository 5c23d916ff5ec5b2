"""Checks a step's lengths and page table, and finds where its new tokens go."""

from typing import Any

import numpy as np

from dcp_cupy._arrays import INT32, INT32_MAX, Array, ceil_div, host_integers, host_lengths
from dcp_cupy._layout import local_lens
from dcp_cupy._step import Geometry, Step, ragged


def make_step(g: Geometry, seq_lens: Any, q_lens: Any, page_table: Any) -> Step:
    seq_lens, q_lens = host_lengths("seq_lens", seq_lens), host_lengths("q_lens", q_lens)
    table = host_integers("page_table", page_table, 2)
    _check_lengths(g, seq_lens, q_lens, table)
    # Rank 0 holds the most, so checking its need makes every rank raise together.
    longest = int(seq_lens.max(initial=0))
    width = g.pages_for(longest, 0)
    if table.shape[1] < width:
        raise ValueError(
            f"page_table must be at least {width} wide for {longest} tokens, got {table.shape[1]}"
        )
    table = np.ascontiguousarray(table[:, :width])
    top_page = _top_page(table, *_pages_in_use(g, seq_lens, q_lens))
    table = table.astype(INT32)
    return Step(seq_lens, q_lens, table, _slots(g, seq_lens, q_lens, table), top_page)


def _check_lengths(g: Geometry, seq_lens: Array, q_lens: Array, table: Array) -> None:
    if not len(seq_lens) == len(q_lens) == len(table):
        raise ValueError(
            "seq_lens, q_lens and page_table must have an entry for each request, "
            f"got {len(seq_lens)}, {len(q_lens)} and {len(table)}"
        )
    if len(seq_lens) > g.max_requests:
        raise ValueError(f"seq_lens has {len(seq_lens)} requests, but max_requests is {g.max_requests}")
    if q_lens.sum() > g.max_tokens:
        raise ValueError(f"q_lens has {q_lens.sum()} tokens, but max_tokens is {g.max_tokens}")
    if seq_lens.max(initial=0) > g.max_context:
        i = seq_lens.argmax()
        raise ValueError(f"seq_lens[{i}] is {seq_lens[i]}, but max_context is {g.max_context}")
    if (q_lens > seq_lens).any():
        i = (q_lens > seq_lens).argmax()
        raise ValueError(
            f"q_lens[{i}] is {q_lens[i]}, but seq_lens[{i}], which includes it, is {seq_lens[i]}"
        )


def _pages_in_use(g: Geometry, seq_lens: Array, q_lens: Array) -> tuple[Array, Array]:
    """Each request's columns [first, end) of the table: all its pages but those behind every window."""
    bounds = np.array([g.scoring.first_visible(seq_lens - q_lens), seq_lens])
    first_key, end_key = local_lens(g.layout, bounds, g.rank)
    if g.scoring.window < INT32_MAX:  # without a query there is no window to be in
        end_key = end_key * (q_lens > 0)
    first = first_key // g.page_size
    return first, np.where(first_key < end_key, ceil_div(end_key, g.page_size), first)


def _top_page(table: Array, first: Array, end: Array) -> int:
    """The highest id in those columns. It reads the table once, since it can be a megabyte."""
    rows = np.flatnonzero(first < end)
    if not len(rows):
        return -1
    bounds = (np.stack([first[rows], end[rows]], axis=1) + (rows * table.shape[1])[:, None]).reshape(-1)
    # As unsigned numbers, negative ids are the highest of all.
    unsigned = table.reshape(-1)[: bounds[-1]].view(table.dtype.str.replace("i", "u"))
    tops = np.maximum.reduceat(unsigned, bounds[:-1])[::2]
    if int(tops.max()) > min(np.iinfo(table.dtype).max, INT32_MAX):
        row = rows[tops.argmax()]
        column = first[row] + table[row, first[row] : end[row]].view(unsigned.dtype).argmax()
        raise ValueError(
            f"page_table[{row}, {column}] must be a page id, from 0 on, got {table[row, column]}"
        )
    return int(tops.max())


def _slots(g: Geometry, seq_lens: Array, q_lens: Array, table: Array) -> Array:
    request, index = ragged(q_lens)
    position = (seq_lens - q_lens)[request] + index
    owned = np.flatnonzero(g.layout.owner(position) == g.rank)
    column, slot = np.divmod(g.layout.local_index(position[owned]), g.page_size)
    page = table[request[owned], column]
    places = np.sort(page * np.int64(g.page_size) + slot)
    if (clashes := places[1:][places[1:] == places[:-1]]).size:
        page, slot = divmod(clashes[0], g.page_size)
        raise ValueError(f"page_table sends two new tokens to slot {slot} of page {page}")
    slots = np.full((len(position), 2), -1, INT32)
    slots[owned, 0], slots[owned, 1] = page, slot
    return slots
