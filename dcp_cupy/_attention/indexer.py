"""`Indexer`: chooses the keys of sparse attention, as DeepSeek's does."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dcp_cupy._arena import Request, footprint
from dcp_cupy._arrays import BYTE, FLOAT32, INT32, Array, ceil_div, data_type, integer, round_up
from dcp_cupy._attention import workspace
from dcp_cupy._attention.paged_layer import Cache, checked_geometry
from dcp_cupy._attention.spec import IndexKeys
from dcp_cupy._attention.token_mover import TokenMover
from dcp_cupy._constants import MASK_WORDS, MAX_TOPK
from dcp_cupy._exchange.arguments import device_floats
from dcp_cupy._exchange.kv import gather_spans
from dcp_cupy._exchange.reserve import load_kernels
from dcp_cupy._exchange.topk import scratch_for_select, select
from dcp_cupy._formats import INDEX_BLOCK, UNSCALED, Scales, find_format, index_bytes
from dcp_cupy._groups.group import Group, context_of
from dcp_cupy._interop.foreign import takes_foreign
from dcp_cupy._launches import Builder, Call, LaunchList
from dcp_cupy._layout import Layout
from dcp_cupy._ops import Scorer
from dcp_cupy._ops.operands import Pages, Ranking, Rows
from dcp_cupy._spans import Spans
from dcp_cupy._step import Scoring, Step

MAX_HEAD_DIM = 256
_ONE_RANK = Layout(1)


class _Keys(NamedTuple):
    """What queries are scored against: this rank's shard, or whole requests that have been gathered."""

    scorer: Scorer
    pages: Pages
    layout: Layout
    most: int  # that one query sees


