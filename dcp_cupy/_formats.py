"""The forms in which caches hold tokens. docs/formats.md has the bytes."""

# For attention, in the order of kernels/kv/format.cuh.
KV_FORMATS = (None, "fp8", "fp8_ds_mla", "nvfp4_ds_mla")
# DeepSeek's formats hold a latent and its rope part as one row of this many bytes.
ROW_BYTES: dict[str | None, int] = {"fp8_ds_mla": 656, "nvfp4_ds_mla": 352}
LATENT_DIM, ROPE_DIM = 512, 64

INDEX_FORMATS = ("fp8", "mxfp4")
INDEX_BLOCK = 32  # values that share a scale in mxfp4

Scales = tuple[float, float]  # of a whole cache's keys, and of its values
UNSCALED = (1.0, 1.0)


def index_bytes(kv_format: str | None, dim: int) -> tuple[int, int]:
    """Of an indexer's key: its values, and its scales."""
    return (dim // 2, dim // INDEX_BLOCK) if kv_format == "mxfp4" else (dim, 4)
