"""Turns the bytes of a quantised cache in a dump into the numbers that they stand for."""

import numpy as np

from dcp_cupy._arrays import FLOAT32, Array
from dcp_cupy._formats import Format, find_format
from dcp_cupy._ops.cpu import codecs
from dcp_cupy._verify import dump
from dcp_cupy._verify.dump import Options
from dcp_cupy._verify.files import Tensors
from dcp_cupy._verify.refusals import NamedError


def decoded(tensors: Tensors, role: str, options: Options, *, paged: bool) -> Array:
    """None if there is no such array. Any scales for whole heads are left to `scaled`."""
    if options.kv_format is None or role not in tensors:
        return tensors.floats(role)
    cache_format, q = find_format("MLA", options.kv_format), tensors.floats("q")
    stored = [tensors.raw_bytes(role)]
    if cache_format.row_bytes:
        stored = _rows_and_scales(tensors, role, cache_format, np.atleast_1d(*stored), paged)
    dtype = options.dtype or (dump.narrowest(q) if q.size else FLOAT32)
    return codecs.decode(cache_format, dtype, *stored)


def _rows_and_scales(
    tensors: Tensors, role: str, cache_format: Format, stored: Array, paged: bool
) -> list[Array]:
    row, scale, (*outer, width) = cache_format.row_bytes, cache_format.scale_bytes, stored.shape
    if scale and width == row:
        tensors.require("k_scale")
        if (scales := tensors.raw_bytes("k_scale")).shape != (*outer, scale):
            raise NamedError(
                f"k_scale in {tensors.title} must have shape {[*outer, scale]}, got {list(scales.shape)}"
            )
        return [stored, scales]
    if width != row + scale or not stored.size:
        wanted = f"{row} or {row + scale}" if scale else row
        raise NamedError(
            f"{role} in {tensors.title} must have {wanted} bytes for each token of {cache_format.name}, "
            f"got shape {list(stored.shape)}"
        )
    # A page holds all its rows and then all its scales. Without pages, so does each token.
    pages = stored.reshape(len(stored), -1) if paged and outer else stored.reshape(-1, width)
    rows, scales = np.split(pages, [pages.shape[1] // width * row], axis=1)
    return [rows.reshape(*outer, row), scales.reshape(*outer, scale)]


def scaled(tensors: Tensors, options: Options, k: Array, v: Array) -> tuple[Array, Array]:
    """Takes both as [..., KV heads, width]. Where `v` is None, as for MLA, either scale is that of `k`."""
    if not find_format("MLA", options.kv_format).has_cache_scales:
        return k, v
    k_scale, v_scale = (_by_head(tensors, role, k.shape[-2]) for role in ("k_scale", "v_scale"))
    if v is None and k_scale is None:
        k_scale = v_scale
    elif v is None and v_scale is not None and (k_scale != v_scale).any():
        raise NamedError(f"the values in {tensors.title} are part of the keys, so the scales must be equal")
    return k if k_scale is None else k * k_scale, v if v is None or v_scale is None else v * v_scale


def _by_head(tensors: Tensors, role: str, heads: int) -> Array:
    if role not in tensors:
        return None
    scales = tensors.floats(role).astype(FLOAT32)
    if scales.size not in (1, heads):
        raise NamedError(
            f"{role} in {tensors.title} must be one number, or one for each of {heads} KV heads, "
            f"got {scales.size}"
        )
    if (odd := scales[~((scales > 0) & (scales < np.inf))]).size:
        raise NamedError(f"{role} in {tensors.title} must be finite and above 0, got {odd[0]}")
    return scales.reshape(-1, 1)
