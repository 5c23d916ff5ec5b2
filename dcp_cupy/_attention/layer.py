"""`Attention`: one plan a step, one run a layer."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from dcp_cupy._arrays import Array, integer
from dcp_cupy._attention import workspace
from dcp_cupy._attention.decode import Decoder, Reader
from dcp_cupy._attention.inputs import (
    as_q_scale,
    check_bias,
    check_indices,
    check_q_scale,
    check_queries,
    check_scales,
    check_tokens,
    check_up_proj,
)
from dcp_cupy._attention.paged_layer import MAX_CONTEXT, Cache, checked_geometry
from dcp_cupy._attention.prefill import Prefiller, build_prefill, gathered
from dcp_cupy._attention.source import NO_SOURCES, Keys, Source, Sources, check_alike
from dcp_cupy._attention.spec import GQA, MLA
from dcp_cupy._attention.token_mover import TokenMover
from dcp_cupy._exchange.arguments import device_floats, device_integers
from dcp_cupy._exchange.merge import check_merged
from dcp_cupy._exchange.strategy import check_strategy
from dcp_cupy._formats import Scales
from dcp_cupy._groups.group import Group, context_of
from dcp_cupy._interop.foreign import takes_foreign
from dcp_cupy._launches import Builder, Call, LaunchList
from dcp_cupy._ops import Attender
from dcp_cupy._ops.operands import Queries, Store

PREFILL_QUERIES = 1024  # for each key, from which `prefill` is clearly the faster; see bench.prefill


class Attention(TokenMover):
    """Attention over a KV cache that is sharded by token. One serves all layers of a kind.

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

    _alike = ("indices",), ("k", "v", "latent", "rope")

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
        super().__init__(group, g, kind, spec, workspace_bytes)
        self._agree_on(**vars(spec), strategy=strategy, max_topk=g.max_topk, workspace_bytes=workspace_bytes)
        self.spec = spec
        self._decoder = Decoder(ctx, g, strategy, workspace_bytes)
        self._pager: Attender = self._decoder.attender
        self._prefillers: dict[tuple[int, tuple[int, int] | None], Prefiller] = {}

    @takes_foreign
    def new_cache(self, num_pages: int, *, k_scale: Any = None, v_scale: Any = None) -> Cache:
        """A zeroed cache for one layer. The scales are as for `wrap_cache`."""
        scales = check_scales(self.spec, k_scale, v_scale)
        return self._wrap(self._zeros(num_pages), scales)

    @takes_foreign
    def wrap_cache(self, *arrays: Array, k_scale: Any = None, v_scale: Any = None) -> Cache:
        """A cache over the caller's arrays, with no copy. They may have any strides but on the last axis.

        For GQA they are K and V, each `[pages, page_size, kv_heads, width]`. For MLA there is one,
        `[pages, page_size, row]`. Quantised ones are uint8. "fp8_ds_v4" has a second, with its scales, or
        one in which a page has all its rows and then all its scales.

        With `kv_format="fp8"`, a key is stored as `key / k_scale` and a value as `value / v_scale`. The
        scales are 1 by default, and must be the same on every rank. Each may be one number for each KV head.
        MLA has one, under either name.
        """
        if self.spec._format.scale_bytes and len(arrays) == 1:
            arrays = tuple(self._unpacked(arrays[0]))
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
        rel_bias: Array = None,
        extra: Sequence[Source] = (),
    ) -> Any:
        """Stores the new tokens that this rank owns, and attends over all ranks' shards.

        Args:
            q: `[T, H / W, D]`, this rank's heads, or `[T, H, D]`; or two parts of either, which are joined.
                MLA's is the absorbed query. Rows past the plan's tokens are padding.
            kv: `(k, v)`, each `[T, kv_heads, width]`, or MLA's `(latent, rope)`, each `[T, width]`. It is
                the same on every rank, and its rows are packed by any `store_lens`. None stores nothing.
            sinks: a natural-log logit for each head of the output. It joins the softmax once, with value 0.
            indices: `[T, k]` of distinct global positions, the same on every rank. Each query sees only
                these keys. -1, and positions that the mask hides, are skipped.
            scatter: keeps only this rank's heads when `q` has all.
            out: filled and returned; the pair `(o, lse)` with `return_lse`.
            q_scale: with `q_format="fp8"`, the queries are rounded to e4m3 of `q / q_scale`; 1 by default.
                A uint8 `q` is taken to be rounded already.
            rel_bias: `[heads, n]` or `[T, heads, n]`, with the heads of `q` or all. A key that lies d
                positions behind its query gets `rel_bias[..., d]` added to its score, if 0 <= d < n.
            extra: further caches, whose keys join the same softmax.

        Returns:
            `[T, heads of q, width]`, and with `return_lse` the natural-log `[T, heads of q]` too.
        """
        self._ctx.ready()
        if sinks is not None or indices is not None or q_scale is not None:
            sinks, indices, q_scale = self._converted(sinks, indices, q_scale)
        more = NO_SOURCES if extra == () else Sources.of(self._ctx, extra)
        arguments = q, kv, sinks, indices, rel_bias, more.arrays, out
        options = self._pager.variant, more.options, bool(scatter), bool(return_lse), q_scale
        return self._call(self._check_run, cache, arguments, options, more.caches)

    def _converted(self, sinks: Any, indices: Any, q_scale: Any) -> tuple[Array, Array, float | None]:
        return (
            None if sinks is None else device_floats(self._ctx, "sinks", sinks),
            None if indices is None else device_integers(self._ctx, "indices", indices, 2),
            None if q_scale is None else as_q_scale(q_scale),
        )

    def _check_run(
        self, call: Call, cache: Any, q: Any, kv: Any, sinks: Array, indices: Array, bias: Array, extra: Any,
        out: Any, scales: Scales, variant: int, sources: Any, scatter: bool, with_lse: bool,
        q_scale: float | None, pager: "Attender | None" = None,
    ) -> Builder:  # fmt: skip
        g, ranks = self._geometry, self._ctx.size
        q = check_queries(call, g, q, g.qk_dim, self._decoder.head_counts)
        rows, heads, _ = q[0].shape
        if scatter and g.q_heads % ranks:
            raise ValueError(f"scatter=True needs the {g.q_heads} heads to divide by the {ranks} ranks")
        main = self._check_keys(call, "", cache, kv, indices, scales, q_scale)
        main = main._replace(bias=check_bias(call, g, bias, rows, heads))
        readers = [Reader(pager or self._pager, main, variant)]
        for source, keys in zip(sources, self._check_extra(call, extra, sources, q_scale), strict=True):
            readers.append(Reader(source.attn._pager, keys, source.variant))
        scatter, queries = scatter or heads != g.q_heads, Queries(q, check_q_scale(g, q_scale, scales[0]))
        self._collective(
            call, "run", scales=scales, scatter=scatter, sinks=sinks is not None, q_scale=queries.scale
        )
        shape = rows, g.q_heads // ranks if scatter else g.q_heads, g.v_dim
        result = check_merged(call, shape, g.dtype, sinks, with_lse, out)
        return lambda launches: self._decoder.build(launches, queries, readers, scatter, result)

    def _check_keys(
        self,
        call: Call,
        owner: str,
        cache: Any,
        kv: Any,
        indices: Array,
        scales: Scales,
        q_scale: float | None,
    ) -> Keys:
        """One cache of a call whose queries have been checked. `owner` goes before its arguments' names."""
        check_q_scale(self._geometry, q_scale, scales[0])
        kv = () if kv is None else check_tokens(call, self.spec, kv, owner)
        check_indices(call, f"{owner}indices", indices, self._geometry.max_topk)
        stored = (f"{owner}kv", len(kv[0])) if kv else None
        return Keys(self._admit(call, cache, scales, stored, f"{owner or 'the '}cache"), kv, indices)

    def _check_extra(self, call: Call, extra: Any, sources: Any, q_scale: float | None) -> list[Keys]:
        found = []
        for i, (arrays, source) in enumerate(zip(extra or (), sources, strict=True)):
            check_alike(f"extra[{i}]", self.spec, source.attn.spec)
            found.append(source.attn._check_keys(call, f"extra[{i}].", *arrays, source.scales, q_scale))
        return found

    @property
    def prefers_prefill(self) -> bool:
        """Whether the planned step has so many queries for each key that `prefill` is the cheaper."""
        step = self._planned()
        _, keys = step.context(self._geometry.scoring)
        return bool(keys.any() and keys @ step.q_lens >= PREFILL_QUERIES * keys.sum())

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
        rel_bias: Array = None,
        extra: Sequence[Source] = (),
    ) -> Any:
        """As `run`, but gathers the context, in chunks, instead of the queries. It cannot be captured.

        MLA's `q` is absorbed, as in `run`, unless there is an `up_proj`, which is quicker for dense attention
        and excludes `indices` and `extra`. It is `(w_uk, w_uv)`, each `[heads of q, latent_dim, width]`. `q`
        is then `w_uk`'s width plus `rope_dim` wide, and the output has `w_uv`'s width.
        """
        self._ctx.ready()
        self._ctx.refuse_capture("prefill")
        sinks, indices, q_scale = self._converted(sinks, indices, q_scale)
        more = NO_SOURCES if extra == () else Sources.of(self._ctx, extra)
        arguments = q, kv, up_proj, sinks, indices, rel_bias, more.arrays, out
        options = more.options, bool(return_lse), q_scale
        return self._call(self._check_prefill, cache, arguments, options, more.caches)

    def _check_prefill(
        self, call: Call, cache: Any, q: Any, kv: Any, up_proj: Any, sinks: Array, indices: Array,
        bias: Array, extra: Any, out: Any, scales: Scales, sources: Any, with_lse: bool,
        q_scale: float | None,
    ) -> Builder:  # fmt: skip
        g, spec = self._geometry, self.spec
        if up_proj is not None and (indices is not None or sources):
            what = "extra excludes" if sources else "indices exclude"
            raise ValueError(f"{what} up_proj: give the absorbed q, as to run")
        weights, widths = check_up_proj(call, spec, up_proj, "heads", q), (g.qk_dim, g.v_dim)
        if weights:
            widths = weights[0].shape[2] + g.qk_dim - g.v_dim, weights[1].shape[2]
        q = check_queries(call, g, q, widths[0], self._decoder.head_counts)
        rows, heads, _ = q[0].shape
        check_up_proj(call, spec, up_proj, heads, q)
        main = self._check_keys(call, "", cache, kv, indices, scales, q_scale)
        caches = [main._replace(bias=check_bias(call, g, bias, rows, heads))]
        caches += self._check_extra(call, extra, sources, q_scale)
        queries = Queries(q, check_q_scale(g, q_scale, scales[0]))
        self._collective(call, "prefill", scales=scales, sinks=sinks is not None, q_scale=queries.scale)
        result = check_merged(call, (rows, heads, widths[1]), g.dtype, sinks, with_lse, out)
        layers, stores = [self, *(source.attn for source in sources)], LaunchList()
        for attn, keys in zip(layers, caches, strict=True):  # these launches follow any plan
            self._ctx.ops.store(stores, Store(attn._pager, keys.pages, keys.kv))

        def build(launches: LaunchList) -> None:
            parts = []
            for attn, keys in zip(layers, caches, strict=True):
                expands = bool(weights) if isinstance(spec, MLA) else keys.indices is None
                prefiller = attn._prefiller(heads, widths if expands else None)
                parts.append((prefiller, attn._step_for(call), keys))
            launches.add(*stores.entries)
            build_prefill(launches, queries, weights, parts, result)

        return build

    def _prefiller(self, heads: int, widths: tuple[int, int] | None) -> Prefiller:
        if (key := (heads, widths)) not in self._prefillers:
            local, budget = gathered(self._geometry, *key), self._workspace_bytes
            self._prefillers[key] = Prefiller(self._ctx, local, bool(widths), self._gatherer, budget)
        return self._prefillers[key]

    @takes_foreign
    def store(self, kv: Sequence[Array], cache: Cache, *, raw: bool = False) -> None:
        """Stores those of the planned new tokens that this rank owns, without attending or communicating.

        With `raw`, they are stored bytes, as `gather` gives them.
        """
        self._ctx.ready()
        self._call(self._check_raw_store if raw else self._check_store, cache, (kv,))

    def _check_store(self, call: Call, cache: Any, kv: Any, scales: Scales) -> Builder:
        parts = check_tokens(call, self.spec, kv)
        store = Store(self._pager, self._admit(call, cache, scales, ("kv", len(parts[0]))), parts)
        return lambda launches: self._ctx.ops.store(launches, store)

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
