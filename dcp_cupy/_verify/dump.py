"""What an engine was given and what it made of it, in one form."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dcp_cupy._arrays import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    INT32_MAX,
    Array,
    DType,
    Shape,
    data_type,
    integer,
    one_of,
    real,
)
from dcp_cupy._constants import LATENT_DIM
from dcp_cupy._formats import find_format
from dcp_cupy._verify.files import Tensors
from dcp_cupy._verify.refusals import naming
from dcp_cupy._verify.visibility import Mask
from dcp_cupy.reference import _check_values

_SAMPLE = 100_000  # elements that show which type an array came from


@dataclass
class Options:
    """What the arrays do not say. `assert_attention_close` describes them."""

    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    ranks: int | None = None
    interleave: int = 1
    lse_base: str = "e"
    partials_exclude_new: bool = False
    heads_first: bool = False
    head_dim: int | None = None
    dtype: Any = None
    tolerance: float | None = None
    kv_format: str | None = None

    def __post_init__(self) -> None:
        for name in ("scale", "softcap", "tolerance"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, real(name, value, positive=name != "scale"))
        for name, most in ("window", INT32_MAX), ("ranks", 1024), ("head_dim", INT32_MAX):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, integer(name, value, most=most))
        self.interleave = integer("interleave", self.interleave)
        self.dtype = None if self.dtype is None else data_type("dtype", self.dtype)
        one_of("lse_base", self.lse_base, ("e", "2"))
        find_format("MLA", self.kv_format)  # which has all of GQA's formats too

    @property
    def lse_unit(self) -> float:
        """What turns the engine's LSE into a natural one."""
        return 1.0 if self.lse_base == "e" else float(np.log(2))


class Request(NamedTuple):
    k: Array  # [L, KV heads, D]
    v: Array
    mask: Mask  # of all its queries in this step
    rows: Array  # of the dump
    queries: Array  # which of its queries those rows are


@dataclass(frozen=True)
class Dump:
    """Results are float64 and LSEs natural. Any array after `out` may be None."""

    q: Array  # [T, H, D]
    requests: Sequence[Request]
    out: Array  # [T, H, Dv]
    lse: Array = None  # [T, H]
    partials: Array = None  # [W, T, H, Dv]
    lses: Array = None  # [W, T, H]
    sinks: Array = None
    slopes: Array = None
    indices: Array = None
    rel_bias: Array = None  # [T, H, n]
    ranks: int | None = None
    dtype: DType = FLOAT32
    copies: Sequence[Array] = ()  # of `out`, if every rank has it all
    redeal: Callable[[int], Sequence[Request]] | None = (
        None  # reads the ranks' caches with another interleave
    )
    notes: Sequence[str] = ()
    places: Array = None  # if these are only some heads: each one's number, over H

    def but(self, **changes: Any) -> "Dump":
        return dataclasses.replace(self, **changes)


def whole_request(k: Array, v: Array, mask: Mask, first_row: int) -> Request:
    return Request(k, v, mask, first_row + np.arange(mask.tokens), np.arange(mask.tokens))


def without_batch(name: str, array: Array, ndim: int) -> Array:
    if any(size != 1 for size in array.shape[:-ndim]):
        raise ValueError(f"{name} must be of one request, with {ndim} axes, got shape {list(array.shape)}")
    return array.reshape(array.shape[-ndim:])


def fitted(name: str, array: Array, shape: Shape, tokens_at: int | None = None, swap: bool = False) -> Array:
    """As float64 of `shape`, whatever axes of 1 it has.

    Heads may come before the tokens, which are axis `tokens_at`, or be joined with the columns. `swap` says
    which to take where there are as many heads as tokens.
    """
    if array is None:
        return None

    def has(*wanted: int) -> bool:
        return [size for size in array.shape if size != 1] == [size for size in wanted if size != 1]

    array = array.astype(np.float64)
    if tokens_at is not None:
        outer, (tokens, heads, *inner) = shape[:tokens_at], shape[tokens_at:]
        if has(*outer, heads, tokens, *inner) and (swap or not has(*shape)):
            return array.reshape(*outer, heads, tokens, *inner).swapaxes(tokens_at, tokens_at + 1)
        if inner and has(*outer, tokens, heads * inner[0]):
            return array.reshape(shape)
    if not has(*shape):
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(array.shape)}")
    return array.reshape(shape)


