"""`global_topk` and `local_indices`: a sharded context's best positions, and each rank's share of them."""

from typing import Any

import numpy as np

from dcp_cupy._arena import Request
from dcp_cupy._arrays import DATA_TYPES, INT32, INT32_MAX, Array, check_array, integer
from dcp_cupy._constants import MAX_TOPK
from dcp_cupy._exchange.arguments import device_integers, row_lengths
from dcp_cupy._groups.group import Group, check_group
from dcp_cupy._layout import Layout
from dcp_cupy._ops.foreign import takes_foreign
from dcp_cupy._ops.results import pair, result


@takes_foreign
def global_topk(
    scores: Array, local_lens: Any, k: int, group: Group, *, interleave: int = 1, out: Array = None
) -> Array:
    """The global positions of each row's k best scores over all ranks, in one all-gather.

    Args:
        scores: `[T, n]`. `scores[t, :local_lens[t]]` scores this rank's tokens; n may differ by rank.
        local_lens: `[T]`, on the host or the device.

    Returns:
        int32 `[T, k]`, the same on every rank: ascending, then -1 for what is missing. A tie goes to the
        lower position, and NaN comes last.
    """
    check_group(group)
    check_array(group.xp, "scores", scores, ("T", "n"), DATA_TYPES)
    k, layout = integer("k", k, most=MAX_TOPK), Layout(group.size, interleave)
    rows, width = scores.shape
    if layout.position(width, group.size - 1) > INT32_MAX:
        raise ValueError(f"positions must fit an int32, but scores has {width} columns")
    lengths = row_lengths(group, local_lens, rows, most=width)
    out = result(group._ops, "out", out, (rows, k), INT32, {"scores": scores, "local_lens": lengths})
    group._begin("global_topk", rows=rows, k=k, interleave=layout.interleave)
    if rows:
        select(group, layout, scores, lengths, out)
    return out


def scratch_for_select(ranks: int, rows: int, k: int) -> tuple[Request, Request]:
    """This rank's candidates, and every rank's unless there is only one."""
    return ((1, rows, k), np.uint64), ((ranks if ranks > 1 else 0, rows, k), np.uint64)


def select(group: Group, layout: Layout, scores: Array, lengths: Array, out: Array) -> None:
    """With a layout of one rank, this rank has all the scores and nothing is exchanged."""
    with group.arena.scratch(*scratch_for_select(layout.size, *out.shape)) as (own, everyone):
        group._ops.local_topk(scores, lengths, layout, group.rank % layout.size, own[0], group._errors)
        if layout.size > 1:
            group._transport.all_gather(own, everyone)
        group._ops.global_topk(everyone if layout.size > 1 else own, out)


@takes_foreign
def local_indices(top: Any, group: Group, *, interleave: int = 1, out: Any = None) -> tuple[Array, Array]:
    """Keeps this rank's share of the global positions `top`, `[T, k]`. It does not communicate.

    Returns:
        int32 `[T, k]`, their local indices in the order given and then -1; and int32 `[T]`, how many
        they are. `out` is that pair.
    """
    check_group(group)
    layout, top = Layout(group.size, interleave), device_integers(group, "top", top, ("T", "k"))
    given = pair(out, "(indices, counts)")
    mine = result(group._ops, "out[0]", given[0], top.shape, INT32, {"top": top})
    counts = result(group._ops, "out[1]", given[1], top.shape[:1], INT32, {"top": top, "out[0]": mine})
    group._ops.localise(top, layout, group.rank, mine, counts, group._errors)
    return mine, counts
