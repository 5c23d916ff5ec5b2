"""`gather_heads`: every rank's query heads on every rank."""

from collections.abc import Sequence
from typing import Any

from dcp_cupy import _tape
from dcp_cupy._arena import Request
from dcp_cupy._arrays import DATA_TYPES, Array, DType, Shape, check_array, integer
from dcp_cupy._exchange.strategy import check_strategy, resolve
from dcp_cupy._groups.group import Group, check_group
from dcp_cupy._ops.foreign import takes_foreign
from dcp_cupy._ops.interface import Store
from dcp_cupy._ops.results import result


@takes_foreign
def gather_heads(
    q: Array | Sequence[Array],
    group: Group,
    *,
    tokens: slice | None = None,
    strategy: str = "auto",
    out: Array = None,
) -> Array:
    """`[T, H / W, D]` -> `[T, H, D]`, with the heads in rank order.

    Args:
        q: may be a tuple of parts, which are joined on the last axis.
        tokens: `slice(a, b)` keeps only those rows, with zeros for any past T. It may differ by rank.
        strategy: anything other than "direct" and "auto" means one all-gather.
    """
    check_group(group)
    check_strategy(group, strategy)
    named = query_parts(group, q)
    parts = list(named.values())
    rows, heads, _ = parts[0].shape
    dim, dtype, size = sum([part.shape[2] for part in parts]), parts[0].dtype, group.size
    first, count = (0, rows) if tokens is None else _kept_rows(tokens, rows)
    out = result(group._ops, "out", out, (count, size * heads, dim), dtype, named)
    group._begin("gather_heads", named, strategy=strategy)
    if not rows * heads * dim:
        out.fill(0)
        return out
    strategy = resolve(group, strategy, rows * size * heads * dim * dtype.itemsize)
    by_rank = out.reshape(count, size, heads, dim).swapaxes(0, 1)
    # One pass joins two parts.
    for index in range(0, len(parts), 2):
        pair = parts[index : index + 2]
        width = sum([part.shape[2] for part in pair])
        if width:
            _gather(group, strategy, pair, by_rank if width == dim else by_rank[..., :width], first)
            by_rank = by_rank[..., width:]
    return out


def _kept_rows(tokens: Any, rows: int) -> tuple[int, int]:
    """The first row, and how many."""
    if not isinstance(tokens, slice) or tokens.step not in (None, 1):
        raise TypeError(f"tokens must be a slice(a, b) with no step, got {tokens!r}")
    first = integer("tokens.start", tokens.start or 0, 0)
    return first, integer(
        "tokens.stop", max(rows, first) if tokens.stop is None else tokens.stop, first
    ) - first


def query_parts(group: Group, q: Array | Sequence[Array], dtype: Any = DATA_TYPES) -> dict[str, Array]:
    """The checked parts of `q`, by the names that errors use."""
    if not isinstance(q, tuple | list):
        check_array(group.xp, "q", q, ("T", "heads", "D"), dtype)
        return {"q": q}
    if not q:
        raise ValueError("q must have at least one part")
    check_array(group.xp, "q[0]", q[0], ("T", "heads", "D"), dtype)
    for i, part in enumerate(q):
        check_array(group.xp, f"q[{i}]", part, (*q[0].shape[:2], "D"), q[0].dtype)
    return {f"q[{i}]": part for i, part in enumerate(q)}


def scratch_for_gather(size: int, shape: Shape, dtype: DType) -> tuple[Request, Request]:
    """Room for this rank's heads, and for every rank's."""
    return ((1, *shape), dtype), ((size, *shape), dtype)


def _gather(group: Group, strategy: str, parts: Sequence[Array], by_rank: Array, first: int) -> None:
    """Fills `by_rank` [W, rows, heads, D] with the rows from `first` on."""
    rows, collective = len(parts[0]), strategy not in ("local", "direct")
    all_rows = first == 0 and by_rank.shape[1] == rows
    if all_rows and not collective:
        send_heads(group, strategy, parts, None, by_rank, None)
        return
    requests = scratch_for_gather(group.size, (rows, *by_rank.shape[2:]), by_rank.dtype)
    with group.arena.scratch(*requests) as (own, landed):
        target = by_rank if all_rows and by_rank.flags.c_contiguous else landed
        if collective and len(parts) == 1 and parts[0].flags.c_contiguous:
            group._transport.all_gather(parts[0], target)
        else:
            send_heads(group, strategy, parts, own, target, None)
        if target is landed:
            group._ops.copy(landed[:, first : first + by_rank.shape[1]], by_rank)


def send_heads(
    group: Group, strategy: str, parts: Sequence[Array], own: Array, by_rank: Array, store: Store | None
) -> None:
    """Fills `by_rank` [ranks, T, heads, D] and does `store`, in one launch and at most one collective.

    The collective needs `by_rank` contiguous, and `own` as its send buffer.
    """
    ops, transport = group._ops, group._transport
    if strategy == "local":
        ops.send(parts, by_rank, None, store)
    elif strategy == "direct":
        ops.warm_up(by_rank.dtype)
        with transport.together("a direct gather", *by_rank.shape, by_rank.dtype.char):
            ops.send(parts, by_rank, transport.peer_buffer(), store)
    else:
        ops.send(parts, own, None, store)
        _tape.call(transport.all_gather, own, by_rank)
