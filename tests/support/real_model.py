"""The real model that tests use, and what they record from it.

python -m tests.support.real_model tokens            rewrites data/greedy.json; needs transformers
python -m tests.support.real_model record FILE.npz   saves attention inputs, for an offline machine
"""

import json
import sys

import ml_dtypes
import numpy as np

import dcp_cupy as dcp
from tests.support.harness import ROOT

sys.path.append(str(ROOT / "examples"))
import checkpoint
import generate
import llama

GREEDY = ROOT / "tests/data/greedy.json"
RECORDED_LAYERS = 0, 11, 29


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


def record(folder):
    """bf16 bits of a few layers' Q, K and V for 2,000 tokens."""
    ids = list(checkpoint.read_tokenizer(folder).encode(ledger(130)).ids)[:2000]

    def body(group):
        model, seen = llama.Llama(folder, group, dtype="float32", max_context=len(ids), chunk=len(ids)), []
        real = model.attn.run
        model.attn.run = lambda q, kv, cache: seen.append((q, *kv)) or real(q, kv, cache)
        model.feed(ids)
        return seen

    [seen] = dcp.run_local(1, body, device="cpu")
    return {
        f"{name}{layer}": array.astype(ml_dtypes.bfloat16).view(np.uint16)
        for layer in RECORDED_LAYERS
        for name, array in zip("qkv", seen[layer], strict=True)
    }


if __name__ == "__main__":
    folder = checkpoint.locate(generate.DEFAULT_MODEL)
    if sys.argv[1] == "record":
        np.savez(sys.argv[2], **record(folder))
    else:
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokens = {
            name: transformers_greedy(folder, tokenizer.encode(text), 32) for name, text in PROMPTS.items()
        }
        source = f"{generate.DEFAULT_MODEL} in float32, by transformers {transformers.__version__}"
        GREEDY.write_text(json.dumps({"source": source, **tokens}) + "\n")
