"""`gather_heads`: every rank's query heads on every rank."""

from collections.abc import Sequence

from dcp_cupy._arena import Request
from dcp_cupy._arrays import DATA_TYPES, Array, DType, Shape, check_array
from dcp_cupy._exchange.strategy import check_strategy, resolve
from dcp_cupy._groups.group import Group, check_group
from dcp_cupy._ops.interface import Store
from dcp_cupy._ops.results import result


def gather_heads(
    q: Array | Sequence[Array], group: Group, *, strategy: str = "auto", out: Array = None
) -> Array:
    """`[T, H / W, D]` -> `[T, H, D]`, with the heads in rank order.

    `q` may be a tuple of parts, which are joined on the last axis. Any `strategy` other than "direct" and
    "auto" means one all-gather.
    """
    check_group(group)
    check_strategy(group, strategy)
    named = query_parts(group, q)
    parts = list(named.values())
    tokens, heads, _ = parts[0].shape
    dim, dtype, size = sum([part.shape[2] for part in parts]), parts[0].dtype, group.size
    out = result(group._ops, "out", out, (tokens, size * heads, dim), dtype, named)
    if not out.size:
        return out
    strategy = resolve(group, strategy, out.nbytes)
    by_rank = out.reshape(tokens, size, heads, dim).swapaxes(0, 1)
    # One pass joins two parts.
    for first in range(0, len(parts), 2):
        pair = parts[first : first + 2]
        width = sum([part.shape[2] for part in pair])
        if width:
            _gather(group, strategy, pair, by_rank if width == dim else by_rank[..., :width])
            by_rank = by_rank[..., width:]
    return out


def query_parts(group: Group, q: Array | Sequence[Array]) -> dict[str, Array]:
    """The checked parts of `q`, by the names that errors use."""
    if not isinstance(q, tuple | list):
        check_array(group.xp, "q", q, ("T", "heads", "D"), DATA_TYPES)
        return {"q": q}
    if not q:
        raise ValueError("q must have at least one part")
    check_array(group.xp, "q[0]", q[0], ("T", "heads", "D"), DATA_TYPES)
    for i, part in enumerate(q):
        check_array(group.xp, f"q[{i}]", part, (*q[0].shape[:2], "D"), q[0].dtype)
    return {f"q[{i}]": part for i, part in enumerate(q)}


def scratch_for_gather(size: int, shape: Shape, dtype: DType) -> tuple[Request, Request]:
    """Room for this rank's heads, and for every rank's."""
    return ((1, *shape), dtype), ((size, *shape), dtype)


def _gather(group: Group, strategy: str, parts: Sequence[Array], by_rank: Array) -> None:
    if strategy in ("local", "direct"):
        send_heads(group, strategy, parts, None, by_rank, None)
        return
    with group.arena.scratch(*scratch_for_gather(group.size, by_rank.shape[1:], by_rank.dtype)) as (
        own,
        landed,
    ):
        target = by_rank if by_rank.flags.c_contiguous else landed
        if len(parts) == 1 and parts[0].flags.c_contiguous:
            group._transport.all_gather(parts[0], target)
        else:
            send_heads(group, strategy, parts, own, target, None)
        if target is landed:
            group._ops.copy(landed, by_rank)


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
            ops.send(parts, by_rank, transport.peer_mailbox(), store)
    else:
        ops.send(parts, own, None, store)
        transport.all_gather(own, by_rank)
