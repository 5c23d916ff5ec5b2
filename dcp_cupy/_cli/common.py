"""What the commands share."""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np

from dcp_cupy import Group, init, run_local
from dcp_cupy._arrays import Array
from dcp_cupy._groups.launchers import foreign_launcher

DTYPES = "bfloat16", "float16", "float32"
ONE_RANK = "One rank shards nothing: start several with mpiexec."


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 on, got {text!r}")
    return int(text)


def add_group_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ranks", type=positive, help="run this many ranks as threads, instead of under mpiexec"
    )
    parser.add_argument("--device", choices=("auto", "cuda", "cpu"), default="auto")
    parser.add_argument(
        "--timeout", type=float, default=120.0, help="seconds to wait for a rank (default 120)"
    )


def on_every_rank(body: Callable[[Group, argparse.Namespace], int]) -> Callable[[argparse.Namespace], int]:
    """Runs a command in the group that `add_group_arguments` describes."""

    def run(args: argparse.Namespace) -> int:
        if args.ranks and foreign_launcher(world_size=1, wants_peers=False):
            raise ValueError(
                "--ranks runs threads without MPI, so each of the launcher's processes would work alone: "
                "leave out --ranks or the launcher"
            )
        if args.ranks:
            return run_local(
                args.ranks, lambda group: body(group, args), device=args.device, timeout=args.timeout
            )[0]
        with init(device=args.device, timeout=args.timeout) as group:
            return body(group, args)

    return run


def to_host(group: Group, array: Array) -> Array:
    group.synchronize()  # bounded, unlike a copy to the host
    return array if group.device == "cpu" else array.get()


def worst_of_ranks(group: Group, values: Any) -> Array:
    """The largest of each value over the ranks. NaN counts as the largest."""
    mine = group.xp.asarray(np.asarray(values, np.float64)[None])
    return to_host(group, group.all_gather(mine)).max(axis=0)


def say(group: Group, line: str = "") -> None:
    if group.rank == 0:
        print(line, flush=True)


def gpu_name(group: Group) -> str | None:
    if group.device != "cuda":
        return None
    runtime = group.xp.cuda.runtime
    return runtime.getDeviceProperties(runtime.getDevice())["name"].decode()


def say_setting(group: Group) -> None:
    where = f"cuda ({gpu})" if (gpu := gpu_name(group)) else "cpu"
    say(group, f"device {where}, transport {group.transport}, {group.size} rank{'s' * (group.size > 1)}\n")
