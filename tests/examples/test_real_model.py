"""The examples that decode, and attention, on real models. They are downloaded on first use."""

import functools
import importlib
import os
import re

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support import real_model
from tests.support.harness import assert_succeeded, mpiexec, run
from tests.support.real_model import DISTILGPT2, MODELS, PROMPTS, SMOLLM2, checkpoint, generate

tree_speculation = importlib.import_module("tree_speculation")  # real_model puts the examples on the path
pytestmark = pytest.mark.slow


def is_not_served(error):
    """Whether the hub answered that it has no such model for us, as opposed to any other failure."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status in (403, 404) or (error is not None and is_not_served(error.__cause__))


@functools.cache
def download(model):
    """CI must test a real model. Not every mirror of the hub has SmolLM2, so only it may be missing."""
    try:
        return checkpoint.locate(model.name)
    except ValueError as error:
        if os.environ.get("CI") and not (model is SMOLLM2 and is_not_served(error)):
            raise
        pytest.skip(str(error)[:160])


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return MODELS[request.param]


@pytest.fixture(scope="module")
def folder():
    """The default model's. It is the one of the two that the example programs can read."""
    return download(SMOLLM2)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("prompt", PROMPTS)
def test_gpt2_gives_the_same_32_tokens_as_transformers(prompt, ranks):
    folder, expected = download(DISTILGPT2), DISTILGPT2.greedy()[prompt]
    ids = list(checkpoint.read_tokenizer(folder).encode(PROMPTS[prompt]).ids)
    assert len(expected) == 32 and (prompt == "short" or len(ids) > 800)

    def body(group):
        decoder = DISTILGPT2.decoder(folder, group, dtype="float32", max_context=len(ids) + 32, chunk=256)
        request = generate.Request(ids, 32)
        list(generate.generate(decoder, [request], 256))
        return request.new

    assert run(ranks, body, "cpu", timeout=300) == [expected] * ranks


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("prompt", PROMPTS)
def test_the_same_32_tokens_as_transformers(folder, prompt, ranks):
    tokenizer, expected = checkpoint.read_tokenizer(folder), SMOLLM2.greedy()[prompt]
    assert len(expected) == 32 and (prompt == "short" or len(tokenizer.encode(PROMPTS[prompt]).ids) > 1000)
    options = "--max-new-tokens", 32, "--dtype", "float32", "--device", "cpu"
    result = mpiexec(ranks, "examples/generate.py", "--prompt", PROMPTS[prompt], *options)
    assert_succeeded(result)
    assert result.stdout == tokenizer.decode(expected) + "\n"
    assert "tokens/s" in result.stderr and "bytes per rank" in result.stderr
    assert result.stderr.count("prefill:") == (1 if prompt == "short" else 5)


@pytest.mark.parametrize(("ranks", "dcp_size"), [(3, 1), (9, 3)])
def test_the_same_tokens_with_sharded_weights(folder, ranks, dcp_size):
    tokenizer, expected = checkpoint.read_tokenizer(folder), SMOLLM2.greedy()
    options = "--model", folder, "--dtype", "float32", "--device", "cpu", "--dcp", dcp_size
    prompts = "--prompt", PROMPTS["short"], "--prompt", PROMPTS["long"]
    result = mpiexec(ranks, "examples/generate.py", *prompts, *options)
    assert_succeeded(result)
    assert result.stdout == "".join(tokenizer.decode(expected[name]) + "\n" for name in ("short", "long"))


def test_sharding_keeps_the_likelihood_of_a_long_text(folder):
    found = []
    for ranks, dcp_size in (1, 1), (3, 1), (9, 3):
        assert_succeeded(result := mpiexec(ranks, "-m", "tests.support.likelihood_program", folder, dcp_size))
        found.append(float(result.stdout))
    print(found)
    assert -4 < found[0] < -1 and found == pytest.approx(found[:1] * 3, abs=1e-4)


def test_the_chat_template_is_rendered_as_in_transformers(folder):
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    turns = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert checkpoint.as_chat(folder, "Hi") == turns


