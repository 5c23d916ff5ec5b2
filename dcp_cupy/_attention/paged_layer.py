"""What `Attention` and `Indexer` share: a plan for each step, and caches that are sharded by token."""

import abc
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from dcp_cupy._arrays import INT32_MAX, Array, DType, Shape, check_array, check_writable, integer
from dcp_cupy._attention.cache import Cache
from dcp_cupy._attention.plan import make_step
from dcp_cupy._errors import memory_for
from dcp_cupy._exchange.arguments import refuse_capture
from dcp_cupy._formats import Scales
from dcp_cupy._groups.graph import recording
from dcp_cupy._groups.group import Group, check_group
from dcp_cupy._layout import Layout
from dcp_cupy._ops.foreign import takes_foreign
from dcp_cupy._ops.interface import Pager
from dcp_cupy._step import Geometry, Step

MAX_CONTEXT = 2**30  # leaves kernels room for 32-bit sums of positions


def checked_geometry(group: Group, *, page_size: int, interleave: int, **fields: Any) -> Geometry:
    check_group(group)
    most = {
        "max_tokens": INT32_MAX // fields["q_heads"],
        "max_requests": INT32_MAX,
        "max_context": MAX_CONTEXT,
    }
    fields |= {name: integer(name, fields[name], most=limit) for name, limit in most.items()}
    g = Geometry(
        layout=Layout(group.size, integer("interleave", interleave, most=MAX_CONTEXT // group.size)),
        rank=group.rank,
        page_size=integer("page_size", page_size, most=MAX_CONTEXT),
        **fields,
    )
    if g.max_requests * (3 + g.pages_for(g.max_context, 0)) > INT32_MAX:
        raise ValueError("max_requests and max_context need a page table of over 2**31 entries")
    return g


class PagedLayer(abc.ABC):
    """`slots` names a cache's arrays and gives each one's shape of a token. A cache must also fit `kind`."""

    _pager: Pager

    def __init__(
        self, group: Group, g: Geometry, kind: Any, slots: Mapping[str, Shape], stored: DType
    ) -> None:
        self.group, self.layout, self.page_size = group, g.layout, g.page_size
        self.block_tokens = group.size * math.lcm(g.layout.interleave, g.page_size)
        self.page_bytes = g.page_size * sum(map(math.prod, slots.values())) * stored.itemsize
        self._geometry, self._slots, self._stored = g, slots, stored
        self._kind = kind, g.page_size, g.layout, group.device
        self._step: Step | None = None
        self._bound: WeakKeyDictionary[Cache, Any] = WeakKeyDictionary()

    @takes_foreign
    def plan(self, seq_lens: Any, q_lens: Any, page_table: Any, *, rejected: Any = None) -> None:
        """Sets the batch for the runs and replays that follow. Call it once a step, on every rank.

        Args:
            seq_lens: each request's global length, this step's tokens included.
            q_lens: how many of each request's last tokens are this step's.
            page_table: `[requests, width]`, this rank's page ids. Entries past a request's end are ignored.
            rejected: `[requests]`, subtracted from `seq_lens`: draft tokens that were counted but not kept.

        The lengths are host integers; the other two may be on the GPU. All are copied, in stream order. The
        ranks compare their lengths, which waits for their hosts but not for the GPU.
        """
        self.group._ready()
        refuse_capture(self.group, "plan")
        try:
            step, table, rejected = make_step(
                self.group, self._geometry, seq_lens, q_lens, page_table, rejected
            )
        except (TypeError, ValueError) as error:  # page ids differ by rank, so the others may have no cause
            self.group._agree("plan", {}, error)
            raise
        facts = {"seq_lens": step.seq_lens, "q_lens": step.q_lens, "rejected on the GPU": not step.is_exact}
        self.group._agree("plan", facts)
        self._pager.plan(step, table, rejected)
        self._step = step

    def _agree_on(self, **options: Any) -> None:
        """The start of a collective construction."""
        g, names = self._geometry, ("max_tokens", "max_requests", "max_context", "page_size")
        sizes = {name: getattr(g, name) for name in names} | {"interleave": g.layout.interleave}
        self.group._agree(f"{type(self).__name__}()", sizes | options)

    def _begin(
        self, method: str, cache: Cache, inputs: Mapping[str, Array], alike: Sequence[str], **options: Any
    ) -> None:
        """Comes after a collective call's checks. `alike` names the inputs that every rank has the same."""
        group, operation = self.group, f"{type(self).__name__}.{method}"
        if not group._check:
            return group._begin(operation)
        arrays = {name: array for name, array in inputs.items() if not name.startswith("the cache")}
        tokens = self._planned().tokens  # padding may hold anything
        sums = group._checksums({name: inputs[name][:tokens] for name in alike if name in inputs})
        group._begin(operation, arrays, scales=cache._scales, **sums, **options)

    @abc.abstractmethod
    def _views(self, arrays: Sequence[Array]) -> tuple[Array, Array, Sequence[Array]]:
        """A cache's arrays as `Pager.bind` takes them."""

    def _zeros(self, num_pages: int) -> list[Array]:
        outer = integer("num_pages", num_pages), self.page_size
        with memory_for("a cache", outer[0] * self.page_bytes):
            return [self.group.xp.zeros(outer + shape, self._stored) for shape in self._slots.values()]

    def _wrap(self, arrays: Sequence[Array], scales: Scales) -> Cache:
        if len(arrays) != len(self._slots):
            wanted = "one array" if len(self._slots) == 1 else f"two arrays, {' and '.join(self._slots)}"
            raise TypeError(f"wrap_cache takes {wanted}, got {len(arrays)}")
        pages: int | str = "pages"
        for (name, shape), array in zip(self._slots.items(), arrays, strict=True):
            check_array(self.group.xp, name, array, (pages, self.page_size, *shape), self._stored)
            check_writable(name, array)
            if array.size and array.shape[-1] > 1 and array.strides[-1] != array.itemsize:
                raise ValueError(f"the last axis of {name} must be contiguous, got strides {array.strides}")
            pages = len(array)
        cache = Cache(self._kind, tuple(arrays), scales)
        self._pages(cache)  # now, since it may compile
        return cache

    def _pages(self, cache: Cache) -> Any:
        """The cache as this layer's device takes it."""
        if not isinstance(cache, Cache):
            raise TypeError(f"cache must come from new_cache or wrap_cache, got {type(cache).__name__}")
        if (pages := self._bound.get(cache)) is None:
            if cache._kind != self._kind:
                raise ValueError(f"cache was made for {cache._kind}, not for {self._kind}")
            pages = self._bound[cache] = self._pager.bind(*self._views(cache._arrays), cache._scales)
        return pages

    def _planned(self) -> Step:
        if self._step is None:
            raise ValueError("plan must be called before run, prefill, store or gather")
        return self._step

    def _planned_exactly(self) -> Step:
        """For calls whose messages are sized by the lengths. After `rejected` it waits for the GPU."""
        step = self._planned()
        if not step.is_exact:
            step.seq_lens, step.is_exact = self.group._fetch(self._pager.lengths()).astype(np.int64), True
        return step

    def _check_fit(self, rows: int, cache: Cache, name: str = "q") -> None:
        step = self._planned()
        if step.tokens > rows:
            raise ValueError(f"the plan has {step.tokens} tokens, but {name} has {rows} rows")
        if step.top_page >= cache._num_pages:
            raise ValueError(
                f"page_table names page {step.top_page}, but the cache has {cache._num_pages} pages"
            )

    def _admit(self, rows: int, cache: Cache, inputs: dict[str, Array], name: str = "q") -> Any:
        """Checks a call's rows and cache against the plan, adds the cache to `inputs`, and binds it."""
        pages = self._pages(cache)
        if rows > self._geometry.max_tokens:
            raise ValueError(f"{name} has {rows} rows, but max_tokens is {self._geometry.max_tokens}")
        self._check_fit(rows, cache, name)
        if (graph := recording.get()) is not None:
            graph._guards[self, rows, cache] = functools.partial(self._check_fit, rows, cache, name)
        inputs.update(zip(("the cache", "the cache's second array"), cache._arrays, strict=False))
        return pages
