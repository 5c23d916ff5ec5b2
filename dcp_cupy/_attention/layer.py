"""`Attention`: one plan a step, one run a layer."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from dcp_cupy._arena import Request, footprint
from dcp_cupy._arrays import INT32_MAX, Array, check_array, check_writable, integer
from dcp_cupy._attention.cache import Cache
from dcp_cupy._attention.plan import make_step
from dcp_cupy._attention.spec import GQA
from dcp_cupy._exchange.finish import Job, finish
from dcp_cupy._exchange.heads import scratch_for_gather, send_heads
from dcp_cupy._exchange.reserve import finish_bytes, load_kernels
from dcp_cupy._exchange.strategy import check_strategy, resolve
from dcp_cupy._groups.graph import recording
from dcp_cupy._groups.group import Group, check_group
from dcp_cupy._layout import Layout
from dcp_cupy._ops.interface import Store
from dcp_cupy._ops.results import state_result
from dcp_cupy._step import Geometry, Step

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

    Attributes:
        layout: which rank holds which position.
        block_tokens: requests may share a prefix in multiples of this many tokens.
        page_bytes: the size of one page, K and V together.
    """

    def __init__(
        self,
        spec: GQA,
        group: Group,
        *,
        max_tokens: int,
        max_requests: int,
        max_context: int,
        page_size: int = 16,
        interleave: int = 1,
        strategy: str = "auto",
    ) -> None:
        if not isinstance(spec, GQA):
            raise TypeError(f"spec must be a GQA, got {type(spec).__name__}")
        check_group(group)
        check_strategy(group, strategy)
        self.spec, self.group, self._strategy = spec, group, strategy
        self.layout = Layout(group.size, integer("interleave", interleave, most=MAX_CONTEXT // group.size))
        self.page_size = integer("page_size", page_size, most=MAX_CONTEXT)
        g = self._geometry = Geometry(
            layout=self.layout,
            rank=group.rank,
            page_size=self.page_size,
            q_heads=spec.q_heads,
            kv_heads=spec.kv_heads,
            qk_dim=spec.head_dim,
            v_dim=spec.v_dim,
            dtype=spec.dtype,
            scale=spec.scale,
            max_tokens=integer("max_tokens", max_tokens, most=INT32_MAX // spec.q_heads),
            max_requests=integer("max_requests", max_requests),
            max_context=integer("max_context", max_context, most=MAX_CONTEXT),
        )
        if g.max_requests * g.pages_for(g.max_context, 0) > INT32_MAX:
            raise ValueError("max_requests and max_context need a page table of over 2**31 entries")
        self.block_tokens = group.size * math.lcm(self.layout.interleave, self.page_size)
        self.page_bytes = self.page_size * g.kv_heads * (g.qk_dim + g.v_dim) * g.dtype.itemsize
        self._kind = spec, self.page_size, self.layout, group.device
        self._step: Step | None = None
        self._attender = group._ops.attender(g, group._watch)

        load_kernels(group, g.dtype)
        local = max(footprint(self._scratch(g.max_tokens, heads)) for heads in self._head_counts())
        job = Job(group.size, g.max_tokens, g.q_heads, g.v_dim, g.dtype, True, True)
        group.arena.reserve(local + finish_bytes(group, strategy, job))

    def new_cache(self, num_pages: int) -> Cache:
        """A zeroed cache for one layer."""
        g, num_pages = self._geometry, integer("num_pages", num_pages)
        shapes = [(num_pages, g.page_size, g.kv_heads, dim) for dim in (g.qk_dim, g.v_dim)]
        try:
            arrays = [self.group.xp.zeros(shape, g.dtype) for shape in shapes]
        except MemoryError as error:
            raise MemoryError(f"out of memory for a cache of {num_pages * self.page_bytes} bytes") from error
        return self.wrap_cache(*arrays)

    def wrap_cache(self, *arrays: Array) -> Cache:
        """A cache over the caller's K and V, with no copy.

        Each is `[pages, page_size, kv_heads, width]`, with any strides but on the last axis.
        """
        g, xp = self._geometry, self.group.xp
        if len(arrays) != 2:
            raise TypeError(f"wrap_cache takes two arrays, K and V, got {len(arrays)}")
        k, v = arrays
        check_array(xp, "k", k, ("pages", g.page_size, g.kv_heads, g.qk_dim), g.dtype)
        check_array(xp, "v", v, (len(k), g.page_size, g.kv_heads, g.v_dim), g.dtype)
        for name, array in zip("kv", arrays, strict=True):
            check_writable(name, array)
            if array.size and array.shape[-1] > 1 and array.strides[-1] != array.itemsize:
                raise ValueError(f"the last axis of {name} must be contiguous, got strides {array.strides}")
        return Cache(self._kind, arrays, self._attender.bind(k, v))

    def plan(self, seq_lens: Any, q_lens: Any, page_table: Any) -> None:
        """Sets the batch for the runs and replays that follow. Call it once a step, on every rank.

        Args:
            seq_lens: each request's global length, this step's tokens included.
            q_lens: how many of each request's last tokens are this step's.
            page_table: `[requests, width]`, this rank's page ids. Entries past a request's end are ignored.

        The arguments are host integers. They are copied, in stream order.
        """
        self.group._ready()
        if self.group._ops.capturing():
            raise ValueError("plan cannot be captured: call it before each replay")
        step = make_step(self._geometry, seq_lens, q_lens, page_table)
        self._attender.plan(step)
        self._step = step

    def run(
        self,
        q: Array,
        kv: Sequence[Array] | None,
        cache: Cache,
        *,
        scatter: bool = False,
        return_lse: bool = False,
        out: Any = None,
    ) -> Any:
        """Stores the new tokens that this rank owns, and attends causally over all ranks' shards.

        Args:
            q: `[T, H / W, D]`, this rank's heads, or `[T, H, D]`. Rows past the plan's tokens are padding.
            kv: `(k, v)`, each `[T, kv_heads, width]` and the same on every rank, or None to store nothing.
            scatter: keeps only this rank's heads when `q` has all.
            out: filled and returned; the pair `(o, lse)` with `return_lse`.

        Returns:
            `[T, heads of q, v_dim]`, and with `return_lse` the natural-log `[T, heads of q]` too.
        """
        g, group = self._geometry, self.group
        group._ready()
        inputs = self._check_inputs(q, kv, cache)
        rows, heads, _ = q.shape
        self._check_fit(rows, cache)
        gathers = heads != g.q_heads
        if scatter and g.q_heads % group.size:
            raise ValueError(f"scatter=True needs the {g.q_heads} heads to divide by the {group.size} ranks")
        scatter = gathers or bool(scatter)
        shape = rows, g.q_heads // group.size if scatter else g.q_heads, g.v_dim
        o, lse = state_result(group._ops, out, shape, g.dtype, return_lse, inputs)
        if (graph := recording.get()) is not None:
            graph._guards[self, rows, cache] = functools.partial(self._check_fit, rows, cache)

        if rows:
            route = resolve(group, self._strategy, group.size * q.nbytes) if gathers else "local"
            store = None if kv is None else Store(self._attender, cache._pages, *kv)
            with group.arena.scratch(*self._scratch(rows, heads)) as (own, by_rank, *scratch):
                send_heads(group, route, (q,), own, by_rank, store)
                partials = self._attender.attend(by_rank, cache._pages, scratch)
                finish(group, self._strategy, partials, scatter, o, lse)
        return (o, lse) if return_lse else o

    def _head_counts(self) -> tuple[int, ...]:
        """The numbers of heads that `q` may have."""
        heads, size = self._geometry.q_heads, self.group.size
        return (heads // size, heads) if size > 1 and heads % size == 0 else (heads,)

    def _scratch(self, rows: int, heads: int) -> tuple[Request, ...]:
        g = self._geometry
        own, by_rank = scratch_for_gather(g.q_heads // heads, (rows, heads, g.qk_dim), g.dtype)
        return (own if heads != g.q_heads else ((0,), g.dtype), by_rank, *self._attender.scratch(rows))

    def _check_inputs(self, q: Array, kv: Sequence[Array] | None, cache: Cache) -> dict[str, Array]:
        """The arrays that `out` must keep clear of, by name."""
        g, xp = self._geometry, self.group.xp
        if not isinstance(cache, Cache):
            raise TypeError(f"cache must come from new_cache or wrap_cache, got {type(cache).__name__}")
        if cache._kind is not self._kind and cache._kind != self._kind:
            raise ValueError(f"cache was made for {cache._kind}, not for {self._kind}")
        check_array(xp, "q", q, ("T", "heads", g.qk_dim), g.dtype)
        rows, heads, _ = q.shape
        if heads not in self._head_counts():
            raise ValueError(f"q must have {' or '.join(map(str, self._head_counts()))} heads, got {heads}")
        if rows > g.max_tokens:
            raise ValueError(f"q has {rows} rows, but max_tokens is {g.max_tokens}")
        inputs = {"q": q, "the cache's K": cache._arrays[0], "the cache's V": cache._arrays[1]}
        if kv is not None:
            if not isinstance(kv, tuple | list) or len(kv) != 2:
                raise TypeError(f"kv must be a pair (k, v) or None, got {type(kv).__name__}")
            inputs["k"], inputs["v"] = kv
            check_array(xp, "k", kv[0], (rows, g.kv_heads, g.qk_dim), g.dtype)
            check_array(xp, "v", kv[1], (rows, g.kv_heads, g.v_dim), g.dtype)
        return inputs

    def _check_fit(self, rows: int, cache: Cache) -> None:
        step = self._step
        if step is None:
            raise ValueError("plan must be called before run")
        if step.tokens > rows:
            raise ValueError(f"the plan has {step.tokens} tokens, but q has {rows} rows")
        if step.top_page >= cache._num_pages:
            raise ValueError(
                f"page_table names page {step.top_page}, but the cache has {cache._num_pages} pages"
            )
