import numpy as np
import pytest

import dcp_cupy as dcp
from dcp_cupy._exchange import merge
from tests.support.harness import DTYPES, bits, host, put, run, wide
from tests.support.states import check_combine, states

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("ranks", "shape"), [(1, (5, 3, 64)), (3, (7, 21, 97)), (8, (33, 16, 512)), (10, (2, 10, 1))]
)
def test_accuracy(device, strategy, dtype, ranks, shape):
    check_combine(ranks, shape, dtype, device, strategy)


@pytest.mark.parametrize("strides", ["dense", "odd"])
def test_all_heads_on_every_rank(device, strategy, strides):
    assert (
        len(set(check_combine(3, (5, 7, 41), "bfloat16", device, strategy, scatter=False, strides=strides)))
        == 1
    )


def test_all_heads_in_several_rounds(device, monkeypatch):
    monkeypatch.setattr(merge, "LARGE_BYTES", 10_000)
    check_combine(3, (23, 5, 43), "float32", device, "a2a", scatter=False)


@pytest.mark.parametrize("strides", ["sliced", "odd", "transposed"])
def test_strides_change_nothing(device, strategy, strides):
    shape = 4, 24, 64
    assert check_combine(2, shape, "float16", device, strategy, strides=strides) == check_combine(
        2, shape, "float16", device, strategy
    )


def test_heads_sliced_from_wider_storage(device, strategy):
    partials, lses = states(4, (3, 128, 512), "bfloat16")

    def body(group):
        partial, lse = group.xp.asarray(partials[group.rank]), group.xp.asarray(lses[group.rank].T.copy()).T
        o = dcp.combine(partial[:, :24], lse[:, :24], group, strategy=strategy)
        dense = (group.xp.asarray(x[group.rank, :, :24].copy()) for x in (partials, lses))
        assert bits(o) == bits(dcp.combine(*dense, group, strategy=strategy))

    run(4, body, device)


def known(device, strategy, outputs, lses, dtype="float32", lens=None, **options):
    """Combines one value from each rank, and returns the one (output, LSE) that all ranks get."""

    def body(group):
        rank, shape = group.rank, (1, group.size, 8)
        partial, lse = (
            put(group, np.full(shape, outputs[rank]), dtype),
            put(group, np.full(shape[:2], lses[rank])),
        )
        local_lens = lens and put(group, [lens[rank]], "int32")
        o, lse = dcp.combine(
            partial, lse, group, strategy=strategy, local_lens=local_lens, return_lse=True, **options
        )
        return wide(o), wide(lse)

    [o], [lse] = (np.unique(each) for each in zip(*run(len(outputs), body, device), strict=True))
    return o, lse


@pytest.mark.parametrize("mark", [-INF, INF, NAN])
def test_empty_shards_are_never_used(device, strategy, mark):
    assert known(device, strategy, [7, NAN, NAN, NAN], [0, mark, mark, mark]) == (7, 0)
    assert known(device, strategy, [NAN, INF], [mark, mark]) == (0, -INF)
    assert known(device, strategy, [NAN], [mark]) == (0, -INF)


def test_lse_bases(device, strategy):
    assert known(device, strategy, [0, 1], [0, np.log(3)]) == pytest.approx((0.75, np.log(4)))
    assert known(device, strategy, [0, 1], [0, np.log2(3)], lse_base="2") == pytest.approx((0.75, 2))


def test_lse_travels_in_float32(device, strategy):
    assert known(device, strategy, [0, 1], [100, 100.2], "bfloat16")[0] == 0.55078125


def test_no_overflow(device, strategy):
    assert known(device, strategy, [1, 2], [0, 200]) == known(device, strategy, [2, 1], [200, 0]) == (2, 200)


def test_nan_output_under_a_finite_lse_stays(device, strategy):
    assert np.isnan(known(device, strategy, [NAN, 2], [0, 200])[0])


def test_a_sink_counts_once(device, strategy):
    assert known(device, strategy, [1, 1], [0, 0], sinks=[0]) == pytest.approx((2 / 3, np.log(3)))
    assert known(device, strategy, [1], [0], sinks=[np.log(3)], lse_base="2") == pytest.approx((1 / 4, 2))
    assert known(device, strategy, [1, 1], [0, 0], sinks=[-INF]) == pytest.approx((1, np.log(2)))
    assert known(device, strategy, [NAN, NAN], [-INF, -INF], sinks=[0]) == (0, -INF)


def test_local_lens(device, strategy):
    assert known(device, strategy, [7, NAN], [0, 50], lens=[3, 0]) == (7, 0)
    assert known(device, strategy, [7, 1], [0, INF], lens=[3, 1]) == (7, 0)
    assert np.isnan(known(device, strategy, [7, 1], [0, NAN], lens=[3, 1])).all()


def test_local_lens_of_any_integer_kind(device):
    def body(group):
        partial, lse = put(group, np.full((2, 2, 8), group.rank)), put(group, np.zeros((2, 2)))
        lens = [group.rank, 1 - group.rank]
        for given in (lens, np.array(lens, np.uint8), put(group, lens, "int64")):
            assert wide(dcp.combine(partial, lse, group, local_lens=given))[:, 0, 0].tolist() == [1, 0]

    run(2, body, device)


