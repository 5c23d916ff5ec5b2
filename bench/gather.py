"""Times `gather_kv` by the wall clock, for 8 ranks and rows of 576 bf16, against one copy of its result."""

from typing import Any

import cupy

import dcp_cupy as dcp
from bench import command, timing, tools
from bench.wire import free_wire_group
from dcp_cupy._groups.group import context_of

RANKS, WIDTH = 8, 576
SHAPES = (1, 131072), (16, 16384), (256, 1024)  # requests, tokens in each


def measure(requests: int, length: int) -> dict[str, Any]:
    rows, lens = tools.normal(requests * length // RANKS, WIDTH), [length] * requests
    out, spare = cupy.zeros((2, requests * length, WIDTH), rows.dtype)
    with free_wire_group(RANKS) as group:
        dcp.gather_kv(rows, lens, group, out=out)
        # Over a free wire every rank seems to hold these same rows.
        if not (out.view(cupy.uint16).reshape(-1, RANKS, WIDTH) == rows.view(cupy.uint16)[:, None]).all():
            raise SystemExit("gather_kv is wrong")
        ours = timing.wall_microseconds(lambda: dcp.gather_kv(rows, lens, group, out=out))

        def first_layer() -> None:
            """With new lengths it finds no launches, and builds them."""
            context_of(group).step_calls.clear()
            dcp.gather_kv(rows, lens, group, out=out)

        first = timing.wall_microseconds(first_layer)
    copy = timing.microseconds({"copy": timing.Timed(lambda: tools.copy(out, spare), 1)})["copy"]
    return {
        "shape": f"{requests}x{length}",
        "ours_us": ours,
        "peer_us": None,
        "floor_us": copy,
        "first_layer_us": first,
    }


def main() -> None:
    args, rows = command.parser(__doc__).parse_args(), []
    with command.bench_stream(with_peers=False):
        for shape in SHAPES:
            rows.append(row := measure(*shape))
            copy, ours, first = row["floor_us"], row["ours_us"], row["first_layer_us"]
            print(
                f"{row['shape']:12} one copy {copy:6.1f} us  ours {ours:6.1f} ({ours / copy:.2f} copies)",
                f" with new lengths {first:6.1f} ({first / copy:.2f})",
                flush=True,
            )
    timing.write_report(args.json, rows)


if __name__ == "__main__":
    main()
