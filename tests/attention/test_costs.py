"""What a step costs follows its work, and not the sizes that were declared."""

import numpy as np
import pytest

import dcp_cupy as dcp
from dcp_cupy._attention.plan import make_step
from dcp_cupy._attention.prefill import Prefiller
from dcp_cupy._constants import CONTROL_WORDS
from tests.support.harness import geometry_of, host, run
from tests.support.replays import Replayed
from tests.support.scenario import Counting, Scenario
from tests.support.shapes import check

# One long request among many short ones, so that most of the page table is unused.
RAGGED = {"context": (5000, 0, *[3] * 30), "steps": ((2, 5, *[1] * 30), (1, 0, *[1] * 30)), "page_size": 1}


@pytest.mark.parametrize("order", "CF")
def test_a_plan_keeps_only_the_page_ids_in_use(order):
    g = geometry_of(dcp.GQA(1, 1, 64), max_tokens=64, max_requests=64, max_context=65536)
    table = np.arange(64 * 4096).reshape(64, -1, order=order)
    step, ids, _ = make_step(None, g, [65536] + [17] * 63, [1] * 64, table, None)
    assert ids.tolist() == [*table[0], *table[1:, :2].flat]
    assert step.table_starts.tolist() == [0, *range(4096, 4096 + 128, 2)]
    table[9, 1] = -1
    with pytest.raises(ValueError, match=r"page_table\[9"):
        make_step(None, g, [65536] + [17] * 63, [1] * 64, table, None)


@pytest.mark.parametrize("options", [{}, {"window": 100}, {"method": "prefill"}, {"topk": 40}], ids=str)
def test_a_ragged_table(device, options):
    for attn, _, table in check(Scenario(**RAGGED, **options), device):
        assert attn._step.table_starts[-1] < table.size // 8


def test_prefill_builds_its_launches_once_a_step(device, monkeypatch):
    builds, real = [], Prefiller.attend
    monkeypatch.setattr(Prefiller, "attend", lambda *arguments: builds.append(1) or real(*arguments))

    def body(group):
        layer = Counting(group)
        for step, length in enumerate((4, 8), 1):
            layer.plan([length], [4])
            for cache in [layer.attn.new_cache(64) for _ in range(3)]:
                q, *kv = map(group.xp.asarray, layer.inputs([length], [4]))
                layer.attn.prefill(q, kv, cache)
            assert len(builds) == step

    run(1, body, device)


@pytest.mark.gpu
@pytest.mark.parametrize(("mebibytes", "share"), [(8, 0.75), (1, 0)])
def test_a_small_workspace_keeps_the_sms_busy_or_says_that_it_cannot(mebibytes, share, caplog):
    from dcp_cupy._ops.cuda import launcher

    def body(group):
        maxima = {"max_tokens": 256, "max_requests": 256, "max_context": 2**20}
        attn = dcp.Attention(dcp.MLA(128, scale=1), group, **maxima, workspace_bytes=mebibytes << 20)
        return attn._pager.choices[0][0].tiling.ctas

    assert run(1, body, "cuda")[0] >= share * min(132, launcher.device().sms)
    assert ["room for the KV splits of only" in each for each in caplog.messages] == [True] * (not share)


@pytest.mark.gpu
def test_padding_rows_take_no_rounds_of_direct():
    def body(group):
        layer = Replayed(group, "direct", heads=256, dim=256)
        layer.capture(64)
        control, rounds = group._context.transport.peer_buffer().peers.control[CONTROL_WORDS:], []
        for count in (64, 1, 0, 33, 5, 64):
            before = host(control).sum()
            means = [position / 2 for position in range(count)] + [0] * (64 - count)
            assert layer.replay([count], [count]) == pytest.approx(means, rel=3e-3)
            rounds.append(int(host(control).sum() - before))
        return rounds

    rounds, *others = run(4, body, "cuda")
    assert others == [rounds] * 3 and rounds[0] == rounds[-1] > 4 * rounds[1]
