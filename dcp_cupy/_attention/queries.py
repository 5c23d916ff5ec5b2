"""The way of the queries, their picked keys and their bias to attention, which `run` and `prefill` share."""

from collections.abc import Sequence

from dcp_cupy._arena import Request
from dcp_cupy._arrays import BYTE, INT32, Array, round_up
from dcp_cupy._attention.source import Keys
from dcp_cupy._exchange.heads import scratch_for_gather, send_heads
from dcp_cupy._exchange.strategy import resolve
from dcp_cupy._formats import FP8, UNSCALED
from dcp_cupy._groups.context import Context
from dcp_cupy._launches import LaunchList
from dcp_cupy._ops import Attender
from dcp_cupy._ops.operands import Gathered, Outbox, Partials, Picks, Queries, Rows, Store
from dcp_cupy._step import Geometry


def as_sent(g: Geometry, *outer: int) -> Request:
    """Rows of queries as they travel."""
    return ((*outer, round_up(g.qk_dim, 16)), BYTE) if g.fp8_queries else ((*outer, g.qk_dim), g.dtype)


def widening_scratch(g: Geometry, rows: int) -> Request:
    return (rows * g.fp8_queries, g.q_heads, g.qk_dim), g.dtype


def picks_scratch(g: Geometry, rows: int) -> Request:
    return (rows if g.max_topk else 0, 1 + g.max_topk, 2), INT32


def store_for(
    launches: LaunchList,
    attender: Attender,
    keys: Keys,
    chunk: slice,
    rows: Rows,
    gathered: Gathered | None = None,
) -> Store:
    """What precedes attention for a chunk of rows.

    The first chunk stores for all, since a request may read a prefix that a later one writes.
    """
    picks = None
    if keys.indices is not None:
        [room] = launches.scratch(picks_scratch(attender.geometry, len(indices := keys.indices[chunk])))
        picks = Picks(indices, room, rows, gathered)
    return Store(attender, keys.pages, () if rows.first else keys.kv, picks, rows.first)


def deliver(
    launches: LaunchList, ctx: Context, strategy: str, q: Queries, own: Array, room: Array, store: Store
) -> Array:
    """Does `store`, and returns all queries as [ranks, T, heads, D]: in `room`, or where `q` lies."""
    parts, scale = q
    if len(room) == len(parts) == 1 and not scale and store.attender.takes_as_it_lies(parts[0]):
        ctx.ops.store(launches, store)
        return parts[0][None]
    route = "local" if len(room) == 1 else resolve(ctx, strategy, room.nbytes)
    send_heads(launches, ctx, route, parts, own, room, store, scale)
    return room


def deliver_bias(
    launches: LaunchList, ctx: Context, strategy: str, bias: Array, chunk: slice, rows: int, heads: int
) -> Array:
    """A chunk's share of `Keys.bias`, as [ranks, rows, heads / ranks, n]. It is gathered if need be."""
    if bias is None:
        return None
    bias = bias if len(bias) == 1 else bias[chunk]
    everyone = bias[None]
    if bias.shape[1] < heads:
        own, everyone = launches.scratch(*scratch_for_gather(ctx.size, bias.shape, bias.dtype))
        send_heads(launches, ctx, resolve(ctx, strategy, everyone.nbytes), [bias], own, everyone, None)
    return everyone.broadcast_to((len(everyone), rows, *bias.shape[1:]))


def attend(
    launches: LaunchList, ctx: Context, delivered: Array, q_scale: float | None, store: Store, rows: Rows,
    variant: int, state: Sequence[Array], bias: Array = None, outbox: Outbox | None = None,
) -> Partials:  # fmt: skip
    """Attends over the cache that `store` has readied. `state` is room for the output and its statistics."""
    attender, pages, _, picks, _ = store
    if q_scale:
        pages = pages.for_queries(q_scale)
        if not attender.multiplies_in_fp8(pages, picks):
            delivered = _widened(launches, ctx, attender.geometry, delivered)
    return attender.attend(launches, delivered, pages, rows, variant, *state, picks, bias, outbox)


def _widened(launches: LaunchList, ctx: Context, g: Geometry, rounded: Array) -> Array:
    """e4m3 queries [ranks, T, heads, D] in the data type, which holds them exactly."""
    ranks, rows, heads, _ = rounded.shape
    [wide] = launches.scratch(widening_scratch(g, rows))
    stored, outs = (x.reshape(ranks * rows, heads, -1)[..., : g.qk_dim] for x in (rounded, wide))
    ctx.ops.dequantise(launches, FP8, (stored, stored[..., :0]), UNSCALED, (outs, outs[..., :0]))
    return wide.reshape(ranks, rows, heads, -1)
