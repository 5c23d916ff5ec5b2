"""The way of the queries to attention, which `run` and `prefill` share."""

from dcp_cupy._arena import Request
from dcp_cupy._arrays import BYTE, INT32, Array, round_up
from dcp_cupy._exchange.heads import send_heads
from dcp_cupy._exchange.strategy import resolve
from dcp_cupy._formats import FP8, UNSCALED
from dcp_cupy._groups.context import Context
from dcp_cupy._launches import LaunchList
from dcp_cupy._ops.operands import Queries, Store
from dcp_cupy._step import Geometry


def as_sent(g: Geometry, *outer: int) -> Request:
    """Rows of queries as they travel."""
    return ((*outer, round_up(g.qk_dim, 16)), BYTE) if g.fp8_queries else ((*outer, g.qk_dim), g.dtype)


def widening_scratch(g: Geometry, rows: int) -> Request:
    return (rows * g.fp8_queries, g.q_heads, g.qk_dim), g.dtype


def picks_scratch(g: Geometry, rows: int) -> Request:
    return (rows if g.max_topk else 0, 1 + g.max_topk, 2), INT32


def deliver(
    launches: LaunchList, ctx: Context, g: Geometry, strategy: str, q: Queries, own: Array, room: Array,
    store: Store,
) -> Array:  # fmt: skip
    """Does `store`, and returns [ranks, T, heads, D] as attention takes it: in `room`, or where `q` lies."""
    (parts, scale), attender = q, store.attender
    if len(room) == len(parts) == 1 and not scale and attender.takes_as_it_lies(parts[0]):
        ctx.ops.store(launches, store)
        return parts[0][None]
    route = "local" if len(room) == 1 else resolve(ctx, strategy, room.nbytes)
    send_heads(launches, ctx, route, parts, own, room, store, scale)
    is_usable = not scale or attender.multiplies_in_fp8(store.pages, store.picks)
    return room if is_usable else _widened(launches, ctx, g, room)


def _widened(launches: LaunchList, ctx: Context, g: Geometry, rounded: Array) -> Array:
    """e4m3 queries [ranks, T, heads, D] in the data type, which holds them exactly."""
    ranks, rows, heads, _ = rounded.shape
    [wide] = launches.scratch(widening_scratch(g, rows))
    stored, outs = (x.reshape(ranks * rows, heads, -1)[..., : g.qk_dim] for x in (rounded, wide))
    ctx.ops.dequantise(launches, FP8, (stored, stored[..., :0]), UNSCALED, (outs, outs[..., :0]))
    return wide.reshape(ranks, rows, heads, -1)
