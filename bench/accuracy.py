"""What each cache format costs in accuracy: its attention output against that of a bfloat16 cache.

It runs on either device. GQA uses activations saved by `python -m tests.support.real_model record FILE.npz`.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import dcp_cupy as dcp

QUERIES = 256  # the last of the context


def output(spec: dcp.GQA | dcp.MLA, q: Any, kv: Sequence[Any], **scales: float) -> Any:
    def attend(group: dcp.Group) -> Any:
        length, xp = len(kv[0]), group.xp
        attn = dcp.Attention(spec, group, max_tokens=length, max_requests=1, max_context=length)
        cache, table = attn.new_cache(length // 16, **scales), [range(length // 16)]
        attn.plan([length], [length], table)
        attn.store([xp.asarray(part) for part in kv], cache)
        attn.plan([length], [QUERIES], table)
        out = attn.run(xp.asarray(q[-QUERIES:]), None, cache)
        return np.array(out.get() if group.device == "cuda" else out, np.float64)

    return dcp.run_local(1, attend)[0]


def filling_scale(*parts: Any) -> float:
    return max(float(np.abs(part).max()) for part in parts) / 448


def report(what: str, got: Any, expected: Any) -> None:
    print(f"{what:45} {np.linalg.norm(got - expected) / np.linalg.norm(expected):.1e}", flush=True)


def real_gqa(path: Path) -> None:
    arrays = np.load(path)
    for layer in (name[1:] for name in arrays if name.startswith("q")):
        q, k, v = (arrays[f"{name}{layer}"].view("bfloat16") for name in "qkv")
        plain, fp8 = (dcp.GQA(q.shape[1], *k.shape[1:], kv_format=each) for each in (None, "fp8"))
        got = output(fp8, q, (k, v), k_scale=filling_scale(k), v_scale=filling_scale(v))
        report(f"GQA fp8, layer {layer}", got, output(plain, q, (k, v)))


def random_mla(spread: int) -> None:
    """Standard normal latents and rope parts, and scores with this standard deviation."""
    rng = np.random.default_rng(0)
    q, *kv = (
        rng.normal(size=shape).astype("bfloat16") for shape in ((QUERIES, 16, 576), (2048, 512), (2048, 64))
    )
    expected = output(dcp.MLA(16, scale=spread / 24), q, kv)
    for kv_format in ("fp8", "fp8_ds_mla", "nvfp4_ds_mla"):
        scales = {"k_scale": filling_scale(*kv)} if kv_format == "fp8" else {}
        got = output(dcp.MLA(16, scale=spread / 24, kv_format=kv_format), q, kv, **scales)
        report(f"MLA {kv_format}, scores of deviation {spread}", got, expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path, nargs="?", help="without it, only MLA is measured")
    if recording := parser.parse_args().recording:
        real_gqa(recording)
    for spread in (1, 4):
        random_mla(spread)


if __name__ == "__main__":
    main()
