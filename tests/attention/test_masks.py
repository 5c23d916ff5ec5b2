"""Key ranges, draft trees, and steps that store other tokens than their queries'."""

import dataclasses

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.harness import bits, host, put, refill, run
from tests.support.replays import Replayed
from tests.support.scenario import Counting, Scenario, row_values
from tests.support.shapes import LOOPS, check

TREE = [-1, 0, 0, 2]
STEPS = {"context": (700, 0, 31, 90), "steps": ((8, 64, 1, 100), (3, 2, 0, 1)), "padding": 1}
MASKS = {
    "ranges": {"mask": "ranges", "interleave": 3},
    "ranges apart from stores": {"mask": "ranges", "stores": ((0, 9, 70, 2), (1, 0, 5, 0)), "window": 150},
    "trees": {"mask": "tree", "sinks": True},
    "trees under a window": {"mask": "tree", "window": 5, "ranks": 3},
}


def near(values):
    return pytest.approx(values, rel=3e-3)


def test_a_block_with_no_causal_mask(device, strategy):
    def body(group):
        layer = Counting(group, strategy)
        layer.step([16], [16])
        assert layer.step([20], [4], key_range=(None, [20] * 4)) == near([9.5] * 4)

    run(2, body, device)


def test_a_plan_that_only_reads_may_share_any_pages(device, strategy):
    def body(group):
        layer = Counting(group, strategy)
        layer.step([20], [20])
        before, (q, k, v) = bits(layer.cache.arrays[1]), layer.inputs([4], [4])
        layer.attn.plan([20] * 4, [1] * 4, layer.table[[0] * 4], store_lens=[0] * 4)
        for rows in (0, 4, 2):
            assert row_values(layer.run(q, k[:rows], v[:rows])) == near([9.5] * 4)
        assert bits(layer.cache.arrays[1]) == before

    run(2, body, device)


@pytest.mark.parametrize("method", ["run", "prefill"])
def test_compressed_keys_are_fewer_than_their_queries(device, strategy, method):
    def body(group):
        layer = Counting(group, strategy)
        layer.step([2], [2])
        layer.plan([3], [4], store_lens=[1], key_range=(None, [0, 2, 2, 3]))
        q, _, _ = map(group.xp.asarray, layer.inputs([4], [4]))
        _, *kv = map(group.xp.asarray, layer.inputs([3], [1]))
        out, lse = getattr(layer.attn, method)(q, kv, layer.cache, return_lse=True)
        group.synchronize()
        assert row_values(out) == near([0, 0.5, 0.5, 1])
        assert row_values(lse) == near([-np.inf, *np.log([2, 2, 3])])

    run(2, body, device)


@pytest.mark.parametrize(("window", "means"), [(None, [2, 2.5, 8 / 3, 23 / 7]), (3, [3, 4, 13 / 3, 17 / 3])])
def test_a_tree_and_the_path_that_is_kept(device, strategy, window, means):
    def body(group):
        layer = Counting(group, strategy, variant={"window": window})
        layer.step([4], [4])
        assert layer.step([8], [4], parents=TREE) == near(means)
        layer.attn.accept([layer.cache], [[0, 2, 3]])
        layer.plan([7], [0])
        assert row_values(layer.attn.gather(layer.cache)[1]) == [0, 1, 2, 3, 4, 6, 7]

    run(3, body, device)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("loop", LOOPS)
def test_every_loop(device, loop, mask):
    check(dataclasses.replace(LOOPS[loop], **STEPS, **MASKS[mask]), device)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    "options",
    [
        {"alibi": True, "softcap": 9},
        {"alibi": True, "topk": 200},
        {"method": "prefill", "alibi": True, "workspace": 150_000},
        {"method": "prefill", "topk": 200},
        {"workspace": 100_000, "seed": 2},
    ],
    ids=["ALiBi", "indices", "prefill", "sparse prefill", "row chunks"],
)
def test_with_other_options_and_the_mask_on_the_device(device, options, mask):
    check(Scenario(**STEPS, **MASKS[mask], **options, mask_on_device=True), device)


def test_one_graph_follows_every_kind_of_plan(device, strategy):
    def body(group):
        layer = Replayed(group, strategy)
        layer.step([16], [16])
        layer.capture(4)
        assert layer.replay([20], [4], key_range=([2, 0, 9, 19], [4, 20, 9, 20])) == near([2.5, 9.5, 0, 19])
        assert layer.replay([8], [4], parents=TREE) == near([2, 2.5, 8 / 3, 23 / 7])
        assert layer.replay([20], [2], store_lens=[0]) == near([9, 9.5, 0, 0])
        assert layer.replay([8], [3]) == near([2.5, 3, 3.5, 0])
        with pytest.raises(ValueError, match="the plan has 5 tokens, but kv has 4 rows"):
            layer.replay([20], [1], store_lens=[5])

    run(2, body, device)


