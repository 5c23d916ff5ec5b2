"""One dataclass describes an attention test; `play` runs it on a rank and checks every step."""

import functools
from dataclasses import dataclass

import numpy as np

import dcp_cupy as dcp
from tests.support import codecs
from tests.support.harness import assert_close, host, mine, nan_of, strided, wide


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
    seed: int = 0

    @property
    def heads(self):
        return self.heads_per_kv * self.kv_heads

    @property
    def lengths(self):
        return np.add(self.context, np.sum(self.steps, axis=0))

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


@functools.lru_cache(maxsize=4)
def requests_of(s):
    """Each request's (q, k, v, out, lse). The scores have a standard deviation of 6."""
    rng, requests = np.random.default_rng(s.seed), []
    for before, length in zip(s.context, s.lengths, strict=True):
        q = (6 * rng.standard_normal((length - before, s.heads, s.widths[0]), np.float32)).astype(s.dtype)
        k, v = (rng.standard_normal((length, s.kv_heads, d), np.float32).astype(s.dtype) for d in s.widths)
        v = k[..., : s.mla[0]] if s.mla else v
        options = {"sinks": s.sink_logits(), "indices": indices_of(s, before, length) if s.topk else None}
        meant = codecs.fp8(q, s.q_scale)[1] if s.q_scale else q
        requests.append(
            (q, k, v, *dcp.reference.attention(meant, *s.quantised(k, v)[1], **options, **s.variant()))
        )
    return requests


