"""Checks a step's lengths and page table."""

import functools
from typing import Any

import numpy as np

from dcp_cupy import _arrays
from dcp_cupy._arrays import INT32, INT32_MAX, Array, DType, check_array, host_lengths, is_on_gpu
from dcp_cupy._constants import NO_WINDOW
from dcp_cupy._exchange.arguments import device_integers
from dcp_cupy._groups.context import Context
from dcp_cupy._layout import local_lens
from dcp_cupy._step import Geometry, Step, largest


def make_step(
    ctx: Context, g: Geometry, seq_lens: Any, q_lens: Any, page_table: Any, rejected: Any
) -> tuple[Step, Array, Array]:
    """Also gives the table's columns that the step needs, and `rejected` if it is still to be subtracted.

    Both may be the caller's own memory.
    """
    step = Step(host_lengths("seq_lens", seq_lens), host_lengths("q_lens", q_lens))
    table = _integers(ctx, "page_table", page_table, ("requests", "width"))
    # The limits hold before `rejected`, which the host may never see.
    longest = largest(step.seq_lens)
    _check_lengths(g, step, len(table), longest)
    # Rank 0 holds the most, so checking its need makes every rank raise together.
    step.width = g.pages_for(longest, 0)
    if table.shape[1] < step.width:
        raise ValueError(
            f"page_table must be at least {step.width} wide for {longest} tokens, got {table.shape[1]}"
        )
    needed = table[:, : step.width]
    if rejected is not None:
        rejected = _integers(ctx, "rejected", rejected, ("requests",))
        check_array(ctx.xp if is_on_gpu(rejected) else np, "rejected", rejected, step.seq_lens.shape)
        if not is_on_gpu(rejected):
            step.seq_lens -= _checked_rejected(step, host_lengths("rejected", rejected))
            rejected = None
    step.is_exact = rejected is None
    if is_on_gpu(table):
        return step, needed, rejected
    if rejected is not None:  # which ids are in use is not known here, so bad ones must stay bad
        fits = np.can_cast(needed.dtype, INT32)
        return step, needed if fits else np.where(needed >> 31, -1, needed.astype(INT32)), rejected
    dense = table if table.flags.c_contiguous else np.ascontiguousarray(needed)
    step.top_page = _top_page(dense, *_pages_in_use(g, step))
    _, request, key = step.own_tokens(g)
    if len(key):
        column, slot = np.divmod(key, g.page_size)
        page = table[request, column].astype(np.int64)
        _check_slots(g, page, slot)
        step.overwrite = _overwrite(g, step, needed, request, page, slot)
    return step, needed, None


def _integers(ctx: Context, name: str, values: Any, axes: tuple[str, ...]) -> Array:
    """Left where they are, except that `check=True` waits for them and so gets the host's stricter checks."""
    if not is_on_gpu(values):
        return _arrays.host_integers(name, values, len(axes))
    values = device_integers(ctx, name, values, len(axes))
    check_array(ctx.xp, name, values, axes)
    return ctx.fetch(values) if ctx.compares_calls else values


def _checked_rejected(step: Step, rejected: Array) -> Array:
    earlier = step.seq_lens - step.q_lens
    if np.count_nonzero(rejected > earlier):
        i = (rejected > earlier).argmax()
        raise ValueError(
            f"rejected[{i}] is {rejected[i]}, but the request has only {earlier[i]} earlier tokens"
        )
    return rejected


def _check_lengths(g: Geometry, step: Step, table_rows: int, longest: int) -> None:
    seq_lens, q_lens = step.seq_lens, step.q_lens
    if not len(seq_lens) == len(q_lens) == table_rows:
        raise ValueError(
            "seq_lens, q_lens and page_table must have an entry for each request, "
            f"got {len(seq_lens)}, {len(q_lens)} and {table_rows}"
        )
    if len(seq_lens) > g.max_requests:
        raise ValueError(f"seq_lens has {len(seq_lens)} requests, but max_requests is {g.max_requests}")
    if step.tokens > g.max_tokens:
        raise ValueError(f"q_lens has {step.tokens} tokens, but max_tokens is {g.max_tokens}")
    if longest > g.max_context:
        i = seq_lens.argmax()
        raise ValueError(f"seq_lens[{i}] is {seq_lens[i]}, but max_context is {g.max_context}")
    if np.count_nonzero(q_lens > seq_lens):
        i = (q_lens > seq_lens).argmax()
        raise ValueError(
            f"q_lens[{i}] is {q_lens[i]}, but seq_lens[{i}], which includes it, is {seq_lens[i]}"
        )


