"""Reads the arrays of a dump that give a mask or a relative bias."""

from collections.abc import Sequence

import numpy as np

from dcp_cupy._arrays import INT32_MAX, Array
from dcp_cupy._verify.files import Tensors
from dcp_cupy._verify.refusals import NamedError, naming
from dcp_cupy._verify.visibility import Mask
from dcp_cupy.reference import _check_values, _per_query


def range_rows(tensors: Tensors) -> int | None:
    """How many queries have a key range, if any do."""
    return int(tensors.integers("key_range").size) // 2 if "key_range" in tensors else None


def masks_of(files: Sequence[Tensors], seq_lens: Array, q_lens: Array, rows: int) -> list[Mask]:
    """One for each request. `rows` counts any padding too, which the arrays may have or leave out."""
    found = []
    for each in files:
        with naming(each.title):
            found.append(_checked(each, seq_lens, q_lens, rows))
        if not all(map(np.array_equal, found[0], found[-1])):
            raise NamedError(
                "the key range or the parents must be the same on every rank, in global positions, "
                f"but {each.title} differs from {files[0].title}"
            )
    (first, end, parents), masks = found[0], []
    for length, count, stop in zip(seq_lens.tolist(), q_lens.tolist(), q_lens.cumsum(), strict=True):
        own = slice(stop - count, stop)
        # A request with no keys gets one that its range hides, so that none of its arrays is empty.
        mask = Mask.causal(max(length, 1), count) if parents is None else Mask.of_tree(length, parents[own])
        masks.append(mask if end is None else mask._replace(first=first[own], end=end[own]))
    return masks


def _checked(tensors: Tensors, seq_lens: Array, q_lens: Array, rows: int) -> tuple[Array, Array, Array]:
    """The first keys, the ends and the parents of the rows in use, or None for those that it lacks."""
    used = int(q_lens.sum())

    def rows_of(role: str, *outer: int) -> Array:
        array = tensors.integers(role)
        count = array.size // max(outer, default=1)
        if not used <= count <= rows or array.squeeze().shape != tuple(n for n in (*outer, count) if n != 1):
            raise ValueError(f"{role} must have shape {[*outer, used]}, got {list(array.shape)}")
        return array.reshape(*outer, count)[..., :used]

    if "parents" in tensors:
        if "key_range" in tensors:
            raise ValueError("parents excludes key_range")
        earlier = np.arange(used) - (q_lens.cumsum() - q_lens).repeat(q_lens) - 1
        return None, None, _per_query("parents", rows_of("parents"), -1, earlier)
    if "key_range" not in tensors:
        return None, None, None
    first, end = rows_of("key_range", 2)
    first = _per_query("key_range[0]", first, 0, np.full(used, INT32_MAX))
    return first, _per_query("key_range[1]", end, 0, seq_lens.repeat(q_lens)), None


def bias_of(files: Sequence[Tensors], used: int, rows: int, heads: int, heads_first: bool = False) -> Array:
    """[used, heads, n], or None. Each rank may have all heads, or its own."""
    if not any("rel_bias" in each for each in files):
        return None
    counts, parts = [heads, *[heads // len(files)] * (len(files) > 1 and heads % len(files) == 0)], []
    for each in files:
        each.require("rel_bias")
        with naming(each.title):
            parts.append(_bias(each.floats("rel_bias"), used, rows, counts, heads_first))
        if parts[-1].shape != parts[0].shape:
            raise NamedError(
                f"rel_bias must have the same shape on every rank, got {list(parts[0].shape)} in "
                f"{files[0].title} and {list(parts[-1].shape)} in {each.title}"
            )
    bias = parts[0] if parts[0].shape[1] == heads else np.concatenate(parts, axis=1)
    return np.broadcast_to(bias, (used, *bias.shape[1:]))


def _bias(given: Array, used: int, rows: int, head_counts: Sequence[int], heads_first: bool) -> Array:
    """As [1 or used, heads, n]."""
    shape, fitting = (1, 1, *given.shape), []
    if given.ndim and all(size == 1 for size in shape[:-3]):
        bias = given.reshape(shape[-3:])
        forms = [bias, bias.swapaxes(0, 1)][:: -1 if heads_first else 1]
        fitting = [x for x in forms if x.shape[1] in head_counts and (len(x) == 1 or used <= len(x) <= rows)]
    if not fitting:
        heads = " or ".join(map(str, head_counts))
        raise ValueError(
            f"rel_bias must have shape [{heads}, n] or [{used}, {heads}, n], got {list(given.shape)}"
        )
    _check_values("rel_bias", bias := fitting[0][:used].astype(np.float64))
    return bias