class Indexer(TokenMover):
    """Each query's `topk` best keys among those that it sees, from a key cache that is sharded by token.

    A key's score is the sum over heads of `weights[h] * relu(q[h] . key)`. Construction is collective.

    Args:
        head_dim: a multiple of 32.
        kv_format: "fp8", with a scale for each key, or "mxfp4", with one for each 32 values.
        workspace_bytes: the scratch to keep within, by working in chunks; by default 512 MiB. It is exceeded
            if one query's scores, or in `prefill` one request's keys, need more.

    The other arguments, and the attributes, are as for `Attention`. With its page size and interleave, an
    indexer can share its page table.
    """

    _alike = ("q", "weights"), ("keys",)

    def __init__(
        self,
        group: Group,
        *,
        heads: int,
        head_dim: int,
        topk: int,
        max_tokens: int,
        max_requests: int,
        max_context: int,
        page_size: int = 16,
        interleave: int = 1,
        dtype: Any = "bfloat16",
        kv_format: str = "fp8",
        workspace_bytes: int | None = None,
    ) -> None:
        self.heads, self.topk = integer("heads", heads), integer("topk", topk, most=MAX_TOPK)
        self.head_dim = integer("head_dim", head_dim, most=MAX_HEAD_DIM)
        self.dtype = data_type("dtype", dtype)
        self.kv_format, stored_as = kv_format, find_format("Indexer", kv_format)
        if self.head_dim % INDEX_BLOCK:
            raise ValueError(f"head_dim must be a multiple of {INDEX_BLOCK}, got {head_dim}")
        workspace_bytes = workspace.checked(workspace_bytes)
        ctx = context_of(group)
        g = checked_geometry(
            ctx, page_size=page_size, interleave=interleave, max_tokens=max_tokens,
            max_requests=max_requests, max_context=max_context, q_heads=self.heads, heads_per_kv=self.heads,
            qk_dim=self.head_dim, v_dim=0, dtype=self.dtype, scoring=Scoring(1), format=stored_as,
        )  # fmt: skip
        self._widths, keys = (
            index_bytes(stored_as, self.head_dim),
            IndexKeys(self.head_dim, self.dtype, stored_as),
        )
        super().__init__(group, g, ("Indexer", self.head_dim, kv_format), keys, workspace_bytes)
        options = {name: getattr(self, name) for name in ("heads", "head_dim", "topk", "dtype", "kv_format")}
        self._agree_on(**options, workspace_bytes=self._workspace_bytes)

        load_kernels(ctx, g.dtype)
        self._columns = g.layout.local_len(g.max_context, 0)
        self._chunk_rows = self._most_rows(g.max_tokens, self._columns, g.layout, self._workspace_bytes)
        in_chunks = dataclasses.replace(g, chunk_rows=self._chunk_rows)
        self._pager: Scorer = ctx.ops.scorer(in_chunks, ctx.errors, ctx.log_once)
        self._gathered: Scorer | None = None  # for `prefill`
        sizes = dict(max_tokens=g.max_tokens, max_context=g.max_context, heads=self.heads)
        ctx.arena._reserve(self._row_bytes(self._chunk_rows, self._columns, g.layout), **sizes)

    def new_cache(self, num_pages: int) -> Cache:
        """A zeroed cache for one layer."""
        return self._wrap(self._zeros(num_pages), UNSCALED)

    @takes_foreign
    def wrap_cache(self, values: Array, scales: Array = None) -> Cache:
        """A cache over the caller's uint8 arrays, each `[pages, page_size, bytes]`, with no copy.

        Without `scales`, the one array is packed as in vLLM: a page has all its values, then all its scales.
        """
        return self._wrap(self._unpacked(values) if scales is None else (values, scales), UNSCALED)

    @takes_foreign
    def run(self, q: Array, weights: Array, keys: Array | None, cache: Cache, *, out: Array = None) -> Array:
        """Stores the new keys that this rank owns, scores its shard, and merges the ranks' best.

        Args:
            q: `[T, heads, head_dim]`. Rows past the plan's tokens are padding, and select nothing. A
                uint8 `q` is e4m3, whose scale belongs in `weights`.
            weights: `[T, heads]`.
            keys: `[T, head_dim]`, or None to store nothing. All three are the same on every rank.
                With `store_lens`, its rows are packed by those.

        Returns:
            int32 `[T, topk]`, as `global_topk` gives it and `Attention.run` takes it.
        """
        self._ctx.ready()
        arguments = q, device_floats(self._ctx, "weights", weights), keys, out
        return self._call(self._check_call, cache, arguments, ("run",))

    @takes_foreign
    def prefill(
        self, q: Array, weights: Array, keys: Array | None, cache: Cache, *, out: Array = None
    ) -> Array:
        """As `run`, but gathers the keys and divides the queries, which moves less for long chunks.

        It cannot be captured.
        """
        self._ctx.ready()
        self._ctx.refuse_capture("prefill")
        arguments = q, device_floats(self._ctx, "weights", weights), keys, out
        return self._call(self._check_call, cache, arguments, ("prefill",))

    @takes_foreign
    def store(self, keys: Array | Sequence[Array], cache: Cache, *, raw: bool = False) -> None:
        """Stores those of the planned new keys that this rank owns, without scoring or communicating.

        With `raw`, they are stored bytes, as `gather` gives them.
        """
        self._ctx.ready()
        self._call(self._check_raw_store if raw else self._check_store, cache, (keys,))

    def _check_store(self, call: Call, cache: Any, keys: Array, scales: Scales) -> Builder:
        pages = self._admit(call, cache, scales, self._check_keys(call, keys))
        return lambda launches: self._pager.store(launches, pages, keys)

    def _check_keys(self, call: Call, keys: Array) -> tuple[str, int]:
        return "keys", len(call.input("keys", keys, ("T", self.head_dim), self.dtype))

    def _check_call(
        self, call: Call, cache: Any, q: Array, weights: Array, keys: Array, out: Array, scales: Scales,
        method: str,
    ) -> Builder:  # fmt: skip
        call.rows = "q", len(call.input("q", q, ("T", self.heads, self.head_dim), (self.dtype, BYTE)))
        call.input("weights", weights, q.shape[:2])
        pages = self._admit(call, cache, scales, None if keys is None else self._check_keys(call, keys))
        self._collective(call, method)
        call.returns = out = call.result("out", out, (len(q), self.topk), INT32)

        arrays = pages, q, weights, keys, out
        if method == "run":
            return lambda launches: self._build_run(launches, *arrays)
        return lambda launches: self._build_prefill(launches, self._step_for(call), *arrays)

    def _build_run(
        self, launches: LaunchList, pages: Pages, q: Array, weights: Array, new_keys: Array, out: Array
    ) -> None:
        keys = _Keys(self._pager, pages, self.layout, self._columns)
        if not len(q) and new_keys is not None:
            self._pager.store(launches, pages, new_keys)
        for first in range(0, len(q), self._chunk_rows):
            rows, stored = slice(first, first + self._chunk_rows), None if first else new_keys
            self._select(launches, keys, q[rows], weights[rows], stored, Rows(first, len(q)), out[rows])

    def _build_prefill(
        self, launches: LaunchList, step: Step, pages: Pages, q: Array, weights: Array, new_keys: Array,
        out: Array,
    ) -> None:  # fmt: skip
        ctx, launches.budget = self._ctx, self._workspace_bytes
        if self._gathered is None:
            whole = dataclasses.replace(self._geometry, layout=_ONE_RANK, rank=0, page_size=1, paged=False)
            self._gathered = ctx.ops.scorer(whole, ctx.errors, ctx.log_once)
        chunks = list(self._chunks(step))
        most = max((spans.tokens for spans, *_ in chunks), default=0)
        longest = max([1, *(int(spans.lens.max()) for spans, *_ in chunks)])
        share = self._most_rows(
            ceil_div(step.tokens, ctx.size), longest, _ONE_RANK, self._workspace_bytes // 2
        )
        held = launches.scratch(*(((most, 1, 1, width), BYTE) for width in self._widths))
        keys = _Keys(self._gathered, Pages(held[0], held[1], held, UNSCALED), _ONE_RANK, longest)
        launches.fill(out[step.tokens :], -1)
        if new_keys is not None:
            self._pager.store(launches, pages, new_keys)
        for spans, local, rows in chunks:
            read = functools.partial(self._pager.read, launches, pages, spans)
            if spans.tokens:
                gather_spans(launches, ctx, spans, read, [part[: spans.tokens, 0] for part in held])
            self._divide_queries(launches, keys, local, share, q[rows], weights[rows], out[rows])

    def _chunks(self, step: Step) -> Iterator[tuple[Spans, Step, slice]]:
        """Whole requests whose keys are gathered together: their spans, their own step, and their rows."""
        present = np.flatnonzero(step.q_lens)
        # The keys take as much again on their way.
        ends, room = step.seq_lens[present].cumsum(), self._workspace_bytes // 4 // sum(self._widths)
        first = 0
        while first < len(present):
            before = ends[first - 1] if first else 0
            chosen = present[first : max(first + 1, np.searchsorted(ends, before + room, "right"))]
            lens = np.zeros_like(step.seq_lens)
            lens[chosen] = step.seq_lens[chosen]
            rows = slice(step.first_rows[chosen[0]], step.row_ends[chosen[-1]])
            local = Step(
                lens[chosen], step.q_lens[chosen], lens[chosen], step.masks_in(self._geometry.scoring, rows)
            )
            yield Spans(self.layout, 0 * lens, lens), local, rows
            first += len(chosen)

    def _divide_queries(
        self, launches: LaunchList, keys: _Keys, step: Step, most: int, q: Array, weights: Array, out: Array
    ) -> None:
        """The ranks take up to `most` rows each, in turns, over the same gathered keys."""
        ctx = self._ctx
        for first in range(0, len(q), ctx.size * most):
            count = min(ctx.size * most, len(q) - first)
            share = ceil_div(count, ctx.size)
            rows = slice(first + ctx.rank * share, first + min(count, (ctx.rank + 1) * share))
            with launches.scope(*self._shared_out(share)) as (own, everyone):
                if (mine := rows.stop - rows.start) > 0:
                    launches.call(keys.scorer.plan, step.only_rows(rows.start, mine))
                    self._select(launches, keys, q[rows], weights[rows], None, Rows(0, mine), own[:mine])
                if ctx.size > 1:
                    launches.call(ctx.transport.all_gather, own, everyone)
                chosen = everyone[:count] if ctx.size > 1 else own
                launches.call(ctx.xp.copyto, out[first : first + count], chosen)

    def _select(
        self, launches: LaunchList, keys: _Keys, q: Array, weights: Array, new_keys: Array, rows: Rows,
        out: Array,
    ) -> None:  # fmt: skip
        ctx, (scorer, pages, layout, most) = self._ctx, keys
        with launches.scope(*self._row_scratch(len(q), most)) as (packed, scores, masks):
            scorer.score(launches, q, weights, new_keys, pages, rows, packed, scores, masks)
            ranking = Ranking(scores, masks[:, 1], layout, ctx.rank % layout.size, ctx.errors, masks)
            select(launches, ctx, ranking, out)

    def _shared_out(self, rows: int) -> tuple[Request, Request]:
        return ((rows, self.topk), INT32), ((self.group.size * rows, self.topk), INT32)

    def _row_scratch(self, rows: int, columns: int) -> tuple[Request, ...]:
        """The queries in float16 with their weights, the scores, and which of them count."""
        packed = (rows, round_up(self.heads, 64), 2 * round_up(self.head_dim, 64) + 16), BYTE
        return packed, ((rows, columns), FLOAT32), ((rows, MASK_WORDS), INT32)

    def _row_bytes(self, rows: int, columns: int, layout: Layout) -> int:
        selecting = scratch_for_select(self._ctx, layout, rows, columns, self.topk)
        return footprint(self._row_scratch(rows, columns) + selecting)

    def _most_rows(self, limit: int, columns: int, layout: Layout, budget: int) -> int:
        def nbytes(rows: int) -> int:
            shared_out = footprint(self._shared_out(rows)) if layout is _ONE_RANK else 0
            return shared_out + self._row_bytes(rows, columns, layout)

        return max(1, workspace.most_rows(limit, nbytes, budget))
