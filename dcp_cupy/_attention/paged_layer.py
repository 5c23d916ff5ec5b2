"""What `Attention` and `Indexer` share: a plan for each step, and caches that are sharded by token."""

import functools
import itertools
import math
import sys
import zlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dcp_cupy._arrays import (
    BYTE,
    INT32_MAX,
    Array,
    check_array,
    check_no_self_overlap,
    check_writable,
    integer,
)
from dcp_cupy._attention import workspace
from dcp_cupy._attention.plan import (
    facts_of,
    make_step,
)
from dcp_cupy._attention.spec import Tokens, stored_type
from dcp_cupy._errors import memory_for
from dcp_cupy._formats import UNSCALED, Scale, Scales
from dcp_cupy._groups.context import Context
from dcp_cupy._groups.graph import in_graph, recording
from dcp_cupy._groups.group import Group, context_of
from dcp_cupy._interop.foreign import takes_foreign
from dcp_cupy._launches import Call, Check, Slots
from dcp_cupy._layout import Layout
from dcp_cupy._masks import Masks
from dcp_cupy._ops import Attender, Scorer
from dcp_cupy._ops.operands import Pages
from dcp_cupy._step import Geometry, Step

MAX_CONTEXT = 2**30  # leaves kernels room for 32-bit sums of positions


@dataclass(frozen=True, eq=False, repr=False)
class Cache:
    """Get one from the `new_cache` or `wrap_cache` of an `Attention` or an `Indexer`.

    Attributes:
        arrays: as `wrap_cache` takes them.
        num_pages: how many pages it has.
        k_scale, v_scale: with `kv_format="fp8"`, what stored keys and values are multiplied by, which may
            be a tuple with a number for each KV head; else 1.
    """

    arrays: tuple[Array, ...]
    num_pages: int
    k_scale: Scale
    v_scale: Scale
    _kind: tuple[Any, ...]  # a cache serves every layer of the same kind
    _slots: Slots
    _options: tuple[Scales]  # its part of a call's


