import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import dcp_cupy as dcp
from tests.support.harness import bits, host, put, run, strided


def positions(group, lens, starts, interleave=1):
    """Rows that hold their own global position."""
    wanted = [p for start, n in zip(starts, lens, strict=True) for p in range(start, start + n)]
    return put(group, [p for p in wanted if p // interleave % group.size == group.rank], "int32")


def test_chunks_of_two_contexts(device):
    def body(group):
        chunks = [(lens, [start] * 2) for start, lens in ((0, [5, 8]), (8, [0, 8]), (16, [0, 3]))]
        return [host(dcp.gather_kv(positions(group, *c), c[0], group, starts=c[1])).tolist() for c in chunks]

    assert run(2, body, device) == [[[*range(5), *range(8)], [*range(8, 16)], [16, 17, 18]]] * 2


def test_an_unaligned_start(device):
    results = run(
        4, lambda g: host(dcp.gather_kv(positions(g, [7], [6]), [7], g, starts=[6])).tolist(), device
    )
    assert results == [[*range(6, 13)]] * 4


KINDS = [
    ((), "float16"),
    ((576,), "bfloat16"),
    ((3, 5), "float32"),
    ((2, 3, 2), "float64"),
    ((0,), "float16"),
]


@settings(max_examples=50)
@example(
    ranks=3,
    interleave=3,
    requests=[(i, i % 7) for i in range(40)],
    kinds=KINDS[:2],
    strides="dense",
    with_gaps=True,
)
@given(
    st.integers(1, 8),
    st.sampled_from([1, 3, 16]),
    st.lists(st.tuples(st.integers(0, 99), st.sampled_from([0, 1, 5, 48, 300])), max_size=5),
    st.lists(st.sampled_from(KINDS), min_size=1, max_size=5),
    st.sampled_from(["dense", "sliced", "odd", "transposed"]),
    st.booleans(),
)
def test_random_gathers(device, ranks, interleave, requests, kinds, strides, with_gaps):
    starts, lens = np.array(requests, int).reshape(-1, 2).T
    where = np.array([p for start, n in requests for p in range(start, start + n)], int)
    rng = np.random.default_rng(0)
    wholes = [rng.standard_normal((len(where), *shape)).astype(dtype) for shape, dtype in kinds]
    out_starts = (lens.sum() + 2 * len(lens) - (lens + 2).cumsum()) if with_gaps else None  # in reverse order
    rows = (
        [r for first, n in zip(out_starts, lens, strict=True) for r in range(first, first + n)]
        if with_gaps
        else slice(None)
    )

    def body(group):
        owned = where // interleave % ranks == group.rank
        parts = tuple(strided(group.xp, whole[owned], strides) for whole in wholes)
        expected = [np.ones((len(where) + 2 * len(lens) * with_gaps, *x.shape[1:]), x.dtype) for x in wholes]
        outs = tuple(strided(group.xp, x, strides) for x in expected)
        options = {"starts": starts, "interleave": interleave, "out_starts": out_starts}
        results = dcp.gather_kv(parts, lens, group, out=outs, **options)
        for result, out, wanted, whole in zip(results, outs, expected, wholes, strict=True):
            wanted[rows] = whole
            assert result is out and bits(out) == wanted.tobytes()
        assert host(dcp.gather_kv(parts[0], lens, group, **options))[rows].tobytes() == wholes[0].tobytes()

    run(ranks, body, device)


def test_values_and_scales_share_one_collective(device):
    def body(group):
        calls, real = [], group._context.transport.all_gather
        group._context.transport.all_gather = lambda *arrays: calls.append(real(*arrays))
        mine = host(positions(group, [5, 4], [0, 0]))
        rows = put(group, mine[:, None] + np.arange(3), "uint8"), put(group, mine / 2)
        values, scales = dcp.gather_kv(rows, [5, 4], group)
        assert host(values)[:, 2].tolist() == [2, 3, 4, 5, 6, 2, 3, 4, 5]
        assert host(scales).tolist() == [0, 0.5, 1, 1.5, 2, 0, 0.5, 1, 1.5] and len(calls) == 1

    run(3, body, device)


def test_bad_input(device):
    def body(group):
        rows, out = positions(group, [2, 2], [0, 0]), put(group, [0] * 4, "int32")
        for lens, options, message in [
            ([2, 4], {}, "the 3 rows that rank . owns"),
            ([2, -2], {}, r"lens\[1\] must be from 0"),
            ([2, 2], {"starts": [0]}, "an entry for each of 2 requests"),
            ([2, 2], {"out": out[:3]}, r"out must have shape \[4\]"),
            ([2, 2], {"out": out, "out_starts": [0, 3]}, r"out must have shape \[5\]"),
            ([2, 2], {"out": out, "out_starts": [1, 0]}, "requests 1 and 0 overlap"),
        ]:
            with pytest.raises(ValueError, match=message):
                dcp.gather_kv(rows, lens, group, **options)

    run(2, body, device)
