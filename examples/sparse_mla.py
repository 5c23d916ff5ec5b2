"""One layer of DeepSeek's sparse attention on random data: an indexer picks keys, and MLA reads only those.

mpiexec -n 4 python examples/sparse_mla.py
"""

import argparse
from typing import Any

import numpy as np

import dcp_cupy as dcp

HEADS, INDEX_HEADS, TOPK = 16, 8, 128
PROMPT, STEPS = 1000, 4


def main(group: dcp.Group) -> None:
    rng = np.random.default_rng(0)  # the same on every rank, as a model's activations are

    def normal(*shape: int) -> Any:
        return group.xp.asarray(rng.standard_normal(shape).astype("bfloat16"))

    limits: dict[str, Any] = {
        "max_tokens": PROMPT,
        "max_requests": 1,
        "max_context": PROMPT + STEPS,
        "page_size": 64,
    }
    spec = dcp.MLA(HEADS, scale=0.1, kv_format="fp8_ds_mla")
    attn = dcp.Attention(spec, group, max_topk=TOPK, **limits)
    indexer = dcp.Indexer(group, heads=INDEX_HEADS, head_dim=128, topk=TOPK, **limits)
    pages, cache, index_cache = dcp.PagePool(attn, 16), attn.new_cache(16), indexer.new_cache(16)

    length, own = 0, HEADS // group.size
    for tokens in (PROMPT, *[1] * STEPS):
        length += tokens
        pages.resize("request", length)
        for layer in (attn, indexer):
            layer.plan([length], [tokens], pages.table(["request"]))

        choose = indexer.prefill if tokens > 1 else indexer.run
        top = choose(
            normal(tokens, INDEX_HEADS, 128), normal(tokens, INDEX_HEADS), normal(tokens, 128), index_cache
        )
        q = normal(tokens, HEADS, 576)[:, group.rank * own : (group.rank + 1) * own]
        out = attn.run(q, (normal(tokens, 512), normal(tokens, 64)), cache, indices=top)

    rows = group.xp.concatenate(attn.gather(cache), axis=1)[:, None]
    group.synchronize()
    expected, _ = dcp.reference.attention(q, rows, rows[..., :512], scale=spec.scale, indices=top)
    got = np.array(out.get() if group.device == "cuda" else out, np.float64)
    if group.rank == 0:
        error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
        print(f"the last token read {TOPK} of {length} keys; its error against float64 is {error:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu"])
    with dcp.init(device=parser.parse_args().device) as world:
        main(world)
