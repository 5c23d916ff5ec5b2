"""Checks the arrays that a layer is given."""

from collections.abc import Sequence
from typing import Any

from dcp_cupy._arrays import Array, check_array, check_writable
from dcp_cupy._attention.spec import MLA, Spec
from dcp_cupy._exchange.heads import query_parts
from dcp_cupy._groups.group import Group


def check_cache_arrays(group: Group, spec: Spec, page_size: int, arrays: Sequence[Array]) -> None:
    shapes = spec._slot_shapes()
    if len(arrays) != len(shapes):
        wanted = "one array" if len(shapes) == 1 else "two arrays, K and V"
        raise TypeError(f"wrap_cache takes {wanted}, got {len(arrays)}")
    pages: int | str = "pages"
    for (name, shape), array in zip(shapes.items(), arrays, strict=True):
        check_array(group.xp, name, array, (pages, page_size, *shape), spec.dtype)
        check_writable(name, array)
        if array.size and array.shape[-1] > 1 and array.strides[-1] != array.itemsize:
            raise ValueError(f"the last axis of {name} must be contiguous, got strides {array.strides}")
        pages = len(array)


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
