"""Room for gathered queries, and their way back from 8 bits for a kernel that cannot multiply in fp8."""

from dcp_cupy._arena import Request
from dcp_cupy._arrays import BYTE, Array, round_up
from dcp_cupy._formats import FP8, UNSCALED
from dcp_cupy._groups.context import Context
from dcp_cupy._launches import LaunchList
from dcp_cupy._step import Geometry


def as_sent(g: Geometry, *outer: int) -> Request:
    """Rows of queries as they travel."""
    return ((*outer, round_up(g.qk_dim, 16)), BYTE) if g.fp8_queries else ((*outer, g.qk_dim), g.dtype)


def widening_scratch(g: Geometry, rows: int) -> Request:
    return (rows * g.fp8_queries, g.q_heads, g.qk_dim), g.dtype


def widened(launches: LaunchList, ctx: Context, g: Geometry, rounded: Array) -> Array:
    """e4m3 queries [ranks, T, heads, D] in the data type, which holds them exactly."""
    ranks, rows, heads, _ = rounded.shape
    [wide] = launches.scratch(widening_scratch(g, rows))
    stored, outs = (x.reshape(ranks * rows, heads, -1)[..., : g.qk_dim] for x in (rounded, wide))
    ctx.ops.dequantise(launches, FP8, (stored, stored[..., :0]), UNSCALED, (outs, outs[..., :0]))
    return wide.reshape(ranks, rows, heads, -1)
