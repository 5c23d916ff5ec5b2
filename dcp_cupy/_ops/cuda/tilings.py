"""The heuristics: how each main loop tiles a layer on a device. None means that it does not fit."""

import math
from typing import NamedTuple

from dcp_cupy._arrays import ceil_div, round_up
from dcp_cupy._constants import INDEX_QUERIES, MAX_CTAS
from dcp_cupy._formats import index_bytes
from dcp_cupy._step import Geometry

# The most shared memory that one CTA may have, on each architecture.
SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}
_SMALL_BYTES = 1024  # of shared memory, for a kernel's barriers and factors
_RESERVED_BYTES = 1024  # of an SM's shared memory, that CUDA takes for each CTA
_MMA_REGISTERS = 216  # of a thread's 255, that queries, scores and outputs may take


class Device(NamedTuple):
    arch: int  # compute capability, times 10
    sms: int
    shared_bytes: int  # the most that one CTA may have


class Tiling(NamedTuple):
    ctas: int
    work_rows: int  # the most query rows that share one pass over the keys
    free_rows: int  # up to this many rows, a key costs what reading it costs
    grain: int  # the keys are cut at multiples of this
    tma_rows: int = 0  # if TMA fetches the keys, how many in one box
    least_keys: int = 64  # thinner splits cost more to merge than they save
    shared_bytes: int = 0
    defines: tuple[tuple[str, int], ...] = ()


def work_heads(g: Geometry, work_rows: int) -> int:
    """The query heads in a work tile."""
    return max(n for n in range(1, work_rows + 1) if g.head_group % n == 0)


def _row_bytes(dim: int) -> int:
    """A row in shared memory is whole panels of 64 columns."""
    return 2 * round_up(dim, 64)


def _tma_rows(g: Geometry, tile_keys: int) -> int:
    return math.gcd(g.page_size, tile_keys) if g.paged else tile_keys


def _wgmma_gqa_keys(g: Geometry) -> int:
    return 128 if max(g.qk_dim, g.v_dim) <= 128 else 64


