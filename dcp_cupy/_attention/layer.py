"""`Attention`: one plan a step, one run a layer."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from dcp_cupy._arrays import BYTE, FLOAT32, Array, integer
from dcp_cupy._attention import workspace
from dcp_cupy._attention.cache import Cache
from dcp_cupy._attention.decode import Call, Decoder
from dcp_cupy._attention.gatherer import Gatherer
from dcp_cupy._attention.inputs import check_indices, check_queries, check_scales, check_tokens, check_up_proj
from dcp_cupy._attention.paged_layer import MAX_CONTEXT, PagedLayer, checked_geometry
from dcp_cupy._attention.prefill import Prefiller, expanded, own_heads
from dcp_cupy._attention.repeats import Repeats
from dcp_cupy._attention.spec import GQA, MLA, with_head_axis
from dcp_cupy._exchange.arguments import merged_result, refuse_capture
from dcp_cupy._exchange.strategy import check_strategy
from dcp_cupy._groups.graph import recording
from dcp_cupy._groups.group import Group
from dcp_cupy._ops.foreign import takes_foreign
from dcp_cupy._ops.interface import Attender, Store
from dcp_cupy._ops.results import allocated
from dcp_cupy._spans import Spans
from dcp_cupy._tape import record

_ALIKE = "k", "v", "latent", "rope", "indices"  # on every rank
PREFILL_QUERIES = 1024  # for each key, from which `prefill` is the faster; measured by bench.prefill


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
        max_topk: the most columns that `indices` may have in `run`.
        workspace_bytes: scratch to reserve and keep within, by working in chunks. By default `run` gets
            what `max_tokens` needs, and `prefill` and `gather` work within 512 MiB.

    Attributes:
        layout: which rank holds which position.
        block_tokens: requests may share a prefix in multiples of this many tokens.
        page_bytes: the size of one page of a cache.
    """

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
        g = checked_geometry(
            group, page_size=page_size, interleave=interleave, max_tokens=max_tokens,
            max_requests=max_requests, max_context=max_context,
            max_topk=integer("max_topk", max_topk, 0, MAX_CONTEXT), **spec._geometry(),
        )  # fmt: skip
        check_strategy(group, strategy)
        workspace_bytes = workspace.checked(workspace_bytes)
        super().__init__(group, g, spec, spec._slot_shapes(), BYTE if spec.kv_format else spec.dtype)
        self._agree_on(**vars(spec), strategy=strategy, max_topk=g.max_topk, workspace_bytes=workspace_bytes)
        self.spec = spec
        self._workspace_bytes = workspace_bytes or workspace.DEFAULT_BYTES
        self._decoder = Decoder(group, g, strategy, workspace_bytes)
        self._pager: Attender = self._decoder.attender
        self._gatherer = Gatherer(group, self._pager, spec)
        self._repeats = Repeats(group._ops)
        self._prefillers: dict[tuple[int, int, int], Prefiller] = {}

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

        Returns:
            `[T, heads of q, width]`, and with `return_lse` the natural-log `[T, heads of q]` too.
        """
        g, group = self._geometry, self.group
        group._ready()
        given, addresses = (q, kv, sinks, indices), list[int]()
        call = self._identify((*given, out), addresses, cache, bool(scatter), bool(return_lse))
        if call and (known := self._repeats.find(cache, call)):
            if out is None:
                out = allocated(group._ops, "the result", known.shape, g.dtype)
                out = (out, allocated(group._ops, "the LSE", known.shape[:2], FLOAT32)) if return_lse else out
                group._ops.layout_of(out, addresses)
            if known.is_safe_at(addresses):
                self._check_fit(known.shape[0], cache)
                group._begin("Attention.run")
                known.tape.play(addresses)
                return tuple(out) if return_lse else out

        inputs = check_queries(group, self.spec, q, g.qk_dim, self._decoder.head_counts)
        parts = list(inputs.values())
        rows, heads, _ = parts[0].shape
        pages, store = self._checked(kv, cache, rows, inputs)
        if indices is not None:
            inputs["indices"] = check_indices(group, indices, rows, g.max_topk)
        if scatter and g.q_heads % group.size:
            raise ValueError(f"scatter=True needs the {g.q_heads} heads to divide by the {group.size} ranks")
        scatter = heads != g.q_heads or bool(scatter)
        shape = rows, g.q_heads // group.size if scatter else g.q_heads, g.v_dim
        result = merged_result(group, shape, g.dtype, sinks, return_lse, out, inputs)
        out = (result.out, result.lse) if return_lse else result.out
        self._begin("run", cache, inputs, _ALIKE, scatter=scatter)
        if rows:
            tape = record(self._decoder, Call(parts, inputs.get("indices"), store, pages, scatter, result))
            unconverted = result.sinks is sinks and inputs.get("indices") is indices
            if call and unconverted and self._decoder.can_be_taped(rows, scatter):
                self._repeats.add(cache, call, given, out, tape)
        return out

    def _identify(self, arrays: Any, addresses: list[int], cache: Any, *flags: bool) -> Hashable:
        """All that decides what a `run` launches, but for the addresses. None if it cannot be repeated."""
        if type(cache) is not Cache or self.group._check or recording.get() is not None:
            return None
        arena = self.group.arena
        try:
            layouts = self.group._ops.layout_of(arrays, addresses)
        except LookupError:
            return None
        return layouts, flags, arena._top, arena._capacity, self._pager.variant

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
    ) -> Any:
        """As `run`, but gathers the context, in chunks, instead of the queries. It cannot be captured.

        For MLA, `q` is not absorbed, and `up_proj` is `(w_uk, w_uv)`, each `[heads of q, latent_dim, width]`.
        `q` is then `w_uk`'s width plus `rope_dim` wide, and the output has `w_uv`'s width.
        """
        g, group, spec = self._geometry, self.group, self.spec
        group._ready()
        refuse_capture(group, "prefill")
        weights = check_up_proj(group, spec, up_proj, "heads")
        qk_dim, v_dim = g.qk_dim, g.v_dim
        if isinstance(spec, MLA):
            qk_dim, v_dim = weights["w_uk"].shape[2] + spec.rope_dim, weights["w_uv"].shape[2]
        queries = check_queries(group, spec, q, qk_dim, self._decoder.head_counts)
        parts = list(queries.values())
        rows, heads, _ = parts[0].shape
        inputs = queries | check_up_proj(group, spec, up_proj, heads)
        pages, store = self._checked(kv, cache, rows, inputs)
        result = merged_result(group, (rows, heads, v_dim), g.dtype, sinks, return_lse, out, inputs)
        self._begin("prefill", cache, inputs, _ALIKE)

        if (heads, qk_dim, v_dim) not in self._prefillers:
            local = expanded(own_heads(g, heads), qk_dim, v_dim) if weights else own_heads(g, heads)
            prefiller = Prefiller(
                group, self.layout, local, self._gatherer, self._workspace_bytes, bool(weights)
            )
            self._prefillers[heads, qk_dim, v_dim] = prefiller
        self._prefillers[heads, qk_dim, v_dim](
            self._planned_exactly(), parts, list(weights.values()), store, pages, cache._scales, result
        )
        return (result.out, result.lse) if return_lse else result.out

    @takes_foreign
    def store(self, kv: Sequence[Array], cache: Cache) -> None:
        """Stores those of the planned new tokens that this rank owns, without attending or communicating."""
        self.group._ready()
        rows = len(next(iter(check_tokens(self.group, self.spec, kv, "T").values())))
        if store := self._checked(kv, cache, rows, {}, "kv")[1]:
            self.group._ops.store(store)

    def gather(self, cache: Cache) -> tuple[Array, Array]:
        """All planned requests, whole and in order, on every rank, in the form that `run` takes as `kv`.

        Behind a window, tokens whose page id is not one of the cache's come back as zeros. Quantised
        tokens come back in the data type.
        """
        group = self.group
        group._ready()
        refuse_capture(group, "gather")
        step, pages = self._planned_exactly(), self._pages(cache)
        self._check_fit(step.tokens, cache)
        context = Spans(self.layout, np.zeros_like(step.seq_lens), step.seq_lens)
        first, second = (
            allocated(group._ops, "the gathered cache", (context.tokens, *shape), self.spec.dtype)
            for shape in self.spec._token_shapes().values()
        )
        self._begin("gather", cache, {}, ())
        nbytes = self._gatherer.scratch_bytes
        for row, chunk in workspace.chunks(context, nbytes, self._workspace_bytes):
            group.arena._make_room(nbytes(chunk), self._workspace_bytes)
            outs = [part[row : row + chunk.tokens] for part in with_head_axis((first, second))]
            self._gatherer(pages, chunk, outs, cache._scales)
        return first, second

    def _views(self, arrays: Sequence[Array]) -> tuple[Array, Array, Sequence[Array]]:
        return self.spec._views(arrays)

    def _checked(
        self, kv: Any, cache: Cache, rows: int, inputs: dict[str, Array], name: str = "q"
    ) -> tuple[Any, Store | None]:
        """Checks a call's tokens and cache against the plan, and adds their arrays to `inputs`."""
        tokens = {} if kv is None else check_tokens(self.group, self.spec, kv, rows)
        pages = self._admit(rows, cache, inputs, name)
        inputs.update(tokens)
        return pages, Store(self._pager, pages, with_head_axis(list(tokens.values()))) if tokens else None
