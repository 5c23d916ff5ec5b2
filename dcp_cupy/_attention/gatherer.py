"""Brings spans of a sharded cache together on every rank. Quantised tokens travel as they are stored."""

import functools
from collections.abc import Sequence

from dcp_cupy._arena import Request, footprint
from dcp_cupy._arrays import BYTE, Array, DType, Shape
from dcp_cupy._attention import workspace
from dcp_cupy._attention.spec import MLA, Spec
from dcp_cupy._errors import MOST_BYTES
from dcp_cupy._exchange.kv import gather_spans, scratch_for_spans
from dcp_cupy._formats import Scales
from dcp_cupy._groups.context import Context
from dcp_cupy._launches import LaunchList
from dcp_cupy._layout import Layout
from dcp_cupy._ops import Attender
from dcp_cupy._ops.operands import Pages
from dcp_cupy._spans import Spans


class Gatherer:
    """Collects spans of a cache from every rank's pages.

    Attributes:
        token: a token's two parts, each with an axis of KV heads.
    """

    def __init__(self, ctx: Context, pager: Attender, spec: Spec, layout: Layout) -> None:
        self._ctx, self._pager, self._spec, self._format = ctx, pager, spec, spec._format
        self.layout, self.is_latent = layout, isinstance(spec, MLA)
        shapes = [(1, *shape)[-2:] for shape in spec._token_shapes().values()]
        self.token: list[tuple[Shape, DType]] = [(shape, spec.dtype) for shape in shapes]
        if self._format.row_bytes:
            shapes = [(1, self._format.row_bytes), (1, 0)]
        self._stored = [(shape, BYTE) for shape in shapes] if self._format.name else self.token

    def stored_scratch(self, tokens: int) -> tuple[Request, ...]:
        """A cache with a page for each token."""
        dtype = BYTE if self._format.name else self._spec.dtype
        return tuple(((tokens, 1, *shape), dtype) for shape in self._spec._slot_shapes().values())

    def transit_bytes(self, spans: Spans) -> int:
        return footprint(scratch_for_spans(spans, self._stored))

    def scratch_bytes(self, spans: Spans) -> int:
        """For `build`."""
        return self.transit_bytes(spans) + footprint(self.stored_scratch(spans.tokens)) * bool(
            self._format.name
        )

    def as_stored(
        self, launches: LaunchList, pages: Pages, spans: Spans, transit_bytes: int = MOST_BYTES
    ) -> Pages:
        """The spans as a cache in scratch memory. They travel in pieces, within `transit_bytes`."""
        held = Pages(*self._spec._views(launches.scratch(*self.stored_scratch(spans.tokens))), pages.scales)
        for row, piece in workspace.chunks(spans, self.transit_bytes, transit_bytes):
            self._move(launches, pages, piece, [part[row : row + piece.tokens, 0] for part in held.parts])
        return held

    def build(
        self, launches: LaunchList, pages: Pages, spans: Spans, outs: Sequence[Array], scales: Scales
    ) -> None:
        """Fills two of [tokens, KV heads, width]. Quantised values are multiplied by `scales`."""
        if not self._format.name:
            return self._move(launches, pages, spans, outs)
        with launches.scope():
            stored = [part[:, 0] for part in self.as_stored(launches, pages, spans).parts]
            self._ctx.ops.dequantise(launches, self._format, stored, scales, outs)

    def _move(self, launches: LaunchList, pages: Pages, spans: Spans, outs: Sequence[Array]) -> None:
        gather_spans(
            launches, self._ctx, spans, functools.partial(self._pager.read, launches, pages, spans), outs
        )