def checked_geometry(ctx: Context, *, page_size: int, interleave: int, **fields: Any) -> Geometry:
    most = dict(max_tokens=INT32_MAX // fields["q_heads"], max_requests=INT32_MAX, max_context=MAX_CONTEXT)
    fields |= {name: integer(name, fields[name], most=limit) for name, limit in most.items()}
    layout = Layout(ctx.size, integer("interleave", interleave, most=MAX_CONTEXT // ctx.size))
    g = Geometry(layout, ctx.rank, integer("page_size", page_size, most=MAX_CONTEXT), **fields)
    if g.max_requests * (4 + g.pages_for(g.max_context, 0)) > INT32_MAX:
        raise ValueError("max_requests and max_context need a page table of over 2**31 entries")
    return g


class PagedLayer:
    """`tokens` says what a cache holds. A cache serves every layer whose `kind` is equal."""

    _pager: "Attender | Scorer"
    # The inputs that are the same on every rank: those with a row for each query, and for each new token.
    _alike: tuple[tuple[str, ...], tuple[str, ...]]

    def __init__(
        self, group: Group, g: Geometry, kind: Any, tokens: Tokens, workspace_bytes: int | None
    ) -> None:
        shapes, stored = tokens._slot_shapes(), stored_type(tokens)
        self.group, self.layout, self.page_size = group, g.layout, g.page_size
        self.block_tokens = group.size * math.lcm(g.layout.interleave, g.page_size)
        self.page_bytes = g.page_size * sum(map(math.prod, shapes.values())) * stored.itemsize
        self._ctx = ctx = context_of(group)
        self._geometry, self._tokens, self._shapes, self._stored = g, tokens, shapes, stored
        self._kind = kind, g.page_size, g.layout, group.device
        self._workspace_bytes = workspace_bytes or workspace.DEFAULT_BYTES
        self._step: Step | None = None
        self._calls = ctx.new_launch_cache(4096)
        self._built_from_step: set[Call] = set()

    @takes_foreign
    def plan(
        self,
        seq_lens: Any,
        q_lens: Any,
        page_table: Any,
        *,
        rejected: Any = None,
        store_lens: Any = None,
        key_range: Any = None,
        parents: Any = None,
    ) -> None:
        """Sets the batch for the runs and replays that follow. Call it once a step, on every rank.

        Args:
            seq_lens: each request's global length, this step's tokens included.
            q_lens: how many of each request's last tokens are this step's.
            page_table: `[requests, width]`, this rank's page ids. Entries past a request's end are ignored.
            rejected: `[requests]`, subtracted from `seq_lens`: draft tokens that were counted but not kept.
            store_lens: how many of each request's last tokens the step stores; by default `q_lens`.
            key_range: `(first, end)`, each `[sum(q_lens)]`. Query t sees the positions from `first[t]` up to
                `end[t]`, in place of the causal mask. `first` may be None for zeros.
            parents: `[sum(q_lens)]`, each query's parent among its request's queries, or -1 for a child of
                the context. A query sees the context, its ancestors and itself.

        The lengths are host integers; the others may be on the GPU. All are copied, in stream order. The
        ranks compare their lengths, which waits for their hosts but not for the GPU.
        """
        ctx = self._ctx
        ctx.ready()
        ctx.refuse_capture("plan")
        try:
            step, table, rejected = make_step(
                ctx, self._geometry, seq_lens, q_lens, page_table, rejected, store_lens, key_range, parents
            )
        except (TypeError, ValueError) as error:  # page ids differ by rank, so the others may have no cause
            ctx.agree("plan", {}, error)
            raise
        facts = facts_of(step, rejected)
        step.overwrite = ctx.agree("plan", facts, remark=step.overwrite)  # only a store will refuse it
        self._take_plan(step, table, rejected)

    def _take_plan(self, step: Step, table: Array, rejected: Array) -> None:
        self._pager.plan(step, table, rejected)
        self._step = step
        while self._built_from_step:
            self._built_from_step.pop().forget_launches()

    def _agree_on(self, **options: Any) -> None:
        """The start of a collective construction."""
        g, names = self._geometry, ("max_tokens", "max_requests", "max_context", "page_size")
        sizes = {name: getattr(g, name) for name in names} | {"interleave": g.layout.interleave}
        self._ctx.agree(f"{type(self).__name__}()", sizes | options)

    def _check_kind(self, cache: Cache) -> None:
        if not isinstance(cache, Cache):
            raise TypeError(f"cache must come from new_cache or wrap_cache, got {type(cache).__name__}")
        if cache._kind is not self._kind and cache._kind != self._kind:
            raise ValueError(f"cache was made for {cache._kind}, not for {self._kind}")

    def _call(
        self, check: Check, cache: Cache, arguments: Any, options: tuple[Hashable, ...] = (),
        extra: Sequence[tuple["PagedLayer", Cache]] = (),
    ) -> Any:  # fmt: skip
        """Checks a call, builds or finds its launches, and runs them. Caches that are alike share those.

        The check gets the cache's arrays before the arguments, and its scales before the options. `extra`
        has any further caches, whose arrays are among the arguments.
        """
        self._check_kind(cache)
        call, slots = self._calls.find(check, arguments, cache._options + options, cache._slots)
        self._check_plans(call, cache, extra)
        if (graph := recording.get()) is not None:
            graph._guards[call, cache, *extra] = functools.partial(
                self._check_plans, call, cache, extra, True
            )
        return self._ctx.run(call, slots, self._checksums)

    def _checksums(self, call: Call, slots: Slots) -> dict[str, int]:
        """For `check=True`. It waits for the GPU, and leaves out padding, which may hold anything."""
        step, sums = self._planned(), {}
        for names, rows in zip(self._alike, (step.tokens, step.stores), strict=True):
            for name in filter(call.inputs.__contains__, names):
                on_host = self._ctx.fetch(slots.resolve([call.inputs[name]])[0][:rows])
                sums[f"the checksum of {name}"] = zlib.crc32(on_host.tobytes())
        return sums

    def _admit(
        self, call: Call, cache: Sequence[Array], scales: Scales, stored: tuple[str, int] | None,
        owner: str = "the cache",
    ) -> Pages:  # fmt: skip
        """Adds a cache to a call. `stored` names the input that has its new tokens, and gives its rows."""
        for name, rows in filter(None, (call.rows, stored)):
            if rows > (most := self._geometry.max_tokens):
                raise ValueError(f"{name} has {rows} rows, but max_tokens is {most}")
        call.stores.append(stored)
        for name, array in zip((owner, f"{owner}'s second array"), cache, strict=False):
            call.inputs[name] = array
            if stored:
                check_no_self_overlap(name, array)
        return self._pages(cache, scales)

    def _collective(self, call: Call, method: str, **facts: Any) -> None:
        """It follows the inputs' checks. Caches are not compared, since their sizes may differ by rank."""
        inputs = {name: array for name, array in call.inputs.items() if "cache" not in name}
        call.collective(f"{type(self).__name__}.{method}", inputs, **facts)

    def _pages(self, arrays: Sequence[Array], scales: Scales = UNSCALED) -> Pages:
        return Pages(*self._tokens._views(arrays), scales)

    def _zeros(self, num_pages: int) -> list[Array]:
        outer = integer("num_pages", num_pages), self.page_size
        with memory_for("a cache", outer[0] * self.page_bytes, num_pages=num_pages, page_size=self.page_size):
            return [self.group.xp.zeros(outer + shape, self._stored) for shape in self._shapes.values()]

    def _unpacked(self, packed: Array) -> list[Array]:
        """Views of the arrays of a cache whose pages hold all rows of the first, and then all of the next."""
        widths = [math.prod(shape) for shape in self._shapes.values()]
        check_array(self._ctx.xp, "a packed cache", packed, ("pages", self.page_size, sum(widths)), BYTE)
        if not packed[:1].flags.c_contiguous:
            raise ValueError(f"each page of a packed cache must be contiguous, got strides {packed.strides}")
        pages, starts = packed.reshape(len(packed), self.page_bytes), [0, *itertools.accumulate(widths)]
        return [
            pages[:, self.page_size * start : self.page_size * end].reshape(*packed.shape[:2], end - start)
            for start, end in itertools.pairwise(starts)
        ]

    def _wrap(self, arrays: Sequence[Array], scales: Scales) -> Cache:
        if len(arrays) != len(self._shapes):
            wanted = "one array" if len(self._shapes) == 1 else f"two arrays, {' and '.join(self._shapes)}"
            raise TypeError(f"wrap_cache takes {wanted}, got {len(arrays)}")
        slots = Slots(self._ctx.ops, arrays)
        refs, pages = slots.as_refs(arrays), "pages"
        for (name, shape), ref in zip(self._shapes.items(), refs, strict=True):
            check_array(self._ctx.xp, name, ref, (pages, self.page_size, *shape), self._stored)
            check_writable(name, ref)
            if ref.size and ref.shape[-1] > 1 and ref.strides[-1] != ref.itemsize:
                raise ValueError(f"the last axis of {name} must be contiguous, got strides {ref.strides}")
            pages = ref.shape[0]
        self._pager.prepare(self._pages(refs, scales))
        slots.layouts = sys.intern(repr(slots.layouts))  # quicker to look up than the tuples
        return Cache(tuple(arrays), len(arrays[0]), *scales, self._kind, slots, (scales,))

    def _planned(self) -> Step:
        if self._step is None:
            raise ValueError("plan must be called before run, prefill, store, gather or accept")
        return self._step

    def _step_for(self, call: Call) -> Step:
        """For building launches that move KV. Unlike those of `run`, they hold only until the next plan."""
        call.is_for_one_step = True
        self._built_from_step.add(call)
        return self._planned_exactly()

    def _planned_exactly(self) -> Step:
        """If only the GPU has all of the step, it waits."""
        step, fetch = self._planned(), self._ctx.fetch
        if not step.is_exact:
            step.seq_lens, step.is_exact = fetch(self._pager.lengths()).astype(np.int64), True
            if step.rule:
                step.masks = Masks.of_words(step.positions(), fetch(self._pager.mask_words()[: step.tokens]))
        return step

    def _check_plans(
        self, call: Call, cache: Cache, extra: Sequence[tuple["PagedLayer", Cache]], replays: bool = False
    ) -> None:
        """What depends on the plans, and so is checked in every call and before every replay."""
        self._check_fit(call.rows, call.stores[0], cache, replays)
        for i, (layer, other) in enumerate(extra) if extra else ():
            layer._check_fit(call.rows, call.stores[1 + i], other, replays)
            if (theirs := layer._planned().tokens) != (own := self._planned().tokens):
                raise ValueError(f"the plan has {own} queries, but that of extra[{i}] has {theirs}")

    def _check_fit(
        self,
        rows: tuple[str, int] | None,
        stored: tuple[str, int] | None,
        cache: Cache,
        replays: bool = False,
    ) -> None:
        step = self._step or self._planned()
        if rows and step.tokens > rows[1]:
            raise ValueError("the plan has {} tokens, but {} has {} rows".format(step.tokens, *rows))
        if stored:
            if step.overwrite:
                raise ValueError(step.overwrite)
            if step.stores > stored[1]:
                raise ValueError("the plan has {} tokens, but {} has {} rows".format(step.stores, *stored))
            if rows and rows[1] and not stored[1] and self._ctx.ops.capturing() and recording.get() is None:
                raise ValueError(  # no kernel would be there to notice a later plan that stores
                    f"in a capture by hand, {stored[0]} must have rows or be None"
                )
            # A graph may have been made for other plans, but elsewhere this is a mistake.
            is_odd = rows and rows[1] != stored[1] and not step.has_store_lens
            if rows and is_odd and not (replays or in_graph.get() or self._ctx.ops.capturing()):
                raise ValueError(
                    "without store_lens, {} must have the {} rows of {}, got {}".format(
                        stored[0], *rows[::-1], stored[1]
                    )
                )
        if (page := step.top_page) >= cache.num_pages:
            raise ValueError(f"page_table names page {page}, but the cache has {cache.num_pages} pages")
