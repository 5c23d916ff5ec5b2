import itertools

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.harness import host, run


def address(view):
    return view.ctypes.data if isinstance(view, np.ndarray) else view.data.ptr


def test_nested_views_are_aligned_and_apart(device):
    def body(group):
        group.arena.reserve(4096)
        with group.arena.scratch(((3, 5), "float16"), (7, np.int64)) as outer:
            assert [(view.shape, view.dtype) for view in outer] == [((3, 5), "float16"), ((7,), "int64")]
            with group.arena.scratch(([300], "bfloat16"), ((), "uint8")) as inner:
                spans = sorted((address(view), view.nbytes) for view in outer + inner)
            with group.arena.scratch(((1,), "float32")) as (again,):
                assert address(again) == address(inner[0])
        assert all(start % 256 == 0 for start, _ in spans)
        assert all(start + size <= after for (start, size), (after, _) in itertools.pairwise(spans))
        assert group.arena.capacity == 4096

    run(1, body, device)


def test_growth_leaves_live_views_alone(device):
    def body(group):
        with group.arena.scratch(((100,), "float32")) as (old,):
            old.fill(1)
            with group.arena.scratch(((1 << 18,), "float32")) as (new,):
                new.fill(2)
                group.xp.empty(100, "float32").fill(3)
            assert (host(old) == 1).all()
        assert group.arena.capacity >= 1 << 20

    run(1, body, device)


def test_lock(device):
    def body(group):
        arena = group.arena
        arena.reserve(1024)
        arena.lock()
        with (
            pytest.raises(dcp.ArenaError, match=r"2048 bytes .* locked at 1024"),
            arena.scratch(((2048,), "uint8")),
        ):
            pass
        with pytest.raises(dcp.ArenaError):
            arena.reserve(1025)
        with pytest.raises(KeyError), arena.scratch(((512,), "uint8")):
            raise KeyError
        with arena.scratch(((1024,), "uint8")) as (view,):  # both failures left the stack empty
            assert view.nbytes == arena.capacity

    run(1, body, device)


@pytest.mark.parametrize("request_", [((-1,), "uint8"), ((1.5,), "uint8"), ((1,), object), (4,)])
def test_bad_requests(request_):
    with pytest.raises((TypeError, ValueError)):
        run(1, lambda group: group.arena.scratch(request_).__enter__(), "cpu")
