"""One sparse layer of DeepSeek V4 on random data: a window and a compressed cache share one softmax.

    mpiexec -n 4 python examples/deepseek_v4.py

Every query sees the last 128 tokens. Each 4 tokens also leave one compressed entry, and an indexer picks
which of those the query sees. The model's compressor makes the entries; here they are random too.
The number of ranks must divide the 16 heads.
"""

import argparse
from typing import Any

import numpy as np

import dcp_cupy as dcp

HEADS, INDEX_HEADS, WINDOW, RATE, TOPK = 16, 8, 128, 4, 32
STEPS = 301, 298, 1, 1, 1, 1, 1  # two chunks of a prompt, and then decoding
PAGES, SCALE = 16, 512**-0.5


def main(group: dcp.Group) -> None:
    rng = np.random.default_rng(0)  # the same on every rank, as a model's activations are

    def normal(*shape: int) -> Any:
        return group.xp.asarray(rng.standard_normal(shape).astype("bfloat16"))

    def on_host(x: Any) -> Any:
        group.synchronize()
        return np.array(x.get() if group.device == "cuda" else x, np.float64)

    def new_rows(count: int) -> tuple[Any, Any]:
        """A row is both key and value, its rotated part included, so there is no rope part beside it."""
        latent = normal(count, 512)
        return latent, latent[:, :0]

    limits: dict[str, Any] = dict(max_tokens=max(STEPS), max_requests=1, max_context=sum(STEPS), page_size=64)
    shape: dict[str, Any] = dict(scale=SCALE, rope_dim=0, kv_format="fp8_ds_v4")
    recent = dcp.Attention(dcp.MLA(HEADS, window=WINDOW, **shape), group, **limits)
    compressed = dcp.Attention(dcp.MLA(HEADS, **shape), group, max_topk=TOPK, **limits)
    indexer = dcp.Indexer(group, heads=INDEX_HEADS, head_dim=128, topk=TOPK, **limits)
    recent_cache, compressed_cache, index_cache = (x.new_cache(PAGES) for x in (recent, compressed, indexer))
    recent_pages, compressed_pages = dcp.PagePool(recent, PAGES), dcp.PagePool(compressed, PAGES)

    own = slice(group.rank * HEADS // group.size, (group.rank + 1) * HEADS // group.size)
    sinks, length, errors = 3 + normal(HEADS)[own].astype("float32"), 0, []
    for tokens in STEPS:
        before, length = length, length + tokens
        recent_pages.resize("request", length)
        recent_pages.free_before("request", max(0, before + 1 - WINDOW))
        recent.plan([length], [tokens], recent_pages.table(["request"]))

        # These two count in entries. A query sees those that are complete once its own token is in.
        entries, added = length // RATE, length // RATE - before // RATE
        complete = (np.arange(before, length) + 1) // RATE
        compressed_pages.resize("request", entries)
        table = compressed_pages.table(["request"])
        for layer in (compressed, indexer):
            layer.plan([entries], [tokens], table, store_lens=[added], key_range=(None, complete))

        choose, attend = (indexer.prefill, recent.prefill) if tokens > 1 else (indexer.run, recent.run)
        top = choose(
            normal(tokens, INDEX_HEADS, 128), normal(tokens, INDEX_HEADS), normal(added, 128), index_cache
        )
        q = normal(tokens, HEADS, 512)[:, own]
        source = dcp.Source(compressed, new_rows(added), compressed_cache, indices=top)
        out = attend(q, new_rows(tokens), recent_cache, sinks=sinks, extra=[source])

        # The check: the step's last query, in float64, over the values that the two caches hold.
        window = on_host(recent.gather(recent_cache)[0])[-WINDOW:]
        chosen = on_host(compressed.gather(compressed_cache)[0])[on_host(top)[-1].astype(int)]
        keys = np.concatenate([window, chosen])[:, None]
        expected, _ = dcp.reference.attention(
            on_host(q[-1])[None], keys, keys, scale=SCALE, sinks=on_host(sinks)
        )
        errors.append(np.linalg.norm(on_host(out)[-1:] - expected) / np.linalg.norm(expected))

    if group.rank == 0:
        print(f"the last token read {WINDOW} of {length} tokens and {TOPK} of {entries} compressed entries")
        print(f"the largest error against float64 is {np.max(errors):.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu"])
    with dcp.init(device=parser.parse_args().device) as world:
        main(world)
