import pytest

from dcp_cupy._cli import main
from dcp_cupy._ops.cpu import softmax
from tests.harness import assert_succeeded, mpiexec


def rows(text, device, transport):
    return [line.split()[2:] for line in text.splitlines() if line.split()[:2] == [device, transport]]


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_check_under_mpiexec(device, ranks):
    result = mpiexec(ranks, "-m", "dcp_cupy", "check", "--device", device)
    assert_succeeded(result)
    table = rows(result.stdout, device, "mpi" if device == "cpu" else "nccl")
    assert [row[-1] for row in table] == ["ok"] * (9 if device == "cpu" else 12), result.stdout
    print(result.stdout)


def test_check_on_threads(device, capsys):
    assert main(["check", "--ranks", "3", "--device", device, "--dtype", "float16"]) == 0
    strategies = [row[0] for row in rows(capsys.readouterr().out, device, "threads")]
    assert strategies == ["direct"] * (device == "cuda") + ["a2a", "ag_rs", "all_reduce"]


def test_check_notices_a_wrong_lse(monkeypatch, capsys):
    real = softmax.Softmax.lse
    monkeypatch.setattr(softmax.Softmax, "lse", lambda self: 1.01 * real(self))
    assert main(["check", "--ranks", "2", "--device", "cpu", "--dtype", "float32"]) == 1
    assert [row[-1] for row in rows(capsys.readouterr().out, "cpu", "threads")] == ["MISMATCH"] * 3


def test_an_error_is_one_line(capsys):
    assert main(["check", "--ranks", "99"]) == 2
    assert capsys.readouterr().err == "dcp-cupy: error: size must be from 1 to 64, got 99\n"


def test_bench(device):
    options = "--max-context", 1500, "--samples", 3, "--layers", 1, "--batch", 2
    result = mpiexec(2, "-m", "dcp_cupy", "bench", "--device", device, *options)
    assert_succeeded(result)
    table = [
        line.replace("/", "").split()
        for line in result.stdout.splitlines()
        if line.split()[:1] in (["1024"], ["1500"])
    ]
    assert [len(row) for row in table] == [9 if device == "cpu" else 11] * 2
    assert all(
        0 < float(p50) <= float(p99) for row in table for p50, p99 in zip(row[1::2], row[2::2], strict=True)
    )
    assert "Sharding" in result.stdout
