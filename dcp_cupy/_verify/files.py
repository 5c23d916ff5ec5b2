"""Reads the arrays of a dump by what they are, under the names that people give them."""

import contextlib
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from dcp_cupy._arrays import BFLOAT16, Array, DType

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
    "k_cache": ("key_cache",),
    "v_cache": ("value_cache",),
    "kv_cache": ("cache",),
    "page_table": ("block_table", "block_tables", "table"),
    "seq_lens": ("seq_len", "lengths", "lens"),
    "local_lens": ("local_seq_lens", "cache_seqlens", "seqused_k"),
    "q_lens": (),
    "query_start_loc": ("cu_seqlens_q",),
    "rank": (),
}
_NO_PICKLES = "pickles are never loaded; save plain arrays with numpy.savez or safetensors"


class Tensors:
    """Arrays are read only when asked for, so extra ones may be anything.

    `bits` is the 16-bit type that an array of 16-bit integers holds.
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
                raise ValueError(
                    f"{role} is {array.dtype}: if those are bits, give their dtype, such as bfloat16"
                )
            return array.view(self._bits)
        if array.dtype.kind in "iu" and array.itemsize > 2:
            return array.astype(np.float64)
        raise ValueError(
            f"{role} must hold floats of 16 bits or more, got {array.dtype}; dequantise it first"
        )

    def integers(self, role: str) -> Array:
        array = self._get(role)
        if array is not None and array.dtype.kind not in "iu":
            raise ValueError(f"{role} must hold integers, got {array.dtype}")
        return None if array is None else array.astype(np.int64)

    def require(self, *roles: str) -> None:
        """One of them at least."""
        if not any(role in self for role in roles):
            wanted = " or ".join(name for role in roles for name in (role, *NAMES[role][:1]))
            raise ValueError(
                f"{self.title} has no array named {wanted}; it has {', '.join(self._names) or 'none'}"
            )

    def _name_of(self, role: str) -> str | None:
        for wanted in (role, *NAMES[role]):
            found = [name for name in self._names if name.lower().replace("/", ".").split(".")[-1] == wanted]
            if wanted in found or len(found) == 1:
                return wanted if wanted in found else found[0]
            if found:
                raise ValueError(f"{self.title} has several of {role}: {', '.join(found)}; save one layer's")
        return None

    def _get(self, role: str) -> Array:
        if (name := self._name_of(role)) is None:
            return None
        self._used.add(name)
        return np.asarray(self._read(name))


@contextlib.contextmanager
def opened(path: Path, bits: DType | None) -> Iterator[Tensors]:
    """A .npz or a .safetensors file, whatever it is called."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    if start[8:] == b"{":
        from safetensors import safe_open

        with _reading(path, "as safetensors"):
            tensors = safe_open(path, framework="numpy")
        with tensors:
            yield Tensors(path.name, tensors.keys(), _reader(path, tensors.get_tensor), bits)
    elif start.startswith(b"PK"):
        with path.open("rb") as file:
            with _reading(path, "as .npz"):
                archive = np.load(file, allow_pickle=False)
            if any(name.endswith(".pkl") for name in archive.files):
                raise ValueError(f"{path} was written by torch.save, and {_NO_PICKLES}")
            yield Tensors(path.name, archive.files, _reader(path, archive.__getitem__), bits)
    elif start.startswith(b"\x80"):
        raise ValueError(f"{path} is a pickle, and {_NO_PICKLES}")
    elif start.startswith(b"\x93NUMPY"):
        raise ValueError(f"{path} holds one unnamed array; save q, k, v and out together with numpy.savez")
    else:
        raise ValueError(f"{path} is {'neither .npz nor .safetensors' if start else 'empty'}")


def _reader(path: Path, read: Callable[[str], Array]) -> Callable[[str], Array]:
    def guarded(name: str) -> Array:
        with _reading(path, f"for {name}"):
            return read(name)

    return guarded


@contextlib.contextmanager
def _reading(path: Path, how: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"cannot read {path} {how}: it is cut short or damaged ({error})") from error
    except Exception as error:  # the readers have many kinds of their own
        reason = f"it holds Python objects, and {_NO_PICKLES}" if "pickle" in str(error) else error
        reason = "it is quantised; dequantise it first" if re.search("float[48]", str(error)) else reason
        raise ValueError(f"cannot read {path} {how}: {reason}") from error
