"""Reads a Llama-architecture checkpoint in the Hugging Face format."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - teaches NumPy, and so safetensors, bfloat16
import numpy as np
from safetensors import safe_open
from tokenizers import Tokenizer


def locate(model: str) -> Path:
    """The folder itself, or the download of a model on the Hugging Face hub."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=["*.json", "model*.safetensors"]))
    except Exception as error:
        raise ValueError(
            f"{model} is neither a folder nor a model that can be downloaded: {error}"
        ) from error


def needed_file(folder: Path, name: str) -> Path:
    if not (folder / name).is_file():
        raise ValueError(f"{folder} has no {name}")
    return folder / name


def read_config(folder: Path) -> dict[str, Any]:
    """config.json with Llama's defaults filled in. Refuses what this example would compute wrongly."""
    config = json.loads(needed_file(folder, "config.json").read_text(encoding="utf-8"))
    if config.get("model_type") != "llama" or config.get("hidden_act", "silu") != "silu":
        got = f"{config.get('model_type')} with {config.get('hidden_act')}"
        raise ValueError(f"only the llama architecture with silu is supported, got {got}")
    heads = config["num_attention_heads"]
    defaults = {
        "num_key_value_heads": heads,
        "head_dim": config["hidden_size"] // heads,
        "rms_norm_eps": 1e-6,
    }
    return defaults | {key: value for key, value in config.items() if value is not None}


def read_tokenizer(folder: Path) -> Any:
    tokenizer: Any = Tokenizer.from_file(str(needed_file(folder, "tokenizer.json")))
    return (
        tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    )  # a step of its own from 1.0 on


def stop_tokens(folder: Path) -> set[int]:
    for name in ("generation_config.json", "config.json"):
        if (folder / name).is_file():
            ids = json.loads((folder / name).read_text(encoding="utf-8")).get("eos_token_id")
            if ids is not None:
                return set(ids if isinstance(ids, list) else [ids])
    return set()


def read_weights(folder: Path, xp: Any) -> dict[str, Any]:
    """Every tensor as a float32 array of `xp`."""
    index = folder / "model.safetensors.index.json"
    names = (
        set(json.loads(index.read_text())["weight_map"].values())
        if index.is_file()
        else {"model.safetensors"}
    )
    weights = {}
    for name in sorted(names):
        with safe_open(needed_file(folder, name), framework="numpy") as file:
            for key in file.keys():  # noqa: SIM118 - not a dict
                tensor = file.get_tensor(key)
                if tensor.dtype.kind in "iub":
                    raise ValueError(f"quantised checkpoints are not supported: {key} is {tensor.dtype}")
                weights[key] = xp.asarray(tensor.astype(np.float32))
    return weights
