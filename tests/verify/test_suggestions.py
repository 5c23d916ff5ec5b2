"""A window or a softcap that the engine has, and the command line does not, is found and suggested."""

import numpy as np
import pytest

from dcp_cupy.testing import assert_attention_close
from tests.support.dumps import refusal, save, save_ranks, verify, without_stages
from tests.support.engine import Engine

SAVERS = {
    "out alone": lambda folder, engine: [save(folder / "a.npz", without_stages(engine.run()))],
    "with partials": lambda folder, engine: [save(folder / "a.npz", engine.run())],
    "by rank": lambda folder, engine: save_ranks(folder, engine.by_rank()),
}


@pytest.mark.parametrize("form", SAVERS)
@pytest.mark.parametrize(
    ("layer", "cause", "advice"),
    [
        ({"window": 9}, "window", "give --window 9"),
        ({"window": 1}, "window", "give --window 1"),
        ({"window": 1000, "length": 1500, "sinks": True}, "window", "give --window 1000"),
        ({"softcap": 30}, "softcap", "give --softcap 30"),
        ({"softcap": 7.5, "dtype": "float32"}, "softcap", "give --softcap 7.5"),
        ({"window": 23, "softcap": 20}, "window and softcap", "give --window 23 and give --softcap 20"),
    ],
)
def test_a_forgotten_flag_is_suggested_and_then_the_dump_is_right(tmp_path, form, layer, cause, advice):
    paths = SAVERS[form](tmp_path, Engine(**layer))
    status, found = verify(*paths)
    assert (status, found["cause"]) == (1, f"{cause} not as stated")
    assert found["detail"].endswith(f"if that is meant, {advice}")
    assert verify(*paths, *(word for word in advice.split() if word not in ("give", "and")))[0] == 0


@pytest.mark.parametrize(
    ("layer", "flags", "advice"),
    [
        ({"window": 41}, ["--window", 40], "give --window 41"),
        ({}, ["--window", 3], "leave out --window"),
        ({"softcap": 5}, ["--softcap", 50], "give --softcap 5"),
        ({}, ["--softcap", 5], "leave out --softcap"),
        ({"window": 9, "softcap": 5}, ["--window", 9], "give --softcap 5"),
    ],
)
def test_a_wrong_flag_is_corrected(tmp_path, layer, flags, advice):
    status, found = verify(*SAVERS["out alone"](tmp_path, Engine(**layer)), *flags)
    assert status == 1 and found["detail"].endswith(f"if that is meant, {advice}")


def test_pages_that_were_freed_behind_a_forgotten_window(tmp_path):
    def error(engine):
        shards = list(engine.by_rank())
        for each in shards:
            each["block_table"][0, :2] = -1
        return refusal(*save_ranks(tmp_path, shards))

    assert error(Engine(window=9)).endswith("fit a window of 9; if that is meant, give --window 9")
    assert error(Engine()).endswith("names page -1, but its cache has 17 pages")


@pytest.mark.parametrize("layer", [{"window": 9}, {"softcap": 5}])
def test_no_flag_is_suggested_that_leaves_a_row_wrong(layer):
    arrays = without_stages(Engine(tokens=16, **layer).run())
    with pytest.raises(AssertionError, match=f"cause: {next(iter(layer))} not as stated"):
        assert_attention_close(**arrays)
    arrays["out"][3, 5] *= np.array(1.1, arrays["out"].dtype)
    with pytest.raises(AssertionError, match="cause: no known cause"):
        assert_attention_close(**arrays)
