"""Calls that move tokens as they are stored: `accept`, `copy_pages`, `gather` and raw `store`."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dcp_cupy._arrays import (
    Array,
    are_arrays,
    check_no_self_overlap,
    host_lengths,
    is_on_gpu,
    type_name,
)
from dcp_cupy._attention.accept import move_paths
from dcp_cupy._attention.gatherer import Gatherer
from dcp_cupy._attention.paged_layer import Cache, PagedLayer
from dcp_cupy._attention.plan import (
    checked_pairs,
    checked_path,
    checked_starts,
    integers,
)
from dcp_cupy._attention.spec import IndexKeys, stored_parts
from dcp_cupy._constants import MAX_TREE
from dcp_cupy._exchange.arguments import device_integers
from dcp_cupy._formats import Scales
from dcp_cupy._groups.graph import recording
from dcp_cupy._interop.foreign import takes_foreign
from dcp_cupy._launches import Builder, Call, LaunchList
from dcp_cupy._ops.operands import Pages
from dcp_cupy._spans import Spans


class TokenMover(PagedLayer):
    """They are the same for an `Attention` and an `Indexer`."""

    @takes_foreign
    def accept(self, caches: Sequence[Cache], path: Any) -> None:
        """Keeps one path of each request's draft tree, by moving its tokens together. It is collective.

        Call it after the step's layers and before the next `plan`.

        Args:
            caches: those of all layers, which go in one exchange if the workspace allows.
            path: `[requests, n]`, on the host or the GPU: ascending indices among each request's planned
                tokens, and then -1. Token `path[i, j]` moves to position `seq_len - q_len + j`.
        """
        ctx = self._ctx
        ctx.ready()
        caches = self._distinct(caches)
        self._check_movable(caches, len(path := integers(ctx, "path", path, ("requests", "n"))))
        if not is_on_gpu(path):
            path = self._agreed_path(path)
        arguments = [cache.arrays for cache in caches], device_integers(ctx, "path", path, 2)
        call, slots = self._calls.find(self._check_accept, arguments, ())
        if (graph := recording.get()) is not None:
            graph._guards[call, *caches] = functools.partial(self._check_movable, tuple(caches), len(path))
        ctx.run(call, slots)

    def _agreed_path(self, path: Array) -> Array:
        try:
            path = checked_path(self._planned(), path)
        except ValueError as error:
            self._ctx.agree("accept", {}, error)
            raise
        self._ctx.agree("accept", {"path": path.reshape(-1)})
        return path

    def _check_movable(self, caches: Sequence[Cache], requests: int) -> None:
        step = self._planned()
        if requests < len(step.q_lens):
            raise ValueError(f"the plan has {len(step.q_lens)} requests, but path has {requests} rows")
        if step.has_store_lens and not np.array_equal(step.store_lens, step.q_lens):
            raise ValueError("accept needs a plan that stores its queries' tokens, but store_lens differs")
        for cache in caches:
            self._check_fit(None, ("path", step.stores), cache)

    def _check_accept(self, call: Call, caches: Sequence[Any], path: Array) -> Builder:
        if (width := call.input("path", path, ("requests", "n")).shape[1]) > MAX_TREE:
            raise ValueError(f"path may have at most {MAX_TREE} columns, got {width}")
        pages = self._writable(caches)
        self._collective(call, "accept", caches=len(caches))
        path = path[: self._geometry.max_requests]
        return lambda launches: move_paths(
            launches, self._ctx, self._pager, pages, path, self._workspace_bytes
        )

    @takes_foreign
    def copy_pages(self, caches: Sequence[Cache], pairs: Any) -> None:
        """Copies whole pages within each of the caches, on this rank alone. It needs no plan.

        Args:
            pairs: `[n, 2]` page ids, from and to, as `PagePool.fork` gives them; on the host or the GPU.
                No page that is written may be in another pair. A pair of equal ids does nothing.
        """
        ctx = self._ctx
        ctx.ready()
        caches = self._distinct(caches)
        if not is_on_gpu(pairs := integers(ctx, "pairs", pairs, ("n", "2"))):
            pairs = checked_pairs(pairs, [cache.num_pages for cache in caches])
        arguments = [cache.arrays for cache in caches], device_integers(ctx, "pairs", pairs, 2)
        if (graph := recording.get()) is not None:
            graph._guards[*caches,] = ctx.ready  # which keeps them alive
        ctx.run(*self._calls.find(self._check_copy, arguments, ()))

    def _check_copy(self, call: Call, caches: Sequence[Any], pairs: Array) -> Builder:
        pairs, pages = call.input("pairs", pairs, ("n", 2)), self._writable(caches)
        return lambda launches: self._pager.copy_pages(launches, pages, pairs)

    def _distinct(self, caches: Sequence[Cache]) -> list[Cache]:
        """Layers may share a cache, whose tokens must move only once."""
        if not isinstance(caches, tuple | list):
            raise TypeError(f"caches must be a list or a tuple, got {type_name(caches)}")
        for cache in caches:
            self._check_kind(cache)
        return list(dict.fromkeys(caches))

    def _writable(self, caches: Sequence[Sequence[Array]]) -> list[Pages]:
        for array in itertools.chain(*caches):
            check_no_self_overlap("a cache", array)
        return [self._pages(cache) for cache in caches]

    def _check_raw_store(self, call: Call, cache: Any, raw: Any, scales: Scales) -> Builder:
        if not are_arrays(len(self._shapes), raw):
            wanted = f"a tuple like cache.arrays, of {' and '.join(self._shapes)}"
            raise TypeError(f"with raw=True the tokens must be {wanted}, got {type_name(raw)}")
        rows: int | str = "T"
        for (name, shape), array in zip(self._shapes.items(), raw, strict=True):
            rows = len(call.input(name, array, (rows, *shape), self._stored))
        pages = self._admit(call, cache, scales, (name, len(raw[0])))
        return lambda launches: self._pager.write(launches, pages, stored_parts(self._tokens, raw))

    def gather(self, cache: Cache, *, starts: Any = None, raw: bool = False) -> Any:
        """All planned requests, whole and in order, on every rank, in the form that `store` takes.

        Where no query sees them, tokens whose page id is not one of the cache's come back as zeros. Quantised
        tokens come back in the data type.

        Args:
            starts: host integers, the same on every rank. Request i then gives positions from `starts[i]` on.
            raw: gives the stored bytes, as a tuple like `cache.arrays` with one axis of tokens in the place
                of pages and slots. They fit any number of ranks, interleave and page size.
        """
        self._ctx.ready()
        self._ctx.refuse_capture("gather")
        if starts is not None:
            starts = checked_starts(host_lengths("starts", starts), self._planned_exactly().seq_lens)
        packed_starts = starts.tobytes() if starts is not None and starts.any() else None
        return self._call(self._check_gather, cache, (), (packed_starts, bool(raw)))

    def _check_gather(
        self, call: Call, cache: Any, scales: Scales, packed_starts: bytes | None, raw: bool
    ) -> Builder:
        pages = self._admit(call, cache, scales, None)
        starts = None if packed_starts is None else np.frombuffer(packed_starts, np.int64)
        self._collective(call, "gather", scales=scales, starts=starts, raw=raw)
        shapes, dtype = (
            (self._shapes, self._stored) if raw else (self._tokens._token_shapes(), self._tokens.dtype)
        )

        def build(launches: LaunchList) -> None:
            lengths, launches.budget = self._step_for(call).seq_lens, self._workspace_bytes
            first = np.zeros(len(lengths), np.int64) if starts is None else starts
            spans = Spans(self.layout, first, lengths - first)
            wholes = [(spans.tokens, *shape) for shape in shapes.values()]
            outs = [launches.allocate("the gathered cache", shape, dtype) for shape in wholes]
            call.returns = outs[0] if isinstance(self._tokens, IndexKeys) and not raw else outs
            self._gatherer.whole(launches, pages, spans, outs, raw)

        return build

    @functools.cached_property
    def _gatherer(self) -> Gatherer:
        return Gatherer(self._ctx, self._pager, self._tokens, self.layout)
