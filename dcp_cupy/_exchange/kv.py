"""`gather_kv`: sharded tokens, whole and in order on every rank."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dcp_cupy._arena import Request
from dcp_cupy._arrays import BYTE, INT32_MAX, Array, DType, Shape, check_array, host_lengths, integer
from dcp_cupy._exchange.arguments import refuse_capture
from dcp_cupy._groups.group import Group, check_group
from dcp_cupy._layout import Layout
from dcp_cupy._ops.foreign import takes_foreign
from dcp_cupy._ops.results import result
from dcp_cupy._spans import Spans


@takes_foreign
def gather_kv(
    rows: Array | Sequence[Array],
    lens: Any,
    group: Group,
    *,
    starts: Any = None,
    interleave: int = 1,
    out: Any = None,
    out_starts: Any = None,
) -> Any:
    """Gathers positions `starts[i]` up to `starts[i] + lens[i]` of each request i, in one all-gather.

    Args:
        rows: `[n, ...]` of any type: the tokens that this rank owns, request after request, unpadded.
            It may be a tuple, such as values and scales; then so is the result.
        lens, starts: host integers, the same on every rank. `starts` is 0 by default.
        out_starts: puts request i at this row of `out`, and leaves the gaps as they are.

    Returns:
        `[sum(lens), ...]`, in request and position order.
    """
    check_group(group)
    refuse_capture(group, "gather_kv")
    lens = host_lengths("lens", lens)
    starts = None if starts is None else _one_each("starts", starts, lens).tobytes()
    spans = _spans(group.size, integer("interleave", interleave), starts, lens.tobytes())

    several = isinstance(rows, tuple | list)
    parts: dict[str, Array] = (
        {f"rows[{i}]": part for i, part in enumerate(rows)} if several else {"rows": rows}
    )
    for name, part in parts.items():
        check_array(group.xp, name, part, None)
        if part.shape[:1] != (spans.totals[group.rank],) or part.dtype.hasobject:
            wanted = f"the {spans.totals[group.rank]} rows that rank {group.rank} owns"
            raise ValueError(f"{name} must be plain data with {wanted}, got {part.dtype} {list(part.shape)}")
    out_starts = None if out_starts is None else _one_each("out_starts", out_starts, lens)
    outs = _outs(group, parts, out, several, spans, out_starts)

    rows_are = [f"{part.dtype} {list(part.shape[1:])}" for part in parts.values()] if group._check else None
    group._begin(
        "gather_kv", lens=spans.lens, starts=spans.starts, interleave=spans.layout.interleave, rows=rows_are
    )

    def pack(packed: Sequence[Array]) -> None:
        for target, part in zip(packed, parts.values(), strict=True):
            group.xp.copyto(target, part)

    if spans.tokens and any(each.size for each in outs):
        only, *more = parts.values()
        as_it_is = (
            not more and only.flags.c_contiguous and len(only) == max(spans.totals) and only.nbytes % 16 == 0
        )
        gather_spans(group, spans, only if as_it_is else pack, outs, out_starts)
    return tuple(outs) if several else outs[0]


@functools.lru_cache(maxsize=64)  # every layer of a step gathers the same spans
def _spans(size: int, interleave: int, packed_starts: bytes | None, packed_lens: bytes) -> Spans:
    lens = np.frombuffer(packed_lens, np.int64)
    starts = np.frombuffer(packed_starts or bytes(len(packed_lens)), np.int64)
    if packed_starts and (starts + lens).max() > INT32_MAX:
        raise ValueError(f"starts + lens must be at most {INT32_MAX}, got {(starts + lens).max()}")
    return Spans(Layout(size, interleave), starts, lens)


def _one_each(name: str, values: Any, lens: Array) -> Array:
    values = host_lengths(name, values)
    if len(values) != len(lens):
        raise ValueError(f"{name} must have an entry for each of {len(lens)} requests, got {len(values)}")
    return values


def _outs(
    group: Group, parts: dict[str, Array], out: Any, several: bool, spans: Spans, out_starts: Array
) -> list[Array]:
    is_whole = isinstance(out, tuple | list) and [each is not None for each in out] == [True] * len(parts)
    if several and out is not None and not is_whole:
        raise TypeError(f"out must be a tuple of {len(parts)} arrays, as rows is")
    needed = spans.tokens if out_starts is None else _rows_reached(spans.lens, out_starts)
    outs: dict[str, Array] = {}
    for i, (name, part) in enumerate(parts.items()):
        name, given, rows = name.replace("rows", "out"), out[i] if several and out else out, needed
        if out_starts is not None:
            given = group.xp.zeros((needed, *part.shape[1:]), part.dtype) if given is None else given
            rows = max(needed, *getattr(given, "shape", ())[:1], 0)
        outs[name] = result(group._ops, name, given, (rows, *part.shape[1:]), part.dtype, parts | outs)
    return list(outs.values())


def _rows_reached(lens: Array, out_starts: Array) -> int:
    order = np.flatnonzero(lens)[np.argsort(out_starts[lens > 0])]
    ends = (out_starts + lens)[order]
    if (clashes := np.flatnonzero(ends[:-1] > out_starts[order[1:]])).size:
        raise ValueError(f"out_starts makes requests {order[clashes[0]]} and {order[clashes[0] + 1]} overlap")
    return int(ends.max(initial=0))


def scratch_for_spans(spans: Spans, rows: Sequence[tuple[Shape, DType]]) -> tuple[Request, Request]:
    return _buffer_scratch(spans.layout.size, spans.slot_offsets(rows)[-1])


def _buffer_scratch(size: int, slot: int) -> tuple[Request, Request]:
    """An send, and an recv unless there is only one rank."""
    return ((1, slot), BYTE), ((size if size > 1 else 0, slot), BYTE)


def gather_spans(
    group: Group,
    spans: Spans,
    source: Array | Callable[[Sequence[Array]], None],
    outs: Sequence[Array],
    out_starts: Array = None,
) -> None:
    """`source` fills dense arrays with this rank's rows for each of `outs`, or is a whole slot already."""
    rows = [(out.shape[1:], out.dtype) for out in outs]
    offsets, count = spans.slot_offsets(rows), spans.totals[group.rank]
    with group.arena.scratch(*_buffer_scratch(group.size, offsets[-1])) as (send, recv):
        if callable(source):
            packed = [
                send[0, offset : offset + count * math.prod(shape) * dtype.itemsize]
                .view(dtype)
                .reshape(count, *shape)
                for offset, (shape, dtype) in zip(offsets, rows, strict=False)
            ]
            source(packed)
        else:
            send = source.reshape(1, -1).view(BYTE)
        if group.size > 1:
            group._transport.all_gather(send, recv)
        group._ops.deinterleave(recv if group.size > 1 else send, offsets, spans, outs, out_starts)
