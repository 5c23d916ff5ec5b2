"""Where the planned step's tokens lie in a cache."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from dcp_cupy._arrays import INT32, Array, round_up
from dcp_cupy._error_state import ErrorState
from dcp_cupy._formats import PLAIN, Format
from dcp_cupy._launches import LaunchList
from dcp_cupy._layout import local_lens
from dcp_cupy._masks import Masks
from dcp_cupy._ops.cpu import codecs
from dcp_cupy._ops.operands import Moves, Pages, Warn
from dcp_cupy._spans import Spans
from dcp_cupy._step import Geometry, Step, ragged


class CpuPager:
    def __init__(self, geometry: Geometry, errors: ErrorState, warn: Warn) -> None:
        self.geometry, self._errors = geometry, errors

    def prepare(self, pages: Pages) -> None:
        """NumPy takes any layout."""

    def plan(self, step: Step, table: Array = None, rejected: Array = None) -> None:
        """Takes over a step and copies its page table. Only a GPU is given `rejected`."""
        self._step = step
        self._table: Array = None if table is None else table.astype(INT32).reshape(-1)

    def lengths(self) -> Array:
        return self._step.seq_lens

    def mask_words(self) -> Array:
        return self._step.all_masks(self.geometry.scoring).words()

    def read(self, launches: LaunchList, pages: Pages, spans: Spans, parts: Sequence[Array]) -> None:
        """Copies this rank's stored tokens of the planned requests' spans to two of [n, heads, width]."""
        launches.call(self._read, pages, spans, parts)

    def store(self, launches: LaunchList, pages: Pages, *new: Array) -> None:
        """Stores those of the step's tokens that this rank owns."""
        launches.call(self._store, pages, new, self.geometry.format)

    def write(self, launches: LaunchList, pages: Pages, parts: Sequence[Array]) -> None:
        """The same for tokens that are in their stored form already, as two of [T, heads, width]."""
        launches.call(self._store, pages, parts, PLAIN)

    def copy_pages(self, launches: LaunchList, caches: Sequence[Pages], pairs: Array) -> None:
        launches.call(self._copy_pages, caches, pairs)

    def _copy_pages(self, caches: Sequence[Pages], pairs: Array) -> None:
        for part in itertools.chain(*(pages.parts for pages in caches)):
            part[pairs[:, 1]] = part[pairs[:, 0]]

    def move(self, launches: LaunchList, moves: Moves, buffer: Array, unpacks: bool) -> None:
        """Packs the moving tokens that this rank holds, or unpacks those that it is to hold.

        `buffer` is [ranks, caches, requests, tokens, KV heads, width]. A row has a token's two parts, each
        padded to whole vectors of 16 bytes, and a request's tokens are those of their new owner, in order.
        """
        launches.call(self._move, moves, buffer, unpacks)

    def _move(self, moves: Moves, buffer: Array, unpacks: bool) -> None:
        layout, step, (caches, path, first, _) = self.geometry.layout, self._step, moves
        path = path[: max(len(step.q_lens) - first, 0)]
        row, index = np.nonzero((path >= 0) & (path != np.arange(path.shape[1])))
        root = (step.seq_lens - step.q_lens)[first + row]
        source, target = root + path[row, index], root + index
        place = layout.local_index(target) - local_lens(layout, root, layout.owner(target))
        own, other = (target, source) if unpacks else (source, target)
        mine = layout.owner(own) == self.geometry.rank
        slots = self._locate(first + row[mine], layout.local_index(own[mine]))
        where = layout.owner(other[mine]), row[mine], place[mine]
        for pages, message in zip(caches, buffer.swapaxes(0, 1), strict=True):
            second_at = round_up(pages.parts[0].shape[3], 16 // buffer.itemsize)
            for part, at in zip(pages.parts, (0, second_at), strict=True):
                if unpacks:
                    part[slots] = message[..., at : at + part.shape[3]][where]
                else:
                    message[..., at : at + part.shape[3]][where] = part[slots]

    def _read(self, pages: Pages, spans: Spans, parts: Sequence[Array]) -> None:
        request, index = ragged(spans.counts[self.geometry.rank])
        page, slot = self._locate(request, spans.firsts[self.geometry.rank, request] + index)
        held = (page >= 0) & (page < len(pages.k))
        for target, source in zip(parts, pages.parts, strict=True):
            target[~held], target[held] = 0, source[page[held], slot[held]]

    def _store(self, pages: Pages, new: Sequence[Array], encoding: Format) -> None:
        g, step = self.geometry, self._step
        request, key = step.own_tokens(g, local_lens(g.layout, step.seq_lens, g.rank))
        rows = g.layout.position(key, g.rank) + (step.store_ends - step.seq_lens)[request]
        slots = self._locate(request, key)
        stored = codecs.encode(encoding, [part[rows] for part in new], pages.scales)
        for target, source in zip(pages.parts, stored, strict=True):
            target[slots] = source.reshape(len(rows), *target.shape[2:])

    def _masks(self, first_row: int, rows: int) -> tuple[Array, Masks, Array]:
        """Of the planned among these rows: their requests, their masks, and [2, rows] of local key ranges."""
        g, step, chunk = self.geometry, self._step, slice(first_row, first_row + rows)
        requests, masks = step.requests[chunk], step.all_masks(g.scoring).rows(chunk)
        return requests, masks, step.keys_before(g, requests, np.array([masks.begin, masks.end]))

    def _runs(self, requests: Array, ranges: Array, most: int) -> Iterator[slice]:
        """Runs of up to `most` rows that read the same keys. No key between their ranges is left unseen."""
        (begin, end), count = ranges, len(requests)
        joins = (requests[1:] == requests[:-1]) & (begin[1:] <= end[:-1]) & (begin[:-1] <= end[1:])
        for first, stop in itertools.pairwise([0, *(np.flatnonzero(~joins) + 1).tolist(), count]):
            yield from (slice(at, min(at + most, stop)) for at in range(first, stop, most))

    def _locate(self, request: Array, keys: Array) -> tuple[Array, Array]:
        """The (page, slot) of local keys."""
        g, start = self.geometry, self._step.table_starts[request]
        if not g.paged:
            return start + keys, np.zeros_like(keys)
        return self._table[start + keys // g.page_size], keys % g.page_size
