"""The GPU's work list, read here the way that the kernels read it."""

import collections

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import dcp_cupy as dcp
from dcp_cupy._attention.plan import make_step
from dcp_cupy._ops.cuda.programs import Loop
from dcp_cupy._ops.cuda.schedule import Scheduler
from tests.harness import geometry_of


def schedule(seq_lens, q_lens, heads_per_kv, kv_heads, loop):
    maxima = {"max_tokens": max(1, sum(q_lens)), "max_requests": len(q_lens), "max_context": max(seq_lens)}
    geometry = geometry_of(
        dcp.GQA(heads_per_kv * kv_heads, kv_heads, 64), layout=dcp.Layout(2), rank=1, **maxima
    )
    table = np.arange(len(q_lens) * (max(seq_lens) // 32 + 1)).reshape(len(q_lens), -1)
    scheduler = Scheduler(geometry, loop)
    return scheduler, scheduler.schedule(make_step(geometry, seq_lens, q_lens, table), loop)


def pieces(work):
    """(block, unit, first key, end key, whether it continues the unit)"""
    for block, ((first, offset), (last, end)) in enumerate(zip(work.cuts, work.cuts[1:], strict=False)):
        for index in range(first, last + (end > 0)):
            unit = work.units[index]
            begin = unit[5] + (offset if index == first else 0)
            yield (
                block,
                unit,
                begin,
                unit[5] + end if index == last else unit[6],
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
    loop = Loop(None, blocks, unit_rows=32, free_rows=16, grain=16)
    scheduler, work = schedule(seq_lens, q_lens, heads_per_kv, kv_heads, loop)
    assert all(array.size <= most for array, most in zip(work, scheduler.capacities(), strict=True))

    group, found = scheduler.unit_heads, collections.defaultdict(list)
    for block, unit, begin, end, continues in pieces(work):
        assert unit[2] <= loop.unit_rows and unit[7] == unit[3] // heads_per_kv
        for row in range(0, unit[2], group):
            found[unit[1] + row // group, unit[3] // group].append(
                (begin, end, 32 * (block - 1) + row if continues else None)
            )
    positions = [p for length, n in zip(seq_lens, q_lens, strict=True) for p in range(length - n, length)]
    assert len(found) == len(positions) * heads_per_kv * kv_heads // group
    for (token, heads), parts in found.items():
        begins, ends, places = zip(*parts, strict=True)
        second, count = work.splits[token, heads]
        assert begins == (0, *ends[:-1]) and ends[-1] >= (positions[token] + 1) // 2
        assert places == (None, *range(second, second + 32 * (count - 1), 32))


def test_one_long_request_among_short_ones_is_divided_evenly():
    _, work = schedule([500_000] + [200] * 63, [1] * 64, 16, 1, Loop(None, 132, 128, 64, 16))
    keys = collections.Counter()
    for block, _, begin, end, _ in pieces(work):
        keys[block] += end - begin
    assert max(keys.values()) < 1.05 * sum(keys.values()) / 132


def test_sibling_heads_read_the_same_keys_at_the_same_time():
    _, work = schedule([9000, 300, 20000], [1] * 3, 128, 1, Loop(None, 132, 64, 64, 64))
    halves = collections.defaultdict(list)
    for block, unit, begin, end, _ in pieces(work):
        halves[unit[3]].append((block % 66, unit[0], begin, end))
    assert len(halves[0]) > 50 and halves[0] == halves[64]
