"""Which rank each file of a dump is from."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dcp_cupy._verify.files import Tensors


def by_rank(files: Sequence[Tensors]) -> tuple[list[Tensors], str | None]:
    """The files in order, and what to say if they then do not match: their names suggest a missing rank.

    The order is that of their `rank` arrays, or else of the numbers in their paths, or else as given.
    """
    are_stated = all("rank" in each for each in files)
    ranks = [int(each.integers("rank").sum()) for each in files] if are_stated else _in_paths(files)
    doubt = f"there must be one file for each rank, got ranks {sorted(ranks)}"
    if are_stated and sorted(ranks) != list(range(len(files))):
        raise ValueError(doubt)
    if len(set(ranks)) < len(ranks):  # each node may count its own
        return list(files), doubt
    is_even = len(set(np.diff(sorted(ranks)))) < 2  # they may be ranks of a larger world
    return [files[i] for i in np.argsort(ranks)], None if is_even else doubt


def _in_paths(files: Sequence[Tensors]) -> list[int]:
    """Tries the files' own names, then their folders', and so on up to the folder that holds them all."""
    paths = [Path(os.path.abspath(each.title)) for each in files]
    shared = os.path.commonpath([path.parent for path in paths])
    for names in zip(*(reversed(path.relative_to(shared).parts) for path in paths), strict=False):
        named = [re.findall(r"rank[-_]?(\d+)", name.lower()) for name in names]
        if all(named):
            return [int(found[-1]) for found in named]
        for column in zip(*(map(int, re.findall(r"\d+", name)) for name in names), strict=False):
            if (np.diff(sorted(column)) == 1).all():
                return list(column)
    return list(range(len(files)))
