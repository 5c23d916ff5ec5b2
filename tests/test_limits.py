"""Absurd sizes work, or are refused by name. Either way they cost nothing, and the group goes on."""

import pytest

import dcp_cupy as dcp
from tests.support.harness import host, put, run
from tests.support.scenario import Counting

MOST = 2**31 - 1


def layer(group, spec=None, **sizes):
    sizes = {"max_tokens": 1, "max_requests": 1, "max_context": 64, **sizes}
    return dcp.Attention(spec or dcp.GQA(2, 1, 64, dtype="float16"), group, **sizes)


def reserve(group, size):
    dcp.reserve(group, max_tokens=MOST, heads=size, q_dim=size, v_dim=size, dtype="float16")


REFUSALS = [
    (lambda group: reserve(group, 2**20), ValueError, f"max_tokens={MOST}, heads=1048576"),
    (lambda group: reserve(group, 2**10), MemoryError, f"max_tokens={MOST}, heads=1024"),
    (lambda group: layer(group, max_tokens=2**20, max_topk=2**30), MemoryError, "max_topk=1073741824"),
    (lambda group: layer(group, workspace_bytes=2**60), MemoryError, "workspace_bytes="),
    (lambda group: layer(group, page_size=2**30).new_cache(MOST), ValueError, "num_pages="),
]


@pytest.mark.timeout(120)
@pytest.mark.parametrize(("call", "kind", "message"), REFUSALS)
def test_a_size_that_cannot_fit_is_refused_by_name(device, call, kind, message):
    def body(group):
        with pytest.raises(kind, match=message):
            call(group)
        assert host(group.all_reduce(put(group, [1]))) == [2]

    run(2, body, device)


@pytest.mark.parametrize(
    "option", [{"softcap": 1e39}, {"scale": -1e39}, {"scale": 10**400}, {"alibi_slopes": [0, 1e39]}]
)
def test_a_number_past_float32_is_refused_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        dcp.GQA(2, 1, 64, **option)


def test_a_product_of_scales_past_float32_is_refused():
    def body(group):
        layer(group, dcp.MLA(2, scale=1e30, kv_format="fp8")).new_cache(1, v_scale=1e10)

    with pytest.raises(ValueError, match="scale times v_scale"):
        run(1, body, "cpu")


def test_a_softcap_too_small_for_float32_still_caps(device):
    def body(group):
        counting = Counting(group, variant={"softcap": 1e-50})
        q, _, v = counting.inputs([3], [3])
        counting.plan([3], [3])
        assert host(counting.run(q + 1, v, v))[:, 0, 0].tolist() == [0, 0.5, 1]

    run(1, body, device)


def test_a_pool_costs_only_the_pages_that_it_hands_out():
    def body(group):
        pool = dcp.PagePool(layer(group), MOST)
        pool.resize("a", 32)
        assert pool.table("a").tolist() == [[0, 1]] and pool.free_pages == MOST - 2

    run(1, body, "cpu")


@pytest.mark.gpu
def test_a_page_table_larger_than_the_first_pinned_buffer_arrives(monkeypatch):
    from dcp_cupy._ops.cuda import memory

    monkeypatch.setattr(memory, "_FIRST_STAGE_WORDS", 1)
    monkeypatch.setattr(memory, "_stages", type(memory._stages)())
    assert run(1, lambda group: Counting(group).step([3, 5], [3, 5])[-1], "cuda") == [2]
