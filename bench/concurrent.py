"""A direct combine of one token on 8 concurrent ranks, against a bare push, flag and wait of its bytes."""

import warnings

import cupy

import dcp_cupy as dcp
from bench import command, timing, tools
from bench.combine import DIM, HEADS, RANKS
from dcp_cupy._groups.group import context_of

CALLS = 500  # in a graph, so that the ranks' uneven starts hardly count


def measure(group: dcp.Group) -> dict[str, float]:
    partial, lse = tools.normal(1, HEADS, DIM), tools.normal(1, HEADS, dtype=cupy.float32)
    out = dcp.combine(partial, lse, group, strategy="direct")
    timing.require_accuracy(
        "direct", out, dcp.combine(partial, lse, group, strategy="a2a").astype(cupy.float64)
    )

    vectors = (partial.nbytes + lse.nbytes) // RANKS // 16
    payload, buffer = (
        cupy.zeros((RANKS, vectors, 4), cupy.uint32),
        cupy.zeros((2, RANKS, vectors, 4), cupy.uint32),
    )
    flags, epochs, gave_up = cupy.zeros((3, RANKS), cupy.uint32)
    buffers, all_flags = (group.all_gather(cupy.array([x.data.ptr], cupy.uint64)) for x in (buffer, flags))
    kernel = tools.kernel("push_flag_wait")
    kernel.compile()
    group.synchronize()

    def bare() -> None:
        context_of(group).transport.meet("the bare exchange")
        kernel((RANKS,), (1024,), (payload, buffers, all_flags, epochs, vectors, group.rank, gave_up))
        context_of(group).transport.meet("the bare exchange")

    def ours() -> None:
        dcp.combine(partial, lse, group, strategy="direct", out=out)

    times = timing.microseconds(
        {call.__name__: timing.captured(group, [call] * CALLS) for call in (ours, bare)}
    )
    if gave_up.get().any():
        raise RuntimeError("the bare exchange gave up waiting")
    return times


def main() -> None:
    args = command.parser(__doc__).parse_args()
    warnings.filterwarnings("ignore", ".*share one GPU")
    by_rank = dcp.run_local(RANKS, measure, device="cuda")
    ours, bare = (max(times[name] for times in by_rank) for name in ("ours", "bare"))
    print(
        f"{timing.gpu_name()}, slowest of {RANKS} ranks:",
        f"ours {ours:.2f} us, bare {bare:.2f} us, {ours / bare:.2f} of it",
    )
    timing.write_report(args.json, [{"shape": "T=1", "ours_us": ours, "floor_us": bare}])


if __name__ == "__main__":
    main()
