"""One dataclass describes an attention test; `play` runs it on a rank and checks every step."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

import dcp_cupy as dcp
from tests.support import codecs
from tests.support.harness import assert_close, host, merged, mine, nan_of, strided, wide
from tests.support.masks import random_path, random_ranges, random_tree


@dataclass(frozen=True)
class Scenario:
    ranks: int = 2
    context: tuple = (0, 0)  # each request's tokens that are in the cache beforehand
    steps: tuple = ((37, 5), (1, 1))  # each step's q_lens
    heads_per_kv: int = 4
    kv_heads: int = 2
    dim: int = 64
    v_dim: int | None = None
    dtype: str = "bfloat16"
    page_size: int = 16
    interleave: int = 1
    strategy: str = "auto"
    all_heads: bool = False  # q has all heads; it always does when they do not divide by the ranks
    scatter: bool = False
    padding: int = 0
    strides: str = "dense"
    cache_strides: str = "dense"
    window: int | None = None
    scale: float | None = None  # for GQA
    softcap: float | None = None
    alibi: bool = False
    sinks: bool = False
    mla: tuple | None = None  # (latent_dim, rope_dim), in the place of dim; needs kv_heads = 1
    method: str = "run"  # or "prefill", which here takes MLA's queries absorbed
    workspace: int | None = None
    kv_format: str | None = None
    q_scale: float | None = None  # if set, MLA's queries are fp8; some seeds give them rounded
    topk: int = 0  # how many indices each query gets
    mask: str | None = None  # "ranges", or "tree", of which each step then accepts a path
    mask_on_device: bool = False
    stores: tuple | None = None  # each step's store_lens
    bias: int = 0  # how far rel_bias reaches; the seed picks its shape and type
    head_scales: bool = False
    extra: "Scenario | None" = None  # see `beside`
    seed: int = 0

    def beside(self, **options):
        """With a further cache, which differs from its own in these options."""
        own = {"sinks": False, "bias": 0, "seed": self.seed + 100, "extra": self.extra}
        return replace(self, extra=replace(self, **own | options))

    @property
    def sources(self):
        return [self, *(self.extra.sources if self.extra else [])]

    @property
    def heads(self):
        return self.heads_per_kv * self.kv_heads

    @property
    def lengths(self):
        return np.add(self.context, np.sum(self.stores or self.steps, axis=0))

    @property
    def widths(self):
        return (sum(self.mla), self.mla[0]) if self.mla else (self.dim, self.v_dim or self.dim)

    def variant(self):
        slopes = 0.5 ** np.linspace(1, 8, self.heads) if self.alibi else None
        return {"scale": self.scale, "window": self.window, "softcap": self.softcap, "alibi_slopes": slopes}

    def sink_logits(self):
        return np.linspace(-5, 20, self.heads, dtype=np.float32) if self.sinks else None

    def spec(self):
        if self.mla:
            latent, rope = self.mla
            return dcp.MLA(
                self.heads,
                scale=sum(self.mla) ** -0.5,
                latent_dim=latent,
                rope_dim=rope,
                dtype=self.dtype,
                kv_format=self.kv_format,
                q_format=self.q_scale and "fp8",
                window=self.window,
            )
        return dcp.GQA(
            self.heads,
            self.kv_heads,
            self.dim,
            dtype=self.dtype,
            v_dim=self.v_dim,
            kv_format=self.kv_format,
            **self.variant(),
        )

    def scales(self):
        if self.head_scales:
            return {
                "k_scale": 0.011 * 3.0 ** np.arange(self.kv_heads),
                "v_scale": 0.3 / np.arange(1, 1 + self.kv_heads),
            }
        return {"k_scale": 0.011, "v_scale": 0.011 if self.mla else 0.3} if self.kv_format == "fp8" else {}

    def quantised(self, k, v):
        """Keys and values as the cache stores them, and what those stand for."""
        if self.kv_format == "fp8":
            return tuple(zip(*map(codecs.fp8, (k, v), self.scales().values()), strict=True))
        if self.kv_format:
            stored, meant = (x[:, None] for x in getattr(codecs, self.kv_format)(k[:, 0]))
            meant = meant.astype(np.float32).astype(self.dtype).astype(np.float64)
            return (stored, stored), (meant, meant[..., :512])
        return (k, v), (k, v)

    def as_kv(self, k, v):
        """Keys and values as `run` takes them."""
        return (v[:, 0], k[:, 0, self.mla[0] :]) if self.mla else (k, v)


def indices_of(s, before, length):
    """For a request's queries: unordered, with holes, with positions to come, and a row in seven empty."""
    rng, rows = np.random.default_rng([s.seed, before]), np.full((length - before, s.topk), -1, np.int32)
    for position, row in enumerate(rows, before):
        row[:] = rng.choice(max(s.topk, position + 5), s.topk, replace=False)
        row[rng.random(s.topk) < (1 if position % 7 == 3 else 0.1)] = -1
    return rows


