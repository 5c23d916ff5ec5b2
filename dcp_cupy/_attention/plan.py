"""Checks a step's lengths, masks and page table, and the small arguments of calls that move its tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dcp_cupy import _arrays
from dcp_cupy._arrays import INT32, INT32_MAX, Array, check_array, host_lengths, is_on_gpu, largest, type_name
from dcp_cupy._attention.page_table import checked_ids, row_starts
from dcp_cupy._constants import MAX_TREE
from dcp_cupy._exchange.arguments import device_integers
from dcp_cupy._groups.context import Context
from dcp_cupy._masks import MaskRule
from dcp_cupy._step import Geometry, Step, ragged


def make_step(
    ctx: Context, g: Geometry, seq_lens: Any, q_lens: Any, page_table: Any, rejected: Any,
    store_lens: Any = None, key_range: Any = None, parents: Any = None,
) -> tuple[Step, Array, Array]:  # fmt: skip
    """Also gives the page ids that the step needs, and `rejected` if it is still to be subtracted.

    Both may be the caller's own memory.
    """
    step = Step(host_lengths("seq_lens", seq_lens), host_lengths("q_lens", q_lens))
    table = integers(ctx, "page_table", page_table, ("requests", "width"))
    # The limits hold before `rejected`, which the host may never see.
    longest = largest(step.seq_lens)
    _check_sizes(g, step, len(table), longest)
    if parents is not None and (key_range is not None or store_lens is not None):
        raise ValueError("parents excludes key_range and store_lens")
    if store_lens is not None:
        _add_store_lens(g, step, host_lengths("store_lens", store_lens))
    if store_lens is None or key_range is None:
        _check_included("q_lens", step.q_lens, step.seq_lens)
    if key_range is not None or parents is not None:
        step.rule = _key_range(ctx, step, key_range) if parents is None else _tree(ctx, step, parents)
    # Rank 0 holds the most, so checking its need makes every rank raise together.
    width = g.pages_for(longest, 0)
    if table.shape[1] < width:
        raise ValueError(
            f"page_table must be at least {width} wide for {longest} tokens, got {table.shape[1]}"
        )
    needed, step.table_starts = table[:, :width], row_starts(len(table), width)
    if rejected is not None and not is_on_gpu(rejected := _vector(ctx, "rejected", rejected, len(table))):
        step.rejected = _checked_rejected(step, host_lengths("rejected", rejected))
        step.seq_lens -= step.rejected
        rejected = None
    step.is_exact = rejected is None and not (step.rule and any(map(is_on_gpu, step.rule)))
    if is_on_gpu(table):
        return step, needed, rejected
    if rejected is None and (step.is_exact or key_range is None):
        return step, checked_ids(g, step, table, width), None
    fits = np.can_cast(
        needed.dtype, INT32
    )  # which ids are in use is not known here, so bad ones must stay bad
    return step, needed if fits else np.where(needed >> 31, -1, needed.astype(INT32)), rejected


def facts_of(step: Step, rejected: Array) -> dict[str, Any]:
    """What the ranks must agree on."""
    facts = {"seq_lens": step.seq_lens, "q_lens": step.q_lens, "rejected on the GPU": rejected is not None}
    if step.has_store_lens:
        facts["store_lens"] = step.store_lens
    for name, given in zip(("key_range[0]", "key_range[1]", "parents"), step.rule or (), strict=False):
        facts[name] = "on the GPU" if is_on_gpu(given) else given
    return facts


def integers(ctx: Context, name: str, values: Any, axes: tuple[str, ...]) -> Array:
    """Left where they are, except that `check=True` waits for them and so gets the host's stricter checks."""
    if not is_on_gpu(values):
        return _arrays.host_integers(name, values, len(axes))
    values = device_integers(ctx, name, values, len(axes))
    check_array(ctx.xp, name, values, axes)
    return ctx.fetch(values) if ctx.compares_calls and not ctx.ops.capturing() else values


def _vector(ctx: Context, name: str, values: Any, count: int) -> Array:
    values = integers(ctx, name, values, ("n",))
    check_array(ctx.xp if is_on_gpu(values) else np, name, values, (count,))
    return values


def _first(wrong: Array) -> int | None:
    return int(wrong.argmax()) if np.count_nonzero(wrong) else None


def _checked_rejected(step: Step, rejected: Array) -> Array:
    is_causal = not step.rule or step.rule.end is None
    earlier = step.seq_lens - (np.maximum(step.q_lens, step.store_lens) if is_causal else step.store_lens)
    if (i := _first(rejected > earlier)) is not None:
        raise ValueError(
            f"rejected[{i}] is {rejected[i]}, but the request has only {earlier[i]} earlier tokens"
        )
    return rejected


