"""Times a decode step of 32 layers from JAX and from C, against the same layers in our own graph.

A step is a plan and the layers, and steps follow each other with no wait.
It needs JAX, `cc` and the CUDA toolkit.
"""

import functools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import dcp_cupy as dcp
from bench import command, timing, tools
from bench.shapes import SHAPES, Shape
from bench.wire import free_wire_group

LAYERS, STEPS = 32, 30


def from_jax(s: Shape, in_scan: bool, peers: Any) -> command.Times:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    import dcp_cupy.jax as dcpj

    def over(array: Any) -> Any:
        return dcp.from_pointer(array.block_until_ready().unsafe_buffer_pointer(), array.shape, array.dtype)

    with free_wire_group(s.ranks) as group:
        sizes: Any = {"max_tokens": s.tokens, "max_requests": s.requests, "max_context": s.ranks * s.context}
        attn = dcp.Attention(dcp.GQA(s.heads, s.kv_heads, s.head_dim), group, **sizes)
        table = np.random.default_rng(0).permutation(s.pages).astype(np.int32).reshape(s.requests, -1)
        batch = np.full(s.requests, s.ranks * s.context), np.full(s.requests, s.q_len), table
        layers = dcpj.Layers(attn, LAYERS, s.pages)
        heads = s.heads_per_rank, s.kv_heads, s.kv_heads
        q, *kv = inputs = [jax.numpy.zeros((s.tokens, n, s.head_dim), "bfloat16") for n in heads]
        state = [layers.plan(dcpj.new_token(group), *batch).block_until_ready(), layers.new_caches()]
        for array in (*map(over, inputs), *(layer for stack in state[1] for layer in over(stack))):
            array[...] = tools.normal(*array.shape)

        caches = [attn.wrap_cache(*pair) for pair in zip(*map(over, state[1]), strict=True)]
        run = functools.partial(attn.run, over(q), [over(each) for each in kv])
        graph = group.capture(lambda: [run(cache) for cache in caches])

        def own_steps(count: int) -> Any:
            for _ in range(count):
                attn.plan(*batch)
                outs = graph.replay()
            group.synchronize()
            return outs[-1].get()

        @functools.partial(
            jax.jit, donate_argnums=(0, 1), compiler_options={"xla_gpu_graph_min_graph_size": 1}
        )
        def step(token: Any, caches: Any, q: Any, kv: Any) -> Any:
            def layer(index: Any, carry: Any) -> Any:
                return layers.run(carry[2], carry[1], index, q, kv)

            carry = jax.numpy.zeros_like(q), caches, token
            if in_scan:
                return jax.lax.scan(lambda carry, i: (layer(i, carry), None), carry, np.arange(LAYERS))[0]
            return functools.reduce(lambda carry, i: layer(i, carry), range(LAYERS), carry)

        def jax_steps(count: int) -> Any:
            for _ in range(count):
                out, state[1], state[0] = step(layers.plan(state[0], *batch), state[1], q, kv)
            return np.asarray(out)

        if own_steps(1).tobytes() != jax_steps(1).tobytes():
            raise SystemExit("JAX's result differs from that of our own graph")
        ways = {"ours": jax_steps, "peer our own graph": own_steps}
        timed = {name: timing.Timed(functools.partial(steps, STEPS), STEPS) for name, steps in ways.items()}
        return timing.step_microseconds(timed, rounds=5)


def from_c(peers: Any) -> command.Times:
    """examples/host.c times itself. Its layers are short, so that what C adds would show."""
    with tempfile.TemporaryDirectory() as folder, free_wire_group(1) as group:
        cuda = [
            "-DWITH_CUDA",
            "-I/usr/local/cuda/include",
            "-L/usr/local/cuda/lib64",
            "-l:libcudart_static.a",
        ]
        source, program = Path(__file__).parents[1] / "examples/host.c", Path(folder, "host")
        flags = ["-O2", f"-I{dcp.get_include()}", *cuda, "-ldl", "-lm", "-pthread"]
        subprocess.run(["cc", str(source), "-o", str(program), *flags], check=True, timeout=60)

        attn = dcp.Attention(dcp.GQA(8, 1, 128), group, max_tokens=61, max_requests=1, max_context=67)
        qkv, out, caches = (
            tools.normal(1, 10, 128),
            tools.normal(1, 8, 128),
            [attn.new_cache(8) for _ in range(LAYERS)],
        )
        batch, kv = (
            [np.array(x, np.int32) for x in ([67], [1], [[5, 2, 7, 0, 3, 6, 1, 4]])],
            (qkv[:, 8:9], qkv[:, 9:]),
        )
        attn.plan([61], [1], batch[2])
        graph = group.capture(lambda: [attn.run(qkv[:, :8], kv, cache, out=out) for cache in caches])

        def steps() -> None:
            for _ in range(200):
                attn.plan(*batch)
                graph.replay()

        samples, this_python = [], {"DCP_PYTHON": sys.executable, "PYTHONPATH": os.pathsep.join(sys.path)}
        for _ in range(3):
            said = subprocess.check_output(program, env=os.environ | this_python, timeout=120)
            own = timing.microseconds({"own": timing.Timed(steps, 200)}, rounds=1)["own"]
            samples.append((float(re.findall(rb"a step takes (\S+) us", said)[0]), own))
        return dict(zip(("ours", "peer our own graph"), np.median(samples, axis=0).tolist(), strict=True))


ROWS: dict[str, tuple[float | None, Callable[[Any], command.Times]]] = {
    **{
        f"{way}-{name}": (round(1 / 1.5, 2), functools.partial(from_jax, SHAPES[name], way == "scan"))
        for name in ("gqa-batch", "gqa-long", "gqa-short")
        for way in ("jit", "scan")
    },
    "c-graph": (0.95, from_c),
}

if __name__ == "__main__":
    command.against_yardsticks(__doc__, ROWS, with_peers=False)
