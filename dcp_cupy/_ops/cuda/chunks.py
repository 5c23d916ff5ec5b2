"""How messages are cut into chunks. Every rank must cut alike, so only the shape has a say."""

import functools
from typing import NamedTuple

from dcp_cupy._arrays import INT32_MAX, ceil_div
from dcp_cupy._constants import BLOCK_THREADS, LADDER_STEPS
from dcp_cupy._ops.cuda.abi import Record, divisor
from dcp_cupy._ops.operands import Cut

NOMINAL_BLOCKS = 256  # enough to fill a GPU
_MOST_SPLIT_LANES = 16  # leaves two vectors side by side: one 32-byte sector


class Chunks(NamedTuple):
    record: Record
    blocks: int  # chunks per message
    fits_block: bool  # whether a block's threads cover a chunk of every message at once
    row_vectors: int
    log2_run: int  # of the vectors that lie together in a chunk as they do in the message


def _power_of_two_from(n: int) -> int:
    return 1 << max(0, n - 1).bit_length()


@functools.lru_cache(maxsize=4096)
def cut_message(cut: Cut, dim: int, itemsize: int, blocks: int = 1, splits: bool = False) -> Chunks:
    """Cuts into about `blocks` chunks if the message is small, and into full ones otherwise.

    With `splits`, the threads that a small message leaves idle share the splits of each vector. Where
    a thread has several messages instead, each warp's vectors come from another part of the message.
    """
    per_row = max(1, ceil_div(dim * itemsize, 16))
    total = cut.tokens * cut.heads * per_row
    if (cut.first_token + cut.tokens) * cut.heads * cut.messages * per_row > INT32_MAX - BLOCK_THREADS:
        raise ValueError(
            f"one call can move at most 32 GiB, got {cut.tokens} tokens of {per_row * 16} bytes a head"
        )
    lanes = 1
    while splits and lanes < _MOST_SPLIT_LANES and 2 * lanes * total * cut.messages <= blocks * BLOCK_THREADS:
        lanes *= 2
    vectors = min(max(_power_of_two_from(ceil_div(total, blocks)), 32 // lanes), BLOCK_THREADS // lanes)
    count = ceil_div(total, vectors)
    fits_block = vectors * lanes * cut.messages <= BLOCK_THREADS
    log2_run = (32 // lanes if splits and not fits_block else vectors).bit_length() - 1
    record = Record(
        "Chunks",
        **cut._asdict() | {"heads": divisor(cut.heads)},
        dim=dim,
        row_vectors=divisor(per_row),
        count=count,
        log2_vectors=vectors.bit_length() - 1,
        log2_run=log2_run,
        log2_lanes=lanes.bit_length() - 1,
    )
    return Chunks(record, count, fits_block, per_row, log2_run)


@functools.lru_cache(maxsize=4096)
def ladder(cut: Cut, dim: int, itemsize: int, blocks: int, splits: bool) -> Record:
    """Only our own results, which have splits, can turn out to be padding."""
    sizes = dict.fromkeys(ceil_div(cut.tokens, 2**i) for i in range(LADDER_STEPS if splits else 1))
    steps = [cut_message(cut._replace(tokens=n), dim, itemsize, blocks, splits).record for n in sizes]
    return Record("Ladder", steps=steps, count=len(steps))