def test_tree_speculation_prints_the_greedy_text_in_fewer_steps(folder):
    expected = checkpoint.read_tokenizer(folder).decode(SMOLLM2.greedy()["long"])
    options = "--max-new-tokens", 32, "--dtype", "float32", "--device", "cpu"
    result = mpiexec(2, "examples/tree_speculation.py", "--prompt", PROMPTS["long"], *options)
    assert_succeeded(result)
    print(result.stderr)
    assert result.stdout == expected + "\n"
    counts = re.search(r"32 tokens in (\d+) steps; (\d+) moved, (\d+) to another rank", result.stderr)
    steps, moved, sent = map(int, counts.groups())
    assert steps < 32 and moved >= sent > 0


# The right tokens are nodes 0, 2, 5, 7 and 10. Each but the root has to move: by 1, 3, 4 and 6 places.
PARENTS, RIGHT_PATH = [-1, 0, 0, 1, 2, 2, 3, 5, 5, 7, 7], [0, 2, 5, 7, 10]


def decode_with_decoys(model, ranks, monkeypatch, count, moves=True):
    """The tokens of each rank, the recorded greedy ones, and the paths that rank 0 gave to `accept`.

    Every tree hides the recorded tokens among wrong ones. Only the model's own choices decide what is kept.
    """
    folder = download(model)
    prompt = list(checkpoint.read_tokenizer(folder).encode(PROMPTS["short"]).ids)
    greedy, paths, accept = model.greedy()["short"][:count], [], dcp.Attention.accept

    def draft(text):
        right = dict(zip(RIGHT_PATH, [text[-1], *greedy[len(text) - len(prompt) :]], strict=False))
        return [right.get(node, 2000 + node) for node in range(len(PARENTS))], PARENTS

    def watched_accept(attn, caches, path):
        paths.extend(path if attn.group.rank == 0 else [])
        accept(attn, caches if moves else [], path)

    monkeypatch.setattr(tree_speculation, "draft", draft)
    monkeypatch.setattr(dcp.Attention, "accept", watched_accept)

    def body(group):
        decoder = model.decoder(folder, group, dtype="float32", max_context=64, chunk=16)
        request = generate.Request(prompt, count)
        list(tree_speculation.speculate(decoder, [request], 16))
        return request.new

    return run(ranks, body, "cpu", timeout=300), greedy, paths


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_tree_decoding_gives_exactly_the_greedy_tokens(model, ranks, monkeypatch):
    tokens, greedy, paths = decode_with_decoys(model, ranks, monkeypatch, 30)
    assert tokens == [greedy] * ranks
    assert paths == [RIGHT_PATH] * 6
    # Some tokens move within a rank, and some to another.
    assert {(node - j) % ranks == 0 for j, node in enumerate(RIGHT_PATH) if node != j} == {True, False}


def test_tree_decoding_goes_wrong_if_accept_moves_nothing(model, monkeypatch):
    [tokens, _], greedy, _ = decode_with_decoys(model, 2, monkeypatch, 10, moves=False)
    assert tokens[:5] == greedy[:5] and tokens != greedy


@pytest.fixture(scope="module")
def recording(model, tmp_path_factory):
    """A few layers' Q, K and V with their float64 results, in a file."""
    path = model is SMOLLM2 and os.environ.get("DCP_CUPY_RECORDING")
    arrays = dict(np.load(path) if path else real_model.record(model, download(model)))
    for layer in model.recorded_layers:
        inputs = (arrays[f"{name}{layer}"].view("bfloat16") for name in "qkv")
        arrays[f"out{layer}"], arrays[f"lse{layer}"] = dcp.reference.attention(*inputs)
        assert len(arrays[f"out{layer}"]) == model.recorded_tokens
    path = tmp_path_factory.mktemp("recording") / "layers.npz"
    np.savez(path, **arrays)
    return path


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_recorded_activations_replay_within_bf16_rounding(device, recording, ranks):
    result = mpiexec(ranks, "-m", "tests.support.mpi_program", "recorded", device, recording)
    assert_succeeded(result)
    assert result.stdout.count("done") == ranks
    print(result.stdout)
