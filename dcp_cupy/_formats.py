"""The table of cache formats. docs/formats.md has the bytes.

A new format needs a row here and a codec in _ops/cpu/codecs.py. No kernel takes it until both the kernel's
source and its row in _ops/cuda/kernels.py say so.
"""

from dataclasses import dataclass

from dcp_cupy._arrays import one_of
from dcp_cupy._constants import ROPE_DIM

Scale = float | tuple[float, ...]  # for a whole cache, or for each of its KV heads
Scales = tuple[Scale, Scale]  # of the keys, and of the values
UNSCALED = (1.0, 1.0)
INDEX_BLOCK = 32  # values that share a scale in mxfp4


@dataclass(frozen=True)
class Format:
    macro: str  # its name in CUDA
    name: str | None  # as `kv_format`; None keeps the layer's own type, and all others are stored as bytes
    layers: tuple[str, ...]
    has_cache_scales: bool = False  # whether it takes `k_scale` and `v_scale`
    row_bytes: int = 0  # if it holds DeepSeek's latent and rope part as one row
    rope_dim: int = ROPE_DIM  # of such a row
    scale_bytes: int = 0  # if such a row has its scales in a second array


FORMATS = (
    PLAIN := Format("PLAIN", None, ("GQA", "MLA")),
    FP8 := Format("FP8", "fp8", ("GQA", "MLA"), has_cache_scales=True),
    FP8_DS_MLA := Format("FP8_DS_MLA", "fp8_ds_mla", ("MLA",), row_bytes=656),
    NVFP4_DS_MLA := Format("NVFP4_DS_MLA", "nvfp4_ds_mla", ("MLA",), row_bytes=352),
    FP8_DS_V4 := Format("FP8_DS_V4", "fp8_ds_v4", ("MLA",), row_bytes=576, rope_dim=0, scale_bytes=8),
    INDEX_FP8 := Format("INDEX_FP8", "fp8", ("Indexer",)),
    INDEX_MXFP4 := Format("INDEX_MXFP4", "mxfp4", ("Indexer",)),
)


def has_head_scales(scales: Scales) -> bool:
    return isinstance(scales[0], tuple) or isinstance(scales[1], tuple)


def names_for(layer: str) -> list[str]:
    return [each.name for each in FORMATS if each.name and layer in each.layers]


def find_format(layer: str, kv_format: str | None) -> Format:
    if kv_format is not None or layer not in PLAIN.layers:
        one_of("kv_format", kv_format, names_for(layer))
    return next(each for each in FORMATS if each.name == kv_format and layer in each.layers)


def index_bytes(index_format: Format, dim: int) -> tuple[int, int]:
    """The bytes of an indexer's key: its values, and its scales."""
    return {INDEX_FP8: (dim, 4), INDEX_MXFP4: (dim // 2, dim // INDEX_BLOCK)}[index_format]
