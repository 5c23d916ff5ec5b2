"""Launches the kernels of kernels/select/: top-k, compaction and an indexer's scores."""

from dcp_cupy._arrays import FLOAT32, Array, ceil_div
from dcp_cupy._constants import BLOCK_THREADS
from dcp_cupy._error_state import ErrorState
from dcp_cupy._launches import AT_ONCE, LaunchList
from dcp_cupy._layout import Layout
from dcp_cupy._ops.cuda import dispatch, kernels, launcher, memory
from dcp_cupy._ops.cuda.abi import Record
from dcp_cupy._ops.cuda.gather import cache_record
from dcp_cupy._ops.cuda.paging import CudaPager
from dcp_cupy._ops.operands import Pages, Rows, Warn
from dcp_cupy._step import Geometry, Step

_topk = launcher.loader(kernels.TOPK.program)
_localise = launcher.loader(kernels.LOCALISE.program)
_BLOCKS_EACH = 16  # for an SM: enough that rows of unequal lengths even out


def local_topk(
    launches: LaunchList, scores: Array, lengths: Array, layout: Layout, rank: int, candidates: Array,
    errors: ErrorState,
) -> None:  # fmt: skip
    (rows, width), k = scores.shape, candidates.shape[1]
    place = layout.size, rank, layout.interleave, memory.seen_from_device(errors.status)
    _topk(scores.dtype)["local_topk"](launches, rows, scores, width, lengths, k, *place, candidates)


def global_topk(launches: LaunchList, candidates: Array, out: Array) -> None:
    _topk(FLOAT32)["global_topk"](launches, len(out), candidates, len(candidates), out.shape[1], out)


def localise(
    launches: LaunchList, positions: Array, layout: Layout, rank: int, out: Array, counts: Array,
    errors: ErrorState,
) -> None:  # fmt: skip
    place = layout.size, rank, layout.interleave, memory.seen_from_device(errors.status)
    _localise()["localise"](launches, len(positions), positions, positions.shape[1], *place, out, counts)


class CudaScorer(CudaPager):
    def __init__(self, geometry: Geometry, errors: ErrorState, warn: Warn) -> None:
        super().__init__(geometry, errors)
        self._kernels = launcher.load(dispatch.for_indexer(launcher.device(), geometry))
        launcher.load(kernels.TOPK.program())
        if needs := dispatch.tensor_cores_need(launcher.device(), geometry):
            warn(f"the indexer scores without tensor cores, which is slow; they need {' and '.join(needs)}")

    def prepare(self, pages: Pages) -> None:
        """Its kernels take any layout."""

    def plan(self, step: Step, table: Array = None, rejected: Array = None) -> None:
        blocks = ceil_div(max(1, step.tokens), BLOCK_THREADS)
        self._kernels["place"](AT_ONCE, blocks, *self.upload(step, table, rejected), self.plan_record)

    def store(self, launches: LaunchList, pages: Pages, keys: Array) -> None:
        blocks, cache = ceil_div(32 * len(keys), BLOCK_THREADS), cache_record(pages.k, pages.v, pages.scales)
        self._kernels["store"](launches, blocks, keys, len(keys), cache, self.plan_record)

    def score(
        self, launches: LaunchList, q: Array, weights: Array, pages: Pages, rows: Rows, scores: Array,
        lengths: Array,
    ) -> None:  # fmt: skip
        where = Record("Rows", picks=None, most_picks=0, chunk=0, **rows._asdict())
        wanted = ceil_div(_BLOCKS_EACH * launcher.device().sms, len(q))
        grid = len(q), min(ceil_div(scores.shape[1], BLOCK_THREADS), wanted)
        cache = cache_record(pages.k, pages.v, pages.scales)
        self._kernels["score"](launches, grid, q, weights, where, cache, self.plan_record, scores, lengths)
