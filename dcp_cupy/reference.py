"""Unsharded attention in float64, to check against. It shares no code with what it checks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

__all__ = ["attention"]


def _float64(name: str, array: Any) -> NDArray[np.float64]:
    on_host = array.get() if hasattr(array, "__cuda_array_interface__") else array
    result = np.asarray(on_host).astype(np.float64)
    if result.ndim != 3:
        raise ValueError(f"{name} must have 3 axes, got shape {list(result.shape)}")
    return result


def attention(
    q: Any, k: Any, v: Any, *, scale: float | None = None
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Causal attention for one request.

    Args:
        q: `[T, H, D]`, the request's last T queries.
        k: `[L, kv_heads, D]`.
        v: `[L, kv_heads, Dv]`.
        scale: multiplies each dot product; by default `D ** -0.5`.

    Returns:
        The output `[T, H, Dv]` and the natural-log LSE `[T, H]`, as NumPy arrays.
    """
    q, k, v = _float64("q", q), _float64("k", k), _float64("v", v)
    (tokens, heads, dim), (length, kv_heads, _) = q.shape, k.shape
    if k.shape[2] != dim or v.shape[:2] != k.shape[:2] or not kv_heads or heads % kv_heads or tokens > length:
        raise ValueError(
            "q, k and v must be [T, H, D], [L, kv_heads, D] and [L, kv_heads, Dv], with T at most L and H a "
            f"multiple of kv_heads, got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    scale = dim**-0.5 if scale is None else float(scale)
    out, lse = np.zeros((tokens, heads, v.shape[2])), np.full((tokens, heads), -np.inf)
    for t in range(tokens):
        seen = slice(0, length - tokens + t + 1)
        with np.errstate(all="ignore"):
            scores = q[t].reshape(kv_heads, -1, dim) @ k[seen].transpose(1, 2, 0) * scale
            peak = scores.max(axis=2, keepdims=True)
            weights = np.exp(scores - peak)
            total = weights.sum(axis=2, keepdims=True)
            out[t] = (weights @ v[seen].transpose(1, 0, 2) / total).reshape(heads, -1)
            lse[t] = (peak + np.log(total)).reshape(heads)
    return out, lse