class Turn(NamedTuple):
    """One request's part in a step."""

    length: int
    rows: slice  # among all of the request's queries
    stores: int
    mask: dict  # as the reference takes it
    path: np.ndarray


@functools.lru_cache(maxsize=8)
def turns_of(s):
    """For each step, each request's."""
    rng, steps, stores = np.random.default_rng([s.seed, 1]), np.array(s.steps), np.array(s.stores or s.steps)

    def turn(length, end, queries, stored):
        mask, path = {}, np.arange(0)
        if s.mask == "ranges":
            mask["key_range"] = random_ranges(rng, queries, length)
        if s.mask == "tree":
            mask["parents"] = random_tree(rng, queries)
            path = random_path(rng, mask["parents"])
        return Turn(length, slice(end - queries, end), stored, mask, path)

    columns = s.context + stores.cumsum(axis=0), steps.cumsum(axis=0), steps, stores
    return [list(map(turn, *step)) for step in zip(*columns, strict=True)]


@functools.lru_cache(maxsize=8)
def bias_of(s):
    """`[rows, heads, n]`, of which each request's queries take the first rows. It hides some keys."""
    rng = np.random.default_rng([s.seed, 2])
    rows = np.sum(s.steps, axis=0).max()
    bias = 4 * rng.standard_normal((rows if s.seed % 2 else 1, s.heads, s.bias), np.float32)
    bias[rng.random(bias.shape) < 0.1] = -np.inf
    return np.broadcast_to(bias.astype(s.dtype if s.seed % 4 > 1 else np.float32), (rows, *bias.shape[1:]))


@functools.lru_cache(maxsize=8)
def inputs_of(s):
    """Each request's (q, k, v). The scores have a standard deviation of 6."""
    rng, requests = np.random.default_rng(s.seed), []
    for queries, length in zip(np.sum(s.steps, axis=0), s.lengths, strict=True):
        q = (6 * rng.standard_normal((queries, s.heads, s.widths[0]), np.float32)).astype(s.dtype)
        k, v = (rng.standard_normal((length, s.kv_heads, d), np.float32).astype(s.dtype) for d in s.widths)
        requests.append((q, k, k[..., : s.mla[0]] if s.mla else v))
    return requests


def tokens_held(s, request, steps=None):
    """Which of a request's tokens lies at each position, once the paths of these first steps are accepted."""
    held = np.arange(s.lengths[request])
    for turn in (step[request] for step in turns_of(s)[:steps]):
        root = turn.length - turn.stores
        held[root : root + len(turn.path)] = held[root + turn.path]
    return held


def state_of(s, request, q):
    """The float64 (out, lse) of a request's queries over this one cache, with no sinks."""
    meant, states = s.quantised(*inputs_of(s)[request][1:])[1], []
    indices = indices_of(s, s.context[request], s.context[request] + len(q)) if s.topk else None
    for step, turn in enumerate(each[request] for each in turns_of(s)):
        k, v = (x[tokens_held(s, request, step)] if s.mask == "tree" else x for x in meant)
        options = {"indices": indices[turn.rows]} if s.topk else {}
        options |= {"rel_bias": bias_of(s)[turn.rows]} if s.bias else {}
        options |= s.variant() | turn.mask
        states.append(dcp.reference.attention(q[turn.rows], k[: turn.length], v[: turn.length], **options))
    return map(np.concatenate, zip(*states, strict=True))


