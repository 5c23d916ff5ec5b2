"""`Attention`: one plan a step, one run a layer."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from dcp_cupy._arena import footprint
from dcp_cupy._arrays import FLOAT32, INT32_MAX, Array, DType, Shape, integer
from dcp_cupy._attention import workspace
from dcp_cupy._attention.cache import Cache
from dcp_cupy._attention.decode import Decoder
from dcp_cupy._attention.inputs import check_cache_arrays, check_queries, check_tokens, check_up_proj
from dcp_cupy._attention.plan import make_step
from dcp_cupy._attention.prefill import Prefiller, expanded, own_heads
from dcp_cupy._attention.repeats import Known, Repeats
from dcp_cupy._attention.spec import GQA, MLA, with_head_axis
from dcp_cupy._exchange.arguments import refuse_capture, sink_logits
from dcp_cupy._exchange.kv import gather_spans, scratch_for_spans
from dcp_cupy._exchange.strategy import check_strategy
from dcp_cupy._groups.graph import recording
from dcp_cupy._groups.group import Group, check_group
from dcp_cupy._layout import Layout
from dcp_cupy._ops.interface import Result, Store
from dcp_cupy._ops.results import state_result
from dcp_cupy._spans import Spans
from dcp_cupy._step import Geometry, Step
from dcp_cupy._tape import record

PREFILL_QUERIES = 1024  # for each key, from which `prefill` is the faster; measured by bench.prefill
MAX_CONTEXT = 2**30  # leaves kernels room for 32-bit sums of positions


class Attention:
    """Causal attention over a KV cache that is sharded by token. One serves all layers of a kind.

    Construction is collective. It compiles the kernels and sizes the group's arena from the maxima.

    Args:
        max_tokens: the most query rows in a step, padding included.
        max_requests: the most requests in a step.
        max_context: the longest request, in tokens over all ranks.
        page_size: tokens in a page of one rank.
        interleave: consecutive tokens that go to one rank.
        strategy: how the ranks' results are merged, as in `combine`.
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
        workspace_bytes: int | None = None,
    ) -> None:
        if not isinstance(spec, GQA | MLA):
            raise TypeError(f"spec must be a GQA or an MLA, got {type(spec).__name__}")
        check_group(group)
        check_strategy(group, strategy)
        self.spec, self.group = spec, group
        self.layout = Layout(group.size, integer("interleave", interleave, most=MAX_CONTEXT // group.size))
        self.page_size = integer("page_size", page_size, most=MAX_CONTEXT)
        g = self._geometry = Geometry(
            layout=self.layout,
            rank=group.rank,
            page_size=self.page_size,
            q_heads=spec.q_heads,
            dtype=spec.dtype,
            **spec._geometry(),
            max_tokens=integer("max_tokens", max_tokens, most=INT32_MAX // spec.q_heads),
            max_requests=integer("max_requests", max_requests),
            max_context=integer("max_context", max_context, most=MAX_CONTEXT),
        )
        if g.max_requests * g.pages_for(g.max_context, 0) > INT32_MAX:
            raise ValueError("max_requests and max_context need a page table of over 2**31 entries")
        self.block_tokens = group.size * math.lcm(self.layout.interleave, self.page_size)
        self.page_bytes = (
            self.page_size * sum(map(math.prod, spec._slot_shapes().values())) * g.dtype.itemsize
        )
        self._kind = spec, self.page_size, self.layout, group.device
        # A token's two parts, each with an axis of KV heads.
        self._token: list[tuple[Shape, DType]] = [
            ((1, *shape)[-2:], g.dtype) for shape in spec._token_shapes().values()
        ]
        if workspace_bytes is not None:
            workspace_bytes = integer("workspace_bytes", workspace_bytes, most=2**62)
        self._workspace_bytes = workspace_bytes or workspace.DEFAULT_BYTES
        self._step: Step | None = None
        self._decoder = Decoder(group, g, strategy, workspace_bytes)
        self._attender = self._decoder.attender
        self._repeats = Repeats()
        self._prefillers: dict[tuple[int, int, int], Prefiller] = {}

    def new_cache(self, num_pages: int) -> Cache:
        """A zeroed cache for one layer."""
        outer = integer("num_pages", num_pages), self.page_size
        try:
            arrays = [
                self.group.xp.zeros(outer + shape, self.spec.dtype)
                for shape in self.spec._slot_shapes().values()
            ]
        except MemoryError as error:
            raise MemoryError(f"out of memory for a cache of {outer[0] * self.page_bytes} bytes") from error
        return self.wrap_cache(*arrays)

    def wrap_cache(self, *arrays: Array) -> Cache:
        """A cache over the caller's arrays, with no copy. They may have any strides but on the last axis.

        For GQA they are K and V, each `[pages, page_size, kv_heads, width]`. For MLA there is one,
        `[pages, page_size, latent_dim + rope_dim]`.
        """
        check_cache_arrays(self.group, self.spec, self.page_size, arrays)
        return Cache(self._kind, arrays, self._attender.bind(*self.spec._views(arrays)))

    def plan(self, seq_lens: Any, q_lens: Any, page_table: Any) -> None:
        """Sets the batch for the runs and replays that follow. Call it once a step, on every rank.

        Args:
            seq_lens: each request's global length, this step's tokens included.
            q_lens: how many of each request's last tokens are this step's.
            page_table: `[requests, width]`, this rank's page ids. Entries past a request's end are ignored.

        The arguments are host integers. They are copied, in stream order.
        """
        self.group._ready()
        refuse_capture(self.group, "plan")
        step, table = make_step(self._geometry, seq_lens, q_lens, page_table)
        self._attender.plan(step, table)
        self._step = step

    def run(
        self,
        q: Array | Sequence[Array],
        kv: Sequence[Array] | None,
        cache: Cache,
        *,
        sinks: Any = None,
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
            scatter: keeps only this rank's heads when `q` has all.
            out: filled and returned; the pair `(o, lse)` with `return_lse`.

        Returns:
            `[T, heads of q, width]`, and with `return_lse` the natural-log `[T, heads of q]` too.
        """
        g, group = self._geometry, self.group
        group._ready()
        call = self._identify(q, kv, cache, sinks, bool(scatter), bool(return_lse))
        if call and (known := self._repeats.find(cache, call)):
            if out is None:
                out = group.xp.empty(known.shape, g.dtype)
                out = (out, group.xp.empty(known.shape[:2], FLOAT32)) if return_lse else out
            if self._repeat(known, cache, out):
                return tuple(out) if return_lse else out

        inputs = check_queries(group, self.spec, q, g.qk_dim, self._decoder.head_counts)
        parts = list(inputs.values())
        rows, heads, _ = parts[0].shape
        store = self._checked(kv, cache, rows, inputs)
        if scatter and g.q_heads % group.size:
            raise ValueError(f"scatter=True needs the {g.q_heads} heads to divide by the {group.size} ranks")
        scatter = heads != g.q_heads or bool(scatter)
        shape = rows, g.q_heads // group.size if scatter else g.q_heads, g.v_dim
        result = self._result(shape, sinks, return_lse, out, inputs)
        out = (result.out, result.lse) if return_lse else result.out
        if rows:
            tape = record(self._decoder, parts, store, cache._pages, scatter, result)
            if call and result.sinks is sinks and self._decoder.can_be_taped(rows, scatter):
                self._repeats.add(cache, call, shape, group._ops.place(out), tape)
        return out

    def _identify(self, q: Any, kv: Any, cache: Any, sinks: Any, *flags: bool) -> Hashable:
        """All that decides what a `run` launches, but for its output. None if it cannot be repeated."""
        if type(cache) is not Cache or recording.get() is not None:
            return None
        arena = self.group.arena
        try:
            places = self.group._ops.place((q, kv, sinks))
        except LookupError:
            return None
        return places, flags, arena._top, arena._capacity, self._attender.variant

    def _repeat(self, known: Known, cache: Cache, out: Any) -> bool:
        try:
            tape = known.tapes[self.group._ops.place(out)]
        except LookupError:
            return False
        self._check_fit(known.shape[0], cache)
        for fn, arguments in tape:
            fn(*arguments)
        return True

    @property
    def prefers_prefill(self) -> bool:
        """Whether the planned step has so many queries for each key that `prefill` is the cheaper."""
        step = self._planned()
        _, keys = step.context(self._geometry.scoring)
        return bool(step.tokens and keys @ step.q_lens >= PREFILL_QUERIES * keys.sum())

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
        store = self._checked(kv, cache, rows, inputs)
        result = self._result((rows, heads, v_dim), sinks, return_lse, out, inputs)

        if (heads, qk_dim, v_dim) not in self._prefillers:
            local = expanded(own_heads(g, heads), qk_dim, v_dim) if weights else own_heads(g, heads)
            prefiller = Prefiller(
                group, self.layout, local, self._token, self._workspace_bytes, bool(weights)
            )
            self._prefillers[heads, qk_dim, v_dim] = prefiller
        read = functools.partial(self._attender.read, cache._pages)
        self._prefillers[heads, qk_dim, v_dim](
            self._planned(), parts, list(weights.values()), store, read, result
        )
        return (result.out, result.lse) if return_lse else result.out

    def store(self, kv: Sequence[Array], cache: Cache) -> None:
        """Stores those of the planned new tokens that this rank owns, without attending or communicating."""
        self.group._ready()
        rows = len(next(iter(check_tokens(self.group, self.spec, kv, "T").values())))
        if store := self._checked(kv, cache, rows, {}, "kv"):
            self.group._ops.store(store)

    def gather(self, cache: Cache) -> tuple[Array, Array]:
        """All planned requests, whole and in order, on every rank, in the form that `run` takes as `kv`.

        Behind a window, tokens whose page id is not one of the cache's come back as zeros.
        """
        group, step = self.group, self._planned()
        group._ready()
        refuse_capture(group, "gather")
        self._check_cache(cache)
        self._check_fit(step.tokens, cache)
        context = Spans(self.layout, np.zeros_like(step.seq_lens), step.seq_lens)
        first, second = (
            group.xp.empty((context.tokens, *shape), self.spec.dtype)
            for shape in self.spec._token_shapes().values()
        )

        def nbytes(spans: Spans) -> int:
            return footprint(scratch_for_spans(spans, self._token))

        for row, chunk in workspace.chunks(context, nbytes, self._workspace_bytes):
            group.arena._make_room(nbytes(chunk), self._workspace_bytes)
            outs = [part[row : row + chunk.tokens] for part in with_head_axis((first, second))]
            gather_spans(group, chunk, functools.partial(self._attender.read, cache._pages, chunk), outs)
        return first, second

    def _planned(self) -> Step:
        if self._step is None:
            raise ValueError("plan must be called before run, prefill, store or gather")
        return self._step

    def _check_cache(self, cache: Cache) -> None:
        if not isinstance(cache, Cache):
            raise TypeError(f"cache must come from new_cache or wrap_cache, got {type(cache).__name__}")
        if cache._kind is not self._kind and cache._kind != self._kind:
            raise ValueError(f"cache was made for {cache._kind}, not for {self._kind}")

    def _check_fit(self, rows: int, cache: Cache, name: str = "q") -> None:
        step = self._planned()
        if step.tokens > rows:
            raise ValueError(f"the plan has {step.tokens} tokens, but {name} has {rows} rows")
        if step.top_page >= cache._num_pages:
            raise ValueError(
                f"page_table names page {step.top_page}, but the cache has {cache._num_pages} pages"
            )

    def _checked(
        self, kv: Any, cache: Cache, rows: int, inputs: dict[str, Array], name: str = "q"
    ) -> Store | None:
        """Checks a call's tokens and cache against the plan, and adds their arrays to `inputs`."""
        self._check_cache(cache)
        if rows > self._geometry.max_tokens:
            raise ValueError(f"{name} has {rows} rows, but max_tokens is {self._geometry.max_tokens}")
        tokens = {} if kv is None else check_tokens(self.group, self.spec, kv, rows)
        self._check_fit(rows, cache, name)
        if (graph := recording.get()) is not None:
            graph._guards[self, rows, cache] = functools.partial(self._check_fit, rows, cache, name)
        inputs.update(tokens)
        inputs.update(zip(("the cache", "the cache's V"), cache._arrays, strict=False))
        return Store(self._attender, cache._pages, with_head_axis(list(tokens.values()))) if tokens else None

    def _result(
        self, shape: Shape, sinks: Any, return_lse: bool, out: Any, inputs: dict[str, Array]
    ) -> Result:
        if sinks is not None:
            inputs["sinks"] = sinks = sink_logits(self.group, sinks, shape[1])
        o, lse = state_result(self.group._ops, out, shape, self.spec.dtype, return_lse, inputs)
        return Result(o, lse, sinks)
