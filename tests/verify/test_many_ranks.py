"""The search for a cause does no more passes over the keys for many ranks than for few."""

from unittest import mock

import pytest

from dcp_cupy._verify import model
from tests.support.dumps import save, verify, without_stages
from tests.support.engine import Engine


def test_the_work_does_not_grow_with_the_ranks(tmp_path):
    path = save(tmp_path / "dump.npz", without_stages(Engine(fault="one row").run()))

    def passes(ranks):
        with mock.patch.object(model, "_mix", wraps=model._mix) as mix:
            assert verify(path, "--ranks", ranks)[1]["cause"] == "no known cause"
        return mix.call_count

    few = passes(16)
    assert 0 < passes(64) <= few and passes(1024) <= few


@pytest.mark.parametrize("kept", [dict, without_stages])
@pytest.mark.parametrize(
    ("fault", "detail"),
    [
        ("rank 2 dropped", "the state of rank 2 is missing"),
        ("rank 1 not summed", "the output of rank 1 is missing"),
    ],
)
def test_a_lost_shard_is_found_among_many(tmp_path, kept, fault, detail):
    arrays = Engine(ranks=100, length=300, dtype="float32", fault=fault).run()
    assert verify(save(tmp_path / "dump.npz", kept(arrays)), "--ranks", 100)[1]["detail"] == detail
