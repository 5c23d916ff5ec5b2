"""Unsharded attention in float64, to check against. It shares no arithmetic with what it checks."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcp_cupy._interop.foreign import takes_foreign

__all__ = ["attention"]

_Integers = NDArray[np.int64]


def _on_host(array: Any) -> NDArray[np.float64]:
    on_host = array.get() if hasattr(array, "__cuda_array_interface__") else array
    return np.asarray(on_host).astype(np.float64, copy=False)


def _float64(name: str, array: Any) -> NDArray[np.float64]:
    result = _on_host(array)
    if result.ndim != 3:
        raise ValueError(f"{name} must have 3 axes, got shape {list(result.shape)}")
    return result


def _check_values(name: str, values: NDArray[Any]) -> None:
    """Refuses NaN and infinity, but for a sink or a bias of -inf."""
    meaning = {"sinks": "for none", "rel_bias": "to hide a key"}.get(name)
    is_valid = np.isfinite(values) | ((values == -np.inf) & bool(meaning))
    if not is_valid.all():
        at, wanted = int(is_valid.argmin()), f"finite, or -inf {meaning}" if meaning else "finite"
        raise ValueError(f"{name} must be {wanted}, got {values.flat[at]}" + f" at {at}" * (values.ndim > 0))


def _per_head(name: str, values: Any, heads: int) -> NDArray[np.float64]:
    result = _on_host(values)
    if result.shape != (heads,):
        raise ValueError(f"{name} must have shape [{heads}], got {list(result.shape)}")
    _check_values(name, result)
    return result


def _per_query(name: str, values: Any, least: int, most: Any) -> _Integers:
    """`most` has a limit for each query."""
    result = _on_host(values)
    if result.shape != most.shape:
        raise ValueError(f"{name} must have shape [{len(most)}], got {list(result.shape)}")
    for t in np.flatnonzero(~((least <= result) & (result <= most) & (result == np.floor(result)))):
        raise ValueError(f"{name}[{t}] must be an integer from {least} to {most[t]}, got {result[t]:g}")
    return result.astype(np.int64)


def _visible(tokens: int, length: int, key_range: Any, parents: Any) -> Iterator[tuple[_Integers, _Integers]]:
    """For each query, the stored positions that its mask allows, and how far behind it each one lies."""
    context = length - tokens
    if parents is not None:
        if key_range is not None:
            raise ValueError("parents excludes key_range")
        paths: dict[int, list[int]] = {-1: []}
        for t, parent in enumerate(_per_query("parents", parents, -1, np.arange(tokens) - 1).tolist()):
            paths[t] = [*paths[parent], context + t]
            positions = np.append(np.arange(context), paths[t])
            yield positions, np.arange(len(positions))[::-1]
        return
    first, end = np.zeros(tokens, np.int64), np.arange(context, length) + 1
    if key_range is not None:
        if not isinstance(key_range, tuple | list) or len(key_range) != 2 or key_range[1] is None:
            raise TypeError("key_range must be a pair (first or None, end)")
        if key_range[0] is not None:
            first = _per_query("key_range[0]", key_range[0], 0, np.full(tokens, 2**31 - 1))
        end = _per_query("key_range[1]", key_range[1], 0, np.full(tokens, length))
    for t in range(tokens):
        positions = np.arange(first[t], end[t])
        yield positions, context + t - positions


def _bias(rel_bias: Any, tokens: int, heads: int) -> NDArray[np.float64]:
    bias = np.zeros((heads, 0)) if rel_bias is None else _on_host(rel_bias)
    if bias.shape[:-1] not in ((heads,), (tokens, heads)):
        raise ValueError(
            f"rel_bias must have shape [{heads}, n] or [{tokens}, {heads}, n], got {list(bias.shape)}"
        )
    _check_values("rel_bias", bias)
    return np.broadcast_to(bias, (tokens, heads, bias.shape[-1]))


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
    key_range: Any = None,
    parents: Any = None,
    rel_bias: Any = None,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Attention for one request, which is causal unless there is a `key_range` or `parents`.

    Args:
        q: `[T, H, D]`, whose query t is at position L - T + t.
        k: `[L, kv_heads, D]`.
        v: `[L, kv_heads, Dv]`.
        scale: multiplies each dot product; by default `D ** -0.5`.
        window: a query sees no key that lies this many positions behind it, or more.
        softcap: c turns a scaled score s into `c * tanh(s / c)`.
        alibi_slopes: `[H]`; then adds `slope * (key position - query position)`.
        sinks: `[H]`, one more score for each head, whose value is 0. -inf is no sink.
        indices: `[T, k]`; a query sees only these of its positions. With none it gets 0 and an LSE of -inf.
        key_range: `(first, end)`, each `[T]`; query t sees the positions from `first[t]` up to `end[t]`.
            `first` may be None for zeros, and T may exceed L.
        parents: `[T]`, each query's parent among the queries, or -1. A query sees the context, its ancestors
            and itself, and for windows and biases a node's position follows from its depth.
        rel_bias: `[H, n]` or `[T, H, n]`; last adds `rel_bias[..., d]` for a key that lies d positions
            behind its query, if 0 <= d < n. -inf hides the key.

    Returns:
        The output `[T, H, Dv]` and the natural-log LSE `[T, H]`, as NumPy arrays. As in a layer, NaN in a
        query, or in a key or a value that it sees, gives NaN. Options that are not finite are refused.
    """
    q, k, v = _float64("q", q), _float64("k", k), _float64("v", v)
    (tokens, heads, dim), (length, kv_heads, _) = q.shape, k.shape
    too_many = tokens > length and key_range is None
    if k.shape[2] != dim or v.shape[:2] != k.shape[:2] or not kv_heads or heads % kv_heads or too_many:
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
    bias = _bias(rel_bias, tokens, heads)

    picks = None if indices is None else _on_host(indices)
    if picks is not None and (picks.ndim != 2 or len(picks) != tokens):
        raise ValueError(f"indices must have shape [{tokens}, k], got {list(picks.shape)}")
    if picks is not None:
        _check_values("indices", picks)

    out, lse = np.zeros((tokens, heads, v.shape[2])), np.full((tokens, heads), -np.inf)
    for t, (positions, behind) in enumerate(_visible(tokens, length, key_range, parents)):
        if window is not None:
            positions, behind = positions[behind < window], behind[behind < window]
        if picks is not None:
            is_picked = np.isin(positions, picks[t])
            positions, behind = positions[is_picked], behind[is_picked]
        if not len(positions):
            continue
        is_run = positions[-1] - positions[0] + 1 == len(positions)  # which needs no copy
        seen = slice(positions[0], positions[-1] + 1) if is_run else positions
        added, is_near = np.outer(-slopes, behind), (behind >= 0) & (behind < bias.shape[2])
        added[:, is_near] += bias[t][:, behind[is_near]]
        with np.errstate(all="ignore"):
            dots = q[t].reshape(kv_heads, -1, dim) @ k[seen].transpose(1, 2, 0)
            scores = dots.reshape(heads, -1) * scale
            if softcap is not None:
                scores = softcap * np.tanh(scores / softcap)
            scores += added
            peak = np.maximum(scores.max(axis=1), sinks)
            weights = np.exp(scores - peak[:, None])
            total = weights.sum(axis=1) + np.exp(sinks - peak)
            mixed = weights.reshape(kv_heads, -1, len(positions)) @ v[seen].transpose(1, 0, 2)
            out[t], lse[t] = mixed.reshape(heads, -1) / total[:, None], peak + np.log(total)
        all_hidden = np.isneginf(added).all(axis=1)
        out[t, all_hidden], lse[t, all_hidden] = 0, -np.inf
    return out, lse
