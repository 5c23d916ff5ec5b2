"""Reads the arrays of a dump by what they are, under the names that people give them."""

from collections.abc import Callable, Iterable

import ml_dtypes
import numpy as np

from dcp_cupy._arrays import BFLOAT16, BYTE, Array, DType
from dcp_cupy._verify.refusals import NamedError

NAMES = {
    "q": ("query", "queries"),
    "k": ("key", "keys"),
    "v": ("value", "values"),
    "out": ("output", "o", "attn_out", "attn_output"),
    "lse": ("softmax_lse",),
    "partials": ("partial", "partial_out", "partial_outs"),
    "lses": ("partial_lse", "partial_lses"),
    "sinks": ("sink",),
    "alibi_slopes": (),
    "indices": (),
    "key_range": (),
    "parents": (),
    "rel_bias": (),
    "k_cache": ("key_cache",),
    "v_cache": ("value_cache",),
    "kv_cache": ("cache",),
    "k_scale": (),
    "v_scale": (),
    "page_table": ("block_table", "block_tables", "table"),
    "seq_lens": ("seq_len", "lengths", "lens"),
    "local_lens": ("local_seq_lens", "cache_seqlens", "seqused_k"),
    "q_lens": (),
    "query_start_loc": ("cu_seqlens_q",),
    "rank": (),
}
IF_QUANTISED = "dequantise it first, or save a cache's bytes as uint8 and give its kv_format"
_BYTE_TYPES = BYTE, np.dtype(ml_dtypes.float8_e4m3fn), np.dtype("V1")  # numpy.savez makes the last of e4m3


class Tensors:
    """Arrays are read only when asked for, so extra ones may be anything.

    `title` is the file's path. `bits` is the 16-bit type that an array of 16-bit integers holds.
    """

    def __init__(
        self, title: str, names: Iterable[str], read: Callable[[str], Array], bits: DType | None
    ) -> None:
        self.title, self._names, self._read, self._bits = title, list(names), read, bits
        self._used: set[str] = set()

    def __contains__(self, role: str) -> bool:
        return self._name_of(role) is not None

    @property
    def unused(self) -> list[str]:
        return [name for name in self._names if name not in self._used]

    def floats(self, role: str) -> Array:
        """None if there is no such array."""
        if (array := self._get(role)) is None or array.dtype.kind == "f" or array.dtype == BFLOAT16:
            return array
        if array.dtype == np.dtype("V2"):  # what numpy.savez makes of bfloat16
            return array.view(BFLOAT16)
        if array.dtype.kind in "iu" and array.itemsize == 2:
            if self._bits is None or self._bits.itemsize != 2:
                raise NamedError(
                    f"{role} in {self.title} is {array.dtype}: "
                    "if those are bits, give their dtype, such as bfloat16"
                )
            return array.astype(np.uint16, copy=False).view(self._bits)  # in this machine's byte order
        if array.dtype.kind in "iu" and array.itemsize > 2:
            return array.astype(np.float64)
        raise NamedError(
            f"{role} in {self.title} must hold floats of 16 bits or more, got {array.dtype}; {IF_QUANTISED}"
        )

    def raw_bytes(self, role: str) -> Array:
        if (array := self._get(role)).dtype not in _BYTE_TYPES:
            raise NamedError(f"with a kv_format, {role} in {self.title} must be uint8, got {array.dtype}")
        return array.view(BYTE)

    def integers(self, role: str) -> Array:
        array = self._get(role)
        if array is not None and array.dtype.kind not in "iu":
            raise NamedError(f"{role} in {self.title} must hold integers, got {array.dtype}")
        return None if array is None else array.astype(np.int64)

    def require(self, *roles: str) -> None:
        """One of them at least."""
        if not any(role in self for role in roles):
            wanted = " or ".join(name for role in roles for name in (role, *NAMES[role][:1]))
            raise NamedError(
                f"{self.title} has no array named {wanted}; it has {', '.join(self._names) or 'none'}"
            )

    def _name_of(self, role: str) -> str | None:
        for wanted in (role, *NAMES[role]):
            found = [name for name in self._names if name.lower().replace("/", ".").split(".")[-1] == wanted]
            if wanted in found or len(found) == 1:
                return wanted if wanted in found else found[0]
            if found:
                raise NamedError(f"{self.title} has several of {role}: {', '.join(found)}; save one layer's")
        return None

    def _get(self, role: str) -> Array:
        if (name := self._name_of(role)) is None:
            return None
        self._used.add(name)
        return np.asarray(self._read(name))
