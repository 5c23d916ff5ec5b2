"""One layer's shard of the KV cache."""

from typing import Any

from dcp_cupy._arrays import Array


class Cache:
    """Get one from `Attention.new_cache` or `Attention.wrap_cache`.

    Attributes:
        arrays: K and V, each `[pages, page_size, kv_heads, width]`, or MLA's one `[pages, page_size, row]`.
        num_pages: how many pages it has.
    """

    def __init__(self, kind: tuple[Any, ...], arrays: tuple[Array, ...], pages: Any) -> None:
        self._kind = kind  # a cache serves every Attention of the same kind
        self._pages = pages
        self._arrays = arrays
        self._num_pages = len(arrays[0])

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self._arrays

    @property
    def num_pages(self) -> int:
        return self._num_pages
