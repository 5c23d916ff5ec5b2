"""The instantiations of kernels/, and which attention loop takes what."""

import dataclasses
import itertools
import math
import os
from typing import NamedTuple

from dcp_cupy._arena import ALIGNMENT
from dcp_cupy._arrays import FLOAT32, DType, round_up
from dcp_cupy._formats import KV_FORMATS
from dcp_cupy._ops.cuda.compiler import Program
from dcp_cupy._step import Geometry

THREADS = 256  # per block, in kernels/exchange/
SEND_BLOCKS, EXCHANGE_BLOCKS = 3, 2  # that fit one processor, by their launch bounds
MAX_HEAD_DIM = 256
SHORT_ROWS = 32
MAX_LATENT_ROW = 1024
_MOST_BLOCKS = 1024  # as in kernels/plan/schedule.cu
_SMALL_BYTES = 1024  # of shared memory, for a kernel's barriers and factors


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
    box_rows: int = 0  # if the tensor copy engine fetches the keys, how many at a time
    least_keys: int = 64  # thinner pieces cost more to merge than they save

    def within(self, blocks: int) -> "Loop":
        """The same loop on a grid of at most this many blocks."""
        cluster = self.program.cluster if blocks >= self.program.cluster else 1
        program = dataclasses.replace(self.program, cluster=cluster)
        return self._replace(program=program, blocks=min(self.blocks, blocks - blocks % cluster))


def schedule() -> Program:
    return Program("plan/schedule.cu", FLOAT32)  # it never sees an element


def amend() -> Program:
    return Program("plan/amend.cu", FLOAT32)


def _format(kv_format: str | None) -> tuple[tuple[str, int], ...]:
    return (("FORMAT", KV_FORMATS.index(kv_format)),)


def send(dtype: DType, kv_format: str | None = None) -> Program:
    return Program("exchange/send.cu", dtype, _format(kv_format))


def dequantise(dtype: DType, kv_format: str) -> Program:
    return Program("kv/dequantise.cu", dtype, _format(kv_format))


def localise() -> Program:
    return Program("select/localise.cu", FLOAT32)


def topk(dtype: DType) -> Program:
    return Program("select/topk.cu", dtype)


def indexer(card: Card, g: Geometry) -> Program:
    defines = ("DIM", g.qk_dim), ("MXFP4", int(g.kv_format == "mxfp4"))
    return Program(
        "select/indexer.cu", g.dtype, (*defines, ("TENSOR_CORES", int(_has_tensor_cores(card, g))))
    )


def combine(dtype: DType, splits: bool, ranks: int = 1) -> Program:
    """Code for more ranks than there are slows a short merge, even where it is jumped over."""
    most = 8 if not splits else 2 if ranks == 2 else 4
    return Program("exchange/combine.cu", dtype, (("SPLITS", int(splits)), ("MOST_STATES", most)))


def rows(dtype: DType) -> Program:
    return Program("exchange/rows.cu", dtype)


def pull(dtype: DType) -> Program:
    return Program("exchange/pull.cu", dtype)


def tokens(dtype: DType) -> Program:
    return Program("exchange/tokens.cu", dtype)


def _defines(g: Geometry) -> tuple[tuple[str, int], ...]:
    biased = bool(g.scoring.softcap or g.scoring.slopes or g.scoring.scale < 2**-100)
    widths = ("QK_DIM", g.qk_dim), ("V_DIM", g.v_dim)
    return *widths, ("BIASED", int(biased)), ("SPARSE", int(g.max_topk > 0)), *_format(g.kv_format)


def _has_tensor_cores(card: Card, g: Geometry) -> bool:
    return os.environ.get("DCP_CUPY_PORTABLE", "0") == "0" and card.arch >= 80 and g.dtype.itemsize == 2


def portable_loop(card: Card, g: Geometry) -> Loop:
    """Takes everything within the limits, and follows the work list of any other loop."""
    widest, limit = max(g.qk_dim, g.v_dim), MAX_LATENT_ROW if g.values_in_keys else MAX_HEAD_DIM
    if widest > limit:
        raise ValueError(f"a head may be at most {limit} wide on the GPU, got {widest}")
    blocks = min(4 * card.processors, _MOST_BLOCKS)
    return Loop(Program("attend/portable.cu", g.dtype, _defines(g)), blocks, 32, 32, 32)


def fast_loop(card: Card, g: Geometry) -> Loop | None:
    """The tensor-core loop for these layers, if there is one. It needs rows aligned to 16 bytes."""
    if not _has_tensor_cores(card, g) or g.qk_dim % 8 or g.v_dim % 8 or g.kv_format == "nvfp4_ds_mla":
        return None
    hopper = (_sm90_mla, _sm90_mla_any) if g.values_in_keys else (_sm90_gqa,)
    made = (make(card, g) for make in (*(hopper if card.arch == 90 else ()), _mma))
    return next((loop for loop in made if loop), None)


def short_loop(card: Card, g: Geometry, usual: Loop) -> Loop:
    """The loop for steps whose units have at most SHORT_ROWS rows. It can follow the work lists of `usual`.

    Such steps are bound by reading, and plain asynchronous copies read small pages faster than boxes do.
    """
    loop = _mma(card, g) if usual.box_rows and not g.values_in_keys else None
    return loop._replace(blocks=usual.blocks) if loop and loop.unit_rows == usual.unit_rows else usual


