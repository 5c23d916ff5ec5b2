"""The real models that tests use, and what they record from them.

python -m tests.support.real_model tokens [MODEL]    rewrites a model's greedy tokens; needs transformers
python -m tests.support.real_model record FILE.npz   saves attention inputs, for an offline machine
"""

import json
import sys
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

import dcp_cupy as dcp
from tests.support.harness import ROOT

sys.path.append(str(ROOT / "examples"))
import checkpoint
import generate
import llama

from tests.support.gpt2 import Gpt2


class Model(NamedTuple):
    name: str  # on the Hugging Face hub
    decoder: type[llama.Llama]
    greedy_file: Path
    recorded_layers: tuple[int, ...]
    recorded_tokens: int

    def greedy(self):
        """The tokens with which transformers continues each of PROMPTS."""
        return json.loads(self.greedy_file.read_text())


SMOLLM2 = Model(generate.DEFAULT_MODEL, llama.Llama, ROOT / "tests/data/greedy.json", (0, 11, 29), 2000)
DISTILGPT2 = Model("distilbert/distilgpt2", Gpt2, ROOT / "tests/data/greedy_gpt2.json", (0, 2, 5), 1024)
MODELS = {"smollm2": SMOLLM2, "distilgpt2": DISTILGPT2}


def ledger(entries):
    goods, towns = (
        ["salt", "wool", "copper", "barley", "timber", "glass", "honey"],
        ["Ash", "Brook", "Cliff", "Dale", "Elm"],
    )
    lines = [
        f"On day {i + 1} the town of {towns[i % 5]} sold {i * 37 % 90 + 3} crates of {goods[i % 7]}."
        for i in range(entries)
    ]
    return " ".join(lines) + "\n\nIn summary, this ledger shows that"


PROMPTS = {"short": "The capital of France is", "long": ledger(64)}


def transformers_greedy(folder, ids, count):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :].tolist()


def record(model, folder):
    """bf16 bits of a few layers' Q, K and V for a long text."""
    ids = list(checkpoint.read_tokenizer(folder).encode(ledger(130)).ids)[: model.recorded_tokens]

    def body(group):
        decoder = model.decoder(folder, group, dtype="float32", max_context=len(ids), chunk=len(ids))
        real, seen = decoder.attn.run, []
        decoder.attn.run = lambda q, kv, cache: seen.append((q, *kv)) or real(q, kv, cache)
        decoder.feed(ids)
        return seen

    [seen] = dcp.run_local(1, body, device="cpu")
    return {
        f"{name}{layer}": array.astype(ml_dtypes.bfloat16).view(np.uint16)
        for layer in model.recorded_layers
        for name, array in zip("qkv", seen[layer], strict=True)
    }


def rewrite_tokens(model):
    import transformers

    folder = checkpoint.locate(model.name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = {name: transformers_greedy(folder, tokenizer.encode(text), 32) for name, text in PROMPTS.items()}
    source = f"{model.name} in float32, by transformers {transformers.__version__}"
    model.greedy_file.write_text(json.dumps({"source": source, **tokens}) + "\n")


if __name__ == "__main__":
    if sys.argv[1] == "record":
        np.savez(sys.argv[2], **record(SMOLLM2, checkpoint.locate(SMOLLM2.name)))
    else:
        rewrite_tokens(MODELS[sys.argv[2]] if sys.argv[2:] else SMOLLM2)
