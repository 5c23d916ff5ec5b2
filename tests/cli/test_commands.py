import os
import platform
import re
import resource
import sys

import pytest

from dcp_cupy._cli import _parser, doctor, main, warmup
from dcp_cupy._groups.threads import CpuThreadTransport
from dcp_cupy._ops.cpu import softmax
from dcp_cupy._ops.cuda.tilings import SHARED_KIB, Device
from tests.support.harness import assert_succeeded, command, mpiexec

pytestmark = pytest.mark.slow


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


def stress_table(text):
    rows = (line.split() for line in text.partition("exchanges  result")[2].splitlines())
    return {row[0]: row[2] for row in rows if len(row) == 3 and row[1].isdecimal() and int(row[1]) >= 20}


@pytest.mark.parametrize("launcher", ["mpiexec", "threads"])
def test_stress(device, launcher):
    check = "-m", "dcp_cupy", "check", "--device", device, "--dtype", "float16", "--stress", 2
    result = mpiexec(2, *check) if launcher == "mpiexec" else command(sys.executable, *check, "--ranks", 3)
    assert_succeeded(result)
    print(result.stdout)
    strategies = ["direct"] * (device == "cuda") + ["a2a", "ag_rs", "all_reduce"]
    assert stress_table(result.stdout) == dict.fromkeys(strategies, "ok")
    assert f'"auto"       {strategies[0]}, since' in result.stdout and "on Python 3" in result.stdout
    assert ("\nlinks  " in result.stdout) == ((device, launcher) == ("cuda", "mpiexec"))


def test_stress_notices_stale_words(monkeypatch, capsys):
    real, last = CpuThreadTransport.all_to_all, {}

    def stale(self, x, out):
        real(self, x, out)
        if self.rank == 1 and out.nbytes > 800_000:
            word = out.reshape(-1).view("u4")[: 200 * 512 : 512]  # one of each token, since some are empty
            word[...], last[0] = last.get(0, word), word.copy()

    monkeypatch.setattr(CpuThreadTransport, "all_to_all", stale)
    assert main(["check", "--ranks", "2", "--device", "cpu", "--dtype", "float32", "--stress", "1"]) == 1
    said = capsys.readouterr().out
    assert stress_table(said) == {"a2a": "WRONG", "ag_rs": "ok", "all_reduce": "ok"}
    assert "rank 1, step 1: combine of 200 tokens" in said and "rank 0, step" not in said


@pytest.mark.gpu
def test_check_keeps_off_peer_memory_where_p2p_is_disabled():
    result = mpiexec(2, "-m", "dcp_cupy", "check", "--dtype", "float16", NCCL_P2P_DISABLE="1")
    assert_succeeded(result)
    assert "direct was left out: NCCL_P2P_DISABLE=1 is set" in result.stdout


def test_check_notices_a_wrong_lse(monkeypatch, capsys):
    real = softmax.Softmax.lse
    monkeypatch.setattr(softmax.Softmax, "lse", lambda self: 1.01 * real(self))
    assert main(["check", "--ranks", "2", "--device", "cpu", "--dtype", "float32"]) == 1
    assert [row[-1] for row in rows(capsys.readouterr().out, "cpu", "threads")] == ["MISMATCH"] * 3


@pytest.mark.parametrize("name", ["check", "bench"])
def test_thread_ranks_are_refused_under_mpiexec(name):
    result = mpiexec(2, "-m", "dcp_cupy", name, "--ranks", 2, "--device", "cpu")
    assert result.returncode == 2 and "leave out --ranks or the launcher" in result.stderr
    assert "transport" not in result.stdout


