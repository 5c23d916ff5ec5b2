"""Decodes for many steps on thread ranks while requests come and go, and watches results and memory.

Queries are 0, so an output is the mean of its request's values, which the host keeps a sum of.
"""

import argparse
import os
import sys
from pathlib import Path

import numpy as np

import dcp_cupy as dcp

REQUESTS, LONGEST, PAGES, DIM = 8, 400, 256, 64
SAMPLES = 10
HOST_SLACK = 4 << 20  # bytes; what the allocator's own fragments may add


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def soak(group: dcp.Group, steps: int) -> tuple[float, list[tuple[int, int]]]:
    """The worst error of any step, and the host's and the GPU's bytes at even intervals."""
    rng, xp, spec = np.random.default_rng(0), group.xp, dcp.GQA(2 * group.size, 1, DIM, dtype="float16")
    attn = dcp.Attention(spec, group, max_tokens=REQUESTS, max_requests=REQUESTS, max_context=LONGEST)
    cache, pool = attn.new_cache(PAGES), dcp.PagePool(attn, PAGES)
    q, k = xp.zeros((REQUESTS, 2, DIM), spec.dtype), xp.zeros((REQUESTS, 1, DIM), spec.dtype)
    lengths, ends, sums = np.zeros(REQUESTS, int), np.zeros(REQUESTS, int), np.zeros(REQUESTS)
    worst, samples = 0.0, []
    for step in range(1, steps + 1):
        for request in np.flatnonzero(lengths == ends):
            if lengths[request]:
                pool.free(request)
            lengths[request], sums[request] = 0, 0
            ends[request] = rng.integers(1, LONGEST) * (rng.random() < 0.02 or not ends.any())
        live = np.flatnonzero(ends)
        values = rng.integers(-8, 9, len(live))
        lengths[live] += 1
        sums[live] += values
        for request in live:
            pool.resize(request, lengths[request])
        attn.plan(lengths[live], np.ones_like(live), pool.table(live))
        v = xp.asarray(
            np.broadcast_to(values[:, None, None], (len(live), 1, DIM)).astype(spec.dtype, order="C")
        )
        out = attn.run(q[: len(live)], (k[: len(live)], v), cache)
        group.synchronize()
        errors = np.abs((out.get() if group.device == "cuda" else out).T - sums[live] / lengths[live])
        worst = float(np.maximum(worst, errors.max(initial=0)))
        if step % (steps // SAMPLES) == 0:
            on_gpu = xp.get_default_memory_pool().total_bytes() if group.device == "cuda" else 0
            samples.append((resident_bytes(), on_gpu))
            if group.rank == 0:
                megabytes = np.divide(samples[-1], 1e6)
                print(
                    "step {}: {:.1f} MB on the host, {:.2f} in the GPU's pool".format(step, *megabytes),
                    flush=True,
                )
    return worst, samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu"])
    args = parser.parse_args()
    results = dcp.run_local(
        args.ranks, lambda group: soak(group, max(args.steps, SAMPLES)), device=args.device
    )
    worst, (on_host, on_gpu) = np.max([error for error, _ in results]), np.transpose(results[0][1])
    print(f"{args.steps} steps; the worst error of a value up to 8 is {worst:.1e}")
    # The first samples include what is set up once.
    if not worst < 2e-2 or on_host[-1] > on_host[1] + HOST_SLACK or on_gpu[-1] > on_gpu[1]:
        sys.exit("the results went wrong, or memory grew")


if __name__ == "__main__":
    main()
