"""`plan` with rejected tokens, and with a page table that is already on the device."""

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.harness import bits, host, put, refill, run, slow_fill
from tests.support.scenario import Counting, row_values
from tests.support.selection import HEADS, make_indexer


def near(values):
    return pytest.approx(values, rel=3e-3)


@pytest.mark.parametrize("table_type", [None, "int32", "int64"])
def test_speculation_goes_on_from_the_tokens_that_were_kept(device, strategy, table_type):
    def body(group):
        layer, rng = Counting(group, strategy, interleave=3), np.random.default_rng(0)
        q, k, v = buffers = [group.xp.asarray(x) for x in layer.inputs([], [], 8)]
        table = put(group, layer.table.T.copy(), table_type).T[:2] if table_type else layer.table[:2]
        layer.plan([], [])
        graph, lengths, rejected = group.capture(lambda: layer.attn.run(q, (k, v), layer.cache)), 0, [0, 0]
        for _ in range(6):
            layer.attn.plan(np.add(lengths, [4, 4]), [4, 4], table, rejected=put(group, rejected, "int32"))
            lengths = lengths - np.array(rejected) + 4
            refill(buffers, layer.inputs(lengths, [4, 4]))
            out = graph.replay()
            group.synchronize()
            assert row_values(out) == near([p / 2 for end in lengths for p in range(end - 4, end)])
            rejected = rng.integers(0, 4, 2)

    run(2, body, device)


@pytest.mark.parametrize("check", [False, True])
def test_prefill_gather_and_the_indexer_see_the_same_lengths(device, check):
    def body(group):
        layer, indexer = Counting(group, variant={"window": 4}), make_indexer(group, topk=4)
        layer.step([30], [30])
        table = layer.table[:1].copy()
        table[0, 0] = table[0, 3] = -1  # behind the window, and past the true end
        for each in (table, put(group, table, "int32")):
            layer.attn.plan([30], [2], each, rejected=put(group, [10], "int64"))
            q, k, v = map(group.xp.asarray, layer.inputs([20], [2]))
            assert row_values(layer.attn.prefill(q, (k, v), layer.cache)) == near([16.5, 17.5])
            assert row_values(layer.attn.gather(layer.cache)[1]) == [0] * 8 + [*range(8, 20)]
        indexer.plan([9], [2], put(group, [[0]], "int32"), rejected=put(group, [6], "int32"))
        q, cache = put(group, np.ones((2, HEADS, 128)), "bfloat16"), indexer.new_cache(1)
        for method in indexer.run, indexer.prefill:
            assert host(method(q, q[..., 0], q[:, 0], cache)).tolist() == [[0, 1, -1, -1], [0, 1, 2, -1]]

    dcp.run_local(2, body, device=device, check=check)


@pytest.mark.parametrize("method", ["run", "prefill"])
@pytest.mark.parametrize(
    ("page", "rejected", "message"),
    [(0, -1, "rejected"), (0, 8, "rejected"), (-1, 0, "page"), (64, 0, "page"), (2**32, 0, "page")],
)
def test_bad_values_are_reported_and_the_group_goes_on(device, method, page, rejected, message):
    """The CPU raises at once, and the GPU at the next `synchronize`."""

    def body(group):
        layer = Counting(group)
        layer.step([7], [7])
        before, q = bits(layer.cache.arrays[1]), group.xp.asarray(layer.inputs([8], [1])[0])
        for place in (np.array, group.xp.asarray):
            with pytest.raises(ValueError, match=message):
                layer.attn.plan([8], [1], place([[page, 1]]), rejected=put(group, [rejected], "int32"))
                getattr(layer.attn, method)(q, None, layer.cache)
                group.synchronize()
        assert bits(layer.cache.arrays[1]) == before and layer.step([8], [1]) == near([3.5])

    run(1, body, device)


def test_what_the_host_can_see_is_refused_at_once(device):
    def body(group):
        attn, table = Counting(group).attn, put(group, [[0]], "int32")
        for lengths, given, rejected, message in [
            ([4], table, put(group, [0, 0], "int32"), r"rejected must have shape \[1\]"),
            ([4], table, put(group, [0]), "rejected must hold integers"),
            ([4], table, [4], "only 3 earlier tokens"),
            ([5], table, None, "at least 2 wide"),
            ([5], table, [2], "at least 2 wide"),
            ([4], put(group, [[0]]), None, "page_table must hold integers"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                attn.plan(lengths, [1], given, rejected=rejected)

    run(1, body, device)


@pytest.mark.gpu
def test_neither_makes_the_host_wait():
    def body(group):
        layer, pause = Counting(group), put(group, [0])
        layer.step([9], [9]), slow_fill(pause, 0)
        table, rejected = put(group, layer.table[:1], "int32"), put(group, [2], "int32")
        q, k, v = map(group.xp.asarray, layer.inputs([8], [1]))
        out = group.xp.empty_like(q)
        slow_fill(pause, 0)
        layer.attn.plan([10], [1], table, rejected=rejected)
        for each in table, rejected:
            each.data.memset_async(0xFF, each.nbytes)
        layer.attn.run(q, (k, v), layer.cache, out=out)
        assert not group.xp.cuda.get_current_stream().done
        group.synchronize()
        assert row_values(out) == near([3.5])

    run(1, body, "cuda")
