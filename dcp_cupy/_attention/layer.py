"""`Attention`: one plan a step, one run a layer."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from dcp_cupy._arrays import BYTE, Array, integer
from dcp_cupy._attention import workspace
from dcp_cupy._attention.decode import Decoder
from dcp_cupy._attention.gatherer import Gatherer
from dcp_cupy._attention.inputs import (
    as_q_scale,
    check_indices,
    check_q_scale,
    check_queries,
    check_scales,
    check_tokens,
    check_up_proj,
)
from dcp_cupy._attention.paged_layer import MAX_CONTEXT, Cache, PagedLayer, checked_geometry
from dcp_cupy._attention.prefill import Prefiller, gathered
from dcp_cupy._attention.spec import GQA, MLA, with_head_axis
from dcp_cupy._exchange.arguments import device_floats, device_integers
from dcp_cupy._exchange.merge import check_merged
from dcp_cupy._exchange.strategy import check_strategy
from dcp_cupy._formats import Scales
from dcp_cupy._groups.group import Group, context_of
from dcp_cupy._interop.foreign import takes_foreign
from dcp_cupy._launches import Builder, Call, LaunchList
from dcp_cupy._ops import Attender
from dcp_cupy._ops.operands import Queries, Store
from dcp_cupy._spans import Spans

PREFILL_QUERIES = 1024  # for each key, from which `prefill` is clearly the faster; see bench.prefill


class Attention(PagedLayer):
    """Causal attention over a KV cache that is sharded by token. One serves all layers of a kind.

    Construction is collective. It compiles the kernels and sizes the group's arena from the maxima.

    Args:
        max_tokens: the most query rows in a step, padding included.
        max_requests: the most requests in a step.
        max_context: the longest request, in tokens over all ranks.
        page_size: tokens in a page of one rank.
        interleave: consecutive tokens that go to one rank.
        strategy: how the ranks' results are merged, as in `combine`.
        max_topk: the most columns that `indices` may have.
        workspace_bytes: scratch to reserve and keep within, by working in chunks. By default `run` gets
            what `max_tokens` needs, and `prefill` and `gather` work within 512 MiB.

    Attributes:
        layout: which rank holds which position.
        block_tokens: requests may share a prefix in multiples of this many tokens.
        page_bytes: the size of one page of a cache.
    """

    _alike = "k", "v", "latent", "rope", "indices"

    def __init__(
        self,
        spec: GQA | MLA,
        group: Group,
        *,
        max_tokens: int,
        max_requests: int,
        max_context: int,
        page_size: int = 16,
        interleave: int = 1,
        strategy: str = "auto",
        max_topk: int = 0,
        workspace_bytes: int | None = None,
    ) -> None:
        if not isinstance(spec, GQA | MLA):
            raise TypeError(f"spec must be a GQA or an MLA, got {type(spec).__name__}")
        ctx = context_of(group)
        g = checked_geometry(
            ctx, page_size=page_size, interleave=interleave, max_tokens=max_tokens,
            max_requests=max_requests, max_context=max_context,
            max_topk=integer("max_topk", max_topk, 0, MAX_CONTEXT), **spec._geometry(),
        )  # fmt: skip
        check_strategy(ctx, strategy)
        workspace_bytes = workspace.checked(workspace_bytes)
        kind = dataclasses.replace(spec, q_format=None) if isinstance(spec, MLA) else spec  # of its caches
        super().__init__(group, g, kind, spec._slot_shapes(), BYTE if spec.kv_format else spec.dtype)
        self._agree_on(**vars(spec), strategy=strategy, max_topk=g.max_topk, workspace_bytes=workspace_bytes)
        self.spec = spec
        self._workspace_bytes = workspace_bytes or workspace.DEFAULT_BYTES
        self._decoder = Decoder(ctx, g, strategy, workspace_bytes)
        self._pager: Attender = self._decoder.attender
        self._gatherer = Gatherer(ctx, self._pager, spec, g.layout)
        self._prefillers: dict[tuple[int, tuple[int, int] | None], Prefiller] = {}

    @takes_foreign
    def new_cache(
        self, num_pages: int, *, k_scale: float | None = None, v_scale: float | None = None
    ) -> Cache:
        """A zeroed cache for one layer. The scales are as for `wrap_cache`."""
        scales = check_scales(self.spec, k_scale, v_scale)
        return self._wrap(self._zeros(num_pages), scales)

    @takes_foreign
    def wrap_cache(self, *arrays: Array, k_scale: float | None = None, v_scale: float | None = None) -> Cache:
        """A cache over the caller's arrays, with no copy. They may have any strides but on the last axis.

        For GQA they are K and V, each `[pages, page_size, kv_heads, width]`. For MLA there is one,
        `[pages, page_size, row]`. Quantised ones are uint8.

        With `kv_format="fp8"`, a key is stored as `key / k_scale` and a value as `value / v_scale`. The
        scales are 1 by default, and must be the same on every rank. MLA has one, under either name.
        """
        return self._wrap(arrays, check_scales(self.spec, k_scale, v_scale))

    @takes_foreign
    def run(
        self,
        q: Array | Sequence[Array],
        kv: Sequence[Array] | None,
        cache: Cache,
        *,
        sinks: Any = None,
        indices: Any = None,
        scatter: bool = False,
        return_lse: bool = False,
        out: Any = None,
        q_scale: float | None = None,
    ) -> Any:
        """Stores the new tokens that this rank owns, and attends causally over all ranks' shards.

        Args:
            q: `[T, H / W, D]`, this rank's heads, or `[T, H, D]`; or two parts of either, which are joined.
                MLA's is the absorbed query. Rows past the plan's tokens are padding.
            kv: `(k, v)`, each `[T, kv_heads, width]`, or MLA's `(latent, rope)`, each `[T, width]`. It is
                the same on every rank. None stores nothing.
            sinks: a natural-log logit for each head of the output. It joins the softmax once, with value 0.
            indices: `[T, k]` of distinct global positions, the same on every rank. Each query sees only
                these keys. -1, and positions that the mask hides, are skipped.
            scatter: keeps only this rank's heads when `q` has all.
            out: filled and returned; the pair `(o, lse)` with `return_lse`.
            q_scale: with `q_format="fp8"`, the queries are rounded to e4m3 of `q / q_scale`; 1 by default.
                A uint8 `q` is taken to be rounded already.

        Returns:
            `[T, heads of q, width]`, and with `return_lse` the natural-log `[T, heads of q]` too.
        """
        ctx = self._ctx
        ctx.ready()
        sinks = None if sinks is None else device_floats(ctx, "sinks", sinks)
        indices = None if indices is None else device_integers(ctx, "indices", indices, 2)
        q_scale = None if q_scale is None else as_q_scale(q_scale)
        options = bool(scatter), bool(return_lse), q_scale, self._pager.variant
        return self._call(self._calls, self._check_run, cache, (q, kv, sinks, indices, out), *options)

    def _check_run(
        self, call: Call, cache: Any, q: Any, kv: Any, sinks: Array, indices: Array, out: Any,
        scales: Scales, scatter: bool, with_lse: bool, q_scale: float | None, variant: int,
    ) -> Builder:  # fmt: skip
        g, ranks = self._geometry, self._ctx.size
        q_scale = check_q_scale(g, q_scale, scales[0])
        q = check_queries(call, g, q, g.qk_dim, self._decoder.head_counts)
        rows, heads, _ = q[0].shape
        kv = () if kv is None else check_tokens(call, self.spec, kv, rows)
        if indices is not None:
            check_indices(call, indices, rows, g.max_topk)
        if scatter and g.q_heads % ranks:
            raise ValueError(f"scatter=True needs the {g.q_heads} heads to divide by the {ranks} ranks")
        call.rows, scatter = ("q", rows), scatter or heads != g.q_heads
        facts = {"scatter": scatter, "sinks": sinks is not None, "q_scale": q_scale}
        pages, queries = self._admit(call, cache, scales, "run", **facts), Queries(q, q_scale)
        shape = rows, g.q_heads // ranks if scatter else g.q_heads, g.v_dim
        result = check_merged(call, shape, g.dtype, sinks, with_lse, out)
        arguments = queries, kv, pages, indices, variant, scatter, result
        return lambda launches: self._decoder.build(launches, *arguments)

    @property
    def prefers_prefill(self) -> bool:
        """Whether the planned step has so many queries for each key that `prefill` is the cheaper."""
        step = self._planned()
        _, keys = step.context(self._geometry.scoring)
        return bool(step.tokens and keys @ step.q_lens >= PREFILL_QUERIES * keys.sum())

    @takes_foreign
    def prefill(
        self,
        q: Array | Sequence[Array],
        kv: Sequence[Array] | None,
        cache: Cache,
        *,
        up_proj: Sequence[Array] | None = None,
        sinks: Any = None,
        return_lse: bool = False,
        out: Any = None,
        q_scale: float | None = None,
        indices: Any = None,
    ) -> Any:
        """As `run`, but gathers the context, in chunks, instead of the queries. It cannot be captured.

        MLA's `q` is absorbed, as in `run`, unless there is an `up_proj`, which is quicker for dense attention
        and excludes `indices`. It is `(w_uk, w_uv)`, each `[heads of q, latent_dim, width]`. `q` is then
        `w_uk`'s width plus `rope_dim` wide, and the output has `w_uv`'s width.
        """
        ctx = self._ctx
        ctx.ready()
        ctx.refuse_capture("prefill")
        sinks = None if sinks is None else device_floats(ctx, "sinks", sinks)
        indices = None if indices is None else device_integers(ctx, "indices", indices, 2)
        q_scale = None if q_scale is None else as_q_scale(q_scale)
        arguments = q, kv, up_proj, sinks, indices, out
        return self._call(self._step_calls, self._check_prefill, cache, arguments, bool(return_lse), q_scale)

    def _check_prefill(
        self, call: Call, cache: Any, q: Any, kv: Any, up_proj: Any, sinks: Array, indices: Array, out: Any,
        scales: Scales, with_lse: bool, q_scale: float | None,
    ) -> Builder:  # fmt: skip
        g, spec = self._geometry, self.spec
        if up_proj is not None and indices is not None:
            raise ValueError("indices exclude up_proj: give the absorbed q, as to run")
        weights, widths = check_up_proj(call, spec, up_proj, "heads", q), (g.qk_dim, g.v_dim)
        if weights:
            widths = weights[0].shape[2] + g.qk_dim - g.v_dim, weights[1].shape[2]
        q_scale = check_q_scale(g, q_scale, scales[0])
        q = check_queries(call, g, q, widths[0], self._decoder.head_counts)
        rows, heads, _ = q[0].shape
        check_up_proj(call, spec, up_proj, heads, q)
        kv, call.rows = () if kv is None else check_tokens(call, spec, kv, rows), ("q", rows)
        if indices is not None:
            check_indices(call, indices, rows, g.max_topk)
        pages = self._admit(call, cache, scales, "prefill", sinks=sinks is not None, q_scale=q_scale)
        result = check_merged(call, (rows, heads, widths[1]), g.dtype, sinks, with_lse, out)
        expands = bool(weights) if isinstance(spec, MLA) else indices is None

        def build(launches: LaunchList) -> None:
            prefiller, step = self._prefiller(heads, widths if expands else None), self._planned_exactly()
            if kv:
                self._ctx.ops.store(launches, Store(self._pager, pages, kv))
            prefiller.build(launches, step, Queries(q, q_scale), weights, indices, pages, result)

        return build

    def _prefiller(self, heads: int, widths: tuple[int, int] | None) -> Prefiller:
        if (key := (heads, widths)) not in self._prefillers:
            local, budget = gathered(self._geometry, *key), self._workspace_bytes
            self._prefillers[key] = Prefiller(self._ctx, local, bool(widths), self._gatherer, budget)
        return self._prefillers[key]

    @takes_foreign
    def store(self, kv: Sequence[Array], cache: Cache) -> None:
        """Stores those of the planned new tokens that this rank owns, without attending or communicating."""
        self._ctx.ready()
        self._call(self._calls, self._check_store, cache, (kv,))

    def _check_store(self, call: Call, cache: Any, kv: Any, scales: Scales) -> Builder:
        parts = check_tokens(call, self.spec, kv, "T")
        call.rows = "kv", len(parts[0])
        store = Store(self._pager, self._admit(call, cache, scales, None), parts)
        return lambda launches: self._ctx.ops.store(launches, store)

    def gather(self, cache: Cache) -> tuple[Array, Array]:
        """All planned requests, whole and in order, on every rank, in the form that `run` takes as `kv`.

        Behind a window, tokens whose page id is not one of the cache's come back as zeros. Quantised
        tokens come back in the data type.
        """
        self._ctx.ready()
        self._ctx.refuse_capture("gather")
        return self._call(self._step_calls, self._check_gather, cache, ())

    def _check_gather(self, call: Call, cache: Any, scales: Scales) -> Builder:
        lengths, pages = self._planned_exactly().seq_lens, self._admit(call, cache, scales, "gather")
        spans = Spans(self.layout, np.zeros_like(lengths), lengths)
        shapes = [(spans.tokens, *shape) for shape in self.spec._token_shapes().values()]
        call.returns = parts = [call.result("the gathered cache", None, x, self.spec.dtype) for x in shapes]

        def build(launches: LaunchList) -> None:
            launches.budget = self._workspace_bytes
            for row, chunk in workspace.chunks(spans, self._gatherer.scratch_bytes, launches.budget):
                outs = [part[row : row + chunk.tokens] for part in with_head_axis(parts)]
                self._gatherer.build(launches, pages, chunk, outs, scales)

        return build

    def describe(self) -> str:
        """The kernel that each kind of step gets and why, the strategy, and the scratch bytes, for people."""
        g, ctx, spec = self._geometry, self._ctx, self.spec
        ctx.ready()
        lines = [f"{type(spec).__name__} on {self.group.device}, W = {ctx.size}, over {self.group.transport}"]
        widths = (128 + spec.rope_dim, 128) if isinstance(spec, MLA) else (g.qk_dim, g.v_dim)
        heads, kinds = self._decoder.head_counts[0], {"run": g}
        for key in self._prefillers or [(heads, widths), (heads, None)][: 1 + bool(g.max_topk)]:
            name = f"prefill with heads of {key[1][0]}" if key[1] else "prefill on the stored tokens"
            kinds[name] = gathered(g, *key)
        for method, kind in kinds.items():
            lines += [f"{method}, {steps}: {kernel}" for steps, kernel in ctx.ops.kernels_for(kind).items()]
        lines += self._decoder.describe()
        lines.append(f"scratch for prefill and gather: at most {self._workspace_bytes} bytes")
        return "\n".join(lines)

    def _views(self, arrays: Sequence[Array]) -> tuple[Array, Array, Sequence[Array]]:
        return self.spec._views(arrays)