def owned_positions(s, rank, length):
    return np.flatnonzero(np.arange(length) // s.interleave % s.ranks == rank)


def pages_and_table(s, rank, upto):
    """Shuffled K and V pages that hold each request's first `upto` tokens, with NaN elsewhere."""
    counts = [-(-len(owned_positions(s, rank, length)) // s.page_size) for length in s.lengths]
    ids = iter(np.random.default_rng([s.seed, rank]).permutation(sum(counts) + 2))
    width = -(-len(owned_positions(s, 0, max(s.lengths))) // s.page_size)
    table = np.array([[next(ids) for _ in range(n)] + [-7] * (width + 1 - n) for n in counts])
    stored = [s.quantised(k, v)[0] for _, k, v, *_ in requests_of(s)]
    pages = [
        np.full((sum(counts) + 2, s.page_size, *x.shape[1:]), nan_of(x.dtype), x.dtype) for x in stored[0]
    ]
    for row, request, length in zip(table, stored, upto, strict=True):
        positions = owned_positions(s, rank, length)
        column, slot = np.divmod(np.arange(len(positions)), s.page_size)
        for target, source in zip(pages, request, strict=True):
            target[row[column], slot] = source[positions]
    return [pages[0][:, :, 0]] if s.mla else pages, table


def batch(s, seq_lens, q_lens, rows):
    """One step's (q, k, v, out, lse), padded to `rows`."""
    parts = []
    for (q, k, v, out, lse), before, end, n in zip(requests_of(s), s.context, seq_lens, q_lens, strict=True):
        new, own = slice(end - n, end), slice(end - n - before, end - before)
        parts.append((q[own], k[new], v[new], out[own], lse[own]))
    fills = np.nan, np.nan, np.nan, 0, -np.inf
    return [
        np.concatenate([*each, np.full((rows - sum(q_lens), *each[0].shape[1:]), fill, each[0].dtype)])
        for each, fill in zip(zip(*parts, strict=True), fills, strict=True)
    ]


def batch_indices(s, seq_lens, q_lens, rows):
    parts = [
        indices_of(s, before, length)[end - n - before : end - before]
        for before, length, end, n in zip(s.context, s.lengths, seq_lens, q_lens, strict=True)
    ]
    return np.concatenate([*parts, np.zeros((rows - sum(q_lens), s.topk), np.int32)])


def set_up(s, group):
    attn = dcp.Attention(
        s.spec(), group, max_tokens=max(1, max(map(sum, s.steps)) + s.padding), max_requests=len(s.context),
        max_context=max(1, *s.lengths), page_size=s.page_size, interleave=s.interleave, strategy=s.strategy,
        workspace_bytes=s.workspace, max_topk=s.topk,
    )  # fmt: skip
    pages, table = pages_and_table(s, group.rank, s.context)
    return (
        attn,
        attn.wrap_cache(*(strided(group.xp, each, s.cache_strides) for each in pages), **s.scales()),
        table,
    )


def without_pages_behind_the_window(s, rank, table, first_positions):
    table = table.copy()
    for row, position in zip(table, first_positions, strict=True):
        row[: len(owned_positions(s, rank, max(0, position + 1 - s.window))) // s.page_size] = -7
    return table


def play(s, group, lock=True):
    attn, cache, table = set_up(s, group)
    if lock and (s.method == "run" or s.workspace):
        group.arena.lock()  # so the reservation must cover every step
        assert not s.workspace or group.arena.capacity == s.workspace
    fp8_products = s.q_scale and "fp8 products" in attn.describe()
    divides = s.heads % s.ranks == 0
    all_heads, scatter = s.all_heads or not divides, s.scatter and divides and s.method == "run"
    for q_lens, seq_lens in zip(s.steps, s.context + np.cumsum(s.steps, axis=0), strict=True):
        q, k, v, out, lse = batch(s, seq_lens, q_lens, sum(q_lens) + s.padding)
        sinks = s.sink_logits()
        if not all_heads:
            q = mine(group, q)
        if scatter or not all_heads:
            out, lse, sinks = (
                mine(group, out),
                mine(group, lse),
                mine(group, sinks[None])[0] if s.sinks else None,
            )
        if s.q_scale and s.seed % 4 > 1:
            q = codecs.fp8(q, s.q_scale)[0]
        originals = *(np.split(q, s.mla[:1], axis=2) if s.mla and s.seed % 2 else [q]), *s.as_kv(k, v)
        inputs = [strided(group.xp, each, s.strides) for each in originals]
        targets = [
            strided(group.xp, np.full(x.shape, np.nan, t), s.strides)
            for x, t in ((out, s.dtype), (lse, "f4"))
        ]
        options = {"sinks": group.xp.asarray(sinks)} if s.sinks else {}
        if s.topk:
            options["indices"] = strided(group.xp, batch_indices(s, seq_lens, q_lens, len(q)), s.strides)
        options |= {"scatter": True} if scatter else {}
        options |= {"q_scale": s.q_scale} if s.q_scale else {}
        given = (
            without_pages_behind_the_window(s, group.rank, table, seq_lens - q_lens) if s.window else table
        )
        attn.plan(seq_lens, q_lens, given)
        q = inputs[0] if len(inputs) == 3 else inputs[:2]
        results = getattr(attn, s.method)(q, inputs[-2:], cache, return_lse=True, out=targets, **options)
        group.synchronize()
        assert results[0] is targets[0] and results[1] is targets[1]
        assert_close(*results, out, lse, fp8_products=fp8_products)
        assert not wide(results[0])[sum(q_lens) :].any()
        for given, original in zip(inputs, originals, strict=True):
            assert host(given).tobytes() == original.tobytes()
    # Every owned token is in its slot, and nothing else was written.
    for stored, expected in zip(cache.arrays, pages_and_table(s, group.rank, s.lengths)[0], strict=True):
        assert host(stored).tobytes() == expected.tobytes()
    return attn, cache, table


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

    def plan(self, seq_lens, q_lens):
        self.attn.plan(seq_lens, q_lens, self.table[: len(seq_lens)])

    def run(self, q, k, v, **options):
        q, k, v = map(self.xp.asarray, (q, k, v))
        out = self.attn.run(q, (k, v), self.cache, **options)
        self.group.synchronize()
        return out

    def step(self, seq_lens, q_lens, rows=None):
        """One value for each row."""
        self.plan(seq_lens, q_lens)
        return row_values(self.run(*self.inputs(seq_lens, q_lens, rows)))


def row_values(out):
    values = wide(out).reshape(len(out), -1)
    np.testing.assert_array_equal(values, np.broadcast_to(values[:, :1], values.shape))
    return values[:, 0].tolist()
