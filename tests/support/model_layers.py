"""The attention layers of `transformers` that tests/data/layers holds. record_layers.py makes those files.

A recording has some of these arrays. Queries, keys and values are e4m3, which every data type holds exactly.

    rows                                  the positions of the recorded queries
    q, out                                for each of those, the query and a `sample` of its output
    k, v                                  for each token; DeepSeek V4 has `latent` instead
    sinks, rel_bias                       as `Attention.run` takes them
    compressed, index_keys                for each of DeepSeek V4's compressed entries
    index_q, index_weights, top           for each token, the indexer's inputs and its choice
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file

from tests.support.codecs import E4M3

FOLDER = Path(__file__).parents[1] / "data/layers"
HEADS, KV_HEADS, WINDOW, ATTENTION_CHUNK = 4, 2, 24, 19
INDEX_HEADS, INDEX_DIM, TOPK = 8, 128, 8
IMAGES = range(5, 20), range(25, 39)  # the positions of each, which lie within one chunk of the prompt
DECODES = 7


class Layer(NamedTuple):
    model: str
    layer_type: str
    chunk_ends: tuple[int, ...] = (3, 22, 39, 53)

    @property
    def step_ends(self):
        """The length after each chunk of the prompt, and then after each decode step."""
        return [*self.chunk_ends, *range(self.chunk_ends[-1] + 1, self.chunk_ends[-1] + DECODES + 1)]


# No chunk ends on a multiple of 4. Both compressed layers complete an entry in a chunk and in a decode step.
LAYERS = {
    "v4-sliding": Layer("deepseek_v4", "sliding_attention"),
    "v4-4x": Layer("deepseek_v4", "compressed_sparse_attention", (3, 46, 89, 134)),
    "v4-128x": Layer("deepseek_v4", "heavily_compressed_attention", (3, 101, 190, 253)),
    "gemma3-images": Layer("gemma3", "sliding_attention"),
    "gemma4-global": Layer("gemma4", "full_attention"),
    "gpt-oss-sliding": Layer("gpt_oss", "sliding_attention"),
    "gpt-oss-full": Layer("gpt_oss", "full_attention"),
    "inkling-sliding": Layer("inkling", "hybrid_sliding"),
    "inkling-full": Layer("inkling", "hybrid"),
    "llama4-chunked": Layer("llama4", "chunked_attention"),
}


def path_of(name):
    return FOLDER / f"{name}.safetensors"


def sample(out):
    """The part of an output `[T, H, D]` that is recorded. Each column is in it for at least one head."""
    return out.reshape(len(out), -1)[:, ::3]


def load(name):
    """One layer's arrays, with e4m3 widened to float32."""
    arrays = load_file(path_of(name))
    return {key: x.view(E4M3).astype(np.float32) if x.dtype == np.uint8 else x for key, x in arrays.items()}
