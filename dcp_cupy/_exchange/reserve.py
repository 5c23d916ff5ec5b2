"""`reserve`: everything that the exchange functions would otherwise do on first use."""

from typing import Any

from dcp_cupy._arena import footprint
from dcp_cupy._arrays import DType, data_type, integer
from dcp_cupy._exchange.heads import scratch_for_gather
from dcp_cupy._exchange.merge import Job, scratch_bytes
from dcp_cupy._exchange.strategy import STRATEGIES
from dcp_cupy._groups.context import Context
from dcp_cupy._groups.group import Group, context_of


def reserve(group: Group, *, max_tokens: int, heads: int, q_dim: int, v_dim: int, dtype: Any) -> None:
    """Readies `gather_heads` and `combine`, with any strategy, for up to `max_tokens` rows. Collective.

    `heads` is H, the whole group's. Afterwards calls with `out=` neither allocate nor compile.
    """
    ctx = context_of(group)
    max_tokens, heads = integer("max_tokens", max_tokens), integer("heads", heads)
    q_dim, v_dim, dtype = integer("q_dim", q_dim), integer("v_dim", v_dim), data_type("dtype", dtype)
    load_kernels(ctx, dtype)
    job = Job(ctx.size, max_tokens, heads, v_dim, dtype, scatter=True, splits=False)
    if ctx.size > 1:  # "direct" may be asked for even where "auto" avoids it, and it needs no scratch
        ctx.transport.peer_buffer()
    needs = [merge_bytes(ctx, strategy, job) for strategy in STRATEGIES if strategy != "direct"]
    if heads % ctx.size == 0:
        needs.append(footprint(scratch_for_gather(ctx.size, (max_tokens, heads // ctx.size, q_dim), dtype)))
    ctx.arena._reserve(max(needs), max_tokens=max_tokens, heads=heads, q_dim=q_dim, v_dim=v_dim)


def load_kernels(ctx: Context, dtype: DType) -> None:
    ctx.ops.warm_up(dtype)
    if ctx.size > 1:
        ctx.transport.prepare(dtype)


def merge_bytes(ctx: Context, strategy: str, job: Job) -> int:
    """The scratch for `job`, whether or not a call scatters."""
    choices = (False, True) if job.heads % job.ranks == 0 else (False,)
    return max(scratch_bytes(ctx, strategy, job._replace(scatter=scatter)) for scatter in choices)
