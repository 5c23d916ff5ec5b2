"""Checks a page table on the host, at a cost that follows the ids in use and not the table's size."""

import contextvars
import functools

import numpy as np

from dcp_cupy._arrays import INT32_MAX, Array, DType, ceil_div, largest
from dcp_cupy._constants import NO_WINDOW
from dcp_cupy._layout import local_lens
from dcp_cupy._step import Geometry, Step, ragged

_FEW = 128  # new tokens, whose pages a set tells apart in less time than sorting does
_SMALL = 2**15  # ids, which are read in less time than it takes to pick some of them
# With its usual buffer, NumPy copies a column out to the width of the rows that it is compared with.
_UNBUFFERED = contextvars.Context()
_UNBUFFERED.run(np.setbufsize, 256)


def checked_ids(g: Geometry, step: Step, table: Array, width: int) -> Array:
    """The first `width` columns or, if most of those are unused, each request's ids laid end to end.

    It fills in the step's `table_starts`, `top_page` and `overwrite`.
    """
    keys = local_lens(g.layout, step.seq_lens, g.rank)
    counts = (keys + (g.page_size - 1)) // g.page_size
    if table.size > _SMALL and table.size > 8 * np.add.reduce(counts):
        starts = step.table_starts = np.concatenate([[0], counts.cumsum()])
        ids = flat = _packed(table, starts, counts)
    else:
        ids = table[:, :width]
        dense = table if table.flags.c_contiguous else np.ascontiguousarray(ids)
        flat, starts = dense.reshape(-1), row_starts(*dense.shape)
    step.top_page = _top_page(flat, starts, *_columns_in_use(g, step, keys, counts))
    request, key = step.own_tokens(g, keys)
    if len(key):
        column, slot = np.divmod(key, g.page_size)
        page = table[request, column]
        if len(key) > _FEW or len(set(page.tolist())) < len(key):
            _check_slots(g, page.astype(np.int64), slot)
        if not _occur_once(ids, request, page):
            step.overwrite = _overwrite(g, step, flat, starts, request, page.astype(np.int64), slot)
    return ids


@functools.lru_cache(maxsize=256)
def row_starts(rows: int, width: int) -> Array:
    """Where each row of a table starts, and where the last ends."""
    return np.arange(rows + 1) * width


def _packed(table: Array, starts: Array, counts: Array) -> Array:
    if not table.flags.c_contiguous:
        return table[ragged(counts)]
    places = (row_starts(*table.shape) - starts)[:-1].repeat(counts)  # one index is thrice as quick as two
    places += np.arange(len(places))
    return table.reshape(-1).take(places)


def _keys_seen(g: Geometry, step: Step) -> tuple[Array, Array, Array]:
    """Ranges of local keys that some query sees: (request, begin, end). They may overlap, or be empty."""
    if step.has_ranges:
        request, (_, begin, end, _) = step.requests, step.all_masks(g.scoring)
    else:
        request, (begin, count) = np.arange(len(step.q_lens)), step.context(g.scoring)
        end = begin + count
    return request, *local_lens(g.layout, np.array([begin, end]), g.rank)


def _columns_in_use(g: Geometry, step: Step, keys: Array, counts: Array) -> tuple[Array, Array, Array]:
    """Runs of columns, (request, first or None for 0, end), which are apart and in the table's order."""
    if g.scoring.window == NO_WINDOW and not step.has_ranges:
        (rows,) = keys.nonzero()
        return rows, None, counts[rows]
    ranges = np.array(_keys_seen(g, step))
    if may_overlap := step.has_ranges or step.has_store_lens:
        first_new = local_lens(g.layout, step.seq_lens - step.store_lens, g.rank)
        ranges = np.hstack([ranges, [np.arange(len(keys)), first_new, keys]])
    rows, begin, end = ranges[:, ranges[1] < ranges[2]]
    columns = rows, begin // g.page_size, ceil_div(end, g.page_size)
    return _united(*columns) if may_overlap and len(rows) else columns


def _united(rows: Array, first: Array, end: Array) -> tuple[Array, Array, Array]:
    """Sorts runs of columns, and joins those that touch."""
    order = np.argsort(starts := rows << 32 | first, kind="stable")
    starts, reached = starts[order], np.maximum.accumulate((rows << 32 | end)[order])
    (gaps,) = (starts[1:] > reached[:-1]).nonzero()
    starts, ends = starts[np.append(0, gaps + 1)], reached[np.append(gaps, -1)]
    return starts >> 32, starts & INT32_MAX, ends & INT32_MAX