@functools.lru_cache(maxsize=4)
def requests_of(s):
    """Each request's (q, k, v, out, lse)."""
    requests = []
    for request, (q, k, v) in enumerate(inputs_of(s)):
        meant = codecs.fp8(q, s.q_scale)[1] if s.q_scale else q
        outs, lses = map(list, zip(*(state_of(each, request, meant) for each in s.sources), strict=True))
        if s.sinks:  # which leave a row with no keys empty
            outs.append(0 * outs[0])
            lses.append(np.where(np.isneginf(lses).all(axis=0), -np.inf, s.sink_logits()))
        requests.append((q, k, v, *merged(outs, lses)))
    return requests


def owned_positions(s, rank, length):
    return np.flatnonzero(np.arange(length) // s.interleave % s.ranks == rank)


def pages_and_table(s, rank, upto):
    """Shuffled K and V pages that hold each request's first `upto` tokens, with NaN elsewhere."""
    counts = [-(-len(owned_positions(s, rank, length)) // s.page_size) for length in s.lengths]
    ids = iter(np.random.default_rng([s.seed, rank]).permutation(sum(counts) + 2))
    width = -(-len(owned_positions(s, 0, max(s.lengths))) // s.page_size)
    table = np.array([[next(ids) for _ in range(n)] + [-7] * (width + 1 - n) for n in counts])
    stored = [s.quantised(k, v)[0] for _, k, v in inputs_of(s)]
    pages = [
        np.full((sum(counts) + 2, s.page_size, *x.shape[1:]), nan_of(x.dtype), x.dtype) for x in stored[0]
    ]
    for request, (row, parts, length) in enumerate(zip(table, stored, upto, strict=True)):
        positions = owned_positions(s, rank, length)
        column, slot = np.divmod(np.arange(len(positions)), s.page_size)
        for target, source in zip(pages, parts, strict=True):
            target[row[column], slot] = source[tokens_held(s, request)[positions]]
    if s.kv_format == "fp8_ds_v4":
        return np.split(pages[0][:, :, 0], [576], axis=2), table
    return [pages[0][:, :, 0]] if s.mla else pages, table


def packed(parts, rows, fill):
    """The requests' rows laid end to end, and padded to `rows`."""
    padding = rows - sum(map(len, parts)), *parts[0].shape[1:]
    return np.concatenate([*parts, np.full(padding, fill, parts[0].dtype)])


def query_rows(s, seq_lens, q_lens):
    return [slice(end - n, end) for end, n in zip(np.subtract(seq_lens, s.context), q_lens, strict=True)]


def queries_and_states(s, slices, rows):
    """(q, out, lse) of each request's queries in its slice."""
    return [
        packed([request[i][own] for request, own in zip(requests_of(s), slices, strict=True)], rows, fill)
        for i, fill in ((0, np.nan), (3, 0), (4, -np.inf))
    ]


def new_tokens(s, seq_lens, store_lens, rows):
    steps = list(zip(inputs_of(s), seq_lens, store_lens, strict=True))
    return [packed([request[i][end - n : end] for request, end, n in steps], rows, np.nan) for i in (1, 2)]


def indices_in(s, slices, rows):
    requests = zip(s.context, np.sum(s.steps, axis=0), slices, strict=True)
    return packed([indices_of(s, before, before + n)[own] for before, n, own in requests], rows, 0)


def batch(s, seq_lens, q_lens, rows):
    """The (q, k, v, out, lse) of a step that stores its queries' tokens, padded to `rows`."""
    q, out, lse = queries_and_states(s, query_rows(s, seq_lens, q_lens), rows)
    return q, *new_tokens(s, seq_lens, q_lens, rows), out, lse


def batch_indices(s, seq_lens, q_lens, rows):
    return indices_in(s, query_rows(s, seq_lens, q_lens), rows)


def set_up(s, group):
    attn = dcp.Attention(
        s.spec(), group, max_tokens=max(1, max(map(sum, s.steps + (s.stores or ()))) + s.padding),
        max_requests=len(s.context), max_context=max(1, *s.lengths), page_size=s.page_size,
        interleave=s.interleave, strategy=s.strategy, workspace_bytes=s.workspace, max_topk=s.topk,
    )  # fmt: skip
    pages, table = pages_and_table(s, group.rank, s.context)
    return (
        attn,
        attn.wrap_cache(*(strided(group.xp, each, s.cache_strides) for each in pages), **s.scales()),
        table,
    )


def without_unused_pages(s, rank, table, turns):
    """Those that are neither stored to, nor within the range and the window of any query."""
    table = table.copy()
    for row, (length, rows, stores, mask, _) in zip(table, turns, strict=True):
        position = np.arange(length - (rows.stop - rows.start), length)
        first, end = mask.get("key_range", (0 * position, position + 1))
        first = np.maximum(first, position + 1 - s.window) if s.window else first
        if "parents" in mask:
            first[1:] = first[:1]
        own = owned_positions(s, rank, length)
        is_used = (own >= length - stores) | ((first[:, None] <= own) & (own < end[:, None])).any(axis=0)
        row[np.setdiff1d(np.arange(len(row)), np.flatnonzero(is_used) // s.page_size)] = -7
    return table


def plan_step(s, group, attn, table, turns):
    """Plans one cache's step. Returns its `kv`, and its `indices` or None, on the host."""
    seq_lens, slices, stores, masks, _ = zip(*turns, strict=True)
    q_lens, place = (
        [own.stop - own.start for own in slices],
        group.xp.asarray if s.mask_on_device else np.array,
    )
    options = {name: place(np.hstack([mask[name] for mask in masks])) for name in masks[0]}
    if "key_range" in options:
        options["key_range"] = tuple(options["key_range"])
    options |= {"store_lens": stores} if s.stores else {}
    is_partial = s.window or s.mask == "ranges"
    attn.plan(
        seq_lens,
        q_lens,
        without_unused_pages(s, group.rank, table, turns) if is_partial else table,
        **options,
    )
    kv = s.as_kv(*new_tokens(s, seq_lens, stores, sum(stores) + s.padding))
    return kv, indices_in(s, slices, sum(q_lens) + s.padding) if s.topk else None


def call_options(s, group, slices, rows, has_own_heads):
    """What a step gives the main cache, besides its tokens."""
    options = {"q_scale": s.q_scale} if s.q_scale else {}
    if s.bias:
        bias = packed([bias_of(s)[own] for own in slices], rows, np.nan) if s.seed % 2 else bias_of(s)[:1]
        bias = mine(group, bias) if has_own_heads and s.seed % 3 else bias
        if len(bias):
            options["rel_bias"] = strided(group.xp, bias if s.seed % 2 else bias[0], s.strides)
    return options


def play(s, group, lock=True):
    layers = [set_up(each, group) for each in s.sources]
    attn, cache, _ = layers[0]
    if lock and (s.method == "run" or s.workspace) and not (s.bias or s.extra or s.mask == "tree"):
        group.arena.lock()  # so the reservation must cover every step
        assert not s.workspace or group.arena.capacity == s.workspace
    fp8_products = s.q_scale and any("fp8 products" in each.describe() for each, *_ in layers)
    divides = s.heads % s.ranks == 0
    all_heads, scatter = s.all_heads or not divides, s.scatter and divides and s.method == "run"
    given = []

    def give(array):
        given.append((strided(group.xp, array, s.strides), array))
        return given[-1][0]

    for step, q_lens in enumerate(s.steps):
        slices, rows = [turn.rows for turn in turns_of(s)[step]], sum(q_lens) + s.padding
        q, out, lse = queries_and_states(s, slices, rows)
        options = call_options(s, group, slices, rows, not all_heads) | ({"scatter": True} if scatter else {})
        sinks = s.sink_logits()
        if not all_heads:
            q = mine(group, q)
        if scatter or not all_heads:
            out, lse = mine(group, out), mine(group, lse)
            sinks = mine(group, sinks[None])[0] if s.sinks else None
        options |= {"sinks": group.xp.asarray(sinks)} if s.sinks else {}
        if s.q_scale and s.seed % 4 > 1:
            q = codecs.fp8(q, s.q_scale)[0]
        q = [*map(give, np.split(q, s.mla[:1], axis=2))] if s.mla and s.seed % 2 else give(q)
        targets = [
            strided(group.xp, np.full(x.shape, np.nan, t), s.strides)
            for x, t in ((out, s.dtype), (lse, "f4"))
        ]
        sources = []
        for each, (layer, its_cache, table) in zip(s.sources, layers, strict=True):
            kv, indices = plan_step(each, group, layer, table, turns_of(each)[step])
            picks = None if indices is None else give(indices)
            sources.append(dcp.Source(layer, [*map(give, kv)], its_cache, indices=picks))
        options |= {"indices": sources[0].indices, "extra": sources[1:]}
        results = getattr(attn, s.method)(q, sources[0].kv, cache, return_lse=True, out=targets, **options)
        for each, source in zip(s.sources, sources, strict=True):
            if each.mask == "tree":
                accept_paths(each, group, source, [turn.path for turn in turns_of(each)[step]])
        group.synchronize()
        assert results[0] is targets[0] and results[1] is targets[1]
        assert_close(*results, out, lse, fp8_products=fp8_products)
        assert not wide(results[0])[sum(q_lens) :].any()
    for array, original in given:
        assert host(array).tobytes() == original.tobytes()
    # Every owned token is in its slot, and nothing else was written.
    for each, (_, its_cache, _) in zip(s.sources, layers, strict=True):
        pages, _ = pages_and_table(each, group.rank, each.lengths)
        for stored, expected in zip(its_cache.arrays, pages, strict=True):
            assert host(stored).tobytes() == expected.tobytes()
    return layers[0]


def accept_paths(s, group, source, paths):
    path = np.array([packed([each], max(map(len, paths)), -1) for each in paths])
    source.attn.accept([source.cache], group.xp.asarray(path) if s.mask_on_device else path)


class Counting:
    """A layer with q = 0 and V[p] = p, so that an output is the mean of the positions that it sees."""

    def __init__(
        self,
        group,
        strategy="auto",
        *,
        heads=None,
        kv_heads=1,
        dim=64,
        dtype="float16",
        variant=None,
        **options,
    ):
        self.group, self.xp = group, group.xp
        self.spec = dcp.GQA(heads or 2 * group.size, kv_heads, dim, dtype=dtype, **variant or {})
        options = {"max_tokens": 64, "max_requests": 4, "max_context": 64, "page_size": 4, **options}
        self.attn = dcp.Attention(self.spec, group, strategy=strategy, **options)
        self.table = np.arange(64).reshape(4, 16)
        shape = 64, self.attn.page_size, kv_heads, dim
        self.cache = self.attn.wrap_cache(*(self.xp.asarray(np.full(shape, np.nan, dtype)) for _ in "kv"))

    def inputs(self, seq_lens, q_lens, rows=None):
        """q, k and v on the host."""
        spec = self.spec
        positions = [p for end, n in zip(seq_lens, q_lens, strict=True) for p in range(end - n, end)]
        positions += [99] * ((rows or len(positions)) - len(positions))
        v = np.zeros((len(positions), spec.kv_heads, spec.head_dim), spec.dtype)
        v[...] = np.reshape(positions, (-1, 1, 1))
        return (
            np.zeros((len(v), spec.q_heads // self.group.size, spec.head_dim), spec.dtype),
            np.zeros_like(v),
            v,
        )

    def plan(self, seq_lens, q_lens, **options):
        self.attn.plan(seq_lens, q_lens, self.table[: len(seq_lens)], **options)

    def run(self, q, k, v, **options):
        q, k, v = map(self.xp.asarray, (q, k, v))
        out = self.attn.run(q, (k, v), self.cache, **options)
        self.group.synchronize()
        return out

    def step(self, seq_lens, q_lens, rows=None, **options):
        """One value for each row."""
        self.plan(seq_lens, q_lens, **options)
        return row_values(self.run(*self.inputs(seq_lens, q_lens, rows)))


def row_values(out):
    values = wide(out).reshape(len(out), -1)
    np.testing.assert_array_equal(values, np.broadcast_to(values[:, :1], values.shape))
    return values[:, 0].tolist()
