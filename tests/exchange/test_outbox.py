"""Rows that go straight from the attention kernel into the messages of the exchange."""

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.harness import ROOT, bits, host, put, run

pytestmark = pytest.mark.gpu
DIM, OWN_HEADS = 64, 2


def gqa(group, rows, keys):
    """A layer of which each request has room for `keys` on each rank, and its page table."""
    spec = dcp.GQA(OWN_HEADS * group.size, 1, DIM, dtype="float16")
    sizes = {"max_tokens": rows, "max_requests": rows, "max_context": keys * group.size}
    table = np.arange(rows * keys // 16).reshape(rows, -1)
    return dcp.Attention(spec, group, strategy="direct", **sizes), table


def test_rows_without_splits_have_arrived_before_the_exchange_starts(monkeypatch):
    """Only the second request has KV splits. The first lies all on rank 0."""
    from dcp_cupy._ops.cuda.ops import CudaOps

    lengths, exchange, groups, arrived = [1, 4000, *range(2, 12)], CudaOps.exchange_direct, {}, {}

    def look(group, recv):
        group.synchronize()
        group._context.transport.share("attention has ended", None)
        arrived[group.rank] = (host(recv).view(np.uint32) != 0xFFFFFFFF).sum(axis=1).tolist()
        group._context.transport.share("both have looked", None)

    def look_and_exchange(launches, partials, cut, buffer, result):
        launches.call(look, groups[buffer.rank], buffer.recv)
        exchange(launches, partials, cut, buffer, result)

    def body(group):
        groups[group.rank] = group
        (attn, table), ones = gqa(group, len(lengths), 2048), np.ones((len(lengths), OWN_HEADS, DIM))
        attn.plan(lengths, [1] * len(lengths), table)
        attn.run(put(group, ones, "float16"), None, attn.new_cache(table.size))
        group.synchronize()
        assert set(bits(group._context.transport.peer_buffer().recv)) == {255}

    monkeypatch.setattr(CudaOps, "exchange_direct", staticmethod(look_and_exchange))
    run(2, body, "cuda")
    words = (len(lengths) - 1) * OWN_HEADS * DIM // 2
    assert arrived == {0: [words, words], 1: [words, words]}


@pytest.mark.slow
def test_100000_replays_of_a_layer_with_changing_plans_and_pauses():
    """Plans have padding, empty shards, and requests with and without splits. stress.cu has the values."""
    import cupy

    ranks, keys, plans, replays_of_a_plan = 8, 512, 4000, 25
    sizes, rng = (8, 48), np.random.default_rng(0)  # of the graphs, which get different exchange kernels
    choices = rng.integers(len(sizes), size=plans)
    counts = rng.integers(np.take(sizes, choices)) + 1
    lengths = ((ranks * keys) ** rng.random((plans, max(sizes)))).astype(np.int32)
    lengths[np.arange(max(sizes)) >= counts[:, None]] = 0
    module = cupy.RawModule(code=(ROOT / "tests/support/stress.cu").read_text())
    fill, prepare, verify = map(module.get_function, ("fill_cache", "prepare_layer", "verify_layer"))

    def body(group):
        attn, table = gqa(group, max(sizes), keys)
        cache, counter, tally = (
            attn.new_cache(table.size),
            put(group, [0], "uint32"),
            put(group, [0, 0], "uint64"),
        )
        all_lengths, lens = put(group, lengths, "int32"), cupy.zeros(max(sizes), "int32")
        fill((1,), (1024,), (*np.int32([group.rank, ranks, max(sizes), keys, DIM]), *cache.arrays))

        def step(rows):
            q, (k, v) = (
                cupy.empty((rows, OWN_HEADS, DIM), "float16"),
                cupy.empty((2, rows, 1, DIM), "float16"),
            )
            where = counter, lens, *np.int32([group.rank, rows, OWN_HEADS, DIM])
            prepare((1,), (1024,), (*where, q, k, v))
            verify((1,), (1024,), (*where, attn.run(q, (k, v), cache), tally))

        attn.plan([], [], [])
        graphs = [group.capture(lambda rows=rows: step(rows)) for rows in sizes]
        for plan, (choice, count) in enumerate(zip(choices, counts, strict=True)):
            attn.plan(lengths[plan, :count], [1] * count, table[:count])
            lens.data.copy_from_device_async(all_lengths[plan].data, lens.nbytes)
            for _ in range(replays_of_a_plan):  # with no meeting on the host, so that the ranks drift apart
                graphs[choice]._recording.launch()
        group.synchronize()
        return host(tally).tolist()

    assert run(ranks, body, "cuda", timeout=60) == [[plans * replays_of_a_plan + len(sizes), 0]] * ranks
