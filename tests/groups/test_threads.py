from tests.support.harness import run
from tests.support.lifetimes import check_closed_forks_are_freed


def test_closed_forks_are_freed(device):
    run(2, check_closed_forks_are_freed, device)
