"""A JAX decoder with random weights, whose whole step is one jitted function with a `scan` over its layers.

mpiexec -n 2 python examples/jax_decoder.py
"""

import argparse
import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import dcp_cupy as dcp
import dcp_cupy.jax as dcpj

VOCABULARY, HIDDEN, LAYERS, HEADS, KV_HEADS, DIM = 97, 128, 2, 8, 2, 64
PROMPT, STEPS, PAGES = list(range(3, 43)), 6, 4


def make_weights() -> tuple[Any, list[list[Any]]]:
    rng = np.random.default_rng(0)
    shapes = (HIDDEN, HEADS, DIM), (HIDDEN, 2, KV_HEADS, DIM), (HEADS * DIM, HIDDEN)
    layers = [[rng.normal(0, 1.5 / s[0] ** 0.5, s).astype("f4") for s in shapes] for _ in range(LAYERS)]
    return rng.standard_normal((2, VOCABULARY, HIDDEN), "f4"), layers


@functools.partial(jax.jit, static_argnames="layers", donate_argnames=("token", "caches"))
def step(layers: dcpj.Layers, weights: Any, token: Any, caches: Any, words: Any) -> tuple[Any, Any, Any]:
    """Gives the next word. `token` is no word of the text: it keeps the calls of `dcpj` in order."""
    (embedding, head), stacked = weights

    def layer(carry: Any, inputs: Any) -> tuple[Any, None]:
        (x, caches, token), (index, w_q, w_kv, w_o) = carry, inputs
        h = x / jnp.sqrt((x * x).mean(axis=1, keepdims=True))
        q, kv = jnp.einsum("tc,chd->thd", h, w_q), jnp.einsum("tc,cphd->pthd", h, w_kv)
        o, caches, token = layers.run(
            token, caches, index, q.astype("bfloat16"), tuple(kv.astype("bfloat16"))
        )
        return (x + o.reshape(len(x), -1).astype(x.dtype) @ w_o, caches, token), None

    # The caches are carried. As the inputs of `scan` they would be copied.
    (x, caches, token), _ = jax.lax.scan(
        layer, (embedding[words], caches, token), (jnp.arange(LAYERS), *stacked)
    )
    return jnp.argmax(head @ x[-1])[None], caches, token


def address(array: Any) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def generate(group: dcp.Group) -> None:
    """Every rank has all heads, and a shard of the caches. Nothing waits until the last word."""
    ends, by_layer = make_weights()
    weights = jnp.asarray(ends), [jnp.stack(each) for each in zip(*by_layer, strict=True)]
    longest, spec = len(PROMPT) + STEPS, dcp.GQA(HEADS, KV_HEADS, DIM)
    attn = dcp.Attention(spec, group, max_tokens=len(PROMPT), max_requests=1, max_context=longest)
    layers, token, words = dcpj.Layers(attn, LAYERS, PAGES), dcpj.new_token(group), [jnp.array(PROMPT)]
    caches = layers.new_caches()
    first = [array.unsafe_buffer_pointer() for array in caches]
    for length in range(len(PROMPT), longest):
        token = layers.plan(token, [length], [len(words[-1])], [range(PAGES)])
        word, caches, token = step(layers, weights, token, caches, words[-1])
        words.append(word)
    token.block_until_ready()
    group.synchronize()  # raises what the steps have found wrong
    if group.rank == 0:
        print(f"tokens {jnp.concatenate(words[1:]).tolist()} on {token.device.platform}")
        for name, before, array in zip("KV", first, caches, strict=True):
            after = address(dcp.from_dlpack(array))
            print(f"{name}'s cache: at the start JAX has {before:#x}, dcp_cupy {after:#x} at the end")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu"])
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU
    with dcp.init(device=parser.parse_args().device) as group:  # before JAX starts, so that it picks the GPUs
        if group.device == "cuda":
            jax.config.update("jax_cuda_visible_devices", str(group.xp.cuda.Device().id))
        jax.config.update("jax_platforms", group.device)
        generate(group)
