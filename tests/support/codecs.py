"""The cache formats, written out from their descriptions. It shares no code with the package."""

import ml_dtypes
import numpy as np

E4M3, E2M1, F32 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, np.float32


def e4m3(x):
    return np.clip(x, -448, 448).astype(E4M3)


def e2m1(x):
    return np.clip(x, -6, 6).astype(E2M1)


def raw(x):
    return np.ascontiguousarray(x).view(np.uint8)


def nibbles(x):
    return raw(x)[..., 0::2] + 16 * raw(x)[..., 1::2]


def largest(x, block):
    return np.abs(x).reshape(len(x), x.shape[1] // block, block).max(axis=2)


def power_of_two_from(x):
    return np.exp2(np.ceil(np.log2(x.astype(np.float64)))).astype(F32)


def fp8(x, scale):
    """The stored bytes, and what they stand for in float64. So do the others."""
    scale = np.array(scale, F32)[..., None]  # it may have a number for each head
    values = e4m3(x.astype(F32) / scale)
    return raw(values), values.astype(np.float64) * scale


def block_e4m3(x, block, rule=power_of_two_from, least=1e-4):
    scales = rule(np.maximum(largest(x, block) / F32(448), F32(least)))
    values = e4m3(x / scales.repeat(block, axis=1))
    return raw(values), raw(scales), values.astype(np.float64) * scales.repeat(block, axis=1)


def fp8_ds_mla(rows, rule=power_of_two_from):
    *stored, latent = block_e4m3(rows[:, :512].astype(F32), 128, rule)
    rope = rows[:, 512:].astype(F32).astype(ml_dtypes.bfloat16)
    return np.hstack([*stored, raw(rope)]), np.hstack([latent, rope.astype(np.float64)])


def fp8_ds_v4(rows):
    """The row's 576 bytes, and then its 8 of scales."""
    first, last = rows[:, :448].astype(F32), rows[:, 448:].astype(F32).astype(ml_dtypes.bfloat16)
    scales = power_of_two_from(np.maximum(largest(first, 64), F32(1e-4)) / F32(448))
    values = e4m3(first / scales.repeat(64, axis=1))
    stored = (
        raw(values),
        raw(last),
        raw(scales.astype(ml_dtypes.float8_e8m0fnu)),
        np.zeros((len(rows), 1), "u1"),
    )
    meant = values.astype(np.float64) * scales.repeat(64, axis=1), last.astype(np.float64)
    return np.hstack(stored), np.hstack(meant)


def nvfp4_ds_mla(rows):
    latent, rope = rows[:, :512].astype(F32), e4m3(rows[:, 512:].astype(F32))
    scales = e4m3(np.maximum(largest(latent, 16) / F32(6), F32(2**-9)))
    each = scales.astype(F32).repeat(16, axis=1)
    values, stored = e2m1(latent / each), np.zeros((len(rows), 352), np.uint8)
    stored[:, :256], stored[:, 256:320] = nibbles(values), raw(rope)
    for block in range(32):
        stored[:, 320 + 8 * (block % 4) + block // 4] = raw(scales)[:, block]
    return stored, np.hstack([values.astype(np.float64) * each, rope.astype(np.float64)])


def index_keys(kv_format, keys):
    """The bytes of the values, those of the scales, and what they stand for."""
    keys = keys.astype(F32)
    if kv_format == "fp8":
        return block_e4m3(keys, keys.shape[1], least=1e-4 / 448)
    scales = power_of_two_from(np.maximum(largest(keys, 32) / F32(6), F32(2**-126)))
    values = e2m1(keys / scales.repeat(32, axis=1))
    meant = values.astype(np.float64) * scales.repeat(32, axis=1)
    return nibbles(values), raw(scales.astype(ml_dtypes.float8_e8m0fnu)), meant