def loops(card: Card, g: Geometry) -> tuple[Loop, Loop]:
    """For usual and for short steps."""
    portable = portable_loop(card, g)
    loop = fast_loop(card, g) or portable
    if g.split_bytes is not None:  # each block after the first needs room for a split
        block_bytes = loop.unit_rows * (g.padded_v_dim * g.dtype.itemsize + 4)
        loop = loop.within(1 + max(0, g.split_bytes - 2 * ALIGNMENT) // block_bytes)
    return loop, short_loop(card, g, loop)


def kinds(g: Geometry) -> list[Geometry]:
    """Dense attention and, if it is wanted, sparse."""
    return [dataclasses.replace(g, max_topk=0), g][: 1 + bool(g.max_topk)]


def for_exchanges(dtype: DType) -> list[Program]:
    return [send(dtype), combine(dtype, False), rows(dtype)]


def for_attention(card: Card, g: Geometry) -> list[Program]:
    """What a layer launches besides those."""
    found = [loop.program for kind in kinds(g) for loop in loops(card, kind)]
    return [*found, schedule(), amend(), combine(g.dtype, True, g.layout.size), send(g.dtype, g.kv_format)]


def unit_heads(g: Geometry, unit_rows: int) -> int:
    return max(n for n in range(1, unit_rows + 1) if g.head_group % n == 0)


def _row_bytes(dim: int) -> int:
    """In a tile of kernels/kv/tile.cuh."""
    return 2 * round_up(dim, 64)


def _box_rows(g: Geometry, tile_keys: int) -> int:
    """0 if the tensor copy engine cannot fetch these keys."""
    if g.kv_format or g.max_topk:
        return 0
    rows = math.gcd(g.page_size, tile_keys) if g.paged else tile_keys
    return rows if rows >= 8 else 0


def _sm90_gqa(card: Card, g: Geometry) -> Loop | None:
    keys = 128 if max(g.qk_dim, g.v_dim) <= 128 else 64
    fixed_bytes = 128 * _row_bytes(max(g.qk_dim, g.v_dim)) + _SMALL_BYTES
    stage_bytes = keys * (_row_bytes(g.qk_dim) + _row_bytes(g.v_dim))
    stages = min(6, (card.shared_bytes - fixed_bytes) // stage_bytes)
    if stages < 2 or not _box_rows(g, keys):
        return None
    defines = *_defines(g), ("TILE_KEYS", keys), ("STAGES", stages)
    program = Program(
        "attend/sm90_gqa.cu", g.dtype, defines, fixed_bytes + stages * stage_bytes, arch_specific=True
    )
    return Loop(program, card.processors, 128, 128, keys, _box_rows(g, keys))


def _least_mla_keys(g: Geometry) -> int:
    """With many heads, a piece's result is as large as a tile of keys."""
    return 128 if unit_heads(g, 64) > 32 else 64


def _sm90_mla(card: Card, g: Geometry) -> Loop | None:
    if g.v_dim != 512 or g.qk_dim > 576 or (g.kv_format and g.qk_dim % 16):
        return None
    shared_bytes = 64 * (3 * _row_bytes(576) + _row_bytes(64) + 32) + _SMALL_BYTES
    box_rows = _box_rows(g, 64)
    # Two blocks that divide the heads between them can share every box.
    twins = box_rows and g.head_group == 2 * unit_heads(g, 64) and card.processors % 2 == 0
    path = "attend/sm90_mla.cu" if box_rows else "attend/sm90_mla_rows.cu"
    program = Program(path, g.dtype, _defines(g), shared_bytes, arch_specific=True, cluster=2 if twins else 1)
    return Loop(program, card.processors, 64, 64, 64, box_rows, least_keys=_least_mla_keys(g))


def _sm90_mla_any(card: Card, g: Geometry) -> Loop | None:
    shared_bytes = 64 * (3 * _row_bytes(g.qk_dim) + _row_bytes(64)) + _SMALL_BYTES
    if g.kv_format or g.v_dim % 128 or shared_bytes > card.shared_bytes:
        return None
    program = Program("attend/sm90_mla_any.cu", g.dtype, _defines(g), shared_bytes, arch_specific=True)
    return Loop(program, card.processors, 64, 64, 64, least_keys=_least_mla_keys(g))


def _mma(card: Card, g: Geometry) -> Loop | None:
    packed = 2 if g.kv_format else 1  # values in 16 bits
    if max(g.qk_dim, g.v_dim) > MAX_HEAD_DIM or (g.kv_format and (g.qk_dim % 32 or g.v_dim % 32)):
        return None
    # A stage also holds the queries on their way in.
    key_bytes = max(_row_bytes(g.qk_dim // packed) + _row_bytes(g.v_dim // packed), _row_bytes(g.qk_dim))
    for warps, stages in itertools.product((8, 4, 2), range(1 + 2 * packed, 1, -1)):
        if (shared_bytes := stages * 16 * warps * key_bytes) <= card.shared_bytes:
            defines = *_defines(g), ("WARPS", warps), ("STAGES", stages)
            program = Program("attend/mma.cu", g.dtype, defines, shared_bytes)
            return Loop(program, card.processors, 16 * warps, 8 * warps, 16)
    return None
