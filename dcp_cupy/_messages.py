"""Where one exchange's messages are written and where they arrive, and how a message is laid out."""

from typing import NamedTuple

from dcp_cupy._arrays import Array, round_up
from dcp_cupy._constants import MERGE_BLOCKS_PER_SM, SEND_BLOCKS_PER_SM, STATS_BYTES
from dcp_cupy._error_state import ErrorState


def message_layout(rows: int, row_bytes: int) -> tuple[int, int, int]:
    """The bytes from row to row, where the statistics start, and the bytes in all, on both devices.

    A message is its output rows, each padded to whole vectors of 16 bytes, and then their statistics.
    """
    pitch = round_up(row_bytes, 16)
    return pitch, rows * pitch, rows * pitch + round_up(STATS_BYTES * rows, 16)


class PeerMemory(NamedTuple):
    """What kernels need to write into the other ranks' buffers, and to wait for their own."""

    destinations: list[int]  # the address of this rank's slot in each rank's buffer
    control: Array  # uint32: CONTROL_WORDS, then each channel's round count
    errors: ErrorState  # how long kernels wait, and where they report
    channels: int  # blocks that may wait at once; the same on every rank
    owns_gpu: bool  # whether this group's kernels may fill the GPU while they wait

    @property
    def merge_channels(self) -> int:
        """All waiting blocks must be resident, and fewer of the merge's fit an SM."""
        return self.channels // SEND_BLOCKS_PER_SM * MERGE_BLOCKS_PER_SM if self.owns_gpu else self.channels


class SymmetricBuffer(NamedTuple):
    """A buffer that every rank has alike, with a slot of `recv` for each rank.

    Messages are written to the rows of `send`, which a collective then delivers (a single row goes to every
    rank), or straight into the other ranks' `recv`, through `peers`.
    """

    rank: int
    recv: Array  # uint8 [W, slot bytes]
    send: Array = None
    peers: PeerMemory | None = None
