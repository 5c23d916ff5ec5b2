"""`gather_kv`: sharded tokens, whole and in order on every rank."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dcp_cupy._arena import Request
from dcp_cupy._arrays import BYTE, INT32_MAX, Array, DType, Shape, are_arrays, host_lengths, integer, largest
from dcp_cupy._groups.context import Context
from dcp_cupy._groups.group import Group, context_of
from dcp_cupy._interop.foreign import takes_foreign
from dcp_cupy._launches import Builder, Call, LaunchList
from dcp_cupy._layout import Layout
from dcp_cupy._spans import Spans

_layout = functools.lru_cache(Layout)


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
    ctx = context_of(group)
    ctx.refuse_capture("gather_kv")
    lens, interleave = host_lengths("lens", lens), integer("interleave", interleave)
    starts = None if starts is None else _checked_starts(starts, lens)
    out_starts = None if out_starts is None else _one_each("out_starts", out_starts, lens).tobytes()
    # The layout repeats with each turn of the ranks, so the equal chunks of a long context share launches.
    in_turn = bytes(lens.nbytes) if starts is None else (starts % (ctx.size * interleave)).tobytes()
    options = ctx, interleave, in_turn, lens.tobytes(), out_starts
    call, slots = ctx.step_calls.find(_check_gather_kv, (rows, out), options)
    return ctx.run(call, slots, lambda *_: {"starts": np.zeros_like(lens) if starts is None else starts})


def _check_gather_kv(
    call: Call, rows: Any, out: Any, ctx: Context, interleave: int, starts: bytes, lens: bytes,
    packed_starts: bytes | None,
) -> Builder:  # fmt: skip
    spans = Spans(_layout(ctx.size, interleave), _unpacked(starts), _unpacked(lens))
    several, count = isinstance(rows, (tuple, list)), spans.totals[ctx.rank]
    parts = {f"[{i}]": part for i, part in enumerate(rows)} if several else {"": rows}
    for index, part in parts.items():
        if call.input(f"rows{index}", part, None).shape[:1] != (count,) or part.dtype.hasobject:
            wanted = f"plain data with the {count} rows that rank {ctx.rank} owns"
            raise ValueError(f"rows{index} must be {wanted}, got {part.dtype} {list(part.shape)}")
    if several and out is not None and not are_arrays(len(parts), out):
        raise TypeError(f"out must be a tuple of {len(parts)} arrays, as rows is")
    out_starts = None if packed_starts is None else _unpacked(packed_starts)
    needed = spans.tokens if out_starts is None else _rows_reached(spans.lens, out_starts)
    outs = []
    for i, (index, part) in enumerate(parts.items()):
        given = out[i] if several and out else out
        height = needed if out_starts is None else max(needed, *getattr(given, "shape", ())[:1], 0)
        outs.append(call.result(f"out{index}", given, (height, *part.shape[1:]), part.dtype))
    call.returns = tuple(outs) if several else outs[0]
    kinds = [f"{x.dtype} {list(x.shape[1:])}" for x in parts.values()] if ctx.compares_calls else None
    call.collective("gather_kv", {}, lens=spans.lens, interleave=interleave, rows=kinds)

    def build(launches: LaunchList) -> None:
        def pack(packed: Sequence[Array]) -> None:
            for target, part in zip(packed, parts.values(), strict=True):
                launches.call(ctx.xp.copyto, target, part)

        for each in outs if out is None and out_starts is not None else ():
            launches.fill(each, 0)
        if spans.tokens and any(each.size for each in outs):
            only, *more = parts.values()
            fills_slot = count == max(spans.totals) and only.nbytes % 16 == 0
            is_slot = fills_slot and only.flags.c_contiguous and not more
            gather_spans(launches, ctx, spans, only if is_slot else pack, outs, out_starts)

    return build


def _checked_starts(starts: Any, lens: Array) -> Array:
    if (end := largest((starts := _one_each("starts", starts, lens)) + lens)) > INT32_MAX:
        raise ValueError(f"starts + lens must be at most {INT32_MAX}, got {end}")
    return starts


def _unpacked(packed: bytes) -> Array:
    return np.frombuffer(packed, np.int64)


def _one_each(name: str, values: Any, lens: Array) -> Array:
    values = host_lengths(name, values)
    if len(values) != len(lens):
        raise ValueError(f"{name} must have an entry for each of {len(lens)} requests, got {len(values)}")
    return values


def _rows_reached(lens: Array, out_starts: Array) -> int:
    order = np.flatnonzero(lens)[np.argsort(out_starts[lens > 0])]
    ends = (out_starts + lens)[order]
    if (clashes := np.flatnonzero(ends[:-1] > out_starts[order[1:]])).size:
        raise ValueError(f"out_starts makes requests {order[clashes[0]]} and {order[clashes[0] + 1]} overlap")
    return int(ends.max(initial=0))


def scratch_for_spans(spans: Spans, rows: Sequence[tuple[Shape, DType]]) -> tuple[Request, Request]:
    """A send buffer, and a receive buffer unless there is only one rank."""
    return _buffers(spans.layout.size, spans.slot_offsets(rows)[-1])


def _buffers(size: int, slot: int) -> tuple[Request, Request]:
    return ((1, slot), BYTE), ((size if size > 1 else 0, slot), BYTE)


def gather_spans(
    launches: LaunchList, ctx: Context, spans: Spans, source: Array | Callable[[Sequence[Array]], None],
    outs: Sequence[Array], out_starts: Array = None,
) -> None:  # fmt: skip
    """`source` fills dense arrays with this rank's rows for each of `outs`, or is a whole slot already."""
    rows = [(out.shape[1:], out.dtype) for out in outs]
    offsets, count = spans.slot_offsets(rows), spans.totals[ctx.rank]
    with launches.scope(*_buffers(ctx.size, offsets[-1])) as (send, recv):
        if callable(source):
            packed = []
            for offset, (shape, dtype) in zip(offsets, rows, strict=False):
                room = send[0, offset : offset + count * math.prod(shape) * dtype.itemsize]
                packed.append(room.view(dtype).reshape(count, *shape))
            source(packed)
        else:
            send = source.reshape(1, -1).view(BYTE)
        if ctx.size > 1:
            launches.call(ctx.transport.all_gather, send, recv)
        ctx.ops.deinterleave(launches, recv if ctx.size > 1 else send, offsets, spans, outs, out_starts)
