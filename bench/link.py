"""Counts what a layer would send over the link, which a free wire does not time. It needs no GPU."""

import argparse
import math
from collections.abc import Mapping
from typing import TypedDict

import numpy as np

from bench.shapes import SHAPES, Shape
from dcp_cupy._arrays import ceil_div
from dcp_cupy._constants import BLOCK_THREADS, MERGE_BLOCKS_PER_SM, SEND_BLOCKS_PER_SM, STATS_BYTES
from dcp_cupy._messages import message_layout
from dcp_cupy._ops.cuda.chunks import cut_message
from dcp_cupy._ops.operands import Cut


class Traffic(TypedDict):
    nbytes: int  # that leave one rank, for all its peers together
    rounds: int  # of sending and then waiting for the peers: a collective, or a round of "direct"


def traffic(shape: Shape, sms: int) -> dict[str, Traffic]:
    """By strategy, for a process's first group on GPUs with this many SMs, and queries that are not fp8."""
    peers, rows = shape.ranks - 1, shape.tokens * shape.heads_per_rank
    itemsize = np.dtype(shape.dtype).itemsize
    # What goes to one peer: this rank's queries, and the outputs of the peer's heads.
    queries, outputs = rows * shape.qk_dim * itemsize, rows * shape.v_dim * itemsize
    packed = message_layout(rows, shape.v_dim * itemsize)[-1]
    all_stats = (shape.tokens + 1) * shape.heads * STATS_BYTES  # of every head, with a row for the sinks
    send_channels, merge_channels = SEND_BLOCKS_PER_SM * sms, MERGE_BLOCKS_PER_SM * sms
    pushed, merge_rounds = _direct_merge(shape, itemsize, merge_channels)
    send_rounds = ceil_div(queries, send_channels * BLOCK_THREADS * 16)
    return {
        "direct": Traffic(nbytes=peers * (queries + pushed), rounds=send_rounds + merge_rounds),
        "a2a": Traffic(nbytes=peers * (queries + packed), rounds=2),
        "ag_rs": Traffic(nbytes=peers * (queries + all_stats + outputs), rounds=3),
    }


def _direct_merge(shape: Shape, itemsize: int, channels: int) -> tuple[int, int]:
    """The bytes for one peer, and the rounds. A row's statistics go with every run that has a part of it."""
    cut = Cut(0, shape.tokens, shape.heads_per_rank, shape.ranks)
    chunks = cut_message(cut, shape.v_dim, itemsize, channels, splits=True)
    row, run = chunks.row_vectors, 1 << chunks.log2_run
    vectors = cut.tokens * cut.heads * row
    parts = vectors // row + ceil_div(vectors, run) - ceil_div(vectors, math.lcm(row, run))
    return 16 * vectors + STATS_BYTES * parts, ceil_div(chunks.blocks, channels)


def line(by_strategy: Mapping[str, Traffic]) -> str:
    return "  ".join(
        f"{name} {x['nbytes'] / 1e3:8.1f} kB in {x['rounds']:2} rounds" for name, x in by_strategy.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sms", type=int, default=132, help="of each GPU (default: 132, an H100 SXM's)")
    if (sms := parser.parse_args().sms) < 1:
        parser.error(f"--sms must be at least 1, got {sms}")
    for name, shape in SHAPES.items():
        print(f"{name:12} {line(traffic(shape, sms))}")


if __name__ == "__main__":
    main()
