"""Feeds a recorded layer of model_layers.py to the package, step by step, as an engine would."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import dcp_cupy as dcp
from tests.support import model_layers
from tests.support.harness import host, mine, put, run, wide
from tests.support.model_layers import HEADS, INDEX_DIM, INDEX_HEADS, KV_HEADS, LAYERS, TOPK

REQUESTS = 0, 1
MAXIMA = {"max_tokens": 256, "max_requests": len(REQUESTS), "max_context": 272, "page_size": 8}
PAGES = MAXIMA["max_requests"] * MAXIMA["max_context"] // MAXIMA["page_size"]


class Recipe(NamedTuple):
    """How an engine expresses a kind of layer. A `key_range` maps queries' positions to `(first, end)`."""

    scale: float
    window: int | None = None
    key_range: Callable | None = None
    sinks: bool = False
    rel_bias: bool = False
    rate: int | None = None  # the tokens in an entry of DeepSeek V4's compressed cache
    entry_range: Callable | None = None  # the `key_range` of that cache
    indexed: bool = False


class Step(NamedTuple):
    """Each request's length before and after the step, and the method that serves it."""

    before: np.ndarray
    after: np.ndarray
    method: str

    @property
    def q_lens(self):
        return self.after - self.before

    def positions(self, rate=1):
        """Those of the new tokens, or of the entries that are completed if each stands for `rate` tokens."""
        spans = zip(self.before // rate, self.after // rate, strict=True)
        return np.concatenate([np.arange(*span) for span in spans])


def steps_of(layer):
    """Two requests replay the recording, one a step behind, so each chunk meets both `prefill` and `run`."""
    ends = layer.step_ends
    lengths = np.array([[0, *ends, ends[-1]], [0, 0, *ends]]).T
    return [
        Step(lengths[i], lengths[i + 1], "prefill" if i % 2 == 0 and i <= len(layer.chunk_ends) else "run")
        for i in range(len(lengths) - 1)
    ]


def _table(pool, lengths):
    for request in REQUESTS:
        pool.resize(request, lengths[request])
    return pool.table(REQUESTS)


def _spec(recorded, **options):
    if "latent" in recorded:
        return dcp.MLA(HEADS, rope_dim=0, **options)
    return dcp.GQA(HEADS, KV_HEADS, recorded["k"].shape[2], **options)


def _without_rope(latent):
    return latent, latent[:, :0]


class _Compressed:
    """DeepSeek V4's second cache, with its indexer if it has one. Both count in entries, not in tokens."""

    def __init__(self, group, recorded, recipe, spec):
        self.group, self.recorded, self.recipe = group, recorded, recipe
        self.attn = dcp.Attention(spec, group, max_topk=TOPK if recipe.indexed else 0, **MAXIMA)
        self.pool, self.cache = dcp.PagePool(self.attn, PAGES), self.attn.new_cache(PAGES)
        self.layers = [self.attn]
        if recipe.indexed:
            shape = {"heads": INDEX_HEADS, "head_dim": INDEX_DIM, "topk": TOPK}
            self.indexer = dcp.Indexer(group, dtype=spec.dtype, **shape, **MAXIMA)
            self.index_cache = self.indexer.new_cache(PAGES)
            self.layers.append(self.indexer)

    def source(self, step):
        group, recorded, rate, dtype = self.group, self.recorded, self.recipe.rate, self.attn.spec.dtype
        tokens, entries, lengths = step.positions(), step.positions(rate), step.after // rate
        masks = {"store_lens": lengths - step.before // rate, "key_range": self.recipe.entry_range(tokens)}
        for layer in self.layers:
            layer.plan(lengths, step.q_lens, _table(self.pool, lengths), **masks)
        top = None
        if self.recipe.indexed:
            q = put(group, recorded["index_q"][tokens], dtype)
            keys = put(group, recorded["index_keys"][entries], dtype)
            weights = put(group, recorded["index_weights"][tokens])
            top = getattr(self.indexer, step.method)(q, weights, keys, self.index_cache)
        kv = _without_rope(put(group, recorded["compressed"][entries], dtype))
        return dcp.Source(self.attn, kv, self.cache, indices=top)


def _serve(group, recorded, recipe, steps, **types):
    """This rank's heads of all steps' outputs, and each step's `indices` if there are any."""
    spec = _spec(recorded, scale=recipe.scale, window=recipe.window, **types)
    attn = dcp.Attention(spec, group, **MAXIMA)
    pool, cache, outs, tops = dcp.PagePool(attn, PAGES), attn.new_cache(PAGES), [], []
    second = recipe.rate and _Compressed(group, recorded, recipe, _spec(recorded, scale=spec.scale, **types))
    sinks = put(group, np.split(recorded["sinks"], group.size)[group.rank]) if recipe.sinks else None
    parts = _without_rope(recorded["latent"]) if "latent" in recorded else (recorded["k"], recorded["v"])
    for step in steps:
        new = step.positions()
        key_range = recipe.key_range and recipe.key_range(new)
        attn.plan(step.after, step.q_lens, _table(pool, step.after), key_range=key_range)
        # A query that was not recorded is not checked either, and the next recorded one stands in for it.
        q = put(group, mine(group, recorded["q"][np.searchsorted(recorded["rows"], new)]), spec.dtype)
        kv = [put(group, part[new], spec.dtype) for part in parts]
        bias = put(group, mine(group, recorded["rel_bias"][new])) if recipe.rel_bias else None
        extra = [second.source(step)] if second else ()
        outs.append(getattr(attn, step.method)(q, kv, cache, sinks=sinks, rel_bias=bias, extra=extra))
        tops += [source.indices for source in extra if recipe.indexed]
        for request in REQUESTS if spec.window else ():
            pool.free_before(request, max(0, step.after[request] + 1 - spec.window))
    group.synchronize()
    return np.concatenate([wide(out) for out in outs]), [host(top) for top in tops]


class Result(NamedTuple):
    errors: np.ndarray  # each recorded query's relative error, once for each request
    tops: list[np.ndarray]  # what the indexer chose on each rank, sorted
    recorded_top: np.ndarray | None  # what the model's indexer chose for the same queries, sorted


def replay(name, recipe, size, device, dtype, kv_format=None):
    recorded, steps = model_layers.load(name), steps_of(LAYERS[name])
    types = {"dtype": dtype, "kv_format": kv_format}
    by_rank = run(size, lambda group: _serve(group, recorded, recipe, steps, **types), device)
    outs, tops = zip(*by_rank, strict=True)
    positions = np.concatenate([step.positions() for step in steps])
    is_recorded = np.isin(positions, recorded["rows"])
    assert is_recorded.sum() == len(REQUESTS) * len(recorded["rows"])
    out = model_layers.sample(np.concatenate(outs, axis=1))[is_recorded]
    expected = recorded["out"][np.searchsorted(recorded["rows"], positions[is_recorded])]
    return Result(
        np.linalg.norm(out - expected, axis=1) / np.linalg.norm(expected, axis=1),
        [np.sort(np.concatenate(top)) for top in tops if top],
        np.sort(recorded["top"][positions]) if "top" in recorded else None,
    )
