"""Checks a step's lengths and page table."""

from typing import Any

import numpy as np

from dcp_cupy import _arrays
from dcp_cupy._arrays import INT32, Array, check_array, host_lengths, is_on_gpu
from dcp_cupy._attention.page_table import checked_ids, row_starts
from dcp_cupy._exchange.arguments import device_integers
from dcp_cupy._groups.context import Context
from dcp_cupy._step import Geometry, Step, largest


def make_step(
    ctx: Context, g: Geometry, seq_lens: Any, q_lens: Any, page_table: Any, rejected: Any
) -> tuple[Step, Array, Array]:
    """Also gives the page ids that the step needs, and `rejected` if it is still to be subtracted.

    Both may be the caller's own memory.
    """
    step = Step(host_lengths("seq_lens", seq_lens), host_lengths("q_lens", q_lens))
    table = _integers(ctx, "page_table", page_table, ("requests", "width"))
    # The limits hold before `rejected`, which the host may never see.
    longest = largest(step.seq_lens)
    _check_lengths(g, step, len(table), longest)
    # Rank 0 holds the most, so checking its need makes every rank raise together.
    width = g.pages_for(longest, 0)
    if table.shape[1] < width:
        raise ValueError(
            f"page_table must be at least {width} wide for {longest} tokens, got {table.shape[1]}"
        )
    needed, step.table_starts = table[:, :width], row_starts(len(table), width)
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
    return step, checked_ids(g, step, table, width), None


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
