"""A stack with an attention kernel and a cache of its own, which uses only `gather_heads` and `combine`.

mpiexec -n 4 python examples/own_kernel.py
"""

import argparse
from typing import Any

import numpy as np

import dcp_cupy as dcp

HEADS_PER_RANK, DIM, LENGTH, QUERIES, INTERLEAVE = 4, 64, 1000, 3, 16


def own_kernel(xp: Any, q: Any, k: Any, v: Any, seen: Any) -> tuple[Any, Any]:
    """Query t sees this shard's first `seen[t]` keys. As many kernels do, it gives its LSE in base 2."""
    scores = (q[:, :, None] * k).sum(axis=3) * np.float32(np.log2(np.e) / DIM**0.5)
    scores = xp.where(xp.arange(len(k)) < seen[:, None, None], scores, np.float32(-1e30))
    peak = scores.max(axis=2, keepdims=True)
    weights = xp.exp2(scores - peak)
    total = weights.sum(axis=2, keepdims=True)
    return ((weights / total)[..., None] * v).sum(axis=2), (peak + xp.log2(total))[..., 0]


def main(group: dcp.Group) -> None:
    xp, rng, layout = group.xp, np.random.default_rng(0), dcp.Layout(group.size, INTERLEAVE)
    q = 4 * rng.standard_normal((QUERIES, group.size * HEADS_PER_RANK, DIM), np.float32)
    k, v = rng.standard_normal((2, LENGTH, DIM), np.float32)
    my_heads = slice(group.rank * HEADS_PER_RANK, (group.rank + 1) * HEADS_PER_RANK)
    my_tokens = layout.owner(np.arange(LENGTH)) == group.rank
    # The causal mask comes from global positions, never from the shard's own length.
    seen = xp.asarray(layout.local_len(np.arange(LENGTH - QUERIES, LENGTH) + 1, group.rank))

    all_heads = dcp.gather_heads(xp.asarray(q[:, my_heads]), group)
    partial, lse = own_kernel(xp, all_heads, xp.asarray(k[my_tokens]), xp.asarray(v[my_tokens]), seen)
    out = dcp.combine(partial, lse, group, lse_base="2", local_lens=seen)

    group.synchronize()
    dcp.testing.assert_attention_close(out, q[:, my_heads], k, v)
    print(f"rank {group.rank} matches float64\n", end="")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu"])
    with dcp.init(device=parser.parse_args().device) as group:
        main(group)
