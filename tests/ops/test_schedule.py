"""The GPU's schedule, read back and followed the way that the kernels follow it."""

import collections
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dcp_cupy as dcp
from dcp_cupy._attention.plan import make_step
from dcp_cupy._ops import for_device
from dcp_cupy._ops.cuda.tilings import Tiling
from tests.support.harness import geometry_of

pytestmark = pytest.mark.gpu
MLA_TILING = Tiling(132, work_rows=64, free_rows=64, grain=64, tma_rows=64)
GQA_TILING = Tiling(132, work_rows=128, free_rows=64, grain=16)


def schedule(seq_lens, q_lens, heads_per_kv, kv_heads, tiling):
    from dcp_cupy._ops.cuda.paging import CudaPager
    from dcp_cupy._ops.cuda.schedule import Scheduler

    maxima = {"max_tokens": max(1, sum(q_lens)), "max_requests": len(q_lens), "max_context": max(seq_lens)}
    geometry = geometry_of(
        dcp.GQA(heads_per_kv * kv_heads, kv_heads, 64), layout=dcp.Layout(2), rank=1, **maxima
    )
    table = np.arange(len(q_lens) * (max(seq_lens) // 32 + 1)).reshape(len(q_lens), -1)
    pager = CudaPager(geometry, for_device("cuda").new_error_state(10))
    scheduler = Scheduler({"other": (geometry, MLA_TILING), "ours": (geometry, tiling)}, pager.plan_record)
    scheduler.schedule(pager.upload(*make_step(None, geometry, seq_lens, q_lens, table, None)), sum(q_lens))
    arrays = scheduler.plans["ours"].fields
    return types.SimpleNamespace(
        work_heads=arrays["work_heads"].fields["value"],
        ranges=arrays["ranges"].get().reshape(tiling.ctas, -1),
        tiles=arrays["work_tiles"].get().reshape(-1, 8),
        splits=arrays["splits"].get().reshape(geometry.max_tokens, -1, 2),
    )


def splits(work):
    """(block, tile, first key, end key, whether it continues the tile)"""
    for block, (first, offset, last, end, *copy) in enumerate(work.ranges):
        for index in range(first, last + (end > 0)):
            tile = work.tiles[index]
            assert index > first or copy == list(tile)
            begin = tile[5] + (offset if index == first else 0)
            yield (
                block,
                tile,
                begin,
                tile[5] + end if index == last else tile[6],
                index == first and offset > 0,
            )


@given(
    st.lists(st.tuples(st.integers(0, 3000), st.sampled_from([0, 1, 1, 3, 50])), min_size=1, max_size=6),
    st.sampled_from([1, 3, 16, 48]),
    st.integers(1, 3),
    st.integers(1, 140),
)
def test_every_row_meets_each_key_once_and_finds_its_splits(requests, heads_per_kv, kv_heads, blocks):
    seq_lens, q_lens = [before + n for before, n in requests], [n for _, n in requests]
    tiling = Tiling(blocks, work_rows=32, free_rows=16, grain=16)
    work = schedule(seq_lens, q_lens, heads_per_kv, kv_heads, tiling)

    group, found = work.work_heads, collections.defaultdict(list)
    for block, tile, begin, end, continues in splits(work):
        assert tile[2] <= tiling.work_rows and tile[7] == tile[3] // heads_per_kv
        for row in range(0, tile[2], group):
            found[tile[1] + row // group, tile[3] // group].append(
                (begin, end, row * (blocks - 1) + block - 1 if continues else None)
            )
    positions = [p for length, n in zip(seq_lens, q_lens, strict=True) for p in range(length - n, length)]
    assert len(found) == len(positions) * heads_per_kv * kv_heads // group
    for (token, heads), parts in found.items():
        begins, ends, places = zip(*parts, strict=True)
        second, count = work.splits[token, heads]
        assert begins == (0, *ends[:-1]) and ends[-1] >= (positions[token] + 1) // 2
        assert places == (None, *range(second, second + count - 1))


def test_one_long_request_among_short_ones_is_divided_evenly():
    keys = collections.Counter()
    for block, _, begin, end, _ in splits(schedule([500_000] + [200] * 63, [1] * 64, 16, 1, GQA_TILING)):
        keys[block] += end - begin
    assert max(keys.values()) < 1.05 * sum(keys.values()) / 132


def test_sibling_heads_read_the_same_keys_at_the_same_time():
    halves = collections.defaultdict(list)
    for block, tile, begin, end, _ in splits(schedule([9000, 300, 20000], [1] * 3, 128, 1, MLA_TILING)):
        halves[tile[3]].append((block % 66, tile[0], begin, end))
    assert len(halves[0]) > 50 and halves[0] == halves[64]


@pytest.mark.parametrize(("requests", "splits_each"), [(13, 5), (65, 1), (130, 1)])
def test_like_requests_are_not_cut_across_blocks_for_little_gain(requests, splits_each):
    work = schedule([20_000] * requests, [1] * requests, 128, 1, MLA_TILING)
    assert (work.splits[..., 1] == splits_each).all()
