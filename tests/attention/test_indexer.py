"""`Indexer` against float64 on the keys that its cache stands for."""

import functools

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support import codecs
from tests.support.harness import DTYPES, assert_succeeded, host, mpiexec, put, refill, run, strided
from tests.support.masks import random_tree
from tests.support.selection import HEADS, TOPK, best, make_indexer

STEPS = ((600, 0, 30), (1, 90, 4), (1, 1, 0))
FORMATS = ["fp8", "mxfp4"]


@functools.cache
def requests_of(dtype, dim):
    """Each one's q, weights and keys. Many keys are alike, so that scores tie."""
    rng, requests = np.random.default_rng(0), []
    for length in np.sum(STEPS, axis=0):
        keys = rng.normal(size=(length // 3, dim)) * np.exp2(rng.integers(-2, 2, (length // 3, 1)))
        arrays = (
            rng.normal(size=(length, HEADS, dim)),
            rng.normal(size=(length, HEADS)),
            rng.choice(keys, length),
        )
        requests.append([x.astype(kind) for x, kind in zip(arrays, (dtype, "float32", dtype), strict=True)])
    return requests


def steps_of(requests, padding=0):
    for q_lens, seq_lens in zip(STEPS, np.cumsum(STEPS, axis=0), strict=True):
        parts = [
            [x[end - n : end] for x in each] for each, end, n in zip(requests, seq_lens, q_lens, strict=True)
        ]
        yield (
            seq_lens,
            q_lens,
            [np.concatenate([*x, x[0][:1].repeat(padding, 0)]) for x in zip(*parts, strict=True)],
        )


def selections(device, ranks, method="run", dtype="bfloat16", dim=128, strides="dense", **options):
    """Every step's result, which must be the same on every rank."""

    def body(group):
        indexer, tops = make_indexer(group, dtype=dtype, head_dim=dim, **options), []
        cache, pool = indexer.new_cache(200), dcp.PagePool(indexer, 200)
        for seq_lens, q_lens, arrays in steps_of(requests_of(dtype, dim), padding=2):
            for request, length in enumerate(seq_lens):
                pool.resize(request, length)
            indexer.plan(seq_lens, q_lens, pool.table(range(3)))
            top = host(getattr(indexer, method)(*(strided(group.xp, x, strides) for x in arrays), cache))
            assert (top[-2:] == -1).all()
            tops += top[:-2].tolist()
        return tops

    first, *others = run(ranks, body, device)
    assert all(other == first for other in others)
    return first


def assert_best(tops, kv_format, dtype="bfloat16", dim=128):
    """Exact, but that float32 may swap two different scores that are all but equal."""
    requests, tops, exact = requests_of(dtype, dim), iter(tops), []
    keys = [codecs.index_keys(kv_format, each[2])[2] for each in requests]
    for seq_lens, q_lens, _ in steps_of(requests):
        for (q, weights, _), k, end, n in zip(requests, keys, seq_lens, q_lens, strict=True):
            for position in range(end - n, end):
                dots = (k[: position + 1, None] * q[position].astype(np.float64)).sum(axis=2)
                scores = (np.maximum(dots, 0) * weights[position]).sum(axis=1)
                top, expected = next(tops), best(scores, TOPK)
                assert np.sort(scores[top]) == pytest.approx(np.sort(scores[expected]), abs=1e-3)
                exact.append(top == expected)
    assert np.mean(exact) > 0.995


@pytest.mark.parametrize("kv_format", FORMATS)
def test_every_layout_and_method_selects_the_same(device, kv_format):
    alone = selections(device, 1, kv_format=kv_format)
    assert_best(alone, kv_format)
    for ranks, method, options in [
        (2, "run", {"page_size": 5, "workspace_bytes": 900_000, "strides": "odd"}),
        (3, "run", {"interleave": 7}),
        (8, "run", {}),
        (1, "prefill", {}),
        (3, "prefill", {"interleave": 7, "workspace_bytes": 300_000, "strides": "odd"}),
        (8, "prefill", {}),
    ]:
        assert selections(device, ranks, method, kv_format=kv_format, **options) == alone, (ranks, method)


@pytest.mark.parametrize(("dtype", "dim"), [("float16", 256), ("float32", 32), ("float32", 160)])
@pytest.mark.parametrize("kv_format", FORMATS)
def test_other_types_and_widths(device, kv_format, dtype, dim):
    assert_best(selections(device, 2, dtype=dtype, dim=dim, kv_format=kv_format), kv_format, dtype, dim)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kv_format", FORMATS)
def test_bytes_match_ml_dtypes_and_a_nan_key_comes_last(device, kv_format, dtype):
    keys = requests_of(dtype, 128)[0][2][:48].copy()
    keys[1], keys[2, :32] = 0, 0
    *expected, _ = codecs.index_keys(kv_format, keys)
    keys[0, 70] = np.nan

    def body(group):
        indexer = make_indexer(group, kv_format=kv_format, dtype=dtype, topk=47)
        cache = indexer.wrap_cache(
            *(put(group, np.zeros((3, 16, x.shape[1] + 1)), "uint8")[..., 1:] for x in expected)
        )
        indexer.plan([48], [48], [range(3)])
        q = put(group, np.ones((48, HEADS, 128)), dtype)
        top = host(indexer.run(q, q[..., 0], group.xp.asarray(keys), cache))
        assert top[46].tolist() == list(range(47)) and top[47].tolist() == list(range(1, 48))
        for stored, wanted in zip(cache.arrays, expected, strict=True):
            np.testing.assert_array_equal(host(stored).reshape(48, -1)[1:], wanted[1:])

    run(1, body, device)


def long_selections(device, ranks, q, weights, keys, q_lens, **options):
    """The last queries of requests that share these keys, each with 10 fewer than the one before."""

    def body(group):
        sizes = {
            "heads": q.shape[1],
            "head_dim": q.shape[2],
            "max_context": len(keys),
            "max_requests": len(q_lens),
        }
        indexer, xp = make_indexer(group, topk=300, **sizes, **options), group.xp
        pages = np.random.default_rng(group.rank).permutation(len(keys) // 16 + 1)
        cache, zeros = indexer.new_cache(len(pages)), xp.zeros((640, *q.shape[1:]), "uint8")
        for end in range(640, len(keys) + 1, 640):
            indexer.plan([end], [640], [pages])
            indexer.run(zeros, xp.zeros(zeros.shape[:2], "f4"), xp.asarray(keys[end - 640 : end]), cache)
        indexer.plan(len(keys) - 10 * np.arange(len(q_lens)), q_lens, [pages] * len(q_lens))
        return host(indexer.run(xp.asarray(q), xp.asarray(weights), None, cache)).tolist()

    return run(ranks, body, device)[0]


@pytest.mark.parametrize(
    ("heads", "dim", "kv_format", "q_type"),
    [
        (64, 128, "fp8", "uint8"),
        (32, 128, "mxfp4", "bfloat16"),
        (70, 64, "fp8", "bfloat16"),
        (40, 256, "mxfp4", "uint8"),
        (3, 96, "mxfp4", "bfloat16"),
        (17, 160, "fp8", "bfloat16"),
    ],
)
def test_any_heads_and_numbers_of_queries(device, heads, dim, kv_format, q_type):
    """bfloat16 heads, and blocks of keys, are of sizes that float16 could not hold together."""
    rng, q_lens = np.random.default_rng(0), [1, 2, 3, 4, 7]
    sizes = np.exp2(rng.integers(-40, 40, (sum(q_lens), heads)) * (q_type != "uint8"))
    q, weights = rng.normal(size=(*sizes.shape, dim)) * sizes[..., None], rng.normal(size=sizes.shape) / sizes
    q, meant = codecs.fp8(q, 1) if q_type == "uint8" else (q.astype(q_type),) * 2
    keys = (rng.normal(size=(1280, dim)) * np.exp2(rng.integers(20, 24, dim // 32)).repeat(32)).astype(
        "bfloat16"
    )
    arguments = q, weights.astype("f4"), keys, q_lens
    tops = long_selections(device, 1, *arguments, kv_format=kv_format)
    assert long_selections(device, 3, *arguments, kv_format=kv_format) == tops
    dots = meant.astype(np.float64) @ codecs.index_keys(kv_format, keys)[2].T
    ends = [len(keys) - 10 * request - n + 1 + i for request, n in enumerate(q_lens) for i in range(n)]
    for top, scores, end in zip(
        tops, (np.maximum(dots, 0) * weights[..., None]).sum(axis=1), ends, strict=True
    ):
        expected = best(scores[:end], 300)
        assert np.sort(scores[top]) == pytest.approx(np.sort(scores[expected]), abs=1e-5 * scores.std())


def test_a_negative_scale_turns_its_key_around(device):
    def body(group):
        indexer, values = make_indexer(group, topk=1), np.zeros((1, 16, 128), "uint8")
        values[0, :3, 0] = codecs.fp8(np.array([4.0, -3, 1]), 1)[0]
        scales = np.float32([[-1, -1] + [1] * 14])[..., None].view("uint8")
        cache = indexer.wrap_cache(group.xp.asarray(values), group.xp.asarray(scales))
        indexer.plan([3], [1], [[0]])
        q = put(group, np.ones((1, HEADS, 128)), "bfloat16")
        assert host(indexer.run(q, q[..., 0], None, cache)).tolist() == [[1]]

    run(1, body, device)


def test_one_graph_with_attention_follows_very_different_plans(device):
    """Each replay must give what eager calls give, in layers whose maxima just fit that step."""
    plans = [([70000], [1]), ([5, 900, 33], [5, 3, 0]), ([], []), ([40000, 1, 2100], [2, 1, 4]), ([8], [8])]

    def body(group):
        rng, maxima = np.random.default_rng(0), {"max_tokens": 8, "max_requests": 3}
        q, index_q, weights = (
            put(group, rng.normal(size=x), "f2") for x in ((8, 2, 64), (8, HEADS, 128), (8, HEADS))
        )
        rng, table = np.random.default_rng(group.rank), np.tile(np.arange(2200), (3, 1))
        keys = put(group, rng.integers(0, 256, (2200, 16, 128)) & 0xBF, "uint8")
        index_pages = keys, put(group, np.ones((2200, 16, 1))).view("uint8")
        pages = [put(group, rng.normal(size=(2200, 16, 1, 64)), "f2") for _ in "kv"]

        def layer(max_context):
            attn = dcp.Attention(
                dcp.GQA(4, 1, 64, dtype="f2"), group, max_context=max_context, max_topk=TOPK, **maxima
            )
            indexer = make_indexer(group, dtype="f2", max_context=max_context, **maxima)
            caches = indexer.wrap_cache(*index_pages), attn.wrap_cache(*pages)

            def call():
                top = indexer.run(index_q, weights, None, caches[0])
                return top, attn.run(q, None, caches[1], indices=top)

            return lambda lens, counts: [
                x.plan(lens, counts, table[: len(lens)]) for x in (attn, indexer)
            ], call

        plan, call = layer(2**20)
        plan([1], [1])
        graph = group.capture(call)
        for seq_lens, q_lens in plans:
            plan_alone, call_alone = layer(max([1, *seq_lens]))
            plan(seq_lens, q_lens), plan_alone(seq_lens, q_lens)
            (top, out), (expected_top, expected) = (
                map(host, each) for each in (graph.replay(), call_alone())
            )
            assert top.tolist() == expected_top.tolist() and out.tobytes() == expected.tobytes()
            seen = [
                min(n - i, TOPK)
                for n, count in zip(seq_lens, q_lens, strict=True)
                for i in range(count)[::-1]
            ]
            assert (top >= 0).sum(axis=1).tolist() == seen + [0] * (8 - len(seen))

    run(2, body, device)


def test_a_graph_follows_the_plan(device):
    expected = selections(device, 1)

    def body(group):
        indexer, table = make_indexer(group), np.arange(75).reshape(3, -1)
        cache, (first, *later) = indexer.new_cache(75), steps_of(requests_of("bfloat16", 128))
        indexer.plan(*first[:2], table)
        tops = host(indexer.prefill(*map(group.xp.asarray, first[2]), cache)).tolist()
        buffers = [group.xp.asarray(x[:100].copy()) for x in first[2]]
        indexer.plan([], [], [])
        graph = group.capture(lambda: indexer.run(*buffers, cache))
        for seq_lens, q_lens, arrays in later:
            refill([x[: sum(q_lens)] for x in buffers], arrays)
            indexer.plan(seq_lens, q_lens, table)
            tops += host(graph.replay())[: sum(q_lens)].tolist()
        assert tops == expected

    run(2, body, device)


def test_prefill_gathers_once_into_scratch_of_the_size_of_its_chunk(device):
    def body(group):
        indexer = make_indexer(group, max_context=2**20, workspace_bytes=400_000)
        cache, reads, read = indexer.new_cache(20), [], indexer._pager.read
        indexer._pager.read = lambda *arguments: reads.append(1) or read(*arguments)
        indexer.plan([600], [600], [range(20)])
        with group.arena.scratch(((group.arena.capacity - 400_000,), "uint8")):
            group.arena.lock()
            indexer.prefill(*map(group.xp.asarray, (x[:600] for x in requests_of("bfloat16", 128)[0])), cache)
        assert len(reads) == 1

    run(2, body, device)


def test_bad_input(device):
    def body(group):
        for options, message in [
            ({"head_dim": 48}, "multiple of 32"),
            ({"topk": 5000}, "topk must be from 1 to 4096"),
            ({"kv_format": "fp8_ds_mla"}, "kv_format must be one of"),
        ]:
            with pytest.raises(ValueError, match=message):
                make_indexer(group, **options)
        indexer = make_indexer(group)
        cache, (q, weights, keys) = (
            indexer.new_cache(1),
            (group.xp.asarray(x[:2]) for x in requests_of("bfloat16", 128)[0]),
        )
        with pytest.raises(ValueError, match="plan must be called"):
            indexer.run(q, weights, keys, cache)
        indexer.plan([2], [2], [[0]])
        for arguments, message in [
            ((q[:, :3], weights, keys, cache), "q must have shape"),
            ((q, weights[:1], keys, cache), "weights must have shape"),
            ((q, weights, keys[:, :64], cache), "keys must have shape"),
            ((q[:1], weights[:1], None, cache), "the plan has 2 tokens"),
            ((q, weights, keys, make_indexer(group, kv_format="mxfp4").new_cache(1)), "cache was made for"),
        ]:
            with pytest.raises(ValueError, match=message):
                indexer.run(*arguments)
        assert not any(host(x).any() for x in cache.arrays)
        indexer.plan([], [], [])
        for method in (indexer.run, indexer.prefill):
            assert method(q[:0], weights[:0], keys[:0], cache).shape == (0, TOPK)

    run(2, body, device)


def test_the_example(device):
    result = mpiexec(2, "examples/sparse_mla.py", "--device", device)
    assert_succeeded(result)
    assert float(result.stdout.split()[-1]) < 1e-2


def stored_keys(group, indexer, cache, keys):
    """Stores them in pages 2 and 0, and returns what the last one, as a query, selects."""
    indexer.plan([len(keys)], [len(keys)], [[2, 0]])
    q = put(group, np.broadcast_to(keys[:, None], (len(keys), HEADS, 128)), "bfloat16")
    top = indexer.run(q, put(group, np.ones(q.shape[:2])), q[:, 0], cache)
    group.synchronize()
    return host(top)[-1].tolist()


@pytest.mark.parametrize(("amax", "exponent"), [(4e-6, -22), (2e-4, -21), (1, -8)])
def test_small_keys_get_small_scales(device, amax, exponent):
    """The scale is 2**ceil(log2(max(amax, 1e-4) / 448))."""

    def body(group):
        indexer = make_indexer(group)
        stored_keys(group, indexer, cache := indexer.new_cache(3), amax * np.linspace(-1, 1, 128)[None])
        assert host(cache.arrays[1])[2, 0].view("float32") == 2.0**exponent

    run(1, body, device)


@pytest.mark.parametrize(("kv_format", "width"), [("fp8", 132), ("mxfp4", 68)])
def test_a_packed_page_holds_all_its_values_and_then_all_its_scales(device, kv_format, width):
    keys = np.random.default_rng(0).normal(size=(20, 128))

    def body(group):
        indexer = make_indexer(group, topk=5, kv_format=kv_format)
        expected = stored_keys(group, indexer, plain := indexer.new_cache(3), keys)
        packed = group.xp.zeros((3, 2, 16, width), "uint8")[:, 1]  # one layer of two
        assert stored_keys(group, indexer, indexer.wrap_cache(packed), keys) == expected
        assert host(packed).tobytes() == np.hstack([host(x).reshape(3, -1) for x in plain.arrays]).tobytes()
        with pytest.raises(ValueError, match="a packed cache must have shape"):
            indexer.wrap_cache(plain.arrays[0])
        with pytest.raises(ValueError, match="each page of a packed cache must be contiguous"):
            indexer.wrap_cache(group.xp.zeros((3, 16, width + 4), "uint8")[..., :width])

    run(1, body, device)


@pytest.mark.parametrize("method", ["run", "prefill"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_masks_store_and_accept(device, ranks, method):
    """Small integers make every score exact, with many ties."""
    rng = np.random.default_rng(0)
    q, keys = (rng.integers(-2, 3, shape).astype("bfloat16") for shape in ((70, HEADS, 128), (640, 128)))
    scores = np.maximum(q.astype(float) @ keys.astype(float).T, 0).sum(axis=1)
    first, end = np.sort(rng.integers(0, 641, (2, 70)), axis=0)
    parents, seen = random_tree(rng, 60), {-1: list(range(580))}
    for node, parent in enumerate(parents):
        seen[node] = [*seen[parent], 580 + node]

    def body(group):
        indexer, xp, table = make_indexer(group, interleave=2), group.xp, [range(40)]
        cache = indexer.new_cache(40)

        def check(visible, new=None, held=range(640)):
            arrays = xp.asarray(q[: len(visible)]), xp.ones((len(visible), HEADS), "float32"), new
            for row, top, own in zip(
                scores, host(getattr(indexer, method)(*arrays, cache)), visible, strict=False
            ):
                assert top.tolist() == [own[i] if i >= 0 else -1 for i in best(row[held][own], TOPK)]

        indexer.plan([3], [70], table, store_lens=[3], key_range=(None, np.arange(70) % 4))
        check([range(t % 4) for t in range(70)], xp.asarray(keys[:3]))
        indexer.plan([640], [0], table, store_lens=[637])
        indexer.store(xp.asarray(keys[3:]), cache)
        for place in (np.array, xp.asarray):
            indexer.plan([640], [70], table, store_lens=[0], key_range=(place(first), place(end)))
            check(list(map(range, first, end)))
            indexer.plan([640], [60], table, parents=place(parents))
            check([seen[node] for node in range(60)])
        indexer.accept([cache], [np.array(seen[59][580:]) - 580])
        length = len(seen[59])
        indexer.plan([length], [70], table, store_lens=[0], key_range=([530] * 70, [length] * 70))
        check([range(530, length)] * 70, held=seen[59])

    run(ranks, body, device)
