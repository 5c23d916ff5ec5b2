"""NaN and infinity among the inputs are refused by name, since no result can be judged against them."""

import numpy as np
import pytest

import dcp_cupy as dcp
from dcp_cupy.testing import assert_attention_close
from tests.support.dumps import only, refusal, save, save_ranks, verify
from tests.support.engine import Engine


def spoilt(array, at, value):
    array = np.array(array, "f4")
    array[at] = value
    return array


@pytest.mark.parametrize(
    ("name", "value"),
    [("sinks", np.nan), ("sinks", np.inf), ("alibi_slopes", np.nan), ("alibi_slopes", -np.inf)],
)
def test_a_sink_or_a_slope(tmp_path, name, value):
    arrays = Engine().run() | {name: spoilt(np.zeros(8), 5, value)}
    message = f"{name} must be finite{', or -inf for none' * (name == 'sinks')}, got {value} at 5"
    assert refusal(path := save(tmp_path / "dump.npz", arrays)) == f"{path}: {message}"
    with pytest.raises(ValueError, match=message):
        assert_attention_close(**arrays)
    with pytest.raises(ValueError, match=message):
        dcp.reference.attention(**only(arrays, "q", "k", "v", name))


@pytest.mark.parametrize("heads", [2, 8])
def test_a_nan_sink_on_one_rank(tmp_path, heads):
    shards = [each | {"sinks": np.full(heads, -np.inf)} for each in Engine().by_rank()]
    assert verify(*save_ranks(tmp_path, shards))[0] == 0
    shards[2]["sinks"][1] = np.nan
    assert refusal(*save_ranks(tmp_path, shards)).startswith(f"{tmp_path}/rank2.npz: sinks must be finite")


def test_a_sink_of_minus_infinity_is_none():
    q, k, v = Engine(dtype="float32").inputs()
    sinks = spoilt(np.full(8, 5), [0, 1], -np.inf)
    (out, lse), (plain, _) = dcp.reference.attention(q, k, v, sinks=sinks), dcp.reference.attention(q, k, v)
    np.testing.assert_array_equal(out[:, :2], plain[:, :2])
    assert_attention_close(out, q, k, v, lse=lse, sinks=sinks)
    with pytest.raises(AssertionError, match="first wrong stage: out"):
        assert_attention_close(plain, q, k, v, sinks=sinks)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_an_input_is_named_with_its_place(name):
    arrays = Engine().run()
    with pytest.raises(ValueError, match=f"^{name} holds NaN or infinity at token 2, head 1"):
        assert_attention_close(**arrays | {name: spoilt(arrays[name], (2, 1, 7), np.inf)})


@pytest.mark.parametrize("change", [{"scale": 1e308}, {"scale": -1e308}, {"v": np.full((61, 2, 64), 1e200)}])
def test_finite_inputs_that_overflow(change):
    with pytest.raises(ValueError, match="overflow even float64"):
        assert_attention_close(**Engine().run() | change)


@pytest.mark.parametrize("flag", ["--scale", "--softcap", "--tolerance"])
@pytest.mark.parametrize("value", ["nan", "inf"])
def test_a_flag(tmp_path, flag, value):
    assert f"{flag[2:]} must be finite" in refusal(save(tmp_path / "dump.npz", Engine().run()), flag, value)
