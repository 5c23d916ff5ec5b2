"""Ranks that fail, in real processes. The job must end, say why, and leave nothing running."""

import re
import sys
from pathlib import Path

import pytest

from dcp_cupy._error_state import poll
from tests.support.harness import assert_succeeded, command, mpiexec

pytestmark = pytest.mark.slow
CAUSES = {"raises": "KeyError: 'the cause'", "is interrupted": "KeyboardInterrupt"}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def failed_job(folder, name, device, fault, *arguments):
    program = "-m", "tests.support.fault_program", name, device, folder, fault, *arguments
    threads = name == "among_threads"
    result = command(sys.executable, *program, seconds=90) if threads else mpiexec(2, *program, seconds=90)
    pids = [path.name for path in folder.iterdir()]
    assert len(pids) == 2 - threads and poll(lambda: not any(map(is_running, pids)), 10)
    assert result.returncode != 0 and CAUSES.get(fault, "") in result.stderr, result.stderr
    return result


def assert_reported(result, message, timeout):
    seen = re.search(r"after (\d+) s: (.*)", result.stdout)
    assert seen and int(seen[1]) <= timeout + 5 and re.search(message, seen[2]), result.stdout + result.stderr


@pytest.mark.parametrize("fault", ["raises", "is killed", "stalls"])
def test_at_start_up(device, fault, tmp_path):
    result = failed_job(tmp_path, "at_start_up", device, fault)
    if fault == "stalls":
        assert_reported(result, "(comparing GPUs|all_reduce) did not finish in 5 s", 5)


@pytest.mark.parametrize("fault", ["raises", "is killed", "is interrupted"])
def test_a_rank_that_dies_ends_the_job(device, fault, tmp_path):
    failed_job(tmp_path, "in_mid_run", device, fault, "graph")


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("where", "fault", "how", "message"),
    [
        ("cpu", "stalls", "eager", "in combine did not finish in 3 s"),
        ("cpu", "exits", "graph", "did not finish in 3 s"),
        on_gpu("cuda", "stalls", "eager copy", "up to combine did not finish in 3 s"),
        on_gpu("cuda", "stalls", "graph", "up to a graph replay did not finish in 3 s"),
        on_gpu("cuda", "stalls", "direct eager", "heard nothing from rank 1 in 3 s, in combine"),
        on_gpu("cuda", "exits", "direct graph", "heard nothing from rank 1 in 3 s, in a graph replay"),
    ],
)
def test_the_others_get_an_error_in_time_and_can_close(where, fault, how, message, tmp_path):
    result = failed_job(tmp_path, "in_mid_run", where, fault, how)
    assert_reported(result, message, 3)
    assert "closed" in result.stdout


@pytest.mark.parametrize("fault", ["raises", "is interrupted", "stalls"])
def test_among_threads(device, fault, tmp_path):
    result = failed_job(tmp_path, "among_threads", device, fault)
    assert fault != "stalls" or re.search("in all_reduce cannot finish: rank 1 took over", result.stderr)


def test_ranks_that_disagree(device, tmp_path):
    result = mpiexec(2, "-m", "tests.support.fault_program", "disagreements", device, tmp_path)
    assert_succeeded(result)
    assert result.stdout.split() == ["done"] * 2