def _check_sizes(g: Geometry, step: Step, table_rows: int, longest: int) -> None:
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


def _check_included(name: str, lens: Array, seq_lens: Array) -> None:
    if (i := _first(lens > seq_lens)) is not None:
        raise ValueError(f"{name}[{i}] is {lens[i]}, but seq_lens[{i}], which includes it, is {seq_lens[i]}")


def _add_store_lens(g: Geometry, step: Step, store_lens: Array) -> None:
    check_array(np, "store_lens", store_lens, step.seq_lens.shape)
    _check_included("store_lens", store_lens, step.seq_lens)
    step.set_store_lens(store_lens)
    if step.stores > g.max_tokens:
        raise ValueError(f"store_lens has {step.stores} tokens, but max_tokens is {g.max_tokens}")


def _key_range(ctx: Context, step: Step, key_range: Any) -> MaskRule:
    if not isinstance(key_range, tuple | list) or len(key_range) != 2 or key_range[1] is None:
        raise TypeError(f"key_range must be a pair (first or None, end), got {type_name(key_range)}")

    def bound(name: str, values: Any) -> Array:
        values = None if values is None else _vector(ctx, name, values, step.tokens)
        return values if values is None or is_on_gpu(values) else host_lengths(name, values)

    first, end = bound("key_range[0]", key_range[0]), bound("key_range[1]", key_range[1])
    if not is_on_gpu(end) and (t := _first(end > step.seq_lens[step.requests])) is not None:
        i = step.requests[t]
        raise ValueError(f"key_range[1][{t}] is {end[t]}, but seq_lens[{i}] is only {step.seq_lens[i]}")
    return MaskRule(first, end)


def _tree(ctx: Context, step: Step, parents: Any) -> MaskRule:
    if is_on_gpu(parents := _vector(ctx, "parents", parents, step.tokens)):
        return MaskRule(parents=parents)
    request, index = ragged(step.q_lens)
    if (t := _first((parents < -1) | (parents >= index))) is not None:
        raise ValueError(
            f"parents[{t}] must be -1 or below {index[t]}, its own index in its request, got {parents[t]}"
        )
    if (t := _first((parents != index - 1) & (step.q_lens > MAX_TREE)[request])) is not None:
        i = request[t]
        raise ValueError(f"a tree has at most {MAX_TREE} nodes, but request {i}'s has {step.q_lens[i]}")
    return MaskRule(parents=parents.astype(np.int64))


def checked_path(step: Step, path: Array) -> Array:
    """A path on the host, as int32. Rows past the planned requests are padding."""
    rows = path[: len(step.q_lens)]
    wrong = (rows < -1) | (rows >= step.q_lens[: len(rows), None])
    wrong[:, 1:] |= (rows[:, 1:] >= 0) & ((rows[:, :-1] < 0) | (rows[:, 1:] <= rows[:, :-1]))
    if (i := _first(wrong.any(axis=1))) is not None:
        raise ValueError(
            f"path[{i}] must hold ascending indices of the request's {step.q_lens[i]} tokens and then -1, "
            f"got {rows[i].tolist()}"
        )
    return path.astype(INT32)


def checked_pairs(pairs: Array, page_counts: Sequence[int]) -> Array:
    """Pairs on the host, as int32. All are copied at once, so none may depend on another."""
    if pairs.size and pairs.shape[1] != 2:
        raise ValueError(f"pairs must have shape [n, 2], got {list(pairs.shape)}")
    pairs, count = pairs.reshape(-1, 2), min(page_counts, default=INT32_MAX)
    if (outside := pairs[(pairs < 0) | (pairs >= count)]).size:
        raise ValueError(f"pairs names page {outside[0]}, but a cache has {count} pages")
    sources, targets = pairs[pairs[:, 0] != pairs[:, 1]].T
    pages = np.sort(np.concatenate([np.unique(sources), targets]))
    if (clashes := pages[1:][pages[1:] == pages[:-1]]).size:
        raise ValueError(
            f"pairs copies to page {clashes[0]}, and also to it or from it again: make two calls, in order"
        )
    return pairs.astype(INT32)


def checked_starts(starts: Array, seq_lens: Array) -> Array:
    check_array(np, "starts", starts, seq_lens.shape)
    if (i := _first(starts > seq_lens)) is not None:
        raise ValueError(f"starts[{i}] is {starts[i]}, but the request has only {seq_lens[i]} tokens")
    return starts
