"""An indexer's scores over one rank's pages."""

import numpy as np

from dcp_cupy._arrays import Array
from dcp_cupy._ops.cpu import codecs
from dcp_cupy._ops.cpu.paging import CpuPager, Pages
from dcp_cupy._step import ragged

_BLOCK_KEYS = 4096


class CpuScorer(CpuPager):
    def store(self, pages: Pages, keys: Array) -> None:
        self._write(
            pages, lambda rows: codecs.encode(self._geometry.format, [keys[rows, None]], pages.scales)
        )

    @np.errstate(all="ignore")
    def score(
        self,
        q: Array,
        weights: Array,
        pages: Pages,
        first_row: int,
        batch_rows: int,
        scores: Array,
        lengths: Array,
    ) -> None:
        g, step = self._geometry, self._step.only_rows(first_row, len(q))
        requests, index = ragged(step.q_lens)
        lengths[...] = 0
        lengths[: step.tokens] = step.visible_keys(
            g, requests, (step.seq_lens - step.q_lens)[requests] + index
        )[1]
        for request in np.flatnonzero(step.q_lens).tolist():
            rows = range(step.first_rows[request], step.row_ends[request])
            for first in range(0, lengths[rows[-1]], _BLOCK_KEYS):
                keys = np.arange(first, min(first + _BLOCK_KEYS, lengths[rows[-1]]))
                values, scales = (part[self._locate(request, keys)][:, 0] for part in pages.parts)
                # In float64, so that the order in which BLAS sums cannot break a tie.
                k = codecs.decode(g.format, g.dtype, values, scales).astype(np.float64)
                for row in rows:
                    scores[row, keys] = np.maximum(k @ q[row].astype(np.float64).T, 0) @ weights[row]