def sm90_gqa_rows(device: Device, g: Geometry) -> Tiling | None:
    keys = _wgmma_gqa_keys(g)
    fixed_bytes = 128 * _row_bytes(max(g.qk_dim, g.v_dim)) + _SMALL_BYTES
    stage_bytes = keys * (_row_bytes(g.qk_dim) + _row_bytes(g.v_dim))
    stages = min(6, (device.shared_bytes - fixed_bytes) // stage_bytes)
    tiling = Tiling(device.sms, 128, 128, keys, 0, 64, fixed_bytes + stages * stage_bytes)
    return tiling._replace(defines=(("TILE_KEYS", keys), ("STAGES", stages))) if stages >= 2 else None


def sm90_gqa(device: Device, g: Geometry) -> Tiling | None:
    tiling = sm90_gqa_rows(device, g)
    return tiling and tiling._replace(tma_rows=_tma_rows(g, _wgmma_gqa_keys(g)))


def _least_keys(g: Geometry, work_rows: int) -> int:
    """With many heads, a split of MLA has a result as large as a tile of keys."""
    return 128 if g.values_in_keys and work_heads(g, work_rows) > 32 else 64


def _wgmma_mla(device: Device, g: Geometry, shared_bytes: int) -> Tiling:
    return Tiling(device.sms, 64, 64, 64, 0, _least_keys(g, 64), shared_bytes + _SMALL_BYTES)


def sm90_mla_rows(device: Device, g: Geometry) -> Tiling:
    return _wgmma_mla(device, g, 64 * (3 * _row_bytes(576) + _row_bytes(64) + 32))


def sm90_mla(device: Device, g: Geometry) -> Tiling:
    return sm90_mla_rows(device, g)._replace(tma_rows=_tma_rows(g, 64))


def sm90_mla_any(device: Device, g: Geometry) -> Tiling | None:
    tiling = _wgmma_mla(device, g, 64 * (3 * _row_bytes(g.qk_dim) + _row_bytes(64)))
    return tiling if tiling.shared_bytes <= device.shared_bytes else None


def mma(device: Device, g: Geometry, per_sm: int = 1) -> Tiling | None:
    """`per_sm` CTAs share an SM's 8 warps and its shared memory."""
    packed = 2 if g.format.name else 1  # values in 16 bits
    staged = _row_bytes(max(g.qk_dim, g.v_dim))  # queries and outputs pass through a stage too
    key_bytes = max(_row_bytes(g.qk_dim // packed) + _row_bytes(g.v_dim // packed), staged)
    room = (device.shared_bytes + _RESERVED_BYTES) // per_sm - _RESERVED_BYTES - _SMALL_BYTES
    tiles_in_flight = ceil_div(_bytes_in_flight(device), 16 * 8 * 2 * (g.qk_dim + g.v_dim) // packed)
    for warps in (n for n in (8, 4, 2) if n * per_sm <= 8):
        ahead = min(2 * packed, tiles_in_flight) if warps * per_sm == 8 else 2 * packed
        if (stages := min(1 + ahead, room // (16 * warps * key_bytes))) >= 2:
            tiling = Tiling(per_sm * device.sms, 16 * warps, 8 * warps, 16)
            defines = ("WARPS", warps), ("STAGES", stages)
            return tiling._replace(shared_bytes=stages * 16 * warps * key_bytes, defines=defines)
    return None


def _bytes_in_flight(device: Device) -> int:
    """What an SM with 8 warps must have asked for to keep the memory busy.

    More only queues, and the queues serve the SMs unevenly, so that the last one ends later.
    """
    return 2**16 if device.arch < 100 else 2**17


def mma_tall(device: Device, g: Geometry) -> Tiling | None:
    """Where registers or shared memory cannot hold 16 rows for each warp, a team of warps shares them."""
    warps = 8
    held = round_up(g.qk_dim, 16) // 4 + round_up(g.v_dim, 16) // 2  # registers for 16 rows, in and out
    staged = 16 * warps * _row_bytes(max(g.qk_dim, g.v_dim))  # queries and outputs pass through shared memory
    least_team = max(held / (_MMA_REGISTERS - 16 // 2), staged / device.shared_bytes)
    team = next(n for n in (1, 2, 4) if n >= least_team)
    rows = 16 * warps // team
    key_bytes = _row_bytes(g.qk_dim) + (0 if g.values_in_keys else _row_bytes(g.v_dim))
    for keys in (128, 64, 32, 16):
        exchanged = warps * 16 * keys * 4 if team > 1 else 0
        stages = min(4, (device.shared_bytes - exchanged) // (keys * key_bytes))
        if keys <= 16 * warps and held // team + keys // 2 <= _MMA_REGISTERS and stages >= 2:
            shared_bytes = max(stages * keys * key_bytes + exchanged, staged // team)
            sizes = {"WARPS": warps, "TEAM_WARPS": team, "TILE_KEYS": keys, "STAGES": stages}
            defines = *sizes.items(), ("VALUES_IN_KEYS", int(g.values_in_keys))
            return Tiling(device.sms, rows, rows, keys, 0, _least_keys(g, rows), shared_bytes, defines)
    return None


def portable(device: Device, g: Geometry) -> Tiling:
    """It can also follow the schedule of any other kernel."""
    return Tiling(min(4 * device.sms, MAX_CTAS), 32, 32, 32)


def held_heads(g: Geometry) -> int:
    """Of an indexer's query, in one pass over the keys: up to 16 KiB, which is 128 registers of a warp."""
    most = 64 if g.qk_dim <= 128 else 32
    return next((heads for heads in (16, 32) if heads >= min(g.q_heads, most)), most)


def _scorer(g: Geometry, ctas: int, threads: int, stages: int, fixed_bytes: int = 0) -> Tiling:
    shared_bytes = fixed_bytes + stages * threads * _index_row_bytes(g)
    return Tiling(
        ctas, INDEX_QUERIES, 1, 128, 0, 128, shared_bytes, (("THREADS", threads), ("STAGES", stages))
    )


def _index_row_bytes(g: Geometry) -> int:
    return index_bytes(g.format, round_up(g.qk_dim, 64))[0] + 16


def score_sm90(device: Device, g: Geometry) -> Tiling:
    """More stages are slower: a warp with many copies under way stalls at the next, and cannot multiply."""
    heads_bytes = INDEX_QUERIES * held_heads(g) * (2 * round_up(g.qk_dim, 64) + 16)
    return _scorer(g, device.sms, 256, 2, heads_bytes + _SMALL_BYTES)


def score_mma(device: Device, g: Geometry) -> Tiling:
    """Two CTAs share an SM where they fit, so that one multiplies while the other waits at a barrier."""
    threads = 32 * INDEX_QUERIES
    has_room = 3 * threads * _index_row_bytes(g) <= device.shared_bytes // 2 - _SMALL_BYTES
    return _scorer(g, 2 * device.sms, threads, 3 if has_room else 2)


def score_portable(device: Device, g: Geometry) -> Tiling:
    return Tiling(min(4 * device.sms, MAX_CTAS), INDEX_QUERIES, 1, 128, defines=(("THREADS", 128),))
