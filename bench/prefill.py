"""Finds the chunk length from which MLA's `prefill` beats `run`: the threshold of `prefers_prefill`."""

from typing import Any

from bench import command, timing, tools
from bench.shapes import mla
from bench.wire import free_wire_group
from bench.workload import Workload
from dcp_cupy._constants import LATENT_DIM, ROPE_DIM

CHUNKS = 64, 128, 256, 512, 1024, 2048


def measure(chunk: int) -> dict[str, Any]:
    shape = mla(ranks=8, requests=1, q_len=chunk, heads_per_rank=16, context=4096)
    with free_wire_group(shape.ranks) as group:
        work = Workload(shape, group)
        attn = work.attention("auto")
        cache = attn.wrap_cache(*work.caches[0])
        q = tools.normal(chunk, shape.heads_per_rank, shape.head_dim + ROPE_DIM)
        up_proj = tuple(
            tools.normal(2, shape.heads_per_rank, LATENT_DIM, shape.head_dim, spread=LATENT_DIM**-0.5)
        )
        return {
            "shape": f"T={chunk}",
            "run_us": timing.wall_microseconds(lambda: attn.run(work.projected, work.kv, cache)),
            "prefill_us": timing.wall_microseconds(lambda: attn.prefill(q, work.kv, cache, up_proj=up_proj)),
            "prefers_prefill": attn.prefers_prefill,
        }


def main() -> None:
    args, rows = command.parser(__doc__).parse_args(), []
    with command.bench_stream(with_peers=False):
        for chunk in CHUNKS:
            rows.append(measure(chunk))
            line = "{shape:8} run {run_us:7.0f} us  prefill {prefill_us:7.0f}  prefers it: {prefers_prefill}"
            print(line.format(**rows[-1]), flush=True)
    timing.write_report(args.json, rows)


if __name__ == "__main__":
    main()
