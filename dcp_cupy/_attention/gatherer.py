"""Brings spans of a sharded cache together on every rank. Quantised tokens travel as they are stored."""

import functools
from collections.abc import Sequence

from dcp_cupy._arena import Request, footprint
from dcp_cupy._arrays import BYTE, Array, DType, Shape
from dcp_cupy._attention.spec import MLA, Spec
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
        self._ctx, self._pager, self._format = ctx, pager, spec._format
        self.layout, self.is_latent = layout, isinstance(spec, MLA)
        shapes = [(1, *shape)[-2:] for shape in spec._token_shapes().values()]
        self.token: list[tuple[Shape, DType]] = [(shape, spec.dtype) for shape in shapes]
        if self._format.row_bytes:
            shapes = [(1, self._format.row_bytes), (1, 0)]
        self._stored = [(shape, BYTE) for shape in shapes] if self._format.name else self.token

    def scratch_bytes(self, spans: Spans) -> int:
        return footprint(self._landing(spans) + scratch_for_spans(spans, self._stored))

    def build(
        self, launches: LaunchList, pages: Pages, spans: Spans, outs: Sequence[Array], scales: Scales
    ) -> None:
        """Fills two of [tokens, KV heads, width]. Quantised values are multiplied by `scales`."""
        with launches.scope(*self._landing(spans)) as stored:
            read = functools.partial(self._pager.read, launches, pages, spans)
            gather_spans(launches, self._ctx, spans, read, stored or outs)
            if stored:
                self._ctx.ops.dequantise(launches, self._format, stored, scales, outs)

    def _landing(self, spans: Spans) -> tuple[Request, ...]:
        return tuple(((spans.tokens, *shape), dtype) for shape, dtype in self._stored if self._format.name)
