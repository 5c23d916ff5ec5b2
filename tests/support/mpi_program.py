"""What the ranks of test_mpi.py run, with the arguments NAME DEVICE [ARGUMENT]."""

import itertools
import os
import sys
import time

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support import replays
from tests.support.collectives import check_collectives
from tests.support.harness import assert_close, host, merged, mine, put, wide
from tests.support.scenario import Scenario, play
from tests.support.states import states


def everything(device):
    with dcp.init(device=device) as group:
        assert group.transport == {"cpu": "mpi", "cuda": "nccl"}[device]
        for dtype, strides in ("bfloat16", "dense"), ("float32", "odd"), ("int64", "dense"):
            check_collectives(group, dtype, strides)
        for strategy in ["a2a", "ag_rs", "all_reduce"] + ["direct"] * (device == "cuda"):
            _heads_from_wider_storage(group, strategy)
            play(
                Scenario(group.size, (300, 0), kv_heads=1, heads_per_kv=7, strategy=strategy),
                group,
                lock=False,
            )
            alive = replays.check_replays_follow_the_plan(group, strategy)
        play(
            Scenario(group.size, (300, 0), method="prefill", workspace=300_000, window=200), group, lock=False
        )
        play(Scenario(group.size, (300, 0), kv_heads=1, heads_per_kv=24, mla=(512, 64)), group, lock=False)
        if device == "cuda":
            with group.xp.cuda.Stream(non_blocking=True):
                replays.check_replays_follow_the_plan(group, "a2a", by_hand=True).__dict__.clear()
            replays.check_forks_overlap(group, "direct")
        start = time.monotonic()
    assert alive.graph and time.monotonic() - start < 10 and group._context.errors.failure is None


def _heads_from_wider_storage(group, strategy):
    """6 heads of 512 for each rank, out of storage for 128."""
    heads = 6 * group.size
    partials, lses = states(group.size, (3, 128, 512), "bfloat16")
    partial, lse = (group.xp.asarray(x[group.rank])[:, :heads] for x in (partials, lses))
    expected = (mine(group, x) for x in merged(partials[:, :, :heads], lses[:, :, :heads]))
    assert_close(*dcp.combine(partial, lse, group, strategy=strategy, return_lse=True), *expected)
    gathered = dcp.gather_heads(partial[:, :6], group, strategy=strategy)
    assert host(gathered).tobytes() == np.concatenate(partials[:, :, :6], axis=1).tobytes()


def recorded(device, path):
    """Two long chunks, speculative tokens, then decode, on a real model's layers."""
    arrays = np.load(path)
    layers = [
        [arrays[name + key[3:]].view("bfloat16") for name in "qkv"] + [arrays[key], arrays["lse" + key[3:]]]
        for key in arrays
        if key.startswith("out")
    ]
    (tokens, heads, dim), kv_heads = layers[0][0].shape, layers[0][1].shape[1]
    spec, chunk = dcp.GQA(heads, kv_heads, dim), tokens * 3 // 5
    group, worst = dcp.init(device=device), 0
    for strategy in ("auto", "a2a"):
        attn = dcp.Attention(
            spec, group, max_tokens=chunk, max_requests=1, max_context=tokens, strategy=strategy
        )
        assert device == "cpu" or "steps: portable" not in attn.describe()
        caches = [attn.new_cache(tokens // 16) for _ in layers]
        for start, end in itertools.pairwise([0, chunk, tokens - 6, tokens - 2, tokens - 1, tokens]):
            attn.plan([end], [end - start], [range(tokens // 16)])
            for layer, cache in zip(layers, caches, strict=True):
                q, k, v, out, lse = (array[start:end] for array in layer)
                if heads % group.size == 0:
                    q, out, lse = (mine(group, array) for array in (q, out, lse))
                q, k, v = map(group.xp.asarray, (q, k, v))
                got = attn.run(q, (k, v), cache, return_lse=True)
                group.synchronize()
                assert_close(*got, out, lse)
                worst = max(worst, np.linalg.norm(wide(got[0]) - out) / np.linalg.norm(out))
    if group.rank == 0:
        print(f"worst relative error {worst:.1e}")


def forks_in_one_order(device):
    with dcp.init(device=device) as group:
        replays.check_forks_overlap(group, "direct", may_differ=False)


def one_host_id(device):
    with pytest.raises(dcp.GroupError, match=r"starting NCCL .* a different NCCL_HOSTID each"):
        dcp.init(device=device)
    assert os.environ["NCCL_HOSTID"] == "the-users"


def split(device):
    from mpi4py import MPI

    rank = MPI.COMM_WORLD.rank
    with pytest.raises(ValueError, match="must divide"):
        dcp.init(size=3, device=device)
    group = dcp.init(size=2, device=device)  # left open: the exit closes it
    assert (group.rank, group.size) == (rank % 2, 2)
    assert host(group.all_gather(put(group, [rank]))).tolist() == [rank // 2 * 2, rank // 2 * 2 + 1]
    with dcp.init(MPI.COMM_SELF, device=device) as alone:
        assert host(alone.all_reduce(put(alone, [rank]))).tolist() == [rank]


def embedded(device):
    """What the host has set stays as it is, and its own messages are not disturbed."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if device == "cuda":
        import cupy

        from dcp_cupy._groups import placement

        real, chosen = placement.assign_gpus, []
        placement.assign_gpus = lambda sights: chosen.append([s.current for s in sights]) or real(sights)
        dcp.init(size=1, device=device).close()
        cupy.cuda.set_allocator(allocator := cupy.cuda.MemoryPool().malloc)
        cupy.cuda.runtime.setDevice(0)
    pool = cupy.cuda.MemoryPool() if device == "cuda" else None
    pending = world.irecv()
    with dcp.init(world, device=device, memory_pool=pool) as group:
        play(Scenario(group.size), group, lock=False)
        assert pool is None or pool.used_bytes() >= group.arena.capacity > 0
    assert not pending.test()[0]
    world.Barrier()
    world.send("the host's", 1 - world.rank)
    assert pending.wait() == "the host's" and not MPI.Is_finalized()
    if device == "cuda":
        assert chosen == [[None, None], [0, 0]]  # only the second time had a GPU been chosen
        assert (cupy.cuda.get_allocator(), cupy.cuda.runtime.getDevice()) == (allocator, 0)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    os.write(1, b"done\n")