@pytest.mark.parametrize("workspace", [None, 30_000])
def test_accept_moves_all_caches_in_a_graph(device, workspace):
    """In the small workspace that takes several exchanges."""

    def body(group):
        layer, path = Counting(group, workspace_bytes=workspace), put(group, np.full((4, 5), -1), "int32")
        caches = [layer.attn.new_cache(64) for _ in range(40)]
        layer.plan([], [])
        graph = group.capture(lambda: layer.attn.accept(caches, path))
        layer.plan([9, 6], [9, 6])
        _, k, v = layer.inputs([9, 6], [9, 6])
        for i, cache in enumerate(caches):
            layer.attn.store([group.xp.asarray(x + i) for x in (k, v)], cache)
        layer.plan([9, 6], [7, 6])
        refill([path], [np.int32([[1, 2, 3, 5, 6], [0, 5, -1, -1, -1], [9] * 5, [9] * 5])])
        graph.replay()
        expected = np.array([0, 1, 3, 4, 5, 7, 8, 7, 8, 0, 5, 2, 3, 4, 5])
        for i in (0, 17, 39):
            assert row_values(layer.attn.gather(caches[i])[1]) == (expected + i).tolist()

    run(3, body, device)


def test_rejected_clips_a_range_and_moves_a_tree(device):
    def body(group):
        layer = Counting(group)
        layer.step([12], [12])
        q, k, v = layer.inputs([8], [4])
        for place in (np.array, group.xp.asarray):
            for end in ([3, 12, 9, 12], group.xp.asarray([3, 12, 9, 12])):
                layer.plan([12], [4], rejected=place([4]), key_range=([0, 2, 7, 9], end))
                assert row_values(layer.run(q, k, v)) == near([1, 4.5, 7, 0])
            layer.plan([12], [4], rejected=place([4]), parents=TREE)
            assert row_values(layer.run(q, k, v)) == near([2, 2.5, 8 / 3, 23 / 7])

    run(2, body, device)


