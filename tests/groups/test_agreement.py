"""Ranks that do not make the same calls get an error that shows the difference, and no result."""

import copy
import dataclasses

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.disagreements import ALWAYS, WITH_CHECK, check_disagreement, check_one_rank_refusing_a_plan
from tests.support.harness import bits, mine, run
from tests.support.scenario import Scenario, batch, play, requests_of, set_up
from tests.support.shapes import MIXED


@pytest.mark.parametrize("name", [*ALWAYS, *WITH_CHECK])
def test_both_ranks_are_told(device, name):
    dcp.run_local(2, lambda group: check_disagreement(group, name), device=device, check=name in WITH_CHECK)


def test_one_rank_refusing_a_plan_leaves_the_group_usable(device):
    run(2, check_one_rank_refusing_a_plan, device)


@pytest.mark.parametrize(
    "options", [{"topk": 9, "sinks": True}, {"method": "prefill"}], ids=["run", "prefill"]
)
def test_check_raises_no_false_alarm(device, options):
    scenario = Scenario(3, (50, 0), heads_per_kv=3, padding=2, strides="odd", **options)
    dcp.run_local(3, lambda group: play(scenario, group), device=device, check=True)


def test_the_same_bits_on_every_run(device, strategy):
    s = dataclasses.replace(MIXED, strategy=strategy)
    requests_of(s)

    def body(group):
        attn, cache, table = set_up(s, group)
        seq_lens = np.add(s.context, s.steps[0])
        q, k, v, *_ = batch(s, seq_lens, s.steps[0], sum(s.steps[0]))
        q, k, v = (group.xp.asarray(x.copy()) for x in (mine(group, q), k, v))
        attn.plan(seq_lens, s.steps[0], table)
        return {bits(attn.run(q, (k, v), cache)) for _ in range(5)}

    first, second = (run(s.ranks, body, device) for _ in range(2))
    assert first == second and all(len(results) == 1 for results in first)


def test_a_copy_of_a_spec_agrees_with_it():
    spec = dcp.MLA(2, scale=1, dtype="float32")
    specs = spec, copy.deepcopy(spec)
    sizes = {"max_tokens": 1, "max_requests": 1, "max_context": 1}
    assert run(2, lambda group: dcp.Attention(specs[group.rank], group, **sizes).page_size, "cpu") == [16, 16]
