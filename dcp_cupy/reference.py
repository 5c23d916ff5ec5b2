"""Unsharded attention in float64, to check against. It shares no arithmetic with what it checks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcp_cupy._interop.foreign import takes_foreign

__all__ = ["attention"]


def _on_host(array: Any) -> NDArray[np.float64]:
    on_host = array.get() if hasattr(array, "__cuda_array_interface__") else array
    return np.asarray(on_host).astype(np.float64, copy=False)


def _float64(name: str, array: Any) -> NDArray[np.float64]:
    result = _on_host(array)
    if result.ndim != 3:
        raise ValueError(f"{name} must have 3 axes, got shape {list(result.shape)}")
    return result


def _check_values(name: str, values: NDArray[Any]) -> None:
    """Refuses NaN and infinity, but for a sink of -inf."""
    is_valid = np.isfinite(values) | ((values == -np.inf) & (name == "sinks"))
    if not is_valid.all():
        at, wanted = int(is_valid.argmin()), "finite, or -inf for none" if name == "sinks" else "finite"
        raise ValueError(f"{name} must be {wanted}, got {values.flat[at]}" + f" at {at}" * (values.ndim > 0))


def _per_head(name: str, values: Any, heads: int) -> NDArray[np.float64]:
    result = _on_host(values)
    if result.shape != (heads,):
        raise ValueError(f"{name} must have shape [{heads}], got {list(result.shape)}")
    _check_values(name, result)
    return result


@takes_foreign
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    indices: Any = None,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Causal attention for one request.

    Args:
        q: `[T, H, D]`, the request's last T queries.
        k: `[L, kv_heads, D]`.
        v: `[L, kv_heads, Dv]`.
        scale: multiplies each dot product; by default `D ** -0.5`.
        window: a query sees only this many keys, its own included.
        softcap: c turns a scaled score s into `c * tanh(s / c)`.
        alibi_slopes: `[H]`; then adds `slope * (key position - query position)`.
        sinks: `[H]`, one more score for each head, whose value is 0. -inf is no sink.
        indices: `[T, k]`; a query sees only these of its positions. With none it gets 0 and an LSE of -inf.

    Returns:
        The output `[T, H, Dv]` and the natural-log LSE `[T, H]`, as NumPy arrays. As in a layer, NaN in a
        query, or in a key or a value that it sees, gives NaN. Options that are not finite are refused.
    """
    q, k, v = _float64("q", q), _float64("k", k), _float64("v", v)
    (tokens, heads, dim), (length, kv_heads, _) = q.shape, k.shape
    if k.shape[2] != dim or v.shape[:2] != k.shape[:2] or not kv_heads or heads % kv_heads or tokens > length:
        raise ValueError(
            "q, k and v must be [T, H, D], [L, kv_heads, D] and [L, kv_heads, Dv], with T at most L and H a "
            f"multiple of kv_heads, got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    if (window is not None and not window >= 1) or (softcap is not None and not softcap > 0):
        raise ValueError(f"window and softcap must be above 0, got {window} and {softcap}")
    scale = dim**-0.5 if scale is None else float(scale)
    _check_values("scale", np.array(scale))
    _check_values("softcap", np.array(float(softcap or 1)))
    slopes = np.zeros(heads) if alibi_slopes is None else _per_head("alibi_slopes", alibi_slopes, heads)
    sinks = np.full(heads, -np.inf) if sinks is None else _per_head("sinks", sinks, heads)

    picks = None if indices is None else _on_host(indices)
    if picks is not None and (picks.ndim != 2 or len(picks) != tokens):
        raise ValueError(f"indices must have shape [{tokens}, k], got {list(picks.shape)}")
    if picks is not None:
        _check_values("indices", picks)

    out, lse = np.zeros((tokens, heads, v.shape[2])), np.full((tokens, heads), -np.inf)
    for t in range(tokens):
        end = length - tokens + t + 1
        first = 0 if window is None else max(0, end - window)
        positions = np.arange(first, end)
        if picks is not None:
            positions = positions[np.isin(positions, picks[t])]
        if not len(positions):
            continue
        seen = slice(first, end) if picks is None else positions
        with np.errstate(all="ignore"):
            dots = q[t].reshape(kv_heads, -1, dim) @ k[seen].transpose(1, 2, 0)
            scores = dots.reshape(heads, -1) * scale
            if softcap is not None:
                scores = softcap * np.tanh(scores / softcap)
            scores += np.outer(slopes, positions - (end - 1))
            peak = np.maximum(scores.max(axis=1), sinks)
            weights = np.exp(scores - peak[:, None])
            total = weights.sum(axis=1) + np.exp(sinks - peak)
            mixed = weights.reshape(kv_heads, -1, len(positions)) @ v[seen].transpose(1, 0, 2)
            out[t], lse[t] = mixed.reshape(heads, -1) / total[:, None], peak + np.log(total)
    return out, lse
