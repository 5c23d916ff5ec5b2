"""Capture and replay. On the CPU a replay is a call, so the same tests hold there."""

import collections

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.harness import assert_close, bits, host, mine, put, refill, run, wide
from tests.support.replays import Replayed, check_forks_overlap, check_replays_follow_the_plan
from tests.support.scenario import Counting, Scenario, batch, requests_of, row_values, set_up


def test_replays_follow_the_plan(device, strategy):
    run(2, lambda group: check_replays_follow_the_plan(group, strategy), device)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["a2a", "ag_rs", "direct"])
def test_capture_by_hand(strategy):
    run(2, lambda group: check_replays_follow_the_plan(group, strategy, by_hand=True), "cuda")


def test_many_layers_with_temporaries_between_them(device, strategy):
    s = Scenario(4, (900, 0, 40), ((1, 9, 4), (1, 1, 1), (0, 14, 2), (1, 0, 0)), strategy=strategy)
    requests_of(s)

    def body(group):
        attn, first, table = set_up(s, group)
        caches = [first, *(attn.wrap_cache(*(x.copy() for x in first.arrays)) for _ in range(3))]
        q, k, v = (put(group, np.zeros((16, heads, s.dim)), s.dtype) for heads in (s.heads // 4, 2, 2))
        attn.plan([], [], [])
        graph = group.capture(lambda: [attn.run(q.copy(), (k.copy(), v), cache).copy() for cache in caches])
        marks = [put(group, np.full(q.shape, 5), s.dtype) for _ in range(20)]
        for q_lens, seq_lens in zip(s.steps, s.context + np.cumsum(s.steps, axis=0), strict=True):
            new_q, new_k, new_v, expected, _ = batch(s, seq_lens, q_lens, 16)
            refill((q, k, v), (mine(group, new_q), new_k, new_v))
            attn.plan(seq_lens, q_lens, table)
            for out in graph.replay():
                assert_close(out, None, mine(group, expected), None)
        assert all((wide(mark) == 5).all() for mark in marks)

    run(4, body, device)


@pytest.mark.parametrize(
    "options",
    [
        {"window": 50, "softcap": 9, "alibi": True, "sinks": True, "workspace": 40_000},
        {"mla": (512, 64), "kv_heads": 1, "heads_per_kv": 24, "sinks": True},
    ],
    ids=["variants in row chunks", "mla"],
)
def test_variants_under_a_graph(device, strategy, options):
    s = Scenario(2, (300, 0), ((3, 13), (1, 1), (0, 9)), strategy=strategy, **options)
    requests_of(s)

    def body(group):
        attn, cache, table = set_up(s, group)
        q, k, v, *_ = batch(s, s.context, (0, 0), 16)
        buffers = [group.xp.asarray(x.copy()) for x in (mine(group, q), *s.as_kv(k, v))]
        sinks = group.xp.asarray(mine(group, s.sink_logits()[None])[0])
        attn.plan([], [], [])
        graph = group.capture(lambda: attn.run(buffers[0], buffers[1:], cache, sinks=sinks, return_lse=True))
        for q_lens, seq_lens in zip(s.steps, s.context + np.cumsum(s.steps, axis=0), strict=True):
            q, k, v, out, lse = batch(s, seq_lens, q_lens, 16)
            refill(buffers, (mine(group, q), *s.as_kv(k, v)))
            attn.plan(seq_lens, q_lens, table)
            assert_close(*graph.replay(), mine(group, out), mine(group, lse))

    run(2, body, device)


@pytest.mark.parametrize("captured_with", [1, 3, 9], ids=["thin", "short", "tall"])
def test_a_graph_follows_steps_of_every_kind(device, captured_with):
    """It keeps the kernel for the step that it was captured with."""
    steps = (1,) * 12, (20, *[0] * 10, 1), (4, 3, 2, *[1] * 9)
    s = Scenario(2, (700, *range(11)), steps, heads_per_kv=8)
    requests_of(s)

    def body(group):
        attn, cache, table = set_up(s, group)
        q, k, v, *_ = batch(s, s.context, [0] * 12, 21)
        buffers = [group.xp.asarray(x.copy()) for x in (mine(group, q), k, v)]
        attn.plan([700], [captured_with], table[:1])
        graph = group.capture(lambda: attn.run(buffers[0], None, cache, return_lse=True))
        for q_lens, seq_lens in zip(s.steps, s.context + np.cumsum(s.steps, axis=0), strict=True):
            q, k, v, out, lse = batch(s, seq_lens, q_lens, 21)
            refill(buffers, (mine(group, q), k, v))
            attn.plan(seq_lens, q_lens, table)
            attn.store(buffers[1:], cache)
            assert_close(*graph.replay(), mine(group, out), mine(group, lse))

    run(2, body, device)


def test_growth_under_a_graph(device, strategy):
    def body(group):
        partial, lse = put(group, np.full((64, 2, 512), group.rank)), put(group, np.zeros((64, 2)))
        graph = group.capture(lambda: dcp.combine(partial[:1], lse[:1], group, strategy=strategy))
        small = max(group.arena.capacity, 4)
        dcp.combine(partial, lse, group, strategy=strategy)
        marks = [put(group, np.full(size // 4, 5)) for size in (512, 2048, small) for _ in range(8)]
        assert (host(graph.replay()) == 0.5).all()
        assert all((host(mark) == 5).all() for mark in marks)

    run(2, body, device)


def test_a_plan_that_does_not_fit_is_an_error(device, strategy):
    def body(group):
        layer = Replayed(group, strategy)
        layer.capture(2)
        layer.plan([3], [3])
        with pytest.raises(ValueError, match="3 tokens, but q has 2 rows"):
            layer.graph.replay()
        assert layer.replay([2], [2]) == [0, 0.5]

    run(2, body, device)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["a2a", "ag_rs", "direct"])
def test_kernels_report_a_plan_that_does_not_fit_a_graph_made_by_hand(strategy):
    def body(group):
        layer = Replayed(group, strategy)
        layer.capture(2, by_hand=True)
        before = bits(layer.cache.arrays[1])
        layer.plan([40], [40])
        layer.launch()
        with pytest.raises(ValueError, match="more tokens than it has rows"):
            group.synchronize()
        assert np.isnan(wide(layer.out)).all() and bits(layer.cache.arrays[1]) == before
        layer.attn.plan([2], [2], [[2**30]])
        layer.launch()
        with pytest.raises(ValueError, match="page ids that its cache does not have"):
            group.synchronize()
        assert layer.replay([2], [2]) == [0, 0.5]

    run(2, body, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["a2a", "direct"])
def test_plans_may_run_ahead_of_the_gpu(strategy):
    import cupy

    pause = cupy.RawKernel(
        'extern "C" __global__ void pause() { for (long long t = clock64(); clock64() - t < 2e7;); }', "pause"
    )
    pause.compile()

    def body(group):
        layer = Replayed(group, strategy)
        layer.step([33], [33])
        q = group.xp.asarray(layer.inputs([1], [1])[0])
        layer.plan([1], [1])
        graph = group.capture(lambda: (pause((1,), (1,), ()), layer.attn.run(q, None, layer.cache))[1])
        outs = []
        for length in range(2, 14):
            layer.plan([length], [1])
            outs.append(graph.replay().copy())
        assert not cupy.cuda.get_current_stream().done
        assert [row_values(out)[0] for out in outs] == pytest.approx([n / 2 for n in range(1, 13)], rel=3e-3)

    run(2, body, "cuda")


@pytest.mark.gpu
def test_host_values_cannot_be_captured():
    def body(group):
        layer = Counting(group)
        with pytest.raises(ValueError, match="plan cannot be captured"):
            group.capture(lambda: layer.plan([1], [1]))
        q = group.xp.asarray(layer.inputs([1], [1])[0])
        with pytest.raises(ValueError, match="sinks that are not on the device"):
            group.capture(lambda: layer.attn.run(q, None, layer.cache, sinks=[0, 0]))
        assert layer.step([2], [2]) == [0, 0.5]

    run(1, body, "cuda")


def test_closing(device, strategy):
    def body(group):
        closed, alive = Replayed(group, strategy), Replayed(group, strategy)
        closed.capture(1), alive.capture(1)
        closed.graph.close(), closed.graph.close()
        for layer in (closed, alive):
            with pytest.raises(ValueError, match="the graph is closed"):
                layer.graph.replay()
            group.close()

    run(2, body, device)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["a2a", "direct"])
def test_forks_overlap(strategy):
    run(2, lambda group: check_forks_overlap(group, strategy), "cuda")


def node_kinds(stream, fn):
    from cuda.bindings import driver

    stream.begin_capture()
    fn()
    status, graph = driver.cuStreamEndCapture(stream.ptr)
    assert not status
    nodes = driver.cuGraphGetNodes(graph, driver.cuGraphGetNodes(graph)[2])[1]
    kinds = collections.Counter(driver.cuGraphNodeGetType(node)[1].name for node in nodes)
    driver.cuGraphDestroy(graph)
    return dict(kinds)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("strategy", "launches", "collectives"), [("direct", 3, 0), ("auto", 3, 0), ("a2a", 4, 2)]
)
def test_launches_in_a_decode_layer(strategy, launches, collectives):
    def body(group):
        layer = Counting(group, strategy)
        q, k, v = map(group.xp.asarray, layer.inputs([1, 1], [1, 1]))
        out, called = group.xp.empty_like(q), []
        layer.plan([9, 5], [1, 1])
        # Counted and left out, so that the nodes are our own launches.
        group._context.transport.all_gather = group._context.transport.all_to_all = lambda *_: called.append(
            1
        )
        kinds = node_kinds(
            group.xp.cuda.get_current_stream(), lambda: layer.attn.run(q, (k, v), layer.cache, out=out)
        )
        assert (kinds, len(called)) == ({"CU_GRAPH_NODE_TYPE_KERNEL": launches}, collectives)

    run(2, body, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["a2a", "ag_rs", "all_reduce", "direct"])
def test_a_step_neither_allocates_nor_compiles(strategy):
    import cupy

    from dcp_cupy._ops.cuda import launcher

    class Allocations(cupy.cuda.MemoryHook):
        count = 0

        def malloc_preprocess(self, **_):
            self.count += 1

    def body(group):
        layer = Counting(group, strategy)
        q, k, v = map(group.xp.asarray, layer.inputs([64], [64]))
        out, capacity = group.xp.empty_like(q), group.arena.capacity
        group._context.transport.share("all are built", None)
        loaded = set(launcher._loaded)
        with Allocations() as allocations:
            for rows in (64, 1, 7):
                layer.plan([64], [rows])
                layer.attn.run(q[:rows], (k[:rows], v[:rows]), layer.cache, out=out[:rows])
            assert (
                allocations.count == 0
                and group.arena.capacity == capacity
                and set(launcher._loaded) == loaded
            )
            layer.attn.run(q, (k, v), layer.cache)
            assert allocations.count == 1  # so the hook does see them

    run(2, body, "cuda")


def test_the_cpu_warns_once_about_what_the_gpu_would_not_capture(caplog):
    def body(group):
        layer = Counting(group)
        q, k, v = layer.inputs([1], [1])
        layer.plan([1], [1])
        allowed = {"sinks": np.zeros(2, "f4")}
        group.capture(lambda: layer.attn.run(q, (k, v), layer.cache, **allowed))
        group.capture(lambda: dcp.global_topk(np.ones((1, 2), "f4"), np.array([2]), 1, group))
        for _ in range(2):
            group.capture(lambda: layer.plan([1], [1])).replay()
            group.capture(lambda: layer.attn.run(q, None, layer.cache, sinks=[0, 0])).replay()
        layer.attn.prefill(q, None, layer.cache)  # outside a capture

    run(2, body, "cpu")
    assert [
        (each.levelname, each.message.split(" cannot be captured on a GPU")[0]) for each in caplog.records
    ] == [
        ("WARNING", "dcp_cupy: plan"),
        ("WARNING", "dcp_cupy: a call with sinks that are not on the device"),
    ]
