"""Dumps with a key range, a tree or a relative bias."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dcp_cupy as dcp
from dcp_cupy.testing import assert_attention_close
from tests.support.dumps import refusal, save, save_ranks, verify, without_stages
from tests.support.engine import Engine
from tests.support.harness import module_of
from tests.support.masks import random_ranges, random_tree

TREE = -1, 0, 0, 1, -1, 2, 5
RANGES = (0, 3, 20, 9, 30, 7, 12), (40, 12, 40, 10, 37, 7, 25)


@dataclasses.dataclass(frozen=True)
class MaskingEngine(Engine):
    length: int = 40
    tokens: int = 7
    key_range: tuple | None = None
    parents: tuple | None = None
    reach: int = 0  # of the bias

    def bias(self):
        return 3 * np.random.default_rng(5).standard_normal((self.tokens, self.heads, self.reach), np.float32)

    def seen(self, rank, token):
        """The positions that a rank attends to, and how far behind the query it takes each to be."""
        held, context = self.held(rank), self.length - self.tokens
        behind = context + token - held
        is_seen = behind >= 0
        if self.parents and self.fault != "causal":
            path = [token]
            while self.parents[path[-1]] >= 0:
                path.append(self.parents[path[-1]])
            order = [context + node for node in path] + list(range(context))[::-1]
            is_seen = np.isin(held, order)
            if self.fault != "by index":
                behind = np.array([order.index(p) if p in order else 0 for p in held], int)
        if self.key_range and self.fault != "causal":
            first, end = (each[token] for each in self.key_range)
            places = np.arange(len(held)) if self.fault == "local range" else held
            in_range = (places >= first * (self.fault != "from 0")) & (
                places < end + (self.fault == "closed")
            )
            is_seen = in_range & (is_seen | (self.fault != "also causal"))
        is_seen &= behind < (self.window or np.inf)
        if self.fault == "local distances":
            behind = (behind >= 0).sum() - 1 - np.arange(len(held))
        return held[is_seen], behind[is_seen]

    def biased_state(self, q, k, v, bias, keys, behind):
        k, v = (x[keys].astype("f4").repeat(self.heads // self.kv_heads, axis=1) for x in (k, v))
        scores = np.einsum("hd,nhd->hn", q.astype("f4"), k) * self.dim**-0.5
        for key, distance in enumerate(behind):
            scores[:, key] += bias[:, distance] if 0 <= distance < self.reach else 0
        lse = np.logaddexp.reduce(scores, axis=1)
        return np.einsum("hn,nhd->hd", np.exp(scores - lse[:, None]), v), lse

    def run(self):
        (q, k, v), bias = self.inputs(), self.bias()
        factors = {"no bias": 0, "scaled bias": self.dim**-0.5, "bias in base 2": np.log(2)}
        used = bias[..., ::-1] if self.fault == "reversed" else bias * factors.get(self.fault, 1)
        states = [
            [self.biased_state(q[t], k, v, used[t], *self.seen(rank, t)) for t in range(self.tokens)]
            for rank in range(self.ranks)
        ]
        partials, lses = (np.array([[row[i] for row in rank] for rank in states], "f4") for i in (0, 1))
        with np.errstate(invalid="ignore"):  # for a row with no keys
            out = np.nan_to_num(self.merge(partials, lses)).astype(self.dtype)
        arrays = {"q": q, "k": k, "v": v, "out": out, "partials": partials.astype(self.dtype), "lses": lses}
        return arrays | self.mask() | ({"rel_bias": bias} if self.reach else {})

    def mask(self):
        return {name: np.array(x) for name in ("key_range", "parents") if (x := getattr(self, name))}

    def by_rank(self, page_size=4):
        for arrays, bias in zip(
            super().by_rank(page_size), np.split(self.bias(), self.ranks, 1), strict=True
        ):
            yield arrays | self.mask() | ({"rel_bias": bias} if self.reach else {})


def paths_of(engine, form, folder):
    if form == "by rank":
        return save_ranks(folder, engine.by_rank())
    return [save(folder / "dump.npz", engine.run() if form == "whole" else without_stages(engine.run()))]


@pytest.mark.parametrize("form", ["whole", "by rank", "out alone"])
@pytest.mark.parametrize(
    ("fault", "layer", "cause", "detail"),
    [
        ("causal", {"key_range": RANGES}, "key range ignored", "all positions up to its own"),
        ("from 0", {"key_range": RANGES}, "key range misread", "began at 0"),
        ("closed", {"key_range": RANGES}, "key range misread", "the key at its end"),
        ("also causal", {"key_range": RANGES}, "key range misread", "the causal mask applied too"),
        ("local range", {"key_range": RANGES}, "key range in local indices", "global positions"),
        ("causal", {"parents": TREE}, "tree ignored", "all positions up to its own"),
        ("by index", {"parents": TREE, "window": 5}, "tree positions by index", "depth"),
        ("by index", {"parents": TREE, "reach": 9}, "tree positions by index", "depth"),
        ("no bias", {"reach": 9}, "bias left out", "not added"),
        ("reversed", {"reach": 9}, "bias misread", "far end"),
        ("scaled bias", {"reach": 9}, "bias misread", "before the scale"),
        ("bias in base 2", {"reach": 9}, "bias misread", "log2(e)"),
        ("local distances", {"reach": 9}, "bias by local distances", "global positions"),
        ("exp2", {"key_range": RANGES, "reach": 9}, "wrong LSE base", "base 2"),
        ("rank 2 dropped", {"parents": TREE, "reach": 9}, "a shard left out", "rank 2"),
    ],
)
def test_each_planted_cause_is_named(tmp_path, form, fault, layer, cause, detail):
    engine, flags = MaskingEngine(**layer), ["--window", layer["window"]] if "window" in layer else []
    assert verify(*paths_of(engine, form, tmp_path), *flags)[0] == 0
    status, found = verify(*paths_of(dataclasses.replace(engine, fault=fault), form, tmp_path), *flags)
    assert (status, found["cause"]) == (1, cause) and detail in found["detail"]


@pytest.mark.parametrize("layer", [{"key_range": RANGES}, {"parents": TREE, "reach": 3}])
def test_a_window_is_found_under_any_mask(tmp_path, layer):
    found = verify(*paths_of(MaskingEngine(window=6, **layer), "whole", tmp_path))[1]
    assert found["detail"].endswith("give --window 6")


@settings(max_examples=100)
@given(
    mask=st.sampled_from(["key_range", "parents", None]),
    tokens=st.sampled_from([1, 2, 4, 9, 70]),  # with 4 there are as many tokens as heads
    length=st.integers(1, 80),
    window=st.sampled_from([None, 1, 3, 20]),
    bias=st.sampled_from([None, "shared", "by token"]),
    more=st.booleans(),
    ranks=st.sampled_from([1, 3, 8]),
    seed=st.integers(0, 99),
)
def test_any_mask_agrees_with_the_reference(mask, tokens, length, window, bias, more, ranks, seed):
    rng, length = np.random.default_rng(seed), length if mask == "key_range" else max(length, tokens)
    q, (k, v) = rng.standard_normal((tokens, 4, 8)), rng.standard_normal((2, length, 2, 8))
    options = {"window": window}
    if mask:
        options[mask] = random_tree(rng, tokens) if mask == "parents" else random_ranges(rng, tokens, length)
    if bias:
        values = rng.standard_normal((tokens, 4, 6) if bias == "by token" else (4, 6))
        options["rel_bias"] = np.where(values < -1, -np.inf, values)
    if more:
        options |= {"softcap": 2, "alibi_slopes": rng.random(4), "sinks": rng.random(4)}
        options["indices"] = rng.integers(-1, length, (tokens, 30))
    out, lse = dcp.reference.attention(q, k, v, **options)
    assert_attention_close(out, q, k, v, lse=lse, ranks=ranks, interleave=2, tolerance=1e-12, **options)
    out[-1, -1] += 1
    with pytest.raises(AssertionError, match="first wrong stage: out"):
        assert_attention_close(out, q, k, v, ranks=ranks, **options)


CROSS = MaskingEngine(length=3, key_range=((0,) * 7, (3, 2, 3, 0, 1, 3, 3)))  # more queries than keys


def test_a_range_without_first_on_either_device(device):
    arrays = {name: module_of(device).asarray(x) for name, x in CROSS.run().items()}
    end = arrays.pop("key_range")[1]
    assert_attention_close(**arrays, key_range=(None, end))
    with pytest.raises(AssertionError, match="first wrong stage: partials"):
        assert_attention_close(**arrays, key_range=(None, end[::-1].copy()))
    with pytest.raises(ValueError, match="key_range must be a pair"):
        assert_attention_close(**arrays, key_range=(end, None))
    with pytest.raises(ValueError, match=r"first and end must have one shape, got \[6\] and \[7\]"):
        assert_attention_close(**arrays, key_range=(end[1:], end))


def test_heads_may_come_first_with_more_queries_than_keys(tmp_path):
    arrays = without_stages(dataclasses.replace(CROSS, reach=2).run())
    swapped = {name: x if name == "key_range" else x.swapaxes(0, 1) for name, x in arrays.items()}
    assert verify(save(tmp_path / "dump.npz", swapped))[0] == 0


def batch_of(engines):
    """Each rank's arrays for these requests together, with a row of padding."""
    for requests in zip(*(each.by_rank() for each in engines), strict=True):
        arrays = {"q_lens": [each.tokens for each in engines], "seq_lens": [each.length for each in engines]}
        for name in requests[0].keys() & {"q", "out", "rel_bias", "k_cache", "v_cache"}:
            arrays[name] = np.concatenate([*(x[name] for x in requests), requests[0][name][:1] * np.nan])
        for name in requests[0].keys() & {"key_range", "parents"}:
            arrays[name] = np.hstack([x[name] for x in requests])
        table, first = np.full((len(engines), 20), -1), 0
        for row, request in zip(table, requests, strict=True):
            row[: len(request["k_cache"])] = request["block_table"][0] + first
            first += len(request["k_cache"])
        yield {name: np.asarray(x, "f4") if name in ("q", "out") else x for name, x in arrays.items()} | {
            "page_table": table
        }


