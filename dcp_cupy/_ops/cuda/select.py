"""Launches the top-k and compaction kernels of kernels/select/. See `Ops` for what each function does."""

from dcp_cupy._arrays import FLOAT32, Array
from dcp_cupy._error_state import ErrorState
from dcp_cupy._layout import Layout
from dcp_cupy._ops.cuda import kernels, launcher, memory

_topk = launcher.loader(kernels.TOPK.program)
_localise = launcher.loader(kernels.LOCALISE.program)


def warm_up() -> None:
    _topk(FLOAT32)


def local_topk(
    scores: Array, lengths: Array, layout: Layout, rank: int, candidates: Array, errors: ErrorState
) -> None:
    (rows, width), status = scores.shape, memory.seen_from_device(errors.status)
    place = layout.size, rank, layout.interleave
    _topk(scores.dtype)["local_topk"](
        rows, scores, width, lengths, candidates.shape[1], *place, status, candidates
    )


def global_topk(candidates: Array, out: Array) -> None:
    _topk(FLOAT32)["global_topk"](len(out), candidates, len(candidates), out.shape[1], out)


def localise(
    positions: Array, layout: Layout, rank: int, out: Array, counts: Array, errors: ErrorState
) -> None:
    (rows, width), status = positions.shape, memory.seen_from_device(errors.status)
    _localise()["localise"](rows, positions, width, layout.size, rank, layout.interleave, status, out, counts)
