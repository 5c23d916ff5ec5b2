"""generate.py and tree_speculation.py on a small checkpoint with random weights.

The comparisons with transformers skip unless it is installed.
"""

import json
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.harness import assert_succeeded, command, mpiexec, run, wide
from tests.support.real_model import llama, transformers_greedy

pytestmark = pytest.mark.slow
VOCABULARY, HIDDEN, INNER, HEADS, KV_HEADS, DIM = 200, 96, 128, 6, 2, 64
PROMPT = np.random.default_rng(1).integers(0, VOCABULARY, 70).tolist()
ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has what the default model lacks: biases, an untied head, scaled rope and weights in two files."""
    folder, rng = tmp_path_factory.mktemp("checkpoint"), np.random.default_rng(0)
    weights = {"model.embed_tokens.weight": rng.standard_normal((VOCABULARY, HIDDEN))}
    matrices, norms = {"lm_head": (VOCABULARY, HIDDEN)}, ["model.norm"]
    for layer in ("model.layers.0", "model.layers.1"):
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
        for name, heads in ("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS):
            matrices[f"{layer}.self_attn.{name}_proj"] = heads * DIM, HIDDEN
        matrices[f"{layer}.self_attn.o_proj"] = HIDDEN, HEADS * DIM
        matrices |= {f"{layer}.mlp.{name}_proj": (INNER, HIDDEN) for name in ("gate", "up")}
        matrices[f"{layer}.mlp.down_proj"] = HIDDEN, INNER
    for name, shape in matrices.items():
        weights[f"{name}.weight"] = 1.5 * rng.standard_normal(shape) / np.sqrt(shape[1])
        if "self_attn" in name:
            weights[f"{name}.bias"] = 0.1 * rng.standard_normal(shape[0])
    weights |= {f"{name}.weight": rng.uniform(0.5, 1.5, HIDDEN) for name in norms}

    files = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(weights)}
    for file in set(files.values()):
        save_file(
            {name: x.astype("f4") for name, x in weights.items() if files[name] == file},
            folder / file,
            {"format": "pt"},
        )
    config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": 2,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": DIM,
        "attention_bias": True,
        "tie_word_embeddings": False,
        "rope_theta": 5000.0,
        "rope_scaling": ROPE,
        "max_position_embeddings": 512,
        "eos_token_id": None,
    }
    words = {"type": "WordLevel", "vocab": {f"w{i}": i for i in range(VOCABULARY)}, "unk_token": "w0"}
    unused = dict.fromkeys(["truncation", "padding", "normalizer", "post_processor", "decoder"])
    tokenizer = {
        "version": "1.0",
        "model": words,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "added_tokens": [],
        **unused,
    }
    index = {"metadata": {}, "weight_map": files}
    for name, content in ("config", config), ("tokenizer", tokenizer), ("model.safetensors.index", index):
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def continuation(folder, ranks, device, dtype, example="generate.py"):
    prompt = " ".join(f"w{i}" for i in PROMPT)
    options = "--max-new-tokens", 16, "--chunk", 32, "--dtype", dtype, "--device", device
    result = mpiexec(ranks, f"examples/{example}", "--model", folder, "--prompt", prompt, *options)
    assert_succeeded(result)
    return [int(word) for word in result.stdout.split("w")[1:]]


@pytest.fixture(scope="module")
def expected_tokens(folder):
    pytest.importorskip("transformers")
    return transformers_greedy(folder, PROMPT, 16)


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_the_same_tokens_as_transformers(device, folder, expected_tokens, ranks):
    assert len(set(expected_tokens)) > 8
    assert continuation(folder, ranks, device, "float16") == expected_tokens


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 2e-5), ("float16", 4e-3), ("bfloat16", 3e-2)])
def test_the_same_logits_as_transformers(device, folder, dtype, limit):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model(torch.tensor([PROMPT])).logits[0, -1].detach().numpy()

    def body(group):
        ours = llama.Llama(folder, group, dtype=dtype, max_context=70, chunk=69)
        ours.feed(PROMPT[:69])
        return wide(ours.feed(PROMPT[69:]))

    for logits in run(3, body, device):
        assert np.linalg.norm(logits - expected) < limit * np.linalg.norm(expected)


def test_the_number_of_ranks_does_not_change_the_text(folder):
    alone = continuation(folder, 1, "cpu", "float32")
    assert len(alone) == 16 and continuation(folder, 3, "cpu", "float32") == alone


def test_speculation_does_not_change_the_text(device, folder):
    plain = continuation(folder, 1, "cpu", "float32")
    assert len(plain) == 16 and continuation(folder, 2, device, "float32", "tree_speculation.py") == plain


@pytest.mark.parametrize("example", ["generate.py", "tree_speculation.py"])
def test_bad_input_is_one_line(folder, tmp_path, example):
    for model, prompt, message in (
        (tmp_path, "w1", "has no tokenizer.json"),
        (folder, "", "the prompt has no tokens"),
    ):
        result = command(sys.executable, f"examples/{example}", "--model", model, "--prompt", prompt)
        assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