def queries_for(q: Array, k: Array) -> Array:
    """[T, H, D], also from one token's [H, D] and from [T, H * D]."""
    dim = k.shape[-1]
    if not q.size or q.ndim < 2:
        raise ValueError(f"q must be [T, H, D] and not empty, got shape {list(q.shape)}")
    if q.ndim == 2 and q.shape[1] == dim:
        return q[None]
    q = without_batch("q", q, 3)
    if q.shape[-1] > dim and q.shape[-1] % dim == 0 and (q.ndim == 2 or len(q) == 1):
        return q.reshape(q.shape[-2], -1, dim)
    if q.shape[-1] != dim:
        raise ValueError(f"q and k must be equally wide, got {q.shape[-1]} and {dim}")
    return q


def values_in_keys(tensors: Tensors, k: Array, width: int, notes: list[str]) -> Array:
    """MLA's: the start of each key, as wide as the output. With no rope part, that is all of a latent."""
    if k.shape[-2] != 1 or not (0 < width < k.shape[-1] or width == k.shape[-1] == LATENT_DIM):
        tensors.require("v", "v_cache")
    notes.append(f"there are no values, so they are the first {width} columns of the keys, as in MLA")
    return k[..., :width]


def narrowest(array: Array) -> DType:
    """The coarsest type that its values fit."""
    if array.itemsize == 2:
        return BFLOAT16 if array.dtype == BFLOAT16 else FLOAT16
    sample = array[
        np.unravel_index(np.linspace(0, array.size - 1, min(array.size, _SAMPLE), dtype=int), array.shape)
    ]
    sample = sample[np.isfinite(sample)]
    return next((t for t in (BFLOAT16, FLOAT16) if (sample.astype(t) == sample).all()), FLOAT32)


def check_per_head(tensors: Tensors) -> None:
    for role in ("sinks", "alibi_slopes"):
        if role in tensors:
            with naming(tensors.title):
                _check_values(role, tensors.floats(role).reshape(-1))


def _check_finite(name: str, array: Array) -> None:
    if not (is_finite := np.isfinite(array)).all():
        token, head, _ = np.unravel_index(is_finite.argmin(), array.shape)
        raise ValueError(
            f"{name} holds NaN or infinity at token {token}, head {head}, so no result can be called right"
        )


def completed(dump: Dump, options: Options) -> Dump:
    """Checks the inputs' values, makes the LSEs natural, and finds the type that the engine worked in.

    Dumps are often widened before they are saved, so the values decide that, and not how they are stored.
    """
    named = [("q", dump.q), *(each for x in dump.requests for each in (("k", x.k), ("v", x.v)))]
    for name, array in named:
        _check_finite(name, array)
    inputs = [array for _, array in named if array.size]
    coarsest_first = BFLOAT16, FLOAT16, FLOAT32
    found = [max(map(narrowest, inputs), key=coarsest_first.index)]
    found += [
        narrowest(x) for x in (dump.out, dump.partials) if x is not None and np.isfinite(x[x != 0]).any()
    ]
    lse, lses = (None if x is None else x * options.lse_unit for x in (dump.lse, dump.lses))
    dtype = min(found, key=coarsest_first.index) if options.dtype is None else options.dtype
    return dump.but(lse=lse, lses=lses, dtype=dtype)


def picks(tensors: Tensors, tokens: int) -> Array:
    if (indices := tensors.integers("indices")) is None:
        return None
    if not indices.ndim or not indices.size or indices.size != tokens * indices.shape[-1]:
        raise ValueError(f"indices must have shape [{tokens}, k], got {list(indices.shape)}")
    return indices.reshape(tokens, -1)
