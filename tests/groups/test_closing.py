"""A rank that stalls before `close` is reported by the others, and a rank that has failed delays nobody."""

import threading

import pytest

from tests.support.harness import assert_succeeded, mpiexec
from tests.support.lifetimes import check_closed_forks_are_freed
from tests.support.sockets import connected


@pytest.mark.parametrize("forks", [0, 3])
def test_a_stall_after_connect(forks):
    others_have_closed = threading.Barrier(3)

    def body(group):
        for _ in range(forks):
            group.fork()
        if group.rank != 2:
            group.close()
        others_have_closed.wait(20)

    with pytest.warns(UserWarning) as caught:
        connected(3, body, timeout=1)
    warning = "the group did not close cleanly: close cannot finish: rank 2 took over 1 s"
    assert [str(each.message) for each in caught] == [warning] * 3


@pytest.mark.parametrize("name", ["a_stall", "a_stall_with_forks", "a_failure_on_one_rank"])
def test_after_init(name):
    result = mpiexec(3, "-m", "tests.support.closing_program", name)
    assert_succeeded(result)
    assert result.stdout.split() == ["done"] * 3 and not result.stderr


def test_a_stall_before_the_exit_is_reported_and_the_rank_may_finish():
    result = mpiexec(2, "-m", "tests.support.closing_program", "a_stall_before_the_exit")
    assert_succeeded(result)
    assert result.stdout.split() == ["done"] * 2
    assert result.stderr.count("did not close cleanly: close cannot finish: rank 1 took over 0.2 s") == 1


def test_closed_forks_are_freed_after_connect():
    assert connected(2, check_closed_forks_are_freed) == [None, None]
