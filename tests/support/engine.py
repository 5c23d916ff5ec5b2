"""Somebody else's DCP, in float32, with faults to switch on. It shares nothing with what checks it."""

from dataclasses import dataclass

import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16
import numpy as np


@dataclass(frozen=True)
class Engine:
    ranks: int = 4
    length: int = 61
    tokens: int = 3
    heads: int = 8
    kv_heads: int = 2
    dim: int = 64
    dtype: str = "bfloat16"
    interleave: int = 1
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    base_2: bool = False
    new_apart: bool = False
    fault: str = ""
    seed: int = 0

    def inputs(self):
        rng = np.random.default_rng(self.seed)
        q = 2.5 * rng.standard_normal((self.tokens, self.heads, self.dim), np.float32)
        k, v = rng.standard_normal((2, self.length, self.kv_heads, self.dim), np.float32)
        return [x.astype(self.dtype) for x in (q, k, v)]

    def held(self, rank, interleave=None):
        return np.flatnonzero(np.arange(self.length) // (interleave or self.interleave) % self.ranks == rank)

    def sink_logits(self):
        return np.linspace(4, 8, self.heads, dtype=np.float32)

    def state(self, q, k, v, keys):
        """One query's heads over these positions."""
        if not len(keys):
            return np.full(q.shape, np.nan), np.full(self.heads, np.inf)
        order = np.arange(self.heads) // (self.heads // self.kv_heads)
        order = np.arange(self.heads) % self.kv_heads if self.fault == "KV heads in turn" else order
        scale, k, v = (
            0.1 if self.fault == "scale" else self.dim**-0.5,
            k[keys].astype("f4"),
            v[keys].astype("f4"),
        )
        scores = np.array([k[:, order[h]] @ q[h].astype("f4") * scale for h in range(self.heads)])
        scores = self.softcap * np.tanh(scores / self.softcap) if self.softcap else scores
        weights = np.exp(scores - (peak := scores.max(axis=1, keepdims=True)))
        out = np.array(
            [weights[h].astype(self.dtype).astype("f4") @ v[:, order[h]] for h in range(self.heads)]
        )
        return out / weights.sum(axis=1, keepdims=True), peak[:, 0] + np.log(weights.sum(axis=1))

    def keys(self, rank, token):
        position, held = self.length - self.tokens + token, self.held(rank)
        last = self.length - self.tokens - 1 if self.new_apart else position
        seen = held[held <= last]
        if self.fault == "local causal":
            seen = held[: max(0, len(held) - (self.tokens - 1 - token))]
        if self.fault == "lengths of interleave 16":
            seen = held[: (self.held(rank, 16) <= position).sum()]
        if self.fault == "no causal mask":
            seen = held
        if self.fault == "local window":
            return seen[-self.window :]
        return seen[seen > position - (self.window or self.length)]

    def run(self):
        """The arrays of a dump."""
        q, k, v = self.inputs()
        tokens, first = range(self.tokens), self.length - self.tokens
        states = [[self.state(q[t], k, v, self.keys(rank, t)) for t in tokens] for rank in range(self.ranks)]
        if self.new_apart:
            states.append([self.state(q[t], k, v, np.arange(first, first + t + 1)) for t in tokens])
        partials, lses = (np.array([[row[i] for row in rank] for rank in states], "f4") for i in (0, 1))
        if self.fault == "sink in shards":
            counted = np.logaddexp(lses, self.sink_logits())
            partials, lses = partials * np.exp(lses - counted)[..., None], counted
        if self.fault == "noise on rank 2":
            partials[2] += np.random.default_rng(1).normal(0, 0.2, partials[2].shape)
        if self.fault in ("LSE in base 2", "LSE in base 2 on rank 1"):
            lses[1 if "rank" in self.fault else ...] /= np.log(2)
        lses = lses.astype("bfloat16").astype("f4") if self.fault == "LSE in bfloat16" else lses
        partials = partials.astype(self.dtype)
        arrays = {"q": q, "k": k, "v": v, "out": self.merge(partials, lses).astype(self.dtype)}
        arrays |= {
            "partials": partials[: self.ranks],
            "lses": lses[: self.ranks] / np.float32(np.log(2) if self.base_2 else 1),
        }
        return arrays | ({"sinks": self.sink_logits()} if self.sinks else {})

    def merge(self, partials, lses):
        lses, partials = np.where(np.isfinite(lses), lses, -np.inf), partials.astype("f4")
        if self.fault != "NaN times 0":
            partials = np.where(np.isfinite(lses)[..., None], partials, 0)
        if self.fault == "rank 2 dropped":
            lses[2] = -np.inf
        if self.fault == "LSE sent in bfloat16":
            lses = lses.astype("bfloat16").astype("f4")
        weights = np.exp2(lses) if self.fault == "exp2" else np.exp(lses)
        sinks = {"sink in shards": 0, "sink W times": self.ranks}.get(self.fault, 1) * self.sinks
        if self.fault == "rank 1 not summed":
            partials[1] = 0
        out = (weights[..., None] * partials).sum(axis=0)
        out /= (weights.sum(axis=0) + sinks * np.exp(self.sink_logits()))[..., None]
        if self.fault == "heads dealt in turn":
            out = out[:, np.arange(self.heads).reshape(self.ranks, -1).T.reshape(-1)]
        if self.fault == "one row":
            out[1, 5] *= 1.1
        return out

    def by_rank(self, page_size=4):
        """Each rank's own heads of q and out, and its shuffled pages with NaN in unused slots."""
        whole, pages = self.run(), self.length // page_size + 2
        for rank in range(self.ranks):
            table, held = np.random.default_rng(rank).permutation(pages), self.held(rank)
            arrays = {name: np.split(whole[name], self.ranks, axis=1)[rank] for name in ("q", "out")}
            for name in "kv":
                cache = arrays[f"{name}_cache"] = np.full(
                    (pages, page_size, self.kv_heads, self.dim), np.nan, self.dtype
                )
                cache[table[np.arange(len(held)) // page_size], np.arange(len(held)) % page_size] = whole[
                    name
                ][held]
            arrays |= {"partial": whole["partials"][rank], "lse": whole["lses"][rank].T}
            arrays |= {"sinks": np.split(whole["sinks"], self.ranks)[rank]} if self.sinks else {}
            yield arrays | {"block_table": table[None], "seq_lens": np.array([self.length])}
