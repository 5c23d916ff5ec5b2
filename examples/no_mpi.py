"""A launch through multiprocessing, with no MPI.

python examples/no_mpi.py --ranks 2
"""

import argparse
import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import dcp_cupy as dcp

LENGTH, PAGES = 200, 13


def worker(unique_id: bytes, size: int, device: str, rank: int) -> str:
    if device == "cuda":  # `connect` takes the current GPU
        from cupy.cuda import runtime

        runtime.setDevice(rank % runtime.getDeviceCount())
    with dcp.connect(unique_id, rank, size, device=device) as group:
        spec, rng = dcp.GQA(4 * size, 1, 128, dtype="float16"), np.random.default_rng(0)
        q = rng.normal(0, 4, (size, LENGTH, 4, 128)).astype(spec.dtype)[rank]
        k, v = rng.standard_normal((2, LENGTH, 1, 128)).astype(spec.dtype)
        attn = dcp.Attention(spec, group, max_tokens=LENGTH, max_requests=1, max_context=LENGTH)
        attn.plan([LENGTH], [LENGTH], [range(PAGES)])
        out = attn.run(group.xp.asarray(q), (group.xp.asarray(k), group.xp.asarray(v)), attn.new_cache(PAGES))
        group.synchronize()
        dcp.testing.assert_attention_close(out, q, k, v)
        return f"{group} matches float64"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu"])
    args = parser.parse_args()
    device = dcp.run_local(1, lambda group: group.device, device=args.device)[0]
    work = functools.partial(worker, dcp.unique_id(), args.ranks, device)
    with ProcessPoolExecutor(args.ranks, multiprocessing.get_context("spawn")) as pool:  # CUDA cannot fork
        print(*pool.map(work, range(args.ranks)), sep="\n")