def test_thread_ranks_may_be_in_a_job_of_one_process():
    assert_succeeded(
        mpiexec(1, "-m", "dcp_cupy", "check", "--ranks", 2, "--device", "cpu", "--dtype=float32")
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_check_says_if_nothing_was_exchanged(ranks, capsys):
    assert main(["check", "--ranks", str(ranks), "--device", "cpu", "--dtype", "float32"]) == 0
    assert ("One rank shards nothing" in capsys.readouterr().out) == (ranks == 1)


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


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have other rules")
def test_bench_does_not_time_page_faults():
    def faults(samples):
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
        options = "--ranks", 1, "--device", "cpu", "--max-context", 1024, "--samples", samples
        assert_succeeded(command(sys.executable, "-m", "dcp_cupy", "bench", *options))
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt - before

    assert (faults(41) - faults(1)) / 40 < 200  # a layer's temporary arrays have over 2,000 pages


def test_doctor_reports_every_rank(device):
    result = mpiexec(2, "-m", "dcp_cupy", "doctor")
    assert_succeeded(result)
    print(result.stdout)
    for line in ("rank ", "  driver", "  CuPy", "  NVRTC", "  NCCL", "  MPI", "  GPUs", "  peer access"):
        assert result.stdout.count(f"\n{line}") + result.stdout.startswith(line) == 2, result.stdout
    assert device == "cpu" or result.stdout.count(", sm_") >= 2
    assert device == "cpu" or re.search(r'all ranks\n.*  links .*  "auto" ', result.stdout, re.DOTALL)


def test_doctor_says_how_to_fix_mpi(without_mpi4py, tmp_path):
    def report(**variables):
        result = command(sys.executable, "-m", "dcp_cupy", "doctor", **variables)
        assert result.returncode == 1, result.stdout + result.stderr
        return result.stdout

    assert "FIX: install an MPI" in report(**without_mpi4py)
    ours = (
        "MPICH"
        if re.search("MPI +MPICH", command(sys.executable, "-m", "dcp_cupy", "doctor").stdout)
        else "Open MPI"
    )
    (tmp_path / "mpiexec").write_text(f"#!/bin/sh\necho {'Open MPI' if ours == 'MPICH' else 'HYDRA'}\n")
    (tmp_path / "mpiexec").chmod(0o755)
    found = report(PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert f"FIX: it is another MPI's; use the mpiexec of {ours}" in found


def test_doctor_says_how_to_fix_a_gpu_without_cupy(monkeypatch):
    monkeypatch.setattr(doctor, "why_no_gpu", lambda: None)
    monkeypatch.setattr(doctor, "_driver_version", lambda: 12080)
    monkeypatch.setitem(sys.modules, "cupy", None)
    findings = {finding.what: finding for finding in doctor._cuda()}
    assert (
        findings["driver"] == ("driver", "for CUDA 12.8", None) and '"cuda12" extra' in findings["CuPy"].fix
    )


def test_warmup_needs_no_gpu_and_says_if_it_cannot_write(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DCP_CUPY_CACHE_DIR", str(tmp_path / "cache"))
    for is_first in (True, False):
        assert main(["warmup", "--arch", "75", "--dtype", "float32", "--head-dim", "8"]) == 0
        count, made = re.search(r"(\d+) kernel files .* (\d+) were new", capsys.readouterr().out).groups()
        assert int(count) == len(list((tmp_path / "cache").iterdir())) > 0 and made == (
            count if is_first else "0"
        )
    (tmp_path / "file").touch()
    monkeypatch.setenv("DCP_CUPY_CACHE_DIR", str(tmp_path / "file"))
    assert main(["warmup", "--arch", "90"]) == 2 and "cannot be written" in capsys.readouterr().err


def attention_loops(flags):
    """The options of each attention kernel that `warmup` compiles for an H100."""
    args = _parser().parse_args(["warmup", *flags.split()])
    programs = warmup._programs(Device(90, 132, 1024 * SHARED_KIB[90]), args)
    return [dict(each.defines) for each in programs if each.path.startswith("attend/")]


@pytest.mark.parametrize(
    ("flags", "variants"),
    [
        ("", {(0, 0)}),
        ("--rel-bias 9", {(0, 0), (1, 0)}),
        ("--head-scales", {(0, 0), (0, 1)}),
        ("--head-scales --rel-bias 9", {(0, 0), (0, 1), (1, 0), (1, 1)}),
    ],
)
def test_warmup_takes_the_variants_that_are_asked_for(flags, variants):
    loops = attention_loops(f"--kv-heads 8 --head-dim 512 --kv-format fp8 {flags}")
    for cache_format in ("FP8", "PLAIN"):  # `prefill` widens the cache first
        found = {(x["REL_BIAS"], x["HEAD_SCALES"]) for x in loops if x["FORMAT"] == cache_format}
        assert found == variants
    assert {x["QK_DIM"] for x in loops} == {512}


# The flags of `warmup`, and the fields of a Scenario with that layer.
WARMED = {
    "--head-dim 128": "dim=128",
    "--q-heads 8 --kv-heads 2 --head-dim 512": "dim=512",
    "--q-heads 8 --kv-heads 2 --head-dim 64 --kv-format fp8 --head-scales --rel-bias 9": (
        'kv_format="fp8", head_scales=True, bias=9'
    ),
    "--mla": "mla=(512, 64), kv_heads=1, heads_per_kv=128",
    "--mla --kv-format fp8 --sparse --index-dim 128": (
        'mla=(512, 64), kv_heads=1, heads_per_kv=128, kv_format="fp8", topk=4'
    ),
    "--mla --q-heads 8 --kv-format fp8_ds_v4 --window 20": (
        'mla=(512, 0), kv_heads=1, heads_per_kv=8, kv_format="fp8_ds_v4", window=20'
    ),
}
# It takes a layer through `run` and `prefill`, with each mask and `accept`, and with own and all heads.
WITHOUT_A_COMPILER = """
import itertools, sys
import dcp_cupy as dcp
from dcp_cupy._ops.cuda import compiler
from tests.support.scenario import Scenario, play
from tests.support.selection import make_indexer

def refuse(program, arch):
    raise AssertionError(f"warmup left out {{program}}")

def body(group):
    for method, (seed, mask) in itertools.product(["run", "prefill"], enumerate([None, "ranges", "tree"])):
        step = dict(method=method, mask=mask, seed=seed, all_heads=mask == "tree")
        play(Scenario({fields}, **step), group, lock=False)
    if "--index-dim" in sys.argv:
        make_indexer(group, topk=4)

compiler.compile_uncached = refuse
dcp.run_local(2, body, device="{device}")
"""


@pytest.mark.gpu
@pytest.mark.parametrize("flags", WARMED)
def test_after_warmup_a_layer_compiles_nothing(tmp_path, flags):
    program = WITHOUT_A_COMPILER.format(fields=WARMED[flags], device="cuda")
    for arguments in ("-m", "dcp_cupy", "warmup", "--ranks", 2), ("-c", program):
        assert_succeeded(
            command(sys.executable, *arguments, *flags.split(), DCP_CUPY_CACHE_DIR=str(tmp_path))
        )
