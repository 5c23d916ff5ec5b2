"""The check of `dcp-cupy verify`, for test suites."""

from typing import Any

import numpy as np

from dcp_cupy._arrays import Array, is_on_gpu
from dcp_cupy._interop.foreign import from_dlpack

__all__ = ["assert_attention_close"]

_ARRAYS = "lse", "partials", "lses", "sinks", "alibi_slopes", "indices", "parents", "rel_bias"
_SCALES = "k_scale", "v_scale"


def assert_attention_close(out: Any, q: Any, k: Any, v: Any, **options: Any) -> None:
    """Raises AssertionError, with the first wrong stage and its likely cause, unless `out` matches float64.

    Arrays may be any DLPack producer's, on either device. Input that cannot be used raises ValueError.

    Args:
        out: `[T, H, Dv]`, for the last T tokens of one request, or for any T queries with a `key_range`.
        q: `[T, H, D]`.
        k, v: `[L, kv_heads, D]` and `[L, kv_heads, Dv]`, unsharded. For MLA, `v` may be None.

    Options:
        scale, window, softcap, alibi_slopes, sinks, indices, key_range, parents, rel_bias: as for
            `reference.attention`.
        partials, lses: each rank's result before the merge, `[W, T, H, Dv]` and `[W, T, H]`.
        lse: the final one, `[T, H]`.
        ranks, interleave: how the tokens were dealt. `ranks` is by default that of `partials`.
        lse_base: "e" or "2".
        partials_exclude_new: the shards hold only the tokens before this step's, which the engine attends
            to apart.
        heads_first: the arrays have heads before tokens. It is needed only if their shapes fit both ways.
        head_dim: needed only if both `q` and `k` have their heads joined with their columns.
        kv_format: `k` and `v` are uint8, the bytes of a cache in this format.
        k_scale, v_scale: for "fp8", one number or one for each KV head. For "fp8_ds_v4", `k_scale` is the
            second array, unless each token of `k` ends with its scales.
        dtype: whose tolerance applies; by default the coarsest that the values fit.
        tolerance: the relative error allowed, in the place of that.
    """
    # Only now, so that `import dcp_cupy` does not load the verifier.
    from dcp_cupy._verify import dump, files, verdict, whole

    __tracebackhide__ = True  # pytest then shows the caller's line
    given = {"out": out, "q": q, "k": k, "v": v} | {
        name: options.pop(name, None) for name in _ARRAYS + _SCALES
    }
    given["key_range"] = _with_first(options.pop("key_range", None))
    if unknown := options.keys() - vars(dump.Options()).keys():
        raise TypeError(f"assert_attention_close has no option {sorted(unknown)[0]!r}")
    arrays = {name: _on_host(x) for name, x in given.items() if x is not None}
    stated = dump.Options(**options)
    tensors = files.Tensors("the call", arrays, arrays.__getitem__, stated.dtype)
    request = whole.read(tensors, stated)
    for name in filter(_SCALES.__contains__, tensors.unused):
        raise ValueError(f"{name} has no meaning for this k with kv_format={stated.kv_format!r}")
    if (found := verdict.judge(request, stated)).stage is not None:
        raise AssertionError(f"attention does not match float64\n{found}")


def _with_first(key_range: Any) -> Any:
    """As a dump has it, with zeros in the place of None."""
    if not isinstance(key_range, list | tuple):
        return key_range
    if len(key_range) != 2 or key_range[1] is None:
        raise ValueError("key_range must be a pair (first or None, end)")
    end = _on_host(key_range[1])
    first = np.zeros_like(end) if key_range[0] is None else _on_host(key_range[0])
    if first.shape != end.shape:
        raise ValueError(
            f"key_range's first and end must have one shape, got {list(first.shape)} and {list(end.shape)}"
        )
    return first, end


def _on_host(value: Any) -> Array:
    if isinstance(value, list | tuple):
        return np.array([_on_host(each) for each in value])
    value = from_dlpack(value) if hasattr(value, "__dlpack__") else value
    return value.get() if is_on_gpu(value) else np.asarray(value)
