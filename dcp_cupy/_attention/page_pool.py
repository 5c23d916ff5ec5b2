"""`PagePool`: page bookkeeping on the host."""

from collections.abc import Hashable, Iterable

import numpy as np

from dcp_cupy._arrays import INT32, Array, integer
from dcp_cupy._attention.paged_layer import PagedLayer


class PagePool:
    """Hands out the ids of `num_pages` pages to requests. One pool serves the caches of all layers.

    Every rank takes as many pages as rank 0 needs, so ranks that make the same calls run out together.
    """

    def __init__(self, attn: PagedLayer, num_pages: int) -> None:
        if not isinstance(attn, PagedLayer):
            raise TypeError(f"attn must be an Attention or an Indexer, got {type(attn).__name__}")
        self._geometry = attn._geometry
        self._untouched = range(integer("num_pages", num_pages))
        self._returned: list[int] = []  # these go out again first, from the end
        self._held: dict[Hashable, Array] = {}

    @property
    def free_pages(self) -> int:
        return len(self._returned) + len(self._untouched)

    def resize(self, request_id: Hashable, seq_len: int) -> None:
        """Gives a new or known request room for `seq_len` tokens, and takes back what it no longer needs.

        Raises MemoryError, and changes nothing, if too few pages are free.
        """
        needed = self._geometry.pages_for(integer("seq_len", seq_len, 0, self._geometry.max_context), 0)
        pages = self._held.get(request_id, np.empty(0, INT32))
        more = needed - len(pages)
        if needed and more < 0 and pages[needed - 1] < 0:
            raise ValueError(f"request {request_id!r} cannot shrink to {seq_len}: those pages were freed")
        if more > self.free_pages:
            raise MemoryError(
                f"request {request_id!r} needs {more} more pages, but {self.free_pages} are free"
            )
        if more > 0:
            pages = np.concatenate([pages, self._take(more)])
        self._take_back(pages[needed:])
        self._held[request_id] = pages[:needed]

    def free(self, request_id: Hashable) -> None:
        """Takes back all of a request's pages, and forgets it."""
        self._take_back(self._pages_of(request_id))
        del self._held[request_id]

    def free_before(self, request_id: Hashable, position: int) -> None:
        """Takes back the pages that hold nothing from `position` on, such as those behind a window."""
        g = self._geometry
        fewest = g.layout.local_len(integer("position", position, 0), g.layout.size - 1)
        behind = self._pages_of(request_id)[: fewest // g.page_size]
        self._take_back(behind)
        behind[...] = -1

    def table(self, request_ids: Iterable[Hashable]) -> Array:
        """The int32 `[requests, width]` page table for `plan`, padded with -1."""
        rows = [self._pages_of(request_id) for request_id in request_ids]
        table = np.full((len(rows), max(map(len, rows), default=0)), -1, INT32)
        for target, pages in zip(table, rows, strict=True):
            target[: len(pages)] = pages
        return table

    def _take(self, count: int) -> Array:
        reused = min(count, len(self._returned))
        pages = np.arange(-reused, count - reused, dtype=INT32) + self._untouched.start
        pages[:reused] = [self._returned.pop() for _ in range(reused)]
        self._untouched = self._untouched[count - reused :]
        return pages

    def _take_back(self, pages: Array) -> None:
        self._returned += pages[pages >= 0][::-1].tolist()

    def _pages_of(self, request_id: Hashable) -> Array:
        if request_id not in self._held:
            raise ValueError(f"request {request_id!r} is not in the pool")
        return self._held[request_id]
