"""What kind of attention a layer has."""

from dataclasses import dataclass
from typing import Any

from dcp_cupy._arrays import DType, data_type, integer, real


@dataclass(frozen=True, init=False)
class GQA:
    """Grouped-query attention, which includes multi-head and multi-query attention.

    Args:
        q_heads: H, the query heads of the whole group.
        kv_heads: the KV heads, which every rank holds. Query head h reads `h // (H / kv_heads)`.
        head_dim: the width of queries and keys.
        dtype: bfloat16, float16 or float32, as a string or a NumPy type.
        scale: multiplies each dot product; by default `head_dim ** -0.5`.
        v_dim: the width of values and of the output; by default `head_dim`.
    """

    q_heads: int
    kv_heads: int
    head_dim: int
    dtype: DType
    scale: float
    v_dim: int

    def __init__(
        self,
        q_heads: int,
        kv_heads: int,
        head_dim: int,
        *,
        dtype: Any = "bfloat16",
        scale: float | None = None,
        v_dim: int | None = None,
    ) -> None:
        head_dim = integer("head_dim", head_dim)
        vars(self).update(
            q_heads=integer("q_heads", q_heads),
            kv_heads=integer("kv_heads", kv_heads),
            head_dim=head_dim,
            dtype=data_type("dtype", dtype),
            scale=head_dim**-0.5 if scale is None else real("scale", scale),
            v_dim=head_dim if v_dim is None else integer("v_dim", v_dim),
        )
        if self.q_heads % self.kv_heads:
            raise ValueError(f"q_heads must be a multiple of kv_heads, got {q_heads} and {kv_heads}")
