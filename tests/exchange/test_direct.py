"""The peer-memory exchange among concurrent thread ranks."""

import logging
import time

import numpy as np
import pytest

import dcp_cupy as dcp
from dcp_cupy._constants import CONTROL_WORDS
from tests.support.harness import ROOT, bits, host, put, run, wide
from tests.support.scenario import Counting
from tests.support.states import check_combine

pytestmark = pytest.mark.gpu


def ones(group, tokens=2, dim=64):
    return put(group, np.ones((tokens, group.size, dim))), put(group, np.zeros((tokens, group.size)))


def test_a_message_of_many_rounds():
    check_combine(4, (300, 32, 512), "bfloat16", "cuda", "direct")


def test_the_same_bits_as_a2a():
    assert len({tuple(check_combine(8, (9, 16, 200), "float16", "cuda", s)) for s in ("direct", "a2a")}) == 1


@pytest.mark.parametrize("memory", ["device", "host"])
def test_100000_replays_with_changing_data_lengths_and_pauses(memory, monkeypatch):
    """Pinned host memory is across a real link, with its latency and its order of writes."""
    import cupy

    from bench.wire import in_host_memory

    if memory == "host":
        monkeypatch.setattr("dcp_cupy._groups.peers.CudaTransport._allocate", in_host_memory)
    ranks, heads, dim, replays = 8, 16, 32, 100_000
    module = cupy.RawModule(code=(ROOT / "tests/support/stress.cu").read_text())
    prepare, verify = module.get_function("prepare"), module.get_function("verify")

    def body(group):
        counter, tally = put(group, [0], "uint32"), put(group, [0, 0], "uint64")

        def step(tokens):
            partial, lse = cupy.empty((tokens, heads, dim), "float32"), cupy.empty((tokens, heads), "float32")
            lens, sizes = cupy.empty(tokens, "int32"), np.int32([tokens, heads, dim])
            prepare((1,), (1024,), (counter, np.int32(group.rank), *sizes, partial, lse, lens))
            gathered = dcp.gather_heads(partial[:, : heads // ranks], group, strategy="direct")
            merged = dcp.combine(partial, lse, group, strategy="direct", local_lens=lens)
            verify((1,), (1024,), (counter, *np.int32([group.rank, ranks]), *sizes, merged, gathered, tally))

        # The sizes use different numbers of channels, so those count their rounds apart.
        graphs = [group.capture(lambda tokens=tokens: step(tokens)) for tokens in (1, 3, 10, 24)]
        group.synchronize()
        recv = group._context.transport.peer_buffer().recv
        assert bool(cupy.cuda.runtime.pointerGetAttributes(recv.data.ptr).hostPointer) == (memory == "host")
        everyone = group._context.transport.share(
            "graphs", ([g._recording._graph for g in graphs], cupy.cuda.get_current_stream())
        )
        if group.rank == 0:  # one thread launches for all, as fast as it can
            for choice in np.random.default_rng(0).integers(0, len(graphs), replays):
                for theirs, stream in everyone:
                    theirs[choice].launch(stream)
        group._context.transport.share("launched", None)
        group.synchronize()
        return host(tally).tolist()

    assert run(ranks, body, "cuda", timeout=120) == [[replays + 4, 0]] * ranks


@pytest.mark.parametrize("call", ["combine", "gather_heads", "layer"])
def test_a_missing_peer_gives_nan_and_then_an_error(call):
    def body(group):
        partial, lse = ones(group, tokens=600, dim=512)  # several rounds
        layer = Counting(group, "direct")
        q, k, v = map(group.xp.asarray, layer.inputs([3], [3]))
        layer.plan([3], [3])
        calls = {
            "combine": lambda: dcp.combine(partial, lse, group, strategy="direct"),
            "gather_heads": lambda: dcp.gather_heads(partial, group, strategy="direct"),
            "layer": lambda: layer.attn.run(q, (k, v), layer.cache),
        }
        graph = group.capture(lambda: [calls[call]() for _ in range(20)])
        group.synchronize()
        if group.rank == 1:
            return
        start = time.monotonic()
        outs = (
            graph._recording.launch()
        )  # past the host's meeting, so that the deadline on the device decides
        group.xp.cuda.get_current_stream().synchronize()
        assert 2 <= time.monotonic() - start < 4  # one deadline, not one for each call
        own = partial.shape[1] if call == "gather_heads" else 0
        assert all(np.isnan(wide(out)[:, own:]).all() for out in outs)
        for attempt in (calls[call], graph.replay, group.synchronize):
            with pytest.raises(dcp.GroupError, match="heard nothing from rank 1"):
                attempt()

    run(
        2, lambda group: Counting(group, "direct").step([1], [1]) and dcp.combine(*ones(group), group), "cuda"
    )
    run(2, body, "cuda", timeout=2)


def test_a_topk_without_its_peer_selects_nothing_and_then_gives_an_error():
    def body(group):
        scores, lengths = put(group, np.ones((70, 3000))), put(group, [3000] * 70, "int32")
        graph = group.capture(lambda: [dcp.global_topk(scores, lengths, 4096, group) for _ in range(5)])
        group.synchronize()
        if group.rank == 0:
            start, tops = time.monotonic(), graph._recording.launch()
            group.xp.cuda.get_current_stream().synchronize()
            assert 2 <= time.monotonic() - start < 4 and all((host(top) == -1).all() for top in tops)
            with pytest.raises(dcp.GroupError, match="heard nothing from rank 1"):
                group.synchronize()

    run(2, lambda group: dcp.global_topk(put(group, [[1]]), [1], 1, group), "cuda")
    run(2, body, "cuda", timeout=2)


def test_a_topk_sends_little_and_leaves_the_buffer_vacant():
    """A round moves at most 6 KiB to a peer, where this rank's best k with their scores would be 16."""

    def body(group):
        scores = put(group, np.random.default_rng(group.rank).normal(size=(1, 9000)))
        dcp.global_topk(scores, [9000], 2048, group)
        buffer = group._context.transport.peer_buffer()
        before = host(buffer.peers.control[CONTROL_WORDS:]).sum()
        dcp.global_topk(scores, [9000], 2048, group)
        group.synchronize()
        group._context.transport.share("all have ended", None)
        assert host(buffer.peers.control[CONTROL_WORDS:]).sum() == before + 1 and set(bits(buffer.recv)) == {
            255
        }

    run(8, body, "cuda")


def test_an_eager_call_without_its_peer():
    def body(group):
        partial, lse = ones(group)
        dcp.combine(partial, lse, group, strategy="direct")
        if group.rank == 0:
            assert np.isnan(wide(dcp.combine(partial, lse, group, strategy="direct"))).all()
            with pytest.raises(dcp.GroupError, match="rank 1 has returned"):
                group.synchronize()

    run(2, body, "cuda")


def test_an_empty_shard_sends_no_payload():
    def body(group):
        partial, lse = ones(group)
        dcp.combine(partial, lse, group, strategy="direct")
        lens = put(group, [0, 0], "int32")
        graph = group.capture(lambda: dcp.combine(partial, lse, group, strategy="direct", local_lens=lens))
        recv = group._context.transport.peer_buffer().recv
        group.synchronize()
        assert set(bits(recv)) == {255}  # every word is vacant between calls
        group._context.transport.share("both have looked", None)
        if group.rank == 0:
            graph._recording.launch()
        else:
            time.sleep(0.2)
            words = host(recv).view(np.uint32)
            peak_and_sum = [np.finfo(np.float32).min, 0]
            assert words[words != 0xFFFFFFFF].view(np.float32).tolist() == peak_and_sum * 2
            graph._recording.launch()
        group.synchronize()

    run(2, body, "cuda", timeout=10)


def test_auto_says_what_it_chose(caplog):
    def body(group):
        for tokens in (1, 1, 5000):
            assert (host(dcp.combine(*ones(group, tokens, 512), group)) == 1).all()

    with caplog.at_level(logging.INFO, "dcp_cupy"):
        run(2, body, "cuda")
    first, second = caplog.messages
    assert "chose direct" in first and "self-test" in first
    assert "chose a2a" in second and "16 MiB" in second


def test_auto_falls_back_on_every_rank_if_one_fails_the_self_test(caplog, monkeypatch):
    from dcp_cupy._groups import cuda_threads, peers, sm_budget

    real = cuda_threads.CudaThreadTransport._map_peers

    def miswired(self, recv):
        destinations = real(self, recv)
        return destinations[::-1] if self.rank == 1 else destinations

    monkeypatch.setattr(cuda_threads.CudaThreadTransport, "_map_peers", miswired)
    monkeypatch.setattr(peers, "_SELF_TEST_SECONDS", 0.2)

    def body(group):
        assert (host(dcp.combine(*ones(group), group)) == 1).all()
        with pytest.raises(ValueError, match="not available: the peer memory self-test timed out"):
            dcp.combine(*ones(group), group, strategy="direct")
        transport = group._context.transport
        transport.share("both have given up", None)
        assert (transport._recv, transport._recv_buffers, sm_budget._taken) == (None, [], levels)

    levels = set(sm_budget._taken)
    with caplog.at_level(logging.INFO, "dcp_cupy"):
        run(2, body, "cuda")
    assert "chose a2a" in caplog.text


def test_a_kernel_in_a_long_wait_gives_up_when_the_host_does():
    def body(group):
        partial, lse = ones(group, tokens=64)
        graph = group.capture(lambda: dcp.combine(partial, lse, group, strategy="direct"))
        group.synchronize()
        if group.rank == 0:
            start, out = time.monotonic(), graph._recording.launch()
            time.sleep(0.1)
            group._context.errors.stop_kernels()
            assert np.isnan(wide(out)).all() and time.monotonic() - start < 10  # far from the deadline
            with pytest.raises(dcp.GroupError, match="heard nothing from rank 1"):
                group.synchronize()

    run(2, body, "cuda", timeout=20)
