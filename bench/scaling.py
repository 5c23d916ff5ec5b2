"""How one rank's time and memory grow with the context, on 8 ranks, with and without a window."""

from typing import Any

from bench import command, timing
from bench.shapes import Shape
from bench.wire import free_wire_group
from bench.workload import Workload

CONTEXTS = 102_400, 320_000, 1_024_000
WINDOW = 4096


def measure(context: int, window: int | None) -> dict[str, Any]:
    shape = Shape(ranks=8, requests=1, q_len=1, heads_per_rank=8, kv_heads=8, context=context // 8)
    shape = shape._replace(window=window)
    with free_wire_group(shape.ranks) as group:
        work = Workload(shape, group)
        # As many layers at every context, since a window's few pages stay in L2 either way.
        calls = timing.at_least(8, work.layers("direct")[:1] if window else work.layers("direct"))
        attn = work.attention("direct")
        return {
            "shape": f"{context} tokens, window {window}",
            "ours_us": timing.microseconds({"layer": timing.captured(group, calls)})["layer"],
            "plan_us": timing.host_microseconds(lambda: attn.plan([context], [1], work.table), burst=4),
            "cache_bytes": sum(array.nbytes for array in work.caches[0]),
            "scratch_bytes": group.arena.capacity,
        }


def main() -> None:
    args, rows = command.parser(__doc__).parse_args(), []
    with command.bench_stream(with_peers=False):
        for window in (None, WINDOW):
            for context in CONTEXTS:
                rows.append(measure(context, window))
                line = "{shape:28} layer {ours_us:6.1f} us  plan {plan_us:4.0f} us"
                line += "  cache {cache_bytes:,} B  scratch {scratch_bytes:,} B"
                print(line.format(**rows[-1]), flush=True)
    timing.write_report(args.json, rows)


if __name__ == "__main__":
    main()
