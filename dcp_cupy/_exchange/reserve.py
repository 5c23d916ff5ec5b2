"""`reserve`: everything that the exchange functions would otherwise do on first use."""

from typing import Any

from dcp_cupy._arena import footprint
from dcp_cupy._arrays import DType, data_type, integer
from dcp_cupy._exchange.heads import scratch_for_gather
from dcp_cupy._exchange.merge import Job, scratch_bytes
from dcp_cupy._exchange.strategy import STRATEGIES
from dcp_cupy._groups.group import Group, check_group


def reserve(group: Group, *, max_tokens: int, heads: int, q_dim: int, v_dim: int, dtype: Any) -> None:
    """Readies `gather_heads` and `combine`, with any strategy, for up to `max_tokens` rows. Collective.

    `heads` is H, the whole group's. Afterwards calls with `out=` neither allocate nor compile.
    """
    check_group(group)
    max_tokens, heads = integer("max_tokens", max_tokens), integer("heads", heads)
    q_dim, v_dim, dtype = integer("q_dim", q_dim), integer("v_dim", v_dim), data_type("dtype", dtype)
    load_kernels(group, dtype)
    needs = [
        merge_bytes(group, strategy, Job(group.size, max_tokens, heads, v_dim, dtype, True, False))
        for strategy in STRATEGIES
        if strategy != "direct"  # needs no scratch, and "auto" sets it up where it can be had
    ]
    if heads % group.size == 0:
        needs.append(
            footprint(scratch_for_gather(group.size, (max_tokens, heads // group.size, q_dim), dtype))
        )
    group.arena.reserve(max(needs))


def load_kernels(group: Group, dtype: DType) -> None:
    group._ops.warm_up(dtype)
    if group.size > 1:
        group._transport.prepare(dtype)


def merge_bytes(group: Group, strategy: str, job: Job) -> int:
    """The scratch for `job`, whether or not a call scatters."""
    choices = (False, True) if job.heads % job.ranks == 0 else (False,)
    return max(scratch_bytes(group, strategy, job._replace(scatter=scatter)) for scatter in choices)
