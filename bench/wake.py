"""How soon 8 concurrent ranks end a direct combine after the last of them has come, on time or 5 ms late.

It is timed with the buffers in the GPU's memory, and in pinned host memory, which is across a real link.
"""

import statistics
import warnings
from unittest import mock

import cupy
import numpy as np

import dcp_cupy as dcp
from bench import command, timing, tools
from bench.combine import DIM, HEADS, RANKS
from bench.wire import in_host_memory
from dcp_cupy._groups.cuda_threads import CudaThreadTransport

TOKENS, REPLAYS = 4, 41
DELAYS_US = 200, 5000  # the first is just enough for the others to be waiting


def measure(group: dcp.Group, delay_us: int) -> np.ndarray:
    """For each replay, when this rank came to the exchange and when it had ended, by the GPU's clock."""
    partial, lse = tools.normal(TOKENS, HEADS, DIM), tools.normal(TOKENS, HEADS, dtype=cupy.float32)
    stamps, stamp = cupy.zeros(2, cupy.int64), tools.kernel("stamp")
    expected = dcp.combine(partial, lse, group, strategy="a2a").astype(cupy.float64)

    def step() -> cupy.ndarray:
        stamp((1,), (1,), (stamps[:1], 1000 * delay_us * (group.rank == RANKS - 1)))
        out = dcp.combine(partial, lse, group, strategy="direct")
        stamp((1,), (1,), (stamps[1:], 0))
        return out

    graph, samples = group.capture(step), []
    for _ in range(REPLAYS):
        out = graph.replay()
        group.synchronize()
        samples.append(stamps.get())
    timing.require_accuracy("direct", out, expected)
    return np.array(samples)


def wake_us(delay_us: int) -> float:
    stamps = np.max(dcp.run_local(RANKS, lambda group: measure(group, delay_us), device="cuda"), axis=0)
    return statistics.median((stamps[:, 1] - stamps[:, 0]) / 1e3)


def main() -> None:
    args = command.parser(__doc__).parse_args()
    warnings.filterwarnings("ignore", ".*share one GPU")
    rows = []
    for memory, allocate in ("GPU", CudaThreadTransport._allocate), ("host", in_host_memory):
        with mock.patch.object(CudaThreadTransport, "_allocate", allocate):
            on_time, late = map(wake_us, DELAYS_US)
        print(f"{timing.gpu_name()}, {memory} memory: {on_time:.1f} us on time, {late:.1f} us after 5 ms")
        rows.append({"shape": f"{memory} memory", "ours_us": late, "floor_us": on_time})
    timing.write_report(args.json, rows)


if __name__ == "__main__":
    main()
