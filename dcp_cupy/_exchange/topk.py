"""`global_topk` and `local_indices`: a sharded context's best positions, and each rank's share of them."""

from typing import Any

from dcp_cupy._arena import Request
from dcp_cupy._arrays import DATA_TYPES, INT32, INT32_MAX, UINT64, Array, check_array, integer
from dcp_cupy._constants import MAX_TOPK
from dcp_cupy._exchange.arguments import device_integers, row_lengths
from dcp_cupy._exchange.strategy import over_peer_memory, resolve
from dcp_cupy._groups.context import Context
from dcp_cupy._groups.group import Group, context_of
from dcp_cupy._interop.foreign import takes_foreign
from dcp_cupy._launches import Builder, Call, LaunchList
from dcp_cupy._layout import Layout
from dcp_cupy._ops.operands import Ranking, narrowed


@takes_foreign
def global_topk(
    scores: Array, local_lens: Any, k: int, group: Group, *, interleave: int = 1, out: Array = None
) -> Array:
    """The global positions of each row's k best scores over all ranks.

    Args:
        scores: `[T, n]`. `scores[t, :local_lens[t]]` scores this rank's tokens; n may differ by rank.
        local_lens: `[T]`, on the host or the device.

    Returns:
        int32 `[T, k]`, the same on every rank: ascending, then -1 for what is missing. A tie goes to the
        lower position, and NaN comes last.
    """
    ctx = context_of(group)
    check_array(ctx.xp, "scores", scores, ("T", "n"), DATA_TYPES)
    lengths = row_lengths(ctx, local_lens, most=scores.shape[1])
    options = integer("k", k, most=MAX_TOPK), integer("interleave", interleave)
    return ctx.call(_check_global_topk, (scores, lengths, out), *options)


def _check_global_topk(
    call: Call, scores: Array, lengths: Array, out: Array, ctx: Context, k: int, interleave: int
) -> Builder:
    (rows, width), layout = call.input("scores", scores, None).shape, Layout(ctx.size, interleave)
    if layout.position(width, ctx.size - 1) > INT32_MAX:
        raise ValueError(f"positions must fit an int32, but scores has {width} columns")
    call.input("local_lens", lengths, (rows,))
    call.returns = out = call.result("out", out, (rows, k), INT32)
    call.collective("global_topk", {}, rows=rows, k=k, interleave=interleave)
    ranking = Ranking(scores, lengths, layout, ctx.rank, ctx.errors)
    return lambda launches: select(launches, ctx, ranking, out) if rows else None


def _route(ctx: Context, layout: Layout) -> str:
    """With a layout of one rank, this rank has all the scores and nothing is exchanged."""
    return "local" if layout.size == 1 else resolve(ctx, "auto", 0)


def scratch_for_select(ctx: Context, layout: Layout, rows: int, width: int, k: int) -> tuple[Request, ...]:
    """For narrowing long rows and, without peer memory, for this rank's candidates and everyone's."""
    ranks = layout.size * (_route(ctx, layout) not in ("local", "direct"))
    lists = rows, sum(narrowed(max(width, ranks * k), k))
    return (lists, UINT64), ((min(ranks, 1), rows, k), UINT64), ((ranks, rows, k), UINT64)


def select(launches: LaunchList, ctx: Context, ranking: Ranking, out: Array) -> None:
    (rows, k), width, route = out.shape, ranking.scores.shape[1], _route(ctx, ranking.layout)
    with launches.scope(*scratch_for_select(ctx, ranking.layout, rows, width, k)) as (lists, own, everyone):
        if route == "local":
            ctx.ops.topk(launches, ranking, lists, None, out)
        elif route == "direct":
            with over_peer_memory(launches, ctx, f"a direct top-k of {rows, k}") as buffer:
                ctx.ops.topk(launches, ranking, lists, buffer, out)
        else:
            ctx.ops.local_topk(launches, ranking, lists, own[0])
            launches.call(ctx.transport.all_gather, own, everyone)
            ctx.ops.global_topk(launches, everyone, lists, out)


@takes_foreign
def local_indices(top: Any, group: Group, *, interleave: int = 1, out: Any = None) -> tuple[Array, Array]:
    """Keeps this rank's share of the global positions `top`, `[T, k]`. It does not communicate.

    Returns:
        int32 `[T, k]`, their local indices in the order given and then -1; and int32 `[T]`, how many
        they are. `out` is that pair.
    """
    ctx = context_of(group)
    top = device_integers(ctx, "top", top, 2)
    return ctx.call(_check_local_indices, (top, out), integer("interleave", interleave))


def _check_local_indices(call: Call, top: Array, out: Any, ctx: Context, interleave: int) -> Builder:
    shape, layout = call.input("top", top, ("T", "k")).shape, Layout(ctx.size, interleave)
    mine, counts = call.pair(out, "(indices, counts)", (shape, INT32), (shape[:1], INT32))
    return lambda launches: ctx.ops.localise(launches, top, layout, ctx.rank, mine, counts, ctx.errors)
