"""Which way an exchange goes. Every rank comes to the same answer."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from dcp_cupy._arrays import ceil_div, one_of
from dcp_cupy._constants import BLOCK_THREADS
from dcp_cupy._groups.context import Context
from dcp_cupy._groups.machine import Link
from dcp_cupy._launches import LaunchList
from dcp_cupy._messages import SymmetricBuffer

STRATEGIES = ("auto", "direct", "a2a", "ag_rs", "all_reduce")
# Past this many bytes sent by a rank, the link's bandwidth sets the time and not the launches.
LARGE_BYTES = 16 << 20
# A fence and a trip over the link lie between two rounds of "direct", where NCCL's copies are a pipeline.
_MOST_ROUNDS = 8
_SHOW_THE_LINKS = "Install nvidia-ml-py, and let every rank see all GPUs of its node."


def why_no_direct(ctx: Context) -> str | None:
    """None if "direct" works in this group. Where P2P was turned off, it does not try. Collective."""
    transport = ctx.transport
    if transport.can_have_peers and ctx.size == 1:
        return None
    if transport.wiring and transport.wiring.p2p_switch:
        return transport.wiring.why_not_direct()
    return None if transport.peer_buffer() else transport.no_peers_because


def available(ctx: Context) -> list[str]:
    """The named strategies that work in this group. Collective."""
    left_out = ("auto", "direct") if why_no_direct(ctx) else ("auto",)
    return [name for name in STRATEGIES if name not in left_out]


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
    sent, for_large = nbytes * (1 if scatter else ctx.size), "a2a" if scatter else "all_reduce"
    if sent > LARGE_BYTES:
        return for_large, "the exchange is over 16 MiB a rank"
    if objection := ctx.transport.wiring and ctx.transport.wiring.why_not_direct():
        return "a2a", objection
    if not (buffer := ctx.transport.peer_buffer()) or not buffer.peers:
        return "a2a", ctx.transport.no_peers_because
    channels = buffer.peers.merge_channels
    if ceil_div(sent // ctx.size, channels * BLOCK_THREADS * 16) > _MOST_ROUNDS:
        return for_large, f"peer memory would take over {_MOST_ROUNDS} rounds on its {channels} channels"
    return "direct", "all ranks map each other's memory and passed the self-test"


def resolve(ctx: Context, strategy: str, nbytes: int, scatter: bool = True) -> str:
    """As `choose`, but it logs the reason."""
    chosen, why = choose(ctx, strategy, nbytes, scatter)
    if strategy == "auto" and ctx.size > 1 and ctx.rank == 0:
        if Link.UNKNOWN.in_words in why:
            ctx.log_once(f'strategy="auto" may be slower than it could be, since {why}. {_SHOW_THE_LINKS}')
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