def _pages_in_use(g: Geometry, step: Step) -> tuple[Array, Array, Array]:
    """The requests that use pages, and their columns [first, end): all but those behind every window."""
    first_key, end_key = 0, local_lens(g.layout, step.seq_lens, g.rank)
    if g.scoring.window == NO_WINDOW:
        (rows,) = end_key.nonzero()
    else:  # without a query there is no window to be in
        first_key = local_lens(g.layout, step.context(g.scoring)[0], g.rank)
        (rows,) = ((first_key < end_key) & (step.q_lens > 0)).nonzero()
        first_key = first_key[rows]
    return rows, first_key // g.page_size, (end_key[rows] + (g.page_size - 1)) // g.page_size


def _top_page(table: Array, rows: Array, first: Array, end: Array) -> int:
    """The highest id in those columns. It reads the table once, since it can be a megabyte."""
    if not len(rows):
        return -1
    bounds = (rows * table.shape[1]).repeat(2)
    bounds[::2] += first
    bounds[1::2] += end
    unsigned, limit = _as_unsigned(table.dtype)
    ids = table.reshape(-1)[: bounds[-1]].view(unsigned)
    tops = np.maximum.reduceat(ids, bounds[:-1])[::2]
    if (top := largest(tops)) > limit:
        begin, end = bounds.reshape(-1, 2)[tops.argmax()]
        row, column = divmod(begin + ids[begin:end].argmax(), table.shape[1])
        raise ValueError(
            f"page_table[{row}, {column}] must be a page id, from 0 on, got {table[row, column]}"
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


def _lookalikes(table: Array, request: Array, page: Array) -> tuple[Array, Array]:
    """Rows and columns of the table among which are all that have a page of their request's new tokens."""
    (starts,) = np.concatenate([[True], request[1:] != request[:-1]]).nonzero()
    rows, page = request[starts], page.astype(table.dtype)
    if len(rows) == len(request):
        alike = table[rows] == page[:, None]
    else:
        lowest, highest = (pick.reduceat(page, starts)[:, None] for pick in (np.minimum, np.maximum))
        alike = (lowest <= (held := table[rows])) & (held <= highest)
    index, column = np.divmod(alike.reshape(-1).nonzero()[0], table.shape[1])
    return rows[index], column


def _overwrite(g: Geometry, step: Step, table: Array, request: Array, page: Array, slot: Array) -> str:
    """Says which new token would be stored over an earlier one that its request still sees, if any."""
    row, column = _lookalikes(table, request, page)
    if len(row) == 1 + np.count_nonzero(request[1:] != request[:-1]):  # one column each, as in most steps
        return ""
    # Each request's pages of new tokens are numbered, and their slots laid end to end.
    pairs, number = np.unique(request << 32 | page, return_inverse=True)
    places = np.sort(number * g.page_size + slot)
    number = pairs.searchsorted(wanted := row << 32 | table[row, column].astype(np.int64))
    # In a column, the earlier tokens that are still seen fill one range of slots.
    seen = local_lens(g.layout, np.array([step.context(g.scoring)[0], step.seq_lens - step.q_lens]), g.rank)
    slots = (seen[:, row] - column * g.page_size).clip(0, g.page_size)
    low, high = places.searchsorted(number * g.page_size + slots)
    for hit in np.flatnonzero((pairs[number] == wanted) & (low < high))[:1]:
        at = places[low[hit]] % g.page_size
        position = g.layout.position(column[hit] * g.page_size + at, g.rank)
        return (
            f"page_table[{row[hit]}] on rank {g.rank} sends a new token to slot {at} of page "
            f"{table[row[hit], column[hit]]}, which holds position {position} of that request"
        )
    return ""
