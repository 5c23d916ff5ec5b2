"""DeepSeek V3.2's indexer: its data on one rank, our layer on that, and the check of a selection."""

import functools
from typing import Any

import cupy
import ml_dtypes
import numpy as np

import dcp_cupy as dcp
from bench import tools
from bench.timing import Call, drain

HEADS, DIM, TOPK, PAGE = 64, 128, 2048, 64
_E4M3 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64)


def require_best(what: str, top: Any, scores: Any, slack: float = 1e-5) -> None:
    """They must be distinct, and none below the true last winner by over `slack` standard deviations."""
    drain()
    top, scores = top.get(), scores.get()
    least = np.sort(scores)[-len(top)] - slack * scores.std()
    if len(set(top.tolist())) < len(top) or top.min() < 0 or scores[top].min() < least:
        raise SystemExit(f"{what} does not select the best keys")


def _e4m3(*shape: int) -> Any:
    """Random finite values below 2."""
    words = tools.normal(*shape[:-1], shape[-1] // 4, dtype=cupy.float32).view(cupy.uint32)
    return ((words * np.uint32(2654435761)) & np.uint32(0xBFBFBFBF)).view(cupy.uint8)


class IndexWorkload:
    """`context` is each request's keys on this rank. The caches are packed as vLLM's are."""

    def __init__(
        self, group: dcp.Group, requests: int, q_len: int, context: int, fp8_queries: bool = False
    ) -> None:
        self.group, self.requests, self.q_len, self.context = group, requests, q_len, context
        rows, pages = requests * q_len, requests * context // PAGE
        self.table = np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(requests, -1)
        self.q = _e4m3(rows, HEADS, DIM) if fp8_queries else tools.normal(rows, HEADS, DIM)
        self.weights, self.new = tools.normal(rows, HEADS, dtype=cupy.float32), tools.normal(rows, DIM)
        self.top = cupy.empty((rows, TOPK), cupy.int32)
        # The layers' caches take turns, so that they are several times L2's size.
        layers = 1 if q_len > 1 else min(32, -(-300_000_000 // (pages * PAGE * (DIM + 4))))
        scales = cupy.ones((pages, PAGE), cupy.float32).view(cupy.uint8)
        self.caches = [
            cupy.concatenate([_e4m3(pages, PAGE * DIM), scales], axis=1).reshape(pages, PAGE, -1)
            for _ in range(layers)
        ]

        self._projected = self.weights.copy()

    def write_weights(self) -> None:
        """An ordinary kernel before each layer, as in a model, so that layers cannot overlap."""
        tools.copy(self._projected, self.weights)

    def layers(self, stores: bool = True, max_context: int = 0) -> list[Call]:
        """One layer's call on each cache. The first has been checked, and `top` holds its result."""
        ranks, length = self.group.size, self.context * self.group.size
        indexer = dcp.Indexer(
            self.group, heads=HEADS, head_dim=DIM, topk=TOPK, max_tokens=len(self.q),
            max_requests=self.requests, max_context=max_context or length, page_size=PAGE,
        )  # fmt: skip
        indexer.plan([length] * self.requests, [self.q_len] * self.requests, self.table)

        def layer(cache: dcp.Cache) -> None:
            self.write_weights()
            indexer.run(self.q, self.weights, self.new if stores else None, cache, out=self.top)

        calls: list[Call] = [functools.partial(layer, indexer.wrap_cache(cache)) for cache in self.caches]
        calls[0]()
        for row in {0, len(self.q) - 1}:  # over a free wire, every rank seems to have this rank's scores
            require_best("our indexer", self.top[row, ranks - 1 :: ranks] // ranks, self.reference(row))
        return calls

    def reference(self, row: int) -> Any:
        """A row's float64 scores over this rank's keys in the first cache."""
        (request, index), ranks, e4m3 = divmod(row, self.q_len), self.group.size, cupy.asarray(_E4M3)
        pages = self.caches[0].reshape(-1, PAGE * (DIM + 4))[cupy.asarray(self.table[request])]
        scales = pages[:, PAGE * DIM :].copy().view(cupy.float32).reshape(-1, 1)
        keys = e4m3[pages[:, : PAGE * DIM]].reshape(-1, DIM) * scales
        q = e4m3[self.q[row]] if self.q.dtype == cupy.uint8 else self.q[row].astype(cupy.float64)
        seen = dcp.Layout(ranks).local_len(self.context * ranks - self.q_len + index + 1, ranks - 1)
        return cupy.maximum(keys[:seen] @ q.T, 0) @ self.weights[row].astype(cupy.float64)
