"""One layer's shard of the KV cache."""

from typing import Any

from dcp_cupy._arrays import Array
from dcp_cupy._formats import Scales


class Cache:
    """Get one from the `new_cache` or `wrap_cache` of an `Attention` or an `Indexer`.

    Attributes:
        arrays: as `wrap_cache` takes them.
        num_pages: how many pages it has.
        k_scale, v_scale: with `kv_format="fp8"`, what stored keys and values are multiplied by; else 1.
    """

    def __init__(self, kind: tuple[Any, ...], arrays: tuple[Array, ...], scales: Scales) -> None:
        self._kind = kind  # a cache serves every layer of the same kind
        self._arrays, self._scales = arrays, scales
        self._num_pages = len(arrays[0])

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self._arrays

    @property
    def num_pages(self) -> int:
        return self._num_pages

    @property
    def k_scale(self) -> float:
        return self._scales[0]

    @property
    def v_scale(self) -> float:
        return self._scales[1]