def test_partial_may_be_a_live_arena_view(device, strategy):
    partials, lses = states(2, (9, 4, 64), "float32")

    def body(group):
        partial, lse = (group.xp.asarray(x[group.rank]) for x in (partials, lses))
        with group.arena.scratch((partial.shape, partial.dtype)) as (view,):
            view[...] = partial
            from_view = bits(dcp.combine(view, lse, group, strategy=strategy))
            assert bits(view) == bits(partial)
        assert from_view == bits(dcp.combine(partial, lse, group, strategy=strategy))

    run(2, body, device)


def test_no_tokens(device, strategy):
    def body(group):
        o, lse = dcp.combine(
            put(group, np.zeros((0, 4, 8))),
            put(group, np.zeros((0, 4))),
            group,
            strategy=strategy,
            return_lse=True,
        )
        assert (o.shape, lse.shape) == ((0, 2, 8), (0, 2))

    run(2, body, device)


def test_reserve_covers_every_smaller_call(device, strategy):
    def body(group):
        dcp.reserve(group, max_tokens=9, heads=6, q_dim=72, v_dim=40, dtype="float16")
        group.arena.lock()
        for tokens in (1, 8, 9):
            partial, lse = put(group, np.ones((tokens, 6, 40)), "float16"), put(group, np.zeros((tokens, 6)))
            for scatter in (True, False):
                o = dcp.combine(partial, lse, group, strategy=strategy, scatter=scatter)
                np.testing.assert_allclose(wide(o), 1, atol=1e-3)
            assert (
                host(
                    dcp.gather_heads(
                        put(group, np.ones((tokens, 2, 72)), "float16"), group, strategy=strategy
                    )
                )
                == 1
            ).all()

    run(3, body, device)


def test_bad_input(device):
    def body(group):
        partial, lse = put(group, np.zeros((2, 4, 8))), put(group, np.zeros((2, 4)))
        for error, message, arguments, options in [
            (ValueError, "strategy must be one of", (partial, lse), {"strategy": "ring"}),
            (ValueError, "lse_base must be one of", (partial, lse), {"lse_base": 10}),
            (ValueError, r"lse must have shape \[2, 4\], got \[4, 2\]", (partial, lse.T), {}),
            (TypeError, "lse must be float32, got float16", (partial, put(group, host(lse), "float16")), {}),
            (TypeError, "partial must be bfloat16 or", (put(group, host(partial), "float64"), lse), {}),
            (ValueError, "3 heads must divide", (partial[:, :3], lse[:, :3]), {}),
            (ValueError, "local_lens must have shape", (partial, lse), {"local_lens": [1]}),
            (ValueError, "out must not overlap partial", (partial, lse), {"out": partial[:, 2:]}),
        ]:
            with pytest.raises(error, match=message):
                dcp.combine(*arguments, group, **options)
        # Interleaved views of one buffer do not overlap.
        both = put(group, np.ones((2, 6, 8)))
        assert (wide(dcp.combine(both[:, :4], lse, group, out=both[:, 4:])) == 1).all()

    run(2, body, device)


def test_direct_needs_cuda():
    with pytest.raises(ValueError, match="needs device"):
        known("cpu", "direct", [0, 1], [0, 0])


def test_both_devices_lay_a_message_out_alike(device):
    """Rows padded to 16 bytes, and then their statistics: an LSE is a peak with a sum of 1."""

    def body(group):
        transport, sent = group._context.transport, []
        real = transport.all_to_all
        transport.all_to_all = lambda x, out: sent.append(host(x)) or real(x, out)
        partial, lse = np.arange(24).reshape(2, 4, 3), np.arange(8).reshape(2, 4)
        dcp.combine(put(group, partial), put(group, lse), group, strategy="a2a")
        for rank, message in enumerate(sent[0].view(np.float32)):
            heads = slice(2 * rank, 2 * rank + 2)
            assert message[:16].reshape(2, 2, 4)[..., :3].tolist() == partial[:, heads].tolist()
            assert message[16:].reshape(-1, 2).tolist() == [[x, 1] for x in lse[:, heads].flat]

    run(2, body, device)


@pytest.mark.parametrize("scatter", [True, False])
def test_a_sum_of_the_largest_values_is_finite_and_an_infinity_stays(device, strategy, scatter):
    def body(group):
        partial = np.full((200, 4, 8), 65504.0)
        partial[..., 1], partial[..., 2] = -65504, np.inf if group.rank == 1 else 1
        lse = put(group, np.random.default_rng(group.rank).standard_normal((200, 4)))
        out = dcp.combine(put(group, partial, "float16"), lse, group, strategy=strategy, scatter=scatter)
        group.synchronize()
        expected = np.broadcast_to([65504, -65504, np.inf, *[65504] * 5], out.shape)
        np.testing.assert_allclose(wide(out), expected, rtol=2e-3)

    run(4, body, device)
