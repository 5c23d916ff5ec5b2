"""The short examples of other stacks."""

import json
import re
import runpy
import sys

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.harness import CUDA, ROOT, assert_succeeded, command, mpiexec

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples"


def normed(x):
    return x / np.sqrt((x * x).mean(axis=1, keepdims=True))


def attended(x, w_q, w_k, w_v):
    q, k, v = ((normed(x) @ w.reshape(len(w), -1)).reshape(len(x), -1, 64) for w in (w_q, w_k, w_v))
    return dcp.reference.attention(q, k, v)[0].reshape(len(x), -1)


def test_jax(device):
    example = runpy.run_path(EXAMPLES / "jax_decoder.py")
    result = mpiexec(2, EXAMPLES / "jax_decoder.py", "--device", device)
    assert_succeeded(result)
    print(result.stdout)
    tokens, platform = re.search(r"tokens (.*) on (\w+)", result.stdout).groups()
    pairs = re.findall(r"JAX has (\w+), dcp_cupy (\w+)", result.stdout)
    assert platform == {"cpu": "cpu", "cuda": "gpu"}[device]
    assert len(pairs) == 2 and all(theirs == ours for theirs, ours in pairs[: 1 + (device == "cuda")])

    ((embedding, head), layers), text = example["make_weights"](), example["PROMPT"] + json.loads(tokens)
    x = embedding[text].astype(np.float64)
    for w_q, w_kv, w_o in layers:
        x = x + attended(x, w_q, w_kv[:, 0], w_kv[:, 1]) @ w_o
    for at in range(len(example["PROMPT"]), len(text)):
        logits = x[at - 1] @ head.T
        assert logits[text[at]] > 0.99 * logits.max()  # bfloat16 may turn a near tie


def test_own_kernel(device):
    result = mpiexec(3, EXAMPLES / "own_kernel.py", "--device", device)
    assert_succeeded(result)
    assert sorted(result.stdout.splitlines()) == [f"rank {rank} matches float64" for rank in range(3)]


def test_no_mpi(device, without_mpi4py):
    result = command(sys.executable, EXAMPLES / "no_mpi.py", "--device", device, **without_mpi4py)
    assert_succeeded(result)
    assert (
        result.stdout.count(f"of 2, {device} over {'nccl' if device == 'cuda' else 'sockets'}> matches") == 2
    )


@pytest.mark.parametrize(
    ("where", "ranks"), [("cpu", 4), ("cpu", 8), pytest.param("cuda", 8, marks=CUDA.marks)]
)
def test_batching(where, ranks, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    example, expected = runpy.run_path(EXAMPLES / "batching.py"), []
    (of_tokens, of_positions, head), layers = example["make_weights"]()
    for prompt, count in example["REQUESTS"]:
        text = example["PREFIX"] + prompt
        for _ in range(count):
            x = (of_tokens[text] + of_positions[: len(text)]).astype(np.float64)
            for *qkv, w_o, w_up, w_down in layers:
                x = x + attended(x, *qkv) @ w_o
                x = x + np.maximum(normed(x) @ w_up, 0) @ w_down
            text.append(int((head[: example["VOCABULARY"]] @ x[-1]).argmax()))
        expected.append(text[-count:])
    result = mpiexec(ranks, EXAMPLES / "batching.py", "--device", where)
    assert_succeeded(result)
    assert json.loads(result.stdout) == expected
