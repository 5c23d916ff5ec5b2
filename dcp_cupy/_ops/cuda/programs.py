"""The instantiations of kernels/, and which attention loop takes what."""

from typing import NamedTuple

from dcp_cupy._arrays import DType, round_up
from dcp_cupy._ops.cuda.compiler import Program

THREADS = 256  # per block, in kernels/exchange/
MAX_HEAD_DIM = 256


class Card(NamedTuple):
    arch: int  # compute capability, times 10
    processors: int
    shared_bytes: int  # the most that one block may have


class Loop(NamedTuple):
    """An attention kernel, and how work is best cut for it."""

    program: Program
    blocks: int
    unit_rows: int  # the most query rows that share one pass over the keys
    free_rows: int  # up to this many rows, a key costs what reading it costs


def send(dtype: DType) -> Program:
    return Program("exchange/send.cu", dtype)


def combine(dtype: DType, splits: bool) -> Program:
    return Program("exchange/combine.cu", dtype, (("SPLITS", int(splits)),))


def rows(dtype: DType) -> Program:
    return Program("exchange/rows.cu", dtype)


def pull(dtype: DType) -> Program:
    return Program("exchange/pull.cu", dtype)


def portable_loop(card: Card, dtype: DType, qk_dim: int, v_dim: int) -> Loop:
    """Takes everything, and follows the work list of any other loop."""
    program = Program("attend/portable.cu", dtype, (("QK_DIM", qk_dim), ("V_DIM", v_dim)))
    return Loop(program, 4 * card.processors, 32, 32)


def fast_loop(card: Card, dtype: DType, qk_dim: int, v_dim: int) -> Loop | None:
    """The tensor-core loop for these layers, if there is one. It needs rows aligned to 16 bytes."""
    if card.arch < 80 or dtype.itemsize != 2 or qk_dim % 8 or v_dim % 8:
        return None
    stages, warps = 3, 8
    warp_bytes = stages * 16 * (round_up(qk_dim, 64) + round_up(v_dim, 64)) * dtype.itemsize
    while warps * warp_bytes > card.shared_bytes:
        warps //= 2
    defines = ("QK_DIM", qk_dim), ("V_DIM", v_dim), ("WARPS", warps), ("STAGES", stages)
    return Loop(
        Program("attend/mma.cu", dtype, defines, warps * warp_bytes), card.processors, 16 * warps, 8 * warps
    )
