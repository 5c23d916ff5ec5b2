"""Where one exchange's messages are written, and where they arrive."""

from dataclasses import dataclass
from typing import Any

from dcp_cupy._arrays import Array, round_up


def message_bytes(rows: int, row_bytes: int) -> int:
    """A slot's size for `rows` output rows, each padded to whole vectors, and their float32 LSEs."""
    return rows * round_up(row_bytes, 16) + round_up(4 * rows, 16)


@dataclass(slots=True)
class PeerMemory:
    """What kernels need to write into other ranks' recv_buffers, and to wait for their own."""

    destinations: list[int]  # the address of this rank's slot in each rank's recv
    control: Array  # uint32: a failure mark, then each channel's round count
    status: Array  # the group's status words
    channels: int  # blocks that may wait at once; the same on every rank
    owns_gpu: bool  # whether this group's kernels may fill the GPU while they wait
    timeout: float  # seconds


@dataclass(slots=True)
class SymmetricBuffer:
    """W destinations and an recv with one slot for each rank.

    The destinations are the rows of `send`, which a collective then delivers (a single row goes to
    every rank), or the peers' recv_buffers themselves, through `peers`.
    """

    rank: int
    recv: Array  # uint8 [W, slot bytes]
    send: Array = None
    peers: PeerMemory | None = None
    packed: Any = None  # the form that kernels take, made on first use
