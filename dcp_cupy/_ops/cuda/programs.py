"""The instantiations of kernels/, and which attention loop takes what."""

import itertools
import os
from typing import NamedTuple

from dcp_cupy._arrays import DType, round_up
from dcp_cupy._ops.cuda.compiler import Program
from dcp_cupy._step import Geometry

THREADS = 256  # per block, in kernels/exchange/
MAX_HEAD_DIM = 256
MAX_LATENT_ROW = 1024
_HANDOFF_BYTES = 9216  # between the warpgroups of sm90_mla.cu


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
    grain: int  # the keys are cut at multiples of this


def send(dtype: DType) -> Program:
    return Program("exchange/send.cu", dtype)


def combine(dtype: DType, splits: bool) -> Program:
    return Program("exchange/combine.cu", dtype, (("SPLITS", int(splits)),))


def rows(dtype: DType) -> Program:
    return Program("exchange/rows.cu", dtype)


def pull(dtype: DType) -> Program:
    return Program("exchange/pull.cu", dtype)


def tokens(dtype: DType) -> Program:
    return Program("exchange/tokens.cu", dtype)


def _defines(g: Geometry) -> tuple[tuple[str, int], ...]:
    biased = bool(g.scoring.softcap or g.scoring.slopes)
    return ("QK_DIM", g.qk_dim), ("V_DIM", g.v_dim), ("BIASED", int(biased))


def portable_loop(card: Card, g: Geometry) -> Loop:
    """Takes everything within the limits, and follows the work list of any other loop."""
    widest, limit = max(g.qk_dim, g.v_dim), MAX_LATENT_ROW if g.values_in_keys else MAX_HEAD_DIM
    if widest > limit:
        raise ValueError(f"a head may be at most {limit} wide on the GPU, got {widest}")
    return Loop(Program("attend/portable.cu", g.dtype, _defines(g)), 4 * card.processors, 32, 32, 32)


def fast_loop(card: Card, g: Geometry) -> Loop | None:
    """The tensor-core loop for these layers, if there is one. It needs rows aligned to 16 bytes."""
    forbidden = os.environ.get("DCP_CUPY_PORTABLE", "0") != "0"
    if forbidden or card.arch < 80 or g.dtype.itemsize != 2 or g.qk_dim % 8 or g.v_dim % 8:
        return None
    return _sm90_mla_loop(card, g) or _mma_loop(card, g)


def _sm90_mla_loop(card: Card, g: Geometry) -> Loop | None:
    shared_bytes = 3 * 64 * round_up(g.qk_dim, 64) * g.dtype.itemsize + _HANDOFF_BYTES
    if card.arch != 90 or not g.values_in_keys or g.v_dim % 128 or shared_bytes > card.shared_bytes:
        return None
    program = Program("attend/sm90_mla.cu", g.dtype, _defines(g), shared_bytes, arch_specific=True)
    return Loop(program, card.processors, 64, 64, 64)


def _mma_loop(card: Card, g: Geometry) -> Loop | None:
    if max(g.qk_dim, g.v_dim) > MAX_HEAD_DIM:
        return None
    key_bytes = (round_up(g.qk_dim, 64) + round_up(g.v_dim, 64)) * g.dtype.itemsize
    for warps, stages in itertools.product((8, 4, 2), (3, 2)):
        if (shared_bytes := stages * 16 * warps * key_bytes) <= card.shared_bytes:
            defines = *_defines(g), ("WARPS", warps), ("STAGES", stages)
            program = Program("attend/mma.cu", g.dtype, defines, shared_bytes)
            return Loop(program, card.processors, 16 * warps, 8 * warps, 16)
    return None
