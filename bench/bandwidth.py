"""How fast the attention kernel alone reads the KV cache, against a kernel that only reads."""

import functools
from typing import Any

from bench import command, timing, tools
from bench.shapes import SHAPES
from bench.wire import free_wire_group
from bench.workload import Workload
from dcp_cupy._attention.workspace import result_scratch


def kernel_microseconds(name: str) -> float:
    """The time includes an ordinary kernel before each launch, so that launches cannot overlap."""
    shape = SHAPES[name]
    with free_wire_group(shape.ranks) as group:
        work = Workload(shape, group)
        work.layers("a2a")  # checks the result
        attn = work.attention("a2a")
        q = tools.normal(shape.ranks, shape.tokens, shape.heads_per_rank, shape.qk_dim, spread=4)
        requests = result_scratch(attn._geometry, shape.tokens) + attn._pager.split_scratch
        with group.arena.scratch(*requests) as scratch:

            def call(pages: Any) -> None:
                work.write_q()
                attn._pager.attend(q, pages, scratch, 0, shape.tokens)

            calls = [functools.partial(call, attn._pages(attn.wrap_cache(*arrays))) for arrays in work.caches]
            return timing.microseconds({name: timing.captured(group, timing.at_least(8, calls))})[name]


def main() -> None:
    parser = command.parser(__doc__)
    parser.add_argument("--shape", action="append", choices=list(SHAPES), help="default: gqa-1m and gqa-wide")
    args, rows = parser.parse_args(), []
    with command.bench_stream(with_peers=False):
        bandwidth = timing.read_bandwidth()
        print(f"a kernel that only reads: {bandwidth / 1e3:.0f} GB/s")
        for name in args.shape or ("gqa-1m", "gqa-wide"):
            ours, floor = kernel_microseconds(name), SHAPES[name].kv_bytes / bandwidth
            rows.append({"shape": name, "ours_us": ours, "floor_us": floor})
            print(
                f"{name:12} {ours:7.1f} us  {floor / ours * bandwidth / 1e3:.0f} GB/s  {floor / ours:.1%}",
                flush=True,
            )
    timing.write_report(args.json, rows, read_gb_s=bandwidth / 1e3)


if __name__ == "__main__":
    main()
