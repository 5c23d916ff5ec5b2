"""Which way an exchange goes. Every rank comes to the same answer."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from dcp_cupy._arrays import one_of
from dcp_cupy._groups.context import Context
from dcp_cupy._launches import LaunchList
from dcp_cupy._messages import SymmetricBuffer

STRATEGIES = ("auto", "direct", "a2a", "ag_rs", "all_reduce")
# Past this many bytes sent by a rank, the link's bandwidth sets the time and not the launches.
LARGE_BYTES = 16 << 20


def available(ctx: Context) -> list[str]:
    """The named strategies that work in this group. Collective."""
    has_peers = ctx.transport.can_have_peers and (ctx.size == 1 or ctx.transport.peer_buffer() is not None)
    return [name for name in STRATEGIES if name != "auto" and (has_peers or name != "direct")]


def check_strategy(ctx: Context, strategy: Any) -> None:
    if one_of("strategy", strategy, STRATEGIES) == "direct" and not ctx.transport.can_have_peers:
        raise ValueError('strategy "direct" needs device="cuda"')


def choose(ctx: Context, strategy: str, nbytes: int, scatter: bool = True) -> tuple[str, str]:
    """The strategy for an exchange of `nbytes` from each rank, and the reason for it."""
    if ctx.size == 1:
        return "local", "there is only one rank"
    if strategy == "direct" and ctx.transport.peer_buffer() is None:
        raise ValueError(f'strategy "direct" is not available: {ctx.transport.no_peers_because}')
    if strategy != "auto":
        return strategy, "it was asked for"
    if nbytes * (1 if scatter else ctx.size) > LARGE_BYTES:
        return "a2a" if scatter else "all_reduce", "the exchange is over 16 MiB a rank"
    if ctx.transport.peer_buffer() is None:
        return "a2a", ctx.transport.no_peers_because
    return "direct", "all ranks map each other's memory and passed the self-test"


def resolve(ctx: Context, strategy: str, nbytes: int, scatter: bool = True) -> str:
    """As `choose`, but it logs the reason."""
    chosen, why = choose(ctx, strategy, nbytes, scatter)
    if strategy == "auto" and ctx.size > 1 and ctx.rank == 0:
        ctx.log_once(f'strategy="auto" chose {chosen} over {ctx.transport.name}: {why}', logging.INFO)
    return chosen


@contextlib.contextmanager
def over_peer_memory(launches: LaunchList, ctx: Context, what: str) -> Iterator[SymmetricBuffer]:
    """Goes around a launch that waits for the other ranks. `what` has the sizes that they must agree on."""
    transport, buffer = ctx.transport, ctx.transport.peer_buffer()
    if transport.must_meet:
        launches.call(transport.meet, what)
    assert buffer is not None
    yield buffer
    if transport.must_meet:
        launches.call(transport.meet, what)
