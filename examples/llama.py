"""A Llama decoder for one request, in NumPy or CuPy, whose KV cache is sharded over a group.

Every rank holds all weights, in float32, and computes all query heads, so any number of ranks works.
Only attention and its cache use `dtype`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from checkpoint import read_config, read_weights

import dcp_cupy as dcp


def rotary_frequencies(config: dict[str, Any]) -> Any:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta, dim = rope.get("rope_theta", config.get("rope_theta", 10000.0)), config["head_dim"]
    frequencies = float(theta) ** (-np.arange(0, dim, 2) / dim)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "llama3":
        # Waves that turn few times in the original context are slowed, with a ramp up to those left alone.
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
        frequencies *= np.interp(
            turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1]
        )
    elif kind != "default":
        raise ValueError(f"rope type {kind!r} is not supported")
    return frequencies.astype(np.float32)


class Llama:
    def __init__(self, folder: Path, group: dcp.Group, *, dtype: str, max_context: int, chunk: int) -> None:
        self.xp = group.xp
        self.config = config = read_config(folder)
        self.frequencies = rotary_frequencies(config)
        self.weights = read_weights(folder, self.xp)
        self.length = 0

        spec = dcp.GQA(
            config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"], dtype=dtype
        )
        self.attn = dcp.Attention(spec, group, max_tokens=chunk, max_requests=1, max_context=max_context)
        num_pages = -(-max_context // self.attn.block_tokens)
        self.pages = dcp.PagePool(self.attn, num_pages)
        self.caches = [self.attn.new_cache(num_pages) for _ in range(config["num_hidden_layers"])]
        self.kv_bytes = len(self.caches) * num_pages * self.attn.page_bytes

    def feed(self, tokens: Sequence[int]) -> Any:
        """Appends up to `chunk` tokens to the request, and returns the logits of the next."""
        x = self._forward(tokens, range(len(tokens)), None)
        self.length += len(tokens)
        return self._logits(x[-1])

    def feed_tree(self, tokens: Sequence[int], parents: Sequence[int]) -> Any:
        """The logits that follow each node of a draft tree. The request grows only by `accept`.

        `parents[j]` is the index of node j's parent, or -1 if the node follows the request itself.
        """
        depths: list[int] = []
        for parent in parents:
            depths.append(0 if parent < 0 else depths[parent] + 1)
        return self._logits(self._forward(tokens, depths, parents))

    def accept(self, path: Sequence[int]) -> None:
        """Appends these nodes of the last tree to the request, and drops the others."""
        self.attn.accept(self.caches, [path])
        self.length += len(path)

    def _forward(self, tokens: Sequence[int], depths: Sequence[int], parents: Sequence[int] | None) -> Any:
        xp, positions = self.xp, self.length + np.array(depths, np.float32)
        stored = self.length + len(tokens)
        self.pages.resize("request", stored)
        self.attn.plan([stored], [len(tokens)], self.pages.table(["request"]), parents=parents)

        angles = positions[:, None, None] * self.frequencies
        rotation = xp.asarray(np.cos(angles)), xp.asarray(np.sin(angles))
        x = self.weights["model.embed_tokens.weight"][xp.asarray(tokens)]
        for index, cache in enumerate(self.caches):
            layer = f"model.layers.{index}"
            x = x + self._attend(
                f"{layer}.self_attn", self._norm(f"{layer}.input_layernorm", x), rotation, cache
            )
            x = x + self._mlp(f"{layer}.mlp", self._norm(f"{layer}.post_attention_layernorm", x))
        return x

    def _logits(self, x: Any) -> Any:
        head = self.weights.get("lm_head.weight", self.weights["model.embed_tokens.weight"])
        return self._norm("model.norm", x) @ head.T

    def _attend(self, name: str, x: Any, rotation: tuple[Any, Any], cache: dcp.Cache) -> Any:
        spec = self.attn.spec
        q, k, v = (
            self._linear(f"{name}.{part}_proj", x).reshape(len(x), -1, self.config["head_dim"])
            for part in "qkv"
        )
        q, k, v = (
            y.astype(spec.dtype, copy=False)
            for y in (self._rotate(q, *rotation), self._rotate(k, *rotation), v)
        )
        out = self.attn.run(q, (k, v), cache)
        return self._linear(f"{name}.o_proj", out.astype(np.float32, copy=False).reshape(len(x), -1))

    def _mlp(self, name: str, x: Any) -> Any:
        half_gate = self._linear(f"{name}.gate_proj", x) / 2
        silu = half_gate * (1 + self.xp.tanh(half_gate))  # this form cannot overflow
        return self._linear(f"{name}.down_proj", silu * self._linear(f"{name}.up_proj", x))

    def _rotate(self, x: Any, cos: Any, sin: Any) -> Any:
        a, b = self.xp.split(x, 2, axis=-1)
        return self.xp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    def _linear(self, name: str, x: Any) -> Any:
        y, bias = x @ self.weights[f"{name}.weight"].T, self.weights.get(f"{name}.bias")
        return y if bias is None else y + bias

    def _norm(self, name: str, x: Any) -> Any:
        mean_square = (x * x).mean(axis=-1, keepdims=True)
        return x / self.xp.sqrt(mean_square + self.config["rms_norm_eps"]) * self.weights[f"{name}.weight"]
