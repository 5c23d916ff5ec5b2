"""One way of timing, for us and for the peers."""

import functools
import json
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cupy

from bench import tools
from dcp_cupy._error_state import poll

Call = Callable[[], Any]
ROUNDS = 9
LIMIT, FP8_LIMIT = 1e-2, 4e-2  # on the relative error: in bfloat16, and with fp8 queries


class Timed(NamedTuple):
    replay: Call
    calls: int  # in one replay


def at_least(count: int, calls: Sequence[Call]) -> list[Call]:
    return list(calls) * -(-count // len(calls))


def captured(group: Any, calls: Sequence[Call]) -> Timed:
    return Timed(group.capture(lambda: [call() for call in calls]).replay, len(calls))


def drain() -> None:
    if not poll(lambda: cupy.cuda.get_current_stream().done, 60):
        raise TimeoutError("the GPU did not finish in 60 s")


def microseconds(contenders: Mapping[str, Timed], rounds: int = ROUNDS) -> dict[str, float]:
    """The median time of a call. The contenders take turns, and each timed replay follows an untimed one."""
    stream = cupy.cuda.get_current_stream()
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (replay, calls) in contenders.items():
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            replay()
            start.record(stream)
            replay()
            end.record(stream)
            drain()
            samples[name].append(1e3 * cupy.cuda.get_elapsed_time(start, end) / calls)
    return {name: statistics.median(times) for name, times in samples.items()}


def in_turns(group: Any, layers: Mapping[str, Sequence[Call]]) -> dict[str, float]:
    """`microseconds` for contenders that are all on one group."""
    times = microseconds({name: captured(group, at_least(8, calls)) for name, calls in layers.items()})
    group.synchronize()
    return times


def host_microseconds(call: Call, burst: int = 20) -> float:
    """The median host time of an eager call, in bursts too short to fill the GPU's queue."""
    samples = []
    for _ in range(ROUNDS):
        drain()
        start = time.perf_counter()
        for _ in range(burst):
            call()
        samples.append(1e6 * (time.perf_counter() - start) / burst)
    drain()
    return statistics.median(samples)


def wall_microseconds(call: Call) -> float:
    """The median time from the start of one eager call on an idle GPU until its work is done."""
    samples = []
    for _ in range(2 + 2 * ROUNDS):
        drain()
        start = time.perf_counter()
        call()
        drain()
        samples.append(1e6 * (time.perf_counter() - start))
    return statistics.median(samples[2:])


def step_microseconds(contenders: Mapping[str, Timed], rounds: int) -> dict[str, float]:
    """As `microseconds`, but by the wall clock, for replays that themselves wait for their results."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (replay, calls) in contenders.items():
            replay()
            start = time.perf_counter()
            replay()
            samples[name].append(1e6 * (time.perf_counter() - start) / calls)
    return {name: statistics.median(times) for name, times in samples.items()}


def _reader(nbytes: int) -> Call:
    """A kernel that only reads this much random data."""
    data, sink = tools.normal(nbytes // 2), cupy.zeros(1, cupy.uint32)
    return lambda: tools.kernel("read_only")((nbytes // (128 * 256),), (256,), (data, sink))


@functools.cache
def _l2_reader() -> Call:
    return _reader(2**27)


def empty_l2() -> None:
    """Reads 128 MiB, as a model's weights are read between its attention layers."""
    _l2_reader()()


def gpu_microseconds(call: Call) -> float:
    """The median time that the GPU works on an eager call, when the host has a start of 16 GiB of reads."""
    read, samples = _reader(2**31), []
    for _ in range(ROUNDS):
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        for _ in range(8):
            read()
        start.record()
        call()
        end.record()
        drain()
        samples.append(1e3 * cupy.cuda.get_elapsed_time(start, end))
    return statistics.median(samples)


def read_bandwidth() -> float:
    """Bytes a microsecond."""
    return 2**31 / microseconds({"read": Timed(_reader(2**31), 1)})["read"]


def flop_rate() -> float:
    """FLOPs a microsecond, for cuBLAS on random 16-bit matrices of side 8192."""
    a, b = tools.normal(2, 8192, 8192, dtype=cupy.float16)
    return 2 * 8192**3 / microseconds({"matmul": Timed(lambda: a @ b, 1)})["matmul"]


def gpu_name() -> str:
    return cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())["name"].decode()


def write_report(path: Path | None, rows: list[dict[str, Any]], **more: Any) -> None:
    if path:
        path.write_text(json.dumps({"gpu": gpu_name(), **more, "rows": rows}, indent=1) + "\n")


def relative_error(got: Any, expected: Any) -> float:
    return float(cupy.sqrt(((got.astype(cupy.float64) - expected) ** 2).sum() / (expected**2).sum()))


def require_accuracy(what: str, got: Any, expected: Any, limit: float = LIMIT) -> None:
    drain()
    if not (error := relative_error(got, expected)) < limit:
        raise SystemExit(f"{what} is wrong: its relative error is {error:.2e}")
