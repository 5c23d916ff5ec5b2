"""What the commands share."""

import argparse
from typing import Any

import numpy as np

from dcp_cupy import Group
from dcp_cupy._arrays import Array


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 on, got {text!r}")
    return int(text)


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


def say_setting(group: Group) -> None:
    where = "cpu"
    if group.device == "cuda":
        runtime = group.xp.cuda.runtime
        where = f"cuda ({runtime.getDeviceProperties(runtime.getDevice())['name'].decode()})"
    say(group, f"device {where}, transport {group.transport}, {group.size} rank{'s' * (group.size > 1)}\n")
