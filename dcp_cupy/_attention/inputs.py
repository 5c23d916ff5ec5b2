"""Checks the arrays that a layer is given."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dcp_cupy._arrays import BYTE, FLOAT32, INT32_MAX, Array, is_on_gpu, real, type_name
from dcp_cupy._attention.spec import MLA, MOST_SCALE, Spec, with_head_axis
from dcp_cupy._exchange.heads import query_parts
from dcp_cupy._formats import Scale, Scales
from dcp_cupy._launches import Call
from dcp_cupy._step import Geometry


def check_scales(spec: Spec, k_scale: Any, v_scale: Any) -> Scales:
    given = {name: x for name, x in {"k_scale": k_scale, "v_scale": v_scale}.items() if x is not None}
    if given and not spec._format.has_cache_scales:
        raise ValueError(f'{next(iter(given))} is only for kv_format="fp8", not for {spec.kv_format!r}')
    heads = 1 if isinstance(spec, MLA) else spec.kv_heads
    scales = {name: _cache_scale(name, value, heads) for name, value in given.items()}
    for name, scale in scales.items():
        if name == "k_scale" or isinstance(spec, MLA):
            real(f"scale times {name}", spec.scale * np.max(scale), most=MOST_SCALE)
    if not isinstance(spec, MLA):
        return scales.get("k_scale", 1.0), scales.get("v_scale", 1.0)
    if len(set(scales.values())) > 1:
        raise ValueError(f"MLA's values are part of its keys, so the scales must be equal, got {scales}")
    return (next(iter(scales.values()), 1.0),) * 2


def _cache_scale(name: str, value: Any, heads: int) -> Scale:
    if not isinstance(value, tuple | list) and getattr(value, "size", 1) == 1:
        return as_scale(name, value)
    values = value if isinstance(value, tuple | list) else value.reshape(-1).tolist()
    if len(values) != heads:
        raise ValueError(f"{name} must be one number, or one for each of {heads} KV heads, got {len(values)}")
    scales = tuple(as_scale(f"{name}[{head}]", each) for head, each in enumerate(values))
    return scales if heads > 1 else scales[0]


def as_scale(name: str, value: Any) -> float:
    """Checkpoints keep a scale as an array of one number."""
    scale = real(name, value.item() if getattr(value, "size", 0) == 1 else value, positive=True)
    if not 2**-64 <= scale <= 2**64:
        raise ValueError(f"{name} must be from 2**-64 to 2**64, got {scale}")
    return float(np.float32(scale))


def as_q_scale(value: Any) -> float:
    if is_on_gpu(value):
        raise TypeError("q_scale must be on the host, or every call would wait for the GPU")
    return as_scale("q_scale", value)


def check_q_scale(g: Geometry, q_scale: Any, k_scale: Any) -> float | None:
    """None unless the queries are fp8."""
    if not g.fp8_queries:
        if q_scale is not None:
            raise ValueError('q_scale is only for q_format="fp8"')
        return None
    both = as_scale("q_scale times k_scale", (q_scale or 1) * k_scale)  # the kernels take it for k_scale
    real("scale times q_scale and k_scale", g.scoring.scale * both, most=MOST_SCALE)
    return q_scale or 1.0


def check_indices(call: Call, name: str, indices: Array, max_topk: int) -> None:
    """After `check_queries`."""
    _, rows = call.rows or ("", "T")
    if indices is not None and (call.input(name, indices, (rows, "k")).shape[1] > max_topk or not max_topk):
        raise ValueError(f"{name} has {indices.shape[1]} columns, but max_topk is {max_topk}")


def check_bias(call: Call, g: Geometry, bias: Array, rows: int, heads: int) -> Array:
    """As [1 or T, heads, n], or None if it adds nothing. `heads` are those of `q`."""
    if bias is None:
        return None
    shape = (rows, "heads", "n") if getattr(bias, "ndim", 0) == 3 else ("heads", "n")
    counts, dtypes = dict.fromkeys((heads, g.q_heads)), tuple(dict.fromkeys((FLOAT32, g.dtype)))
    if call.input("rel_bias", bias, shape, dtypes).shape[-2] not in counts:
        raise ValueError(f"rel_bias must have {' or '.join(map(str, counts))} heads, got {bias.shape[-2]}")
    if abs(bias.strides[-1]) > INT32_MAX:
        raise ValueError(f"the last axis of rel_bias must have a stride below 2 GiB, got {bias.strides[-1]}")
    return None if not bias.size else bias if bias.ndim == 3 else bias[None]


def check_queries(call: Call, g: Geometry, q: Any, width: int, head_counts: Sequence[int]) -> Sequence[Array]:
    """The one or two parts of `q`."""
    first = q[0] if isinstance(q, tuple | list) and q else q
    is_rounded = g.fp8_queries and getattr(first, "itemsize", None) == 1
    parts = query_parts(call, q, BYTE if is_rounded else g.dtype)
    if len(parts) > 2:
        raise ValueError(f"q must be one array or two parts, got {len(parts)}")
    if (got := sum(part.shape[2] for part in parts)) != width:
        raise ValueError(f"q must be {width} wide, got {got}")
    if parts[0].shape[1] not in head_counts:
        raise ValueError(f"q must have {' or '.join(map(str, head_counts))} heads, got {parts[0].shape[1]}")
    call.rows = "q", len(parts[0])
    return parts


def check_tokens(call: Call, spec: Spec, kv: Any, owner: str = "") -> Sequence[Array]:
    """The two parts of `kv`, each with an axis of KV heads. `owner` goes before their names."""
    shapes, parts = spec._token_shapes(), []
    rows: int | str = "T"
    if not isinstance(kv, tuple | list) or len(kv) != 2:
        raise TypeError(f"{owner}kv must be a pair ({', '.join(shapes)}), got {type_name(kv)}")
    for (name, shape), part in zip(shapes.items(), kv, strict=True):
        part = kv[0][:, :0] if part is None and shape == (0,) else part  # MLA with no rope part
        parts.append(call.input(owner + name, part, (rows, *shape), spec.dtype))
        rows = len(part)
    return with_head_axis(parts)


def check_up_proj(call: Call, spec: Spec, up_proj: Any, heads: int | str, q: Any) -> Sequence[Array]:
    """MLA's two weights, if it has them."""
    if not isinstance(spec, MLA):
        if up_proj is not None:
            raise ValueError("up_proj is only for MLA")
        return ()
    absorbed, parts = spec.latent_dim + spec.rope_dim, q if isinstance(q, tuple | list) else [q]
    if up_proj is None and sum(sum(getattr(part, "shape", ())[-1:]) for part in parts) == absorbed:
        return ()
    if not isinstance(up_proj, tuple | list) or len(up_proj) != 2:
        raise TypeError(
            f"unless q is absorbed, and so {absorbed} wide, MLA's prefill needs up_proj=(w_uk, w_uv), "
            f"got {type_name(up_proj)}"
        )
    for name, weight in zip(("w_uk", "w_uv"), up_proj, strict=True):
        if not call.input(name, weight, (heads, spec.latent_dim, "width"), spec.dtype).size:
            raise ValueError(f"{name} must not be empty, got shape {list(weight.shape)}")
        heads = len(weight)
    return up_proj
