"""Launches top-k, and the compaction of its positions."""

from typing import Any

from dcp_cupy._arrays import FLOAT32, Array, DType
from dcp_cupy._constants import SEND_BLOCKS_PER_SM
from dcp_cupy._error_state import ErrorState
from dcp_cupy._launches import LaunchList
from dcp_cupy._layout import Layout
from dcp_cupy._messages import SymmetricBuffer
from dcp_cupy._ops.cuda import kernels, launcher, memory
from dcp_cupy._ops.cuda.abi import Record, dealing, divisor
from dcp_cupy._ops.cuda.exchange import buffer_record
from dcp_cupy._ops.operands import Ranking, narrowed

_topk = launcher.loader(kernels.TOPK.program)
_localise = launcher.loader(kernels.LOCALISE.program)
_ABSENT = dict.fromkeys(["scores", "lengths", "masks", "gathered", "status", "dealing"])


def _narrow(launches: LaunchList, dtype: DType, lists: Array, width: int, k: int, **source: Any) -> Record:
    """Narrows each row until it fits a tile. Rows that turn out to be short take no part."""
    rows, pitch = lists.shape
    record = Record(
        "Ranking", **_ABSENT | source, lists=lists, pitch=pitch, rows=rows, width=width, k=divisor(k)
    )
    for level, kept in enumerate(narrowed(width, k)):
        _topk(dtype)["narrow"](launches, min(rows * kept // k, launcher.device().sms), record, level)
    return record


def _narrow_scores(launches: LaunchList, ranking: Ranking, lists: Array, k: int) -> Record:
    scores, lengths, layout, rank, errors, masks = ranking
    return _narrow(
        launches, scores.dtype, lists, scores.shape[1], k, scores=scores, lengths=lengths, masks=masks,
        dealing=dealing(layout, rank), status=memory.seen_from_device(errors.status),
    )  # fmt: skip


def topk(
    launches: LaunchList, ranking: Ranking, lists: Array, buffer: SymmetricBuffer | None, out: Array
) -> None:
    (rows, k), loaded = out.shape, _topk(ranking.scores.dtype)
    record = _narrow_scores(launches, ranking, lists, k)
    if not buffer or not (peers := buffer.peers):
        return loaded["global_topk"](launches, rows, record, out)
    sms = peers.channels // (SEND_BLOCKS_PER_SM if peers.owns_gpu else 1)  # a block fills one
    loaded["exchange_topk"](launches, min(rows, sms), record, buffer_record(buffer), out)


def local_topk(launches: LaunchList, ranking: Ranking, lists: Array, candidates: Array) -> None:
    record = _narrow_scores(launches, ranking, lists, candidates.shape[1])
    _topk(ranking.scores.dtype)["local_topk"](launches, len(candidates), record, candidates)


def global_topk(launches: LaunchList, candidates: Array, lists: Array, out: Array) -> None:
    ranks, rows, k = candidates.shape
    record = _narrow(launches, FLOAT32, lists, ranks * k, k, gathered=candidates)
    _topk(FLOAT32)["global_topk"](launches, rows, record, out)


def localise(
    launches: LaunchList, positions: Array, layout: Layout, rank: int, out: Array, counts: Array,
    errors: ErrorState,
) -> None:  # fmt: skip
    place = dealing(layout, rank), memory.seen_from_device(errors.status)
    _localise()["localise"](launches, len(positions), positions, positions.shape[1], *place, out, counts)
