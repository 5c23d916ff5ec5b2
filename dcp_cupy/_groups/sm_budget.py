"""Limits the SMs that each of this process's groups may occupy while it waits for its peers.

If waiting blocks filled the GPU, the kernel that a peer is waiting for could never start. So a group takes
the lowest free level n, and may then use 1 / 2**(n + 1) of the SMs. These fractions always add up to less
than 1. Between processes the group at level 0 may use all SMs, since the others leave it room.
"""

import itertools
import threading

from dcp_cupy._constants import SEND_BLOCKS_PER_SM

_lock = threading.Lock()
_taken: set[int | None] = set()


def take_level() -> int:
    with _lock:
        _taken.add(level := next(n for n in itertools.count() if n not in _taken))
        return level


def give_back(level: int | None) -> None:
    with _lock:
        _taken.discard(level)


def channels_at(level: int, sms: int, threads: int = 1) -> tuple[int, bool]:
    """How many blocks of a rank may wait at once, and whether they may fill the GPU.

    Ranks that are `threads` of one process divide their group's share.
    """
    if level == 0 and threads == 1:
        return SEND_BLOCKS_PER_SM * sms, True
    return max(1, (sms >> level + 1) // threads), False
