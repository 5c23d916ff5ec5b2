"""Encodes tokens as a cache's bytes, and decodes them. The GPU gives the same bytes."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from dcp_cupy._arrays import BFLOAT16, BYTE, FLOAT32, Array, DType
from dcp_cupy._formats import INDEX_BLOCK, LATENT_DIM, ROW_BYTES, Scales

_E4M3_MAX, _E2M1_MAX = np.float32(448), np.float32(6)
_E4M3_NAN, _E8M0_NAN = 0x7F, 0xFF
_E4M3 = np.arange(256, dtype=BYTE).view(ml_dtypes.float8_e4m3fn).astype(FLOAT32)
_E2M1 = np.arange(16, dtype=BYTE).view(ml_dtypes.float4_e2m1fn).astype(FLOAT32)
_E8M0 = np.arange(256, dtype=BYTE).view(ml_dtypes.float8_e8m0fnu).astype(FLOAT32)
_NVFP4_SCALE_AT = 320 + 8 * (np.arange(32) % 4) + np.arange(32) // 4


def _to_e4m3(x: Array) -> Array:
    codes = np.clip(x, -_E4M3_MAX, _E4M3_MAX).astype(ml_dtypes.float8_e4m3fn).view(BYTE)
    return np.where(np.isnan(x), BYTE.type(_E4M3_NAN), codes)


def _to_e2m1_pairs(x: Array) -> Array:
    """e2m1 has no NaN, which becomes 0. Its block's scale must keep it visible."""
    codes = np.clip(np.where(np.isnan(x), 0, x), -_E2M1_MAX, _E2M1_MAX).astype(ml_dtypes.float4_e2m1fn)
    return codes.view(BYTE)[..., ::2] | codes.view(BYTE)[..., 1::2] << 4


def _from_e2m1_pairs(pairs: Array) -> Array:
    return _flat(_E2M1[np.stack([pairs & 15, pairs >> 4], axis=-1)])


def _blocks(x: Array, size: int) -> Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def _flat(blocks: Array) -> Array:
    return blocks.reshape(*blocks.shape[:-2], blocks.shape[-2] * blocks.shape[-1])


def _as(dtype: DType, x: Array) -> Array:
    return np.ascontiguousarray(x).view(dtype)


def _power_of_two_from(x: Array) -> Array:
    return (_as(np.dtype(np.uint32), x) + 0x7FFFFF & 0xFF800000).view(FLOAT32)


def _scaled_e4m3(x: Array, block: int) -> tuple[Array, Array]:
    """DeepSeek's rule: the values, and the bytes of a float32 power of two for each block."""
    blocks = _blocks(x, block)
    largest = np.fmax.reduce(np.abs(blocks), axis=-1, initial=0)
    scales = _power_of_two_from(np.maximum(largest / _E4M3_MAX, np.float32(1e-4)))
    return _flat(_to_e4m3(blocks / scales[..., None])), _as(BYTE, scales)


@np.errstate(all="ignore")
def encode(kv_format: str | None, parts: Sequence[Array], scales: Scales) -> Sequence[Array]:
    """A token's two parts as the cache's."""
    if kv_format is None:
        return parts
    first, second = (part.astype(FLOAT32) for part in parts)
    if kv_format == "fp8":
        return _to_e4m3(first / np.float32(scales[0])), _to_e4m3(second / np.float32(scales[1]))
    if kv_format == "fp8_ds_mla":
        rope = np.where(np.isnan(second), np.uint16(0x7FFF), second.astype(BFLOAT16).view(np.uint16))
        rows = np.concatenate([*_scaled_e4m3(first, 128), _as(BYTE, rope)], axis=-1)
    else:
        blocks, rows = _blocks(first, 16), np.empty((*first.shape[:-1], ROW_BYTES[kv_format]), BYTE)
        codes = _to_e4m3(np.maximum(np.abs(blocks).max(axis=-1) / _E2M1_MAX, np.float32(2**-9)))
        rows[..., :256] = _to_e2m1_pairs(_flat(blocks / _E4M3[codes][..., None]))
        rows[..., 256:320], rows[..., _NVFP4_SCALE_AT] = _to_e4m3(second), codes
    return rows, rows[..., :0]


@np.errstate(all="ignore")
def decode(kv_format: str | None, rows: Array, dtype: DType) -> Array:
    """Stored rows in float32, before any scale of the whole cache."""
    if kv_format is None:
        return rows.astype(FLOAT32, copy=False)
    if kv_format == "fp8":
        return _E4M3[rows]
    if kv_format == "fp8_ds_mla":
        latent = _blocks(_E4M3[rows[..., :512]], 128) * _as(FLOAT32, rows[..., 512:528])[..., None]
        values = np.concatenate([_flat(latent), _as(BFLOAT16, rows[..., 528:]).astype(FLOAT32)], axis=-1)
        return values.astype(dtype).astype(FLOAT32)  # as tensor cores must have them
    latent = _blocks(_from_e2m1_pairs(rows[..., :256]), 16) * _E4M3[rows[..., _NVFP4_SCALE_AT, None]]
    return np.concatenate([_flat(latent), _E4M3[rows[..., 256:320]]], axis=-1)


@np.errstate(all="ignore")
def dequantise(kv_format: str, stored: Sequence[Array], scales: Scales, outs: Sequence[Array]) -> None:
    parts = [decode(kv_format, part, outs[0].dtype) for part in stored[: 1 if kv_format in ROW_BYTES else 2]]
    if kv_format in ROW_BYTES:
        parts = np.split(parts[0], [LATENT_DIM], axis=-1)
    for out, part, scale in zip(outs, parts, scales, strict=True):
        out[...] = part * np.float32(scale)


@np.errstate(all="ignore")
def encode_index_keys(kv_format: str | None, keys: Array) -> tuple[Array, Array]:
    """The bytes of their values, and of their scales."""
    if kv_format == "fp8":
        return _scaled_e4m3(keys.astype(FLOAT32), keys.shape[-1])
    blocks = _blocks(keys.astype(FLOAT32), INDEX_BLOCK)
    largest = np.abs(blocks).max(axis=-1)
    scales = _power_of_two_from(np.fmax(largest / _E2M1_MAX, np.float32(2**-126)))
    codes = np.where(np.isnan(largest), _E8M0_NAN, scales.view(np.uint32) >> 23).astype(BYTE)
    return _to_e2m1_pairs(_flat(blocks / _E8M0[codes][..., None])), codes


@np.errstate(all="ignore")
def decode_index_keys(kv_format: str | None, values: Array, scales: Array) -> Array:
    if kv_format == "fp8":
        return _E4M3[values] * _as(FLOAT32, scales)
    return _flat(_blocks(_from_e2m1_pairs(values), INDEX_BLOCK) * _E8M0[scales][..., None])
