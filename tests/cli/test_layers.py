"""`check`, `bench` and `warmup` take the same flags for a kind of layer."""

import json

import numpy as np
import pytest

import dcp_cupy as dcp
from dcp_cupy._cli import main
from dcp_cupy._ops.cpu import softmax
from tests.support.harness import assert_succeeded, mpiexec

QUICK = "--max-context 40 --samples 2 --layers 1 --batch 2"
# The flags, and what the spec must then have.
LAYERS = {
    "--q-heads 6 --kv-heads 3 --head-dim 32 --v-dim 16": dict(q_heads=6, kv_heads=3, head_dim=32, v_dim=16),
    "--kv-format fp8 --biased --page-size 5": dict(kv_format="fp8", softcap=30, page_size=5),
    "--mla --q-heads 4 --latent-dim 64 --rope-dim 0 --sparse": dict(latent_dim=64, rope_dim=0, sparse=True),
    "--mla --q-heads 4 --kv-format fp8_ds_mla --sparse": dict(kv_format="fp8_ds_mla", sparse=True),
    "--mla --q-heads 4 --kv-format nvfp4_ds_mla": dict(latent_dim=512, kv_format="nvfp4_ds_mla"),
    "--mla --q-heads 4 --kv-format fp8 --q-format fp8": dict(kv_format="fp8", q_format="fp8"),
    "--q-heads 2 --kv-heads 1 --head-dim 512 --window 9": dict(head_dim=512, v_dim=512, window=9),
    "--kv-heads 4 --kv-format fp8 --head-scales --rel-bias 20": dict(kv_heads=4, scales=4, rel_bias=20),
    "--mla --q-heads 4 --kv-format fp8_ds_v4 --window 30": dict(kv_format="fp8_ds_v4", rope_dim=0, window=30),
    "--mla --q-heads 4 --rel-bias 7 --sparse": dict(rope_dim=64, window=None, rel_bias=7, sparse=True),
}


@pytest.fixture
def layers(monkeypatch):
    """For each number of ranks, what the last layer that ran was like."""
    found, run = {}, dcp.Attention.run

    def recording(attn, q, kv, cache, **options):
        more = {"page_size": attn.page_size, "sparse": options.get("indices") is not None}
        more["rel_bias"] = options["rel_bias"].shape[-1] if "rel_bias" in options else None
        more["scales"] = len(np.unique(cache.k_scale))
        found[attn.group.size] = vars(attn.spec) | more
        return run(attn, q, kv, cache, **options)

    monkeypatch.setattr(dcp.Attention, "run", recording)
    return found


@pytest.mark.parametrize("flags", LAYERS)
@pytest.mark.parametrize("command", ["check --dtype bfloat16", f"bench {QUICK}"])
def test_the_layer_is_the_one_that_the_flags_describe(device, layers, command, flags):
    assert main(f"{command} --ranks 2 --device {device} {flags}".split()) == 0
    assert layers[2].items() >= LAYERS[flags].items()


@pytest.mark.parametrize("flags", LAYERS)
def test_check_notices_a_wrong_result_of_any_layer(monkeypatch, flags):
    real = softmax.Softmax.lse
    monkeypatch.setattr(softmax.Softmax, "lse", lambda self: 1.01 * real(self))
    assert main(f"check --dtype bfloat16 --ranks 2 --device cpu {flags}".split()) == 1


@pytest.mark.parametrize("flags", ["", "--mla --q-heads 4 --latent-dim 32 --sparse", "--window 4"])
@pytest.mark.parametrize(
    ("lost", "steps"), [("key_range", "key range"), ("parents", "tree"), ("accept", "decode after accept")]
)
def test_check_names_the_step_whose_mask_or_move_is_lost(monkeypatch, capsys, flags, lost, steps):
    plan = dcp.Attention.plan
    if lost == "accept":
        monkeypatch.setattr(dcp.Attention, "accept", lambda *_: None)
    else:
        monkeypatch.setattr(dcp.Attention, "plan", lambda *given, **mask: plan(*given, **mask | {lost: None}))
    assert main(f"check --dtype bfloat16 --ranks 2 --device cpu {flags}".split()) == 1
    assert f"\nwrong steps: {steps}\n" in capsys.readouterr().out


@pytest.mark.parametrize(("kv_heads", "ranks", "held"), [(1, 2, 1), (2, 4, 1), (8, 2, 4), (8, 3, 4)])
def test_an_unsharded_rank_holds_only_the_kv_heads_that_it_reads(layers, kv_heads, ranks, held):
    assert main(f"bench {QUICK} --device cpu --ranks {ranks} --q-heads 24 --kv-heads {kv_heads}".split()) == 0
    assert (layers[1]["q_heads"], layers[1]["kv_heads"]) == (24 // ranks, held)


@pytest.mark.parametrize("command", ["check", "bench"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--q-heads 8", "--q-heads must be a multiple of the 3 ranks, got 8"),
        ("--q-heads 6 --kv-heads 4", "q_heads must be a multiple of kv_heads, got 6 and 4"),
        ("--mla --kv-heads 2", "MLA has neither --biased nor --kv-heads"),
        ("--kv-format fp8_ds_mla", "kv_format must be one of"),
        (
            "--mla --kv-format fp8_ds_v4 --rope-dim 64",
            "fp8_ds_v4 needs a latent_dim of 512 and a rope_dim of 0",
        ),
        ("--head-scales", "--head-scales needs GQA with --kv-format fp8"),
        ("--mla --kv-format fp8 --head-scales", "--head-scales needs GQA with --kv-format fp8"),
    ],
)
def test_a_layer_that_cannot_be_is_refused_before_any_output(capsys, command, flags, message):
    assert main(f"{command} --ranks 3 --device cpu {flags}".split()) == 2
    printed = capsys.readouterr()
    assert not printed.out and printed.err.startswith(f"dcp-cupy: error: {message}")


def test_bench_prints_json_and_nothing_else(device):
    flags = f"--json --device {device} --max-context 1500 --samples 3 --layers 1 --batch 2 --head-dim 64"
    assert_succeeded(result := mpiexec(2, "-m", "dcp_cupy", "bench", *flags.split()))
    report = json.loads(result.stdout)
    assert report.items() >= {"device": device, "ranks": 2, "batch": 2, "layers": 1, "samples": 3}.items()
    assert (report["transport"], report["gpu"] is None) == (
        ("mpi", True) if device == "cpu" else ("nccl", False)
    )
    assert (
        report["layer"].items() >= {"kind": "GQA", "q_heads": 16, "head_dim": 64, "dtype": "bfloat16"}.items()
    )
    assert [row["context"] for row in report["rows"]] == [1024, 1500]
    for row in report["rows"]:
        assert row["p50_us"].keys() >= {"unsharded", "a2a", "ag_rs", "all_reduce"}
        assert all(0 < p50 <= row["p99_us"][name] for name, p50 in row["p50_us"].items())
    first, last = (min(row["p50_us"].values()) < row["p50_us"]["unsharded"] for row in report["rows"])
    assert report["pays_from"] == (1024 if first and last else 1500 if last else None)
