"""Attention over one rank's pages, in blocks through BLAS. Working memory does not grow with the context."""

from collections.abc import Iterator

import numpy as np

from dcp_cupy._arena import Request
from dcp_cupy._arrays import FLOAT32, Array
from dcp_cupy._launches import LaunchList
from dcp_cupy._masks import Masks
from dcp_cupy._ops.cpu import codecs, select
from dcp_cupy._ops.cpu.paging import CpuPager
from dcp_cupy._ops.cpu.softmax import Softmax
from dcp_cupy._ops.operands import LOG2_E, Outbox, Pages, Partials, Picks, Rows
from dcp_cupy._step import Step

KeyBlock = tuple[Array, Array, Array]  # the keys' positions, pages and slots
_BLOCK_KEYS = 1024
_BLOCK_ROWS = 2048  # tokens times heads


class CpuAttender(CpuPager):
    split_scratch: tuple[Request, ...] = ()  # what `attend` takes for itself
    variant = 0

    def variant_for(self, step: Step) -> int:
        """Which kernel suits a step. It is all that a plan changes about a launch."""
        return 0

    def takes_as_it_lies(self, array: Array) -> bool:
        """Whether the rows of a caller's array are dense and aligned enough for `attend`."""
        return True

    def multiplies_in_fp8(self, pages: Pages, picks: Picks | None) -> bool:
        """Whether `attend` takes e4m3 queries as they are."""
        return False

    def attend(
        self, launches: LaunchList, q: Array, pages: Pages, rows: Rows, variant: int, out: Array,
        stats: Array, picks: Picks | None = None, bias: Array = None, outbox: Outbox | None = None,
    ) -> Partials:  # fmt: skip
        """`q` is [ranks, T, H / ranks, D], and `bias` is [ranks, T, H / ranks, n] for ranks of its own.

        A `Store` has had any `picks`. A device need not use the `outbox`, and the CPU does not.
        """
        out = self.geometry.unpadded(out)
        launches.call(self._attend, q, pages, rows.first, out, stats, picks, bias)
        return Partials(out, LOG2_E, stats=stats)

    def _attend(
        self, q: Array, pages: Pages, first_row: int, out: Array, stats: Array, picks: Picks | None,
        bias: Array,
    ) -> None:  # fmt: skip
        requests, masks, ranges = self._masks(first_row, q.shape[1])
        out[len(requests) :], stats[len(requests) :] = 0, 0
        most = max(1, _BLOCK_ROWS // self.geometry.q_heads) if picks is None else 1
        for rows in self._runs(requests, ranges, most):
            request, own = requests[rows.start], masks.rows(rows)
            if picks is None:
                blocks = self._key_blocks(request, ranges[0, rows].min(), ranges[1, rows].max())
            else:
                blocks = self._picked_blocks(request, own, picks, rows.start)
            own_bias = None if bias is None else self._by_group(bias[:, rows])
            out[rows], stats[rows] = self._attend_block(q[:, rows], own, own_bias, pages, blocks)

    def _key_blocks(self, request: int, begin: int, end: int) -> Iterator[KeyBlock]:
        for at in range(begin, end, _BLOCK_KEYS):
            keys = np.arange(at, min(at + _BLOCK_KEYS, end))
            yield self.geometry.layout.position(keys, self.geometry.rank), *self._locate(request, keys)

    def _picked_blocks(self, request: int, mask: Masks, picks: Picks, row: int) -> Iterator[KeyBlock]:
        """The keys here that `row` has picked and may see, ascending."""
        g = self.geometry
        picked = np.sort(select.own_keys(picks.indices[row], g.layout, g.rank, self._errors))
        # The step's positions count from the first that was gathered.
        first, count = picks.gathered.table[row, :2] if picks.gathered else (0, np.inf)
        positions = g.layout.position(picked, g.rank) - first
        is_seen = mask.sees(positions)[0] & (positions >= 0) & (positions < count)
        picked, positions = picked[is_seen], positions[is_seen]
        for block in (slice(at, at + _BLOCK_KEYS) for at in range(0, len(picked), _BLOCK_KEYS)):
            keys = picked[block]
            if picks.gathered:
                layout, table = picks.gathered
                yield positions[block], layout.local_index(keys) + table[row, 2 + layout.owner(keys)], 0
            else:
                yield positions[block], *self._locate(request, keys)

    def _by_group(self, rows: Array) -> Array:
        """[ranks, T, H / ranks, width] as [group of heads, T, head of the group, width]."""
        tokens, width = rows.shape[1], rows.shape[3]
        return rows.swapaxes(0, 1).reshape(tokens, -1, self.geometry.head_group, width).swapaxes(0, 1)

    @np.errstate(all="ignore")
    def _attend_block(
        self, q: Array, masks: Masks, bias: Array, pages: Pages, blocks: Iterator[KeyBlock]
    ) -> tuple[Array, Array]:
        g, tokens = self.geometry, q.shape[1]
        groups = len(kv_heads := g.kv_head(np.arange(0, g.q_heads, g.head_group)))
        queries = self._by_group(q).astype(FLOAT32, order="C").reshape(groups, -1, g.qk_dim)
        k_scale, v_scale = (np.take(x, kv_heads, mode="clip")[:, None, None] for x in pages.scales)
        softmax = Softmax(queries.shape[:2])
        total = np.zeros((*queries.shape[:2], g.v_dim), FLOAT32)

        for positions, page, slot in blocks:
            where = page, slot, kv_heads[:, None]
            stored = (pages.k, pages.v)[: 2 if g.format.row_bytes else 1]
            k = codecs.decode(g.format, g.dtype, *(part[where] for part in stored))
            v = k[..., : g.v_dim] if g.values_in_keys else codecs.decode(g.format, g.dtype, pages.v[where])
            scores = queries @ k.swapaxes(1, 2)
            scores *= (g.scoring.scale * k_scale).astype(FLOAT32)
            self._finish_scores(scores.reshape(groups, tokens, -1, len(positions)), masks, positions, bias)
            total *= softmax.add(scores)
            total += scores @ v

        def by_token(x: Array) -> Array:
            return x.reshape(groups, tokens, -1).swapaxes(0, 1).reshape(tokens, g.q_heads, -1)

        out = codecs.saturated(softmax.normalise(total) * v_scale.astype(FLOAT32), g.dtype)
        return by_token(out), by_token(softmax.stats())

    def _finish_scores(self, scores: Array, masks: Masks, positions: Array, bias: Array) -> None:
        """Caps, biases and masks scaled dot products [group, token, head, key], in place."""
        scoring = self.geometry.scoring
        if scoring.softcap:
            scores[...] = scoring.softcap * np.tanh(scores / scoring.softcap)
        if scoring.slopes or bias is not None:
            distance = masks.distances(positions)[None, :, None]
        if scoring.slopes:
            scores -= np.array(scoring.slopes, FLOAT32).reshape(len(scores), 1, -1, 1) * distance.astype(
                FLOAT32
            )
        if bias is not None:
            reached = distance.clip(0, bias.shape[3] - 1)
            scores += np.where(reached == distance, np.take_along_axis(bias, reached, 3).astype(FLOAT32), 0)
        if not (seen := masks.sees(positions)).all():
            np.copyto(scores, -np.inf, where=~seen[:, None])
