"""What the ranks of test_connect.py run, with the arguments NAME DEVICE ID RANK SIZE."""

import sys

import numpy as np

import dcp_cupy as dcp
from tests.support import disagreements, replays
from tests.support.collectives import check_collectives
from tests.support.fault_program import FAULTS, report, say
from tests.support.harness import put
from tests.support.scenario import Scenario, play


def everything(group):
    check_collectives(group, "bfloat16", "odd")
    for strategy in ["a2a"] + ["direct"] * (group.device == "cuda"):
        play(Scenario(group.size, (300, 0), strategy=strategy), group, lock=False)
        replays.check_replays_follow_the_plan(group, strategy)
    disagreements.check_one_rank_refusing_a_plan(group)
    disagreements.check_disagreement(group.fork(), "batches")
    assert not [name for name in sys.modules if name.startswith("mpi4py")]


def failing(group, fault):
    attn = dcp.Attention(dcp.GQA(1, 1, 8), group, max_tokens=1, max_requests=1, max_context=1)
    group.all_reduce(put(group, np.ones(1))), group.synchronize()
    attn.plan([1], [1], [[0]])  # so that no rank is still in the all_reduce when one fails
    usual, group._context.errors.timeout = group._context.errors.timeout, 2
    if group.rank == group.size - 1:
        FAULTS[fault]()
    report(lambda: attn.plan([1], [1], [[0]]))
    group._context.errors.timeout = usual  # NCCL can take longer to shut down on a busy GPU


if __name__ == "__main__":
    name, device, unique_id, rank, size = sys.argv[1:]
    group = dcp.connect(bytes.fromhex(unique_id), int(rank), int(size), device=device)
    everything(group) if name == "everything" else failing(group, name)
    say("done")  # left open: the exit closes it
