"""A JAX decoder with random weights that calls `Attention` between its jitted functions, with no copies.

mpiexec -n 2 python examples/jax_decoder.py
"""

import argparse
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import dcp_cupy as dcp

VOCABULARY, HIDDEN, LAYERS, HEADS, KV_HEADS, DIM = 97, 128, 2, 8, 2, 64
PROMPT, STEPS = list(range(3, 43)), 6


def make_weights() -> tuple[Any, list[list[Any]]]:
    rng = np.random.default_rng(0)
    shapes = (HIDDEN, HEADS, DIM), (HIDDEN, 2, KV_HEADS, DIM), (HEADS * DIM, HIDDEN)
    layers = [[rng.normal(0, 1.5 / s[0] ** 0.5, s).astype("f4") for s in shapes] for _ in range(LAYERS)]
    return rng.standard_normal((2, VOCABULARY, HIDDEN), "f4"), layers


@jax.jit
def project(x: Any, w_q: Any, w_kv: Any) -> Any:
    x = x / jnp.sqrt((x * x).mean(axis=1, keepdims=True))
    q, (k, v) = jnp.einsum("tc,chd->thd", x, w_q), jnp.einsum("tc,cphd->pthd", x, w_kv)
    return [each.astype(jnp.bfloat16) for each in (q, k, v)]


@jax.jit
def mix(x: Any, bits: Any, w_o: Any) -> Any:
    return x + bits.view(jnp.bfloat16).reshape(len(x), -1).astype(x.dtype) @ w_o


def address(array: Any) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def generate(group: dcp.Group) -> None:
    """Every rank has all heads, and a shard of the cache."""
    (embedding, head), layers = jax.tree.map(jnp.asarray, make_weights())
    longest, spec = len(PROMPT) + STEPS, dcp.GQA(HEADS, KV_HEADS, DIM)
    attn = dcp.Attention(spec, group, max_tokens=len(PROMPT), max_requests=1, max_context=longest)
    caches, tokens, new = [attn.new_cache(4) for _ in layers], list(PROMPT), len(PROMPT)
    for _ in range(STEPS):
        attn.plan([len(tokens)], [new], [range(4)])
        x = embedding[jnp.array(tokens[-new:])]
        for (w_q, w_kv, w_o), cache in zip(layers, caches, strict=True):
            q, k, v = project(x, w_q, w_kv)
            out = attn.run(q, (k, v), cache)  # JAX's arrays are immutable, so there is no out=
            bits = jax.dlpack.from_dlpack(out.view("uint16"))  # NumPy cannot export bfloat16
            x = mix(x, bits, w_o)
        group.synchronize()
        tokens, new = [*tokens, int(jnp.argmax(head @ x[-1]))], 1
    if group.rank == 0:
        print(f"tokens {tokens[len(PROMPT) :]} on {q.device.platform}")
        print(f"q:   JAX has {q.unsafe_buffer_pointer():#x}, dcp_cupy {address(dcp.from_dlpack(q)):#x}")
        # On the CPU, JAX copies what is not aligned to 64 bytes.
        print(f"out: JAX has {bits.unsafe_buffer_pointer():#x}, dcp_cupy {address(out):#x}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu"])
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU
    with dcp.init(device=parser.parse_args().device) as group:  # before JAX starts, so that it picks the GPUs
        if group.device == "cuda":
            jax.config.update("jax_cuda_visible_devices", str(group.xp.cuda.Device().id))
        jax.config.update("jax_platforms", group.device)
        generate(group)
