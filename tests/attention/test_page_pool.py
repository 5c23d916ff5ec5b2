import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.harness import run
from tests.support.scenario import Counting, row_values


def test_pages_are_handed_out_and_taken_back():
    def body(group):
        pool = dcp.PagePool(Counting(group).attn, 5)  # a page on each of 2 ranks holds 8 tokens
        pool.resize("a", 9)
        pool.resize(7, 1)
        pool.resize("a", 17)
        assert pool.table([7, "a"]).tolist() == [[2, -1, -1], [0, 1, 3]]
        with pytest.raises(MemoryError, match="needs 2 more pages, but 1 are free"):
            pool.resize("b", 16)
        with pytest.raises(ValueError, match="'b' is not in the pool"):
            pool.free("b")
        pool.resize("a", 8)
        assert pool.table(["a"]).tolist() == [[0]] and pool.free_pages == 3
        pool.free(7)
        pool.resize("b", 32)
        assert sorted(pool.table(["b"])[0]) == [1, 2, 3, 4] and pool.table([]).shape == (0, 0)

    run(2, body, "cpu")


def test_pages_behind_a_window_are_reused():
    def body(group):
        layer = Counting(group, variant={"window": 6})
        pool = dcp.PagePool(layer.attn, 2)
        for length in range(1, 60):
            pool.resize("a", length)
            layer.attn.plan([length], [1], pool.table(["a"]))
            [mean] = row_values(layer.run(*layer.inputs([length], [1])))
            assert mean == pytest.approx(np.mean(range(length)[-6:]), rel=2e-3)
            pool.free_before("a", max(0, length + 1 - 6))
        with pytest.raises(ValueError, match="those pages were freed"):
            pool.resize("a", 3)
        pool.free("a")
        assert pool.free_pages == 2

    run(2, body, "cpu")