@pytest.mark.parametrize(
    "engines",
    [
        [MaskingEngine(key_range=RANGES), CROSS, MaskingEngine(length=0, tokens=1, key_range=((0,), (0,)))][
            ::-1
        ],
        [MaskingEngine(parents=TREE), MaskingEngine(tokens=2, parents=(-1, -1), length=9)],
    ],
)
def test_a_batch_with_padding(tmp_path, engines):
    shards = list(batch_of([dataclasses.replace(each, reach=5, dtype="float32") for each in engines]))
    assert verify(*save_ranks(tmp_path, shards))[0] == 0
    shards[1]["rel_bias"] *= 2
    assert verify(*save_ranks(tmp_path, shards))[0] == 1


def test_pages_outside_every_range_may_be_gone(tmp_path):
    shards = list(MaskingEngine(tokens=2, key_range=((0, 32), (16, 40))).by_rank())
    for each in shards:
        each["block_table"][0, 1] = -1  # the positions from 16 up to 32
    assert verify(*save_ranks(tmp_path, shards))[0] == 0
    wider = [each | {"key_range": np.array([[0, 31], [16, 40]])} for each in shards]
    assert "names page -1" in refusal(*save_ranks(tmp_path, wider))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"key_range": np.ones(7, int)}, r"key_range must have shape \[2, 7\], got \[7\]"),
        ({"key_range": np.ones((7, 2), int)}, r"key_range must have shape \[2, 7\], got \[7, 2\]"),
        ({"key_range": np.ones((2, 7))}, "key_range in .* must hold integers"),
        ({"key_range": np.full((2, 7), 41)}, r"key_range\[1\]\[0\] must be an integer from 0 to 40, got 41"),
        ({"parents": np.arange(7)}, r"parents\[0\] must be an integer from -1 to -1, got 0"),
        ({"parents": TREE[1:]}, r"parents must have shape \[7\], got \[6\]"),
        ({"parents": TREE, "key_range": RANGES}, "parents excludes key_range"),
        ({"rel_bias": np.ones((3, 5))}, r"rel_bias must have shape \[8, n\] or \[7, 8, n\], got \[3, 5\]"),
        ({"rel_bias": np.full((8, 5), np.nan)}, "rel_bias must be finite, or -inf"),
    ],
)
def test_arrays_that_cannot_be_used(arrays, message):
    with pytest.raises(ValueError, match=message):
        assert_attention_close(**MaskingEngine().run() | {name: np.array(x) for name, x in arrays.items()})


def test_the_ranks_must_agree(tmp_path):
    shards = list(MaskingEngine(key_range=RANGES, reach=5).by_rank())
    for name, changed, message in [
        ("key_range", shards[2]["key_range"] // 4, "must be the same on every rank, in global positions"),
        ("rel_bias", shards[2]["rel_bias"][..., 1:], "rel_bias must have the same shape on every rank"),
    ]:
        error = refusal(*save_ranks(tmp_path, [*shards[:2], shards[2] | {name: changed}, shards[3]]))
        assert message in error and "rank2.npz" in error