def test_bad_plans_are_refused_and_change_nothing(device):
    def body(group):
        layer = Counting(group, max_tokens=70, max_context=128)
        layer.step([8], [8])
        for seq_len, q_len, options, message in [
            (8, 2, {"store_lens": [9]}, r"store_lens\[0\] is 9, but seq_lens\[0\]"),
            (80, 2, {"store_lens": [71]}, "store_lens has 71 tokens, but max_tokens is 70"),
            (8, 2, {"store_lens": [1, 1]}, r"store_lens must have shape \[1\]"),
            (1, 2, {"store_lens": [1]}, r"q_lens\[0\] is 2"),
            (1, 2, {"key_range": (None, [1, 1])}, r"q_lens\[0\] is 2"),
            (8, 2, {"key_range": [8, 8, 8]}, "key_range must be a pair"),
            (8, 2, {"key_range": (None, [8])}, r"key_range\[1\] must have shape \[2\]"),
            (8, 2, {"key_range": (None, [8, 9])}, r"key_range\[1\]\[1\] is 9, but seq_lens\[0\] is only 8"),
            (8, 2, {"key_range": ([0, -1], [8, 8])}, r"key_range\[0\]"),
            (8, 2, {"key_range": (None, [7.5, 8])}, "must hold integers"),
            (8, 2, {"parents": [-1, 1]}, r"parents\[1\] must be -1 or below 1"),
            (8, 2, {"parents": [-2, 0]}, r"parents\[0\] must be -1"),
            (65, 65, {"parents": [-1] * 65}, "a tree has at most 64 nodes"),
            (8, 2, {"parents": [-1, 0], "store_lens": [2]}, "parents excludes"),
            (8, 2, {"parents": [-1, 0], "key_range": (None, [8, 8])}, "parents excludes"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                layer.plan([seq_len], [q_len], **options)
        assert row_values(layer.run(*layer.inputs([8], [8]))) == near(np.arange(8) / 2)

    run(2, body, device)


def test_bad_paths_are_refused_and_move_nothing(device):
    def body(group):
        layer = Counting(group)
        layer.step([4, 4], [4, 4])
        before, cache = bits(layer.cache.arrays[1]), layer.cache
        other = Counting(group, dim=32).cache
        for caches, path, message in [
            ([cache], [[1, 2], [2, 2]], r"path\[1\] must hold ascending"),
            ([cache], [[1, 2], [-1, 2]], r"path\[1\]"),
            ([cache], [[1, 4], [0, 1]], r"path\[0\]"),
            ([cache], [[1, 2]], "the plan has 2 requests, but path has 1 rows"),
            ([cache], np.full((2, 65), -1), "at most 64 columns"),
            ([cache, other], [[1], [1]], "cache was made for"),
            (cache, [[1], [1]], "caches must be a list or a tuple"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                layer.attn.accept(caches, path)
        layer.plan([4], [4], store_lens=[2])
        with pytest.raises(ValueError, match="store_lens differs"):
            layer.attn.accept([cache], [[1]])
        assert bits(cache.arrays[1]) == before

    run(2, body, device)


@pytest.mark.parametrize("name", ["store_lens", "key_range", "parents", "path"])
def test_ranks_that_differ_are_told(device, name):
    def body(group):
        layer, own = Counting(group), group.rank
        options = {"store_lens": [own], "key_range": (None, [own, 2]), "parents": [-1, own - 1]}
        with pytest.raises(dcp.GroupError, match=name):
            layer.plan([4], [2], **{name: options[name]} if name in options else {})
            layer.attn.accept([layer.cache], [[own]])

    run(2, body, device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "values", "means"),
    [
        ("key_range", [[0, 0, -1, 2], [8, 9, 4, 4]], [3.5, 0, 0, 2.5]),
        ("parents", [-1, 1, 0, -2], [2, 0, 8 / 3, 0]),
    ],
)
def test_a_bad_mask_on_the_device_gives_empty_rows_and_is_reported(name, values, means):
    def body(group):
        layer, given = Counting(group), put(group, values, "int32")
        layer.step([4], [4])
        q, *kv = map(group.xp.asarray, layer.inputs([8], [4]))
        layer.plan([8], [4], **{name: tuple(given) if name == "key_range" else given})
        out = layer.attn.run(q, kv, layer.cache)
        with pytest.raises(ValueError, match=name):
            group.synchronize()
        assert row_values(out) == near(means) and layer.step([8], [1]) == near([3.5])

    run(2, body, "cuda")


@pytest.mark.gpu
def test_a_bad_path_on_the_device_moves_nothing_of_its_request():
    def body(group):
        layer = Counting(group)
        layer.step([4, 4], [4, 4])
        layer.attn.accept([layer.cache], put(group, [[1, 1], [1, 2]], "int64"))
        with pytest.raises(ValueError, match="path"):
            group.synchronize()
        assert host(layer.attn.gather(layer.cache)[1])[:, 0, 0].tolist() == [0, 1, 2, 3, 1, 2, 2, 3]

    run(2, body, "cuda")


def test_a_cache_that_is_listed_twice_moves_once(device):
    """In this workspace each cache would have an exchange of its own."""

    def body(group):
        layer = Counting(group, workspace_bytes=8192)
        layer.step([4], [4], parents=[-1, -1, 1, 2])
        layer.attn.accept([layer.cache] * 2, [[1, 2, 3] + [-1] * 13])
        assert row_values(layer.attn.gather(layer.cache)[1]) == [1, 2, 3, 3]

    run(2, body, device)


@pytest.mark.gpu
def test_an_accept_that_was_captured_by_hand_reports_a_plan_that_does_not_fit():
    def body(group):
        layer, path = Counting(group), put(group, [[1, 2]], "int32")
        q, k, v = map(group.xp.asarray, layer.inputs([1], [1]))
        stream, out = group.xp.cuda.get_current_stream(), group.xp.empty_like(q)
        layer.plan([], [])
        layer.attn.accept([layer.cache], path)
        stream.begin_capture()
        layer.attn.accept([layer.cache], path)
        with pytest.raises(ValueError, match="must have rows or be None"):
            layer.attn.run(q, (k[:0], v[:0]), layer.cache, out=out)
        graph = stream.end_capture()
        layer.step([4, 4], [4, 4])
        before = bits(layer.cache.arrays[1])
        for lens, options, message in [
            (([4, 4], [4, 4]), {}, "more requests than its path has"),
            (([1], [4]), {"store_lens": [1], "key_range": (None, [1] * 4)}, "a row of path"),
        ]:
            layer.plan(*lens, **options)
            graph.launch()
            with pytest.raises(ValueError, match=message):
                group.synchronize()
        assert bits(layer.cache.arrays[1]) == before

    run(1, body, "cuda")
