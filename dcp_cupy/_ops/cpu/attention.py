"""Attention over one rank's pages, in blocks through BLAS. Working memory does not grow with the context."""

from collections.abc import Iterator

import numpy as np

from dcp_cupy._arena import Request
from dcp_cupy._arrays import FLOAT32, Array
from dcp_cupy._launches import LaunchList
from dcp_cupy._ops.cpu import codecs, select
from dcp_cupy._ops.cpu.paging import CpuPager
from dcp_cupy._ops.cpu.softmax import Softmax
from dcp_cupy._ops.operands import LOG2_E, Pages, Partials, Picks, Rows
from dcp_cupy._step import Step

KeyBlock = tuple[Array, Array, Array]  # local keys, with their pages and slots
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
        stats: Array, picks: Picks | None = None,
    ) -> Partials:  # fmt: skip
        """`q` is [ranks, T, H / ranks, D]. A `Store` has had any `picks`."""
        out = self._geometry.unpadded(out)
        launches.call(self._attend, q, pages, rows.first, out, stats, picks)
        return Partials(out, LOG2_E, stats=stats)

    def _attend(
        self, q: Array, pages: Pages, first_row: int, out: Array, stats: Array, picks: Picks | None
    ) -> None:
        step = self._step.only_rows(first_row, q.shape[1])
        out[step.tokens :], stats[step.tokens :] = 0, 0
        block = max(1, _BLOCK_ROWS // self._geometry.q_heads) if picks is None else 1
        for request in np.flatnonzero(step.q_lens).tolist():
            count, row = step.q_lens[request], step.first_rows[request]
            for first in range(0, count, block):
                positions = step.seq_lens[request] - count + np.arange(first, min(first + block, count))
                rows = slice(row + first, row + first + len(positions))
                blocks = self._key_blocks(request, positions, picks, rows.start)
                out[rows], stats[rows] = self._attend_block(q[:, rows], request, positions, pages, blocks)

    def _key_blocks(
        self, request: int, positions: Array, picks: Picks | None, row: int
    ) -> Iterator[KeyBlock]:
        """The local keys that these queries see, or only those that `row` has picked; ascending."""
        g, (begins, ends) = self._geometry, self._step.visible_keys(self._geometry, request, positions)
        if picks is None:
            for at in range(begins[0], ends[-1], _BLOCK_KEYS):
                keys = np.arange(at, min(at + _BLOCK_KEYS, ends[-1]))
                yield keys, *self._locate(request, keys)
            return
        picked = np.sort(select.own_keys(picks.indices[row], g.layout, g.rank, self._errors))
        first = picks.gathered.table[row, 0] if picks.gathered else 0  # which the step's positions count from
        picked = picked[(picked >= first + begins[0]) & (picked < first + ends[-1])]
        for keys in (picked[at : at + _BLOCK_KEYS] for at in range(0, len(picked), _BLOCK_KEYS)):
            if picks.gathered:
                layout, table = picks.gathered
                yield keys - first, layout.local_index(keys) + table[row, 2 + layout.owner(keys)], 0
            else:
                yield keys, *self._locate(request, keys)

    @np.errstate(all="ignore")
    def _attend_block(
        self, q: Array, request: int, positions: Array, pages: Pages, blocks: Iterator[KeyBlock]
    ) -> tuple[Array, Array]:
        g, tokens = self._geometry, len(positions)
        groups = len(kv_heads := g.kv_head(np.arange(0, g.q_heads, g.head_group)))
        # Rows are [group of heads, token, head of the group].
        by_group = q.swapaxes(0, 1).reshape(tokens, groups, -1, g.qk_dim).swapaxes(0, 1)
        queries = by_group.astype(FLOAT32, order="C").reshape(groups, -1, g.qk_dim)
        begins, ends = self._step.visible_keys(g, request, positions)
        softmax = Softmax(queries.shape[:2])
        total = np.zeros((*queries.shape[:2], g.v_dim), FLOAT32)

        for keys, page, slot in blocks:
            where = page, slot, kv_heads[:, None]
            k = codecs.decode(g.format, g.dtype, pages.k[where])
            v = k[..., : g.v_dim] if g.values_in_keys else codecs.decode(g.format, g.dtype, pages.v[where])
            scores = queries @ k.swapaxes(1, 2)
            by_head = scores.reshape(groups, tokens, -1, len(keys))
            self._score(by_head, positions, keys, pages.scales[0])
            if keys[-1] >= ends[0] or keys[0] < begins[-1]:
                hidden = (keys < begins[:, None, None]) | (keys >= ends[:, None, None])
                np.copyto(by_head, -np.inf, where=hidden)
            total *= softmax.add(scores)
            total += scores @ v

        def by_token(x: Array) -> Array:
            return x.reshape(groups, tokens, -1).swapaxes(0, 1).reshape(tokens, g.q_heads, -1)

        out = codecs.saturated(softmax.normalise(total) * np.float32(pages.scales[1]), g.dtype)
        return by_token(out), by_token(softmax.stats())

    def _score(self, dots: Array, positions: Array, keys: Array, k_scale: float) -> None:
        """Turns dot products [group, token, head, key] into scores, in place."""
        g, scoring = self._geometry, self._geometry.scoring
        dots *= np.float32(scoring.scale * k_scale)
        if scoring.softcap:
            dots[...] = scoring.softcap * np.tanh(dots / scoring.softcap)
        if scoring.slopes:
            distance = (g.layout.position(keys, g.rank) - positions[:, None, None]).astype(FLOAT32)
            dots += np.array(scoring.slopes, FLOAT32).reshape(len(dots), 1, -1, 1) * distance
