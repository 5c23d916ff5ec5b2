"""GPT-2's layers in NumPy, inside the example's decoder, so that its loops can run a second model."""

from types import SimpleNamespace

import numpy as np
from checkpoint import read_json
from llama import Llama
from safetensors.numpy import load_file

import dcp_cupy as dcp
from dcp_cupy._arrays import ceil_div


class Gpt2(Llama):
    """One request on the CPU, with all weights on every rank. Planning, trees and decoding are Llama's."""

    def __init__(self, folder, group, *, dtype, max_context, chunk):
        self.config, self.xp, self.group, self.world = read_json(folder / "config.json"), np, group, group
        self._weights = load_file(folder / "model.safetensors")
        self._words, self.lengths = slice(0, self.config["vocab_size"]), np.zeros(1, int)
        heads = self.config["n_head"]
        spec = dcp.GQA(heads, heads, self.config["n_embd"] // heads, dtype=dtype)
        self.attn = dcp.Attention(spec, group, max_tokens=chunk, max_requests=1, max_context=max_context)
        pages = ceil_div(max_context, self.attn.block_tokens)
        self._attentions, self._table = {None: self.attn}, np.arange(pages)[None]
        self.layers = [
            SimpleNamespace(attn=self.attn, cache=self.attn.new_cache(pages))
            for _ in range(self.config["n_layer"])
        ]

    def forward(self, tokens, positions):
        x = self._weight("wte.weight")[tokens] + self._weight("wpe.weight")[positions]
        for i, layer in enumerate(self.layers):
            qkv = self._dense(self._norm(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn")
            q, k, v = qkv.reshape(len(x), 3, self.config["n_head"], -1).swapaxes(0, 1)
            x += self._dense(layer.attn.run(q, (k, v), layer.cache).reshape(x.shape), f"h.{i}.attn.c_proj")
            h = self._dense(self._norm(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc")
            h *= (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h * h * h))) / 2  # GELU
            x += self._dense(h, f"h.{i}.mlp.c_proj")
        return self._norm(x, "ln_f")

    def logits(self, hidden):
        return hidden @ self._weight("wte.weight").T

    def _weight(self, name):
        return self._weights[f"transformer.{name}"]

    def _dense(self, x, name):
        return x @ self._weight(f"{name}.weight") + self._weight(f"{name}.bias")

    def _norm(self, x, name):
        x = x - x.mean(axis=1, keepdims=True)
        x /= np.sqrt((x * x).mean(axis=1, keepdims=True) + self.config["layer_norm_epsilon"])
        return x * self._weight(f"{name}.weight") + self._weight(f"{name}.bias")
