"""Times one rank's share of a layer on the standard shapes, ours and the peers' in turns."""

import statistics
from typing import Any

from bench import command, link, timing
from bench.shapes import OTHER_SHAPES, SHAPES
from bench.wire import free_wire_group
from bench.workload import Workload
from dcp_cupy._ops.cuda import launcher


def measure(name: str, peers: Any, bandwidth: float, flop_rate: float) -> dict[str, Any]:
    shape = (SHAPES | OTHER_SHAPES)[name]
    with free_wire_group(shape.ranks) as group:
        work = Workload(shape, group)
        ours = {strategy: timing.at_least(8, work.layers(strategy)) for strategy in command.STRATEGIES}
        contenders = {f"ours {strategy}": timing.captured(group, calls) for strategy, calls in ours.items()}
        if peers:
            contenders |= peers.contenders(work)
        row = command.row(name, timing.microseconds(contenders), shape.floor_us(bandwidth, flop_rate))
        row |= with_l2_emptied(work, ours[row["strategy"]], peers, row["peer"])
        group.synchronize()
    return row | {"link": link.traffic(shape, launcher.device().sms)}


def with_l2_emptied(work: Workload, ours: list[timing.Call], peers: Any, peer: str) -> dict[str, Any]:
    """Our layer and the fastest peer's kernel again, less the time that emptying L2 takes."""
    work.is_cold = True
    calls = {"emptying": [timing.empty_l2] * 16, "ours": ours}
    contenders = {name: timing.captured(work.group, each) for name, each in calls.items()}
    times = timing.microseconds(contenders | (peers.contenders(work, peer.split(" + ")[0]) if peers else {}))
    times = {name: time - times["emptying"] for name, time in times.items()}
    return {"cold_us": times["ours"], "cold_peer_us": command.fastest(times, "peer ")[1]}


def cold_line(row: dict[str, Any]) -> str:
    ours, peer = row["cold_us"], row["cold_peer_us"]
    return f"ours {ours:7.1f}" + (f"  peer {peer:7.1f} {peer / ours:5.2f}x" if peer else "")


def main() -> None:
    parser = command.parser(__doc__)
    parser.add_argument(
        "--shape",
        action="append",
        choices=[*SHAPES, *OTHER_SHAPES],
        help="may be repeated (default: the standard ones)",
    )
    parser.add_argument("--others", action="store_true", help="also time the shapes off the standard list")
    args, rows = parser.parse_args(), []
    with command.bench_stream() as peers:
        bandwidth, flop_rate = timing.read_bandwidth(), timing.flop_rate()
        print(f"reads {bandwidth / 1e3:.0f} GB/s, multiplies at {flop_rate / 1e6:.0f} TFLOP/s; us a layer:")
        for name in [*(args.shape or SHAPES), *(OTHER_SHAPES if args.others else ())]:
            rows.append(row := measure(name, peers, bandwidth, flop_rate))
            print(command.line(row))
            print(f"{'':12} L2 emptied:    {cold_line(row)}")
            print(f"{'':12} would send: {link.line(row['link'])}", flush=True)
    decode = [row for row in rows if row["shape"] in SHAPES and row["shape"] != "gqa-prefill"]
    if peers and decode:
        warm, cold = (
            statistics.geometric_mean(row[peer] / row[ours] for row in decode)
            for peer, ours in (("peer_us", "ours_us"), ("cold_peer_us", "cold_us"))
        )
        print(
            f"geometric mean over {len(decode)} standard decode shapes: {warm:.2f}x, L2 emptied {cold:.2f}x"
        )
    timing.write_report(args.json, rows, read_gb_s=bandwidth / 1e3, tflop_s=flop_rate / 1e6)


if __name__ == "__main__":
    main()
