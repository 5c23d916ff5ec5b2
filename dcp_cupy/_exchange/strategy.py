"""Which way an exchange goes. Every rank comes to the same answer."""

from typing import Any

from dcp_cupy._arrays import one_of
from dcp_cupy._groups.group import Group
from dcp_cupy._ops.devices import log

STRATEGIES = ("auto", "direct", "a2a", "ag_rs", "all_reduce")
# Past this many bytes sent by a rank, the link's bandwidth sets the time and not the launches.
LARGE_BYTES = 16 << 20


def available(group: Group) -> list[str]:
    """The named strategies that work in this group. Collective."""
    has_peers = group.device == "cuda" and (group.size == 1 or group._transport.peer_buffer() is not None)
    return [name for name in STRATEGIES if name != "auto" and (has_peers or name != "direct")]


def check_strategy(group: Group, strategy: Any) -> None:
    one_of("strategy", strategy, STRATEGIES)
    if strategy == "direct" and group.device != "cuda":
        raise ValueError('strategy "direct" needs device="cuda"')


def resolve(group: Group, strategy: str, nbytes: int, scatter: bool = True) -> str:
    """The strategy for an exchange of `nbytes` from each rank, or "local" if there is only one rank."""
    if group.size == 1:
        return "local"
    if strategy != "auto" and strategy != "direct":
        return strategy
    transport = group._transport
    if strategy == "auto" and nbytes * (1 if scatter else group.size) > LARGE_BYTES:
        return _chose(group, "a2a" if scatter else "all_reduce", "the exchange is over 16 MiB a rank")
    if transport.peer_buffer() is None:
        if strategy == "direct":
            raise ValueError(f'strategy "direct" is not available: {transport.no_peers_because}')
        return _chose(group, "a2a", transport.no_peers_because)
    if strategy == "auto":
        _chose(group, "direct", "all ranks map each other's memory and passed the self-test")
    return "direct"


def _chose(group: Group, strategy: str, reason: str) -> str:
    if (strategy, reason) not in group._logged:
        group._logged.add((strategy, reason))
        if group.rank == 0:
            log.info('dcp_cupy: strategy="auto" chose %s over %s: %s', strategy, group.transport, reason)
    return strategy
