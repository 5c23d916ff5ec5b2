"""Times `gather_kv` by the wall clock, for 8 ranks and rows of 576 bf16, against one copy of its result."""

from typing import Any

import cupy

import dcp_cupy as dcp
from bench import command, timing, tools
from bench.wire import free_wire_group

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
        host = timing.host_microseconds(lambda: dcp.gather_kv(rows, lens, group, out=out))
    copy = timing.microseconds({"copy": timing.Timed(lambda: tools.copy(out, spare), 1)})["copy"]
    return {
        "shape": f"{requests}x{length}",
        "ours_us": ours,
        "peer_us": None,
        "floor_us": copy,
        "ours_host_us": host,
    }


def main() -> None:
    args, rows = command.parser(__doc__).parse_args(), []
    with command.bench_stream(with_peers=False):
        for shape in SHAPES:
            rows.append(row := measure(*shape))
            text = "{shape:12} one copy {floor_us:6.1f} us  ours {ours_us:6.1f} (host {ours_host_us:.0f})".format(
                **row
            )
            print(f"{text}  {row['ours_us'] / row['floor_us']:.2f} copies", flush=True)
    timing.write_report(args.json, rows)


if __name__ == "__main__":
    main()