def _top_page(flat: Array, starts: Array, rows: Array, first: Array, end: Array) -> int:
    """The highest id in those columns. It reads the table once, since it can be a megabyte."""
    if not len(rows):
        return -1
    bounds = starts[rows].repeat(2)
    if first is not None:
        bounds[::2] += first
    bounds[1::2] += end
    unsigned, limit = _as_unsigned(flat.dtype)
    ids = flat[: bounds[-1]].view(unsigned)
    tops = np.maximum.reduceat(ids, bounds[:-1])[::2]
    if (top := largest(tops)) > limit:
        row, (begin, end) = rows[tops.argmax()], bounds.reshape(-1, 2)[tops.argmax()]
        at = begin + ids[begin:end].argmax()
        raise ValueError(
            f"page_table[{row}, {at - starts[row]}] must be a page id, from 0 on, got {flat[at]}"
        )
    return top


@functools.cache
def _as_unsigned(dtype: DType) -> tuple[DType, int]:
    """The type in which negative ids are the highest of all, and the highest valid id."""
    return np.dtype(dtype.str.replace("i", "u")), min(np.iinfo(dtype).max, INT32_MAX)


def _check_slots(g: Geometry, page: Array, slot: Array) -> None:
    places = page * g.page_size + slot
    places.sort()
    if np.count_nonzero(clashes := places[1:] == places[:-1]):
        page, slot = divmod(places[clashes.argmax()], g.page_size)
        raise ValueError(f"page_table sends two new tokens to slot {slot} of page {page}")


def _occur_once(ids: Array, request: Array, page: Array) -> bool:
    """True if one quick look shows that no new token's page is in its request's row twice."""
    if ids.ndim == 1 or len(page) * ids.shape[1] > max(ids.size, _SMALL):
        return False
    matches = _UNBUFFERED.copy().run(np.equal, ids[request], page[:, None])
    return np.count_nonzero(matches) == len(page)


def _lookalikes(flat: Array, starts: Array, request: Array, page: Array) -> Array:
    """Places in the table among which are all that have a page of their request's new tokens."""
    (firsts,) = np.concatenate([[True], request[1:] != request[:-1]]).nonzero()
    bounds = np.zeros((2, len(starts) - 1), flat.dtype)
    bounds[0] = 1  # an empty range
    bounds[:, request[firsts]] = np.minimum.reduceat(page, firsts), np.maximum.reduceat(page, firsts)
    lowest, highest = (each.repeat(starts[1:] - starts[:-1]) for each in bounds)
    return ((lowest <= flat) & (flat <= highest)).nonzero()[0]


def _overwrite(
    g: Geometry, step: Step, flat: Array, starts: Array, request: Array, page: Array, slot: Array
) -> str:
    """Says which new token would be stored over an earlier one that its request still sees, if any."""
    found = _lookalikes(flat, starts, request, page)
    if len(found) == 1 + np.count_nonzero(request[1:] != request[:-1]):  # one column each
        return ""
    row = starts.searchsorted(found, "right") - 1
    column, held = found - starts[row], flat[found].astype(np.int64)
    # Each request's pages of new tokens are numbered, and their slots laid end to end.
    pairs, number = np.unique(request << 32 | page, return_inverse=True)
    places = np.sort(number * g.page_size + slot)
    number = pairs.searchsorted(wanted := row << 32 | held)
    # In a column, the earlier tokens that may still be seen fill one range of slots.
    earlier = np.array([step.context(g.scoring)[0], step.seq_lens - step.store_lens])
    slots = (local_lens(g.layout, earlier, g.rank)[:, row] - column * g.page_size).clip(0, g.page_size)
    low, high = places.searchsorted(number * g.page_size + slots)
    for hit in np.flatnonzero((pairs[number] == wanted) & (low < high)):
        keys = column[hit] * g.page_size + places[low[hit] : high[hit]] % g.page_size
        if step.has_ranges:  # which may leave gaps
            owner, begin, end = _keys_seen(g, step)
            keys = keys[((owner == row[hit]) & (begin <= keys[:, None]) & (keys[:, None] < end)).any(axis=1)]
        for key in keys[:1]:
            return (
                f"page_table[{row[hit]}] on rank {g.rank} sends a new token to slot {key % g.page_size} of "
                f"page {held[hit]}, which holds position {g.layout.position(key, g.rank)} of that request"
            )
    return ""
