"""Times `combine`, with its default strategy and each other, against vLLM's, in graphs and eagerly."""

import functools
from typing import Any

import cupy

import dcp_cupy as dcp
from bench import command, timing, tools
from bench.wire import free_wire_group, looped_back

RANKS, HEADS, DIM = 8, 128, 512
TOKENS = 1, 32, 256, 4096
CALLS = 16  # in a graph


def measure(tokens: int, peers: Any) -> dict[str, Any]:
    partial, lse = tools.normal(tokens, HEADS, DIM), tools.normal(tokens, HEADS, spread=3, dtype=cupy.float32)
    out, spare = cupy.empty((tokens, HEADS // RANKS, DIM), partial.dtype), cupy.empty_like(partial)
    with free_wire_group(RANKS) as group:
        calls: dict[str, timing.Call] = {}
        for strategy in ("auto", *command.STRATEGIES):
            calls[f"ours {strategy}"] = functools.partial(
                dcp.combine, partial, lse, group, strategy=strategy, out=out
            )
            out.fill(0)
            expected = looped_back(partial.astype(cupy.float64), lse.astype(cupy.float64), RANKS, strategy)
            timing.require_accuracy(strategy, calls[f"ours {strategy}"](), expected)
        contenders = {name: timing.captured(group, [call] * CALLS) for name, call in calls.items()}
        contenders["copy"] = timing.captured(group, [lambda: tools.copy(partial, spare)] * CALLS)
        # One of vLLM's combines rescales its input in place, so the peers get their own.
        for name, call in peers.combines(RANKS, partial.copy(), lse).items() if peers else ():
            calls[f"peer {name}"], contenders[f"peer {name}"] = call, peers.captured([call] * CALLS)
        times = timing.microseconds(contenders)
        host = {name: timing.host_microseconds(call) for name, call in calls.items()}
        group.synchronize()
    row = command.row(f"T={tokens}", times, times["copy"], strategy="auto")
    ours, theirs = host["ours auto"], command.fastest(host, "peer ")[1]
    return row | {"ours_host_us": ours, "peer_host_us": theirs, "all_host_us": host}


def main() -> None:
    args, rows = command.parser(__doc__).parse_args(), []
    with command.bench_stream() as peers:
        print("microseconds a call; the floor is one copy of the partial outputs:")
        for tokens in TOKENS:
            rows.append(row := measure(tokens, peers))
            host = f"  host: ours {row['ours_host_us']:.1f}" + (
                f", peer {row['peer_host_us']:.1f}" if peers else ""
            )
            print(command.line(row) + host, flush=True)
    timing.write_report(args.json, rows)


if __name__ == "__main__":
    main()
