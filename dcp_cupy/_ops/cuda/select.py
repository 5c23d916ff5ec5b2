"""Launches the top-k and compaction kernels of kernels/select/. See `Ops` for what each function does."""

from dcp_cupy._arrays import FLOAT32, Array
from dcp_cupy._layout import Layout
from dcp_cupy._ops.cuda import launcher, memory, programs
from dcp_cupy._watch import Watch

_topk = launcher.loader(programs.topk)
_localise = launcher.loader(programs.localise)


def warm_up() -> None:
    _topk(FLOAT32)


def nominate(scores: Array, lengths: Array, layout: Layout, rank: int, nominees: Array, watch: Watch) -> None:
    (rows, width), status = scores.shape, memory.seen_from_device(watch.status)
    place = layout.size, rank, layout.interleave
    _topk(scores.dtype)["nominate"](rows, scores, width, lengths, nominees.shape[1], *place, status, nominees)


def elect(nominees: Array, out: Array) -> None:
    _topk(FLOAT32)["elect"](len(out), nominees, len(nominees), out.shape[1], out)


def localise(positions: Array, layout: Layout, rank: int, out: Array, counts: Array, watch: Watch) -> None:
    (rows, width), status = positions.shape, memory.seen_from_device(watch.status)
    _localise()["localise"](rows, positions, width, layout.size, rank, layout.interleave, status, out, counts)
