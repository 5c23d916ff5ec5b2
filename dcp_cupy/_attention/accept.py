"""Moves the tokens of accepted paths to their new positions, which are mostly on other ranks.

Every rank sees the whole path. So a token's owner packs it where its new owner will look, one all-to-all
delivers it, and the new owner unpacks it. All reads thus come before all writes.
"""

import itertools
from collections.abc import Sequence

from dcp_cupy._arena import Request, footprint
from dcp_cupy._arrays import BYTE, Array, round_up
from dcp_cupy._attention import workspace
from dcp_cupy._groups.context import Context
from dcp_cupy._launches import LaunchList
from dcp_cupy._ops import Attender, Scorer
from dcp_cupy._ops.operands import Moves, Pages


def move_paths(
    launches: LaunchList, ctx: Context, pager: "Attender | Scorer", caches: Sequence[Pages], path: Array,
    budget: int,
) -> None:  # fmt: skip
    """An exchange takes as many caches as fit the budget or, if not even one does, some of the requests."""
    if not (caches and path.size):
        return
    first, second = caches[0].parts
    width = sum(round_up(part.shape[3], 16 // first.itemsize) for part in (first, second))
    request = pager.geometry.layout.local_len(path.shape[1], 0), first.shape[2], width

    def buffers(count: int, rows: int) -> list[Request]:
        return [((ctx.size, count, rows, *request), first.dtype)] * min(ctx.size, 2)

    most_rows = max(1, workspace.most_rows(len(path), lambda n: footprint(buffers(1, n)), budget))
    most_caches = max(1, workspace.most_rows(len(caches), lambda n: footprint(buffers(n, most_rows)), budget))
    launches.budget = budget
    for at, row in itertools.product(range(0, len(caches), most_caches), range(0, len(path), most_rows)):
        moves = Moves(caches[at : at + most_caches], path[row : row + most_rows], row, len(path))
        with launches.scope(*buffers(len(moves.caches), len(moves.path))) as ends:
            pager.move(launches, moves, ends[0], unpacks=False)
            if ctx.size > 1:
                launches.call(ctx.transport.all_to_all, *(x.reshape(ctx.size, -1).view(BYTE) for x in ends))
            pager.move(launches, moves, ends[-1], unpacks=True)
