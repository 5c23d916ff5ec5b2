"""Ways for ranks to differ, each with the error that it must give."""

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.harness import put
from tests.support.scenario import Counting


def batches(group):
    Counting(group).plan([1] * (2 + group.rank), [1] * (2 + group.rank))


def a_skipped_call(group):
    layer = Counting(group)
    if group.rank == 0:  # empty, so that it waits for nobody
        group.all_reduce(put(group, []))
    layer.plan([1], [1])


def run_with(group, value=0, index=0):
    layer = Counting(group, max_topk=1)
    q, k, v = layer.inputs([1], [1])
    layer.plan([1], [1])
    layer.run(q, k, v + value, indices=[[index]])


def combine(group, tokens=1, **options):
    dcp.combine(put(group, np.ones((tokens, 2, 8))), put(group, np.ones((tokens, 2))), group, **options)


ALWAYS = {
    "batches": (batches, r"seq_lens is \[1, 1\] \(2 long\) on rank 0 and \[1, 1, 1\] \(3 long\) on rank 1"),
    "lengths": (
        lambda g: Counting(g).plan([5, 6 + g.rank], [1, 1]),
        r"seq_lens\[1\] is 6 on rank 0 and 7 on rank 1$",
    ),
    "options": (lambda g: Counting(g, interleave=1 + g.rank), "interleave is 1 on rank 0 and 2 on rank 1$"),
    "specs": (
        lambda g: Counting(g, variant={"window": 4 + g.rank}),
        "window is 4 on rank 0 and 5 on rank 1$",
    ),
    "a skipped call": (a_skipped_call, "calls so far is 1 on rank 0 and 0 on rank 1"),
}


WITH_CHECK = {
    "kv": (lambda g: run_with(g, value=g.rank), "Attention.run: the checksum of v is"),
    "indices": (lambda g: run_with(g, index=-g.rank), "the checksum of indices is"),
    "shapes": (
        lambda g: combine(g, 1 + g.rank),
        r"partial is 'float32 \[1, 2, 8\]' on rank 0 and 'float32 \[2,",
    ),
    "bases": (lambda g: combine(g, lse_base="e2"[g.rank]), "lse_base is 'e' on rank 0 and '2' on rank 1"),
    "types": (lambda g: g.all_gather(put(g, [1], ["int32", "float32"][g.rank])), "x is 'int32"),
    "calls": (
        lambda g: combine(g) if g.rank else g.all_reduce(put(g, [1])),
        "in all_reduce, rank 1 in combine",
    ),
    "spans": (
        lambda g: dcp.gather_kv(put(g, [1]), [2], g, starts=[g.rank]),
        r"starts\[0\] is 0 on rank 0 and 1",
    ),
    "k": (lambda g: dcp.global_topk(put(g, [[1]]), [1], 1 + g.rank, g), "k is 1 on rank 0 and 2 on rank 1"),
}


def check_disagreement(group, name):
    disagree, message = (ALWAYS | WITH_CHECK)[name]
    with pytest.raises(dcp.GroupError, match=f"ranks disagree.*{message}"):
        disagree(group)
    with pytest.raises(dcp.GroupError, match="ranks disagree"):
        group.all_reduce(put(group, [1]))


def check_one_rank_refusing_a_plan(group):
    layer = Counting(group)
    with pytest.raises(ValueError, match=["rank 1 refused plan: ", "^"][group.rank] + "page_table.* got -1"):
        layer.attn.plan([2], [2], [[-group.rank]])
    assert layer.step([2], [2]) == [0, 0.5]
