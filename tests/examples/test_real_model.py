"""examples/generate.py, and attention, on a real model. It is downloaded on first use."""

import json
import os

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support import real_model
from tests.support.harness import assert_succeeded, mpiexec
from tests.support.real_model import GREEDY, PROMPTS, RECORDED_LAYERS, checkpoint, generate

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder():
    try:
        return checkpoint.locate(generate.DEFAULT_MODEL)
    except ValueError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error)[:100])


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("prompt", PROMPTS)
def test_the_same_32_tokens_as_transformers(folder, prompt, ranks):
    tokenizer, expected = checkpoint.read_tokenizer(folder), json.loads(GREEDY.read_text())[prompt]
    assert len(expected) == 32 and (prompt == "short" or len(tokenizer.encode(PROMPTS[prompt]).ids) > 1000)
    options = "--max-new-tokens", 32, "--dtype", "float32", "--device", "cpu"
    result = mpiexec(ranks, "examples/generate.py", "--prompt", PROMPTS[prompt], *options)
    assert_succeeded(result)
    assert result.stdout == tokenizer.decode(expected) + "\n"
    assert "tokens/s" in result.stderr and "bytes per rank" in result.stderr
    assert result.stderr.count("prefill:") == (1 if prompt == "short" else 5)


@pytest.fixture(scope="module")
def recording(request, tmp_path_factory):
    """A few layers' Q, K and V with their float64 results, in a file."""
    path = os.environ.get("DCP_CUPY_RECORDING")
    arrays = dict(np.load(path) if path else real_model.record(request.getfixturevalue("folder")))
    for layer in RECORDED_LAYERS:
        inputs = (arrays[f"{name}{layer}"].view("bfloat16") for name in "qkv")
        arrays[f"out{layer}"], arrays[f"lse{layer}"] = dcp.reference.attention(*inputs)
        assert len(arrays[f"out{layer}"]) == 2000
    path = tmp_path_factory.mktemp("recording") / "layers.npz"
    np.savez(path, **arrays)
    return path


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_recorded_activations_replay_within_bf16_rounding(device, recording, ranks):
    result = mpiexec(ranks, "-m", "tests.support.mpi_program", "recorded", device, recording)
    assert_succeeded(result)
    assert result.stdout.count("done") == ranks
    print(result.stdout)
