"""Checks the arrays that a layer is given."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dcp_cupy._arrays import Array, check_array, real
from dcp_cupy._attention.spec import MLA, Spec
from dcp_cupy._exchange.arguments import device_integers
from dcp_cupy._exchange.heads import query_parts
from dcp_cupy._formats import Scales
from dcp_cupy._groups.group import Group


def check_scales(spec: Spec, k_scale: Any, v_scale: Any) -> Scales:
    given = {name: x for name, x in {"k_scale": k_scale, "v_scale": v_scale}.items() if x is not None}
    if given and not spec._format.has_cache_scales:
        raise ValueError(f'{next(iter(given))} is only for kv_format="fp8", not for {spec.kv_format!r}')
    scales = {name: _scale(name, value) for name, value in given.items()}
    if not isinstance(spec, MLA):
        return scales.get("k_scale", 1.0), scales.get("v_scale", 1.0)
    if len(set(scales.values())) > 1:
        raise ValueError(f"MLA's values are part of its keys, so the scales must be equal, got {scales}")
    return (next(iter(scales.values()), 1.0),) * 2


def _scale(name: str, value: Any) -> float:
    """Checkpoints keep a scale as an array of one number."""
    scale = real(name, value.item() if getattr(value, "size", 0) == 1 else value, positive=True)
    if not 2**-64 <= scale <= 2**64:
        raise ValueError(f"{name} must be from 2**-64 to 2**64, got {scale}")
    return float(np.float32(scale))


def check_indices(group: Group, indices: Any, rows: int, max_topk: int) -> Array:
    indices = device_integers(group, "indices", indices, (rows, "k"))
    if not max_topk or indices.shape[1] > max_topk:
        raise ValueError(f"indices has {indices.shape[1]} columns, but max_topk is {max_topk}")
    return indices


def check_queries(
    group: Group, spec: Spec, q: Any, width: int, head_counts: Sequence[int]
) -> dict[str, Array]:
    """The one or two parts of `q`, by name."""
    parts = query_parts(group, q, spec.dtype)
    shapes = [part.shape for part in parts.values()]
    if len(parts) > 2:
        raise ValueError(f"q must be one array or two parts, got {len(parts)}")
    if (got := sum([shape[2] for shape in shapes])) != width:
        raise ValueError(f"q must be {width} wide, got {got}")
    if shapes[0][1] not in head_counts:
        raise ValueError(f"q must have {' or '.join(map(str, head_counts))} heads, got {shapes[0][1]}")
    return parts


def check_tokens(group: Group, spec: Spec, kv: Any, rows: int | str) -> dict[str, Array]:
    """The two parts of `kv`, by name."""
    shapes = spec._token_shapes()
    if not isinstance(kv, tuple | list) or len(kv) != 2:
        raise TypeError(f"kv must be a pair ({', '.join(shapes)}), got {type(kv).__name__}")
    parts = dict(zip(shapes, kv, strict=True))
    for name, shape in shapes.items():
        if parts[name] is None and shape == (0,):  # MLA with no rope part
            parts[name] = kv[0][:, :0]
        check_array(group.xp, name, parts[name], (rows, *shape), spec.dtype)
        rows = len(parts[name])
    return parts


def check_up_proj(group: Group, spec: Spec, up_proj: Any, heads: Any) -> dict[str, Array]:
    """MLA's two weights, by name."""
    if not isinstance(spec, MLA):
        if up_proj is not None:
            raise ValueError("up_proj is only for MLA")
        return {}
    if not isinstance(up_proj, tuple | list) or len(up_proj) != 2:
        raise TypeError(f"MLA's prefill needs up_proj=(w_uk, w_uv), got {type(up_proj).__name__}")
    weights = dict(zip(("w_uk", "w_uv"), up_proj, strict=True))
    for name, weight in weights.items():
        check_array(group.xp, name, weight, (heads, spec.latent_dim, "width"), spec.dtype)
        if not weight.size:
            raise ValueError(f"{name} must not be empty, got shape {list(weight.shape)}")
        heads = len(weight)
    return weights
