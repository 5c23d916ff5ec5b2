"""How `run` and `prefill` divide their scratch memory.

Whatever decides the size of a message must come out the same on every rank, so it may not depend on the GPU.
That is why room is left for the splits of a nominal GPU, and not for those of the one at hand.
"""

import bisect
from collections.abc import Callable, Iterator
from typing import Any

from dcp_cupy._arena import Request
from dcp_cupy._arrays import FLOAT32, integer
from dcp_cupy._errors import ArenaError
from dcp_cupy._ops import Attender
from dcp_cupy._ops.operands import Result
from dcp_cupy._spans import Spans
from dcp_cupy._step import Geometry

DEFAULT_BYTES = 512 << 20  # for `prefill` and `gather`, without `workspace_bytes`
_NOMINAL_SMS = 160
_SM_OUTPUTS = 32768  # the most that a kernel keeps in an SM's registers, and so the largest split


def checked(workspace_bytes: Any) -> int | None:
    return None if workspace_bytes is None else integer("workspace_bytes", workspace_bytes, most=2**62)


def result_scratch(g: Geometry, rows: int) -> tuple[Request, Request]:
    return ((rows, g.q_heads, g.padded_v_dim), g.dtype), ((rows, g.q_heads, 2), FLOAT32)


def can_hold_splits(attender: Attender, g: Geometry, result: Result) -> bool:
    """Whether attention may write to the output itself, which leaves unsplit rows nothing to do after."""
    is_dense = result.out.flags.c_contiguous and g.padded_v_dim == g.v_dim
    return result.sinks is None and is_dense and attender.takes_as_it_lies(result.out)


def most_rows(limit: int, nbytes: Callable[[int], int], budget: int) -> int:
    """The most rows, up to `limit`, that fit. It may be 0."""
    return bisect.bisect_right(range(1, limit + 1), budget, key=nbytes)


def rows_beside_splits(g: Geometry, nbytes: Callable[[int], int], budget: int) -> int:
    """The query rows to take at a time; 0 if not even one fits.

    An SM can share a long request only if it has room for a split, and idle SMs cost far more than a batch
    that goes in several chunks. So the splits come first, and get all that the rows leave.
    """
    if nbytes(1) > budget:
        return 0
    wanted = _NOMINAL_SMS * min(128 * g.padded_v_dim, _SM_OUTPUTS) * g.dtype.itemsize
    return max(1, most_rows(g.max_tokens, nbytes, budget - min(wanted, budget * 7 // 8)))


def chunks(spans: Spans, nbytes: Callable[[Spans], int], budget: int) -> Iterator[tuple[int, Spans]]:
    """Cuts the spans, laid end to end, into chunks that fit. Gives each with its first row."""
    if not spans.tokens:
        return
    needed = nbytes(spans)
    if needed <= budget:
        yield 0, spans
        return
    if spans.tokens == 1:
        raise ArenaError(f"one token needs {needed} bytes of scratch, but workspace_bytes leaves it {budget}")
    # A chunk whose tokens crowd on one rank needs more than its share, and is cut again.
    size = max(1, min(spans.tokens - 1, spans.tokens * budget * 15 // (needed * 16)))
    turn = spans.layout.size * spans.layout.interleave
    size -= size % turn if size > turn else 0  # so that a long span gives all ranks equal shares
    for first in range(0, spans.tokens, size):
        for offset, chunk in chunks(spans.only_rows(first, size), nbytes, budget):
            yield first + offset, chunk
