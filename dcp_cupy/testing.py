"""The check of `dcp-cupy verify`, for test suites."""

from typing import Any

import numpy as np

from dcp_cupy._arrays import Array, is_on_gpu
from dcp_cupy._interop.foreign import from_dlpack

__all__ = ["assert_attention_close"]

_ARRAYS = "lse", "partials", "lses", "sinks", "alibi_slopes", "indices"


def assert_attention_close(out: Any, q: Any, k: Any, v: Any, **options: Any) -> None:
    """Raises AssertionError, with the first wrong stage and its likely cause, unless `out` matches float64.

    Arrays may be any DLPack producer's, on either device. Input that cannot be used raises ValueError.

    Args:
        out: `[T, H, Dv]`, for the last T tokens of one request.
        q: `[T, H, D]`.
        k, v: `[L, kv_heads, D]` and `[L, kv_heads, Dv]`, unsharded. For MLA, `v` may be None.

    Options:
        scale, window, softcap, alibi_slopes, sinks, indices: as for `reference.attention`.
        partials, lses: each rank's result before the merge, `[W, T, H, Dv]` and `[W, T, H]`.
        lse: the final one, `[T, H]`.
        ranks, interleave: how the tokens were dealt. `ranks` is by default that of `partials`.
        lse_base: "e" or "2".
        partials_exclude_new: the shards hold only the tokens before this step's, which the engine attends
            to apart.
        heads_first: the arrays have heads before tokens. It is needed only if their shapes fit both ways.
        head_dim: needed only if both `q` and `k` have their heads joined with their columns.
        dtype: whose tolerance applies; by default the coarsest that the values fit.
        tolerance: the relative error allowed, in the place of that.
    """
    # Only now, so that `import dcp_cupy` does not load the verifier.
    from dcp_cupy._verify import dump, files, verdict, whole

    __tracebackhide__ = True  # pytest then shows the caller's line
    given = {"out": out, "q": q, "k": k, "v": v} | {name: options.pop(name, None) for name in _ARRAYS}
    if unknown := options.keys() - vars(dump.Options()).keys():
        raise TypeError(f"assert_attention_close has no option {sorted(unknown)[0]!r}")
    arrays = {name: _on_host(x) for name, x in given.items() if x is not None}
    stated = dump.Options(**options)
    tensors = files.Tensors("the call", arrays, arrays.__getitem__, stated.dtype)
    if (found := verdict.judge(whole.read(tensors, stated), stated)).stage is not None:
        raise AssertionError(f"attention does not match float64\n{found}")


def _on_host(value: Any) -> Array:
    if isinstance(value, list | tuple):
        return np.array([_on_host(each) for each in value])
    value = from_dlpack(value) if hasattr(value, "__dlpack__") else value
    return value.get() if is_on_gpu(value) else np.asarray(value)
