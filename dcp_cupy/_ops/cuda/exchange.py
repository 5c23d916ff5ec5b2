"""Launches the kernels of kernels/exchange/."""

import math
from collections.abc import Sequence
from typing import Any

from dcp_cupy._arrays import BYTE, Array, DType, ceil_div
from dcp_cupy._constants import BLOCK_THREADS, MAX_STATES, OUTBOX_PIECE
from dcp_cupy._formats import PLAIN
from dcp_cupy._launches import LaunchList
from dcp_cupy._messages import SymmetricBuffer
from dcp_cupy._ops.cuda import kernels, launcher, memory
from dcp_cupy._ops.cuda.abi import Record, divisor
from dcp_cupy._ops.cuda.chunks import NOMINAL_BLOCKS, Chunks, cut_message, ladder
from dcp_cupy._ops.cuda.gather import cache_record, token_blocks
from dcp_cupy._ops.operands import Cut, Outbox, Partials, Result, Store

_send = launcher.loader(kernels.send)
_combine = launcher.loader(kernels.combine)
_rows = launcher.loader(kernels.ROWS.program)

_NO_SPLITS = dict.fromkeys(["extra_out", "extra_stats", "plan", "rows"])
_NO_QUERIES = None, None, 0, 0, 0, None, 0, None, 0, None, None
_NO_STORE = None, None, 0, None, None, None


def warm_up(dtype: DType) -> None:
    for program in kernels.for_exchanges(dtype):
        launcher.load(program)


def buffer_record(buffer: SymmetricBuffer) -> Record:
    (ranks, slot_bytes), peers = buffer.recv.shape, buffer.peers
    return Record(
        "SymmetricBuffer",
        peers=peers and peers.destinations,
        send=buffer.send,
        recv=buffer.recv,
        control=peers and peers.control,
        status=peers and memory.seen_from_device(peers.errors.status),
        slot_bytes=slot_bytes,
        timeout_ns=min(int(peers.errors.timeout * 1e9), 2**61) if peers else 0,
        ranks=ranks,
        rank=buffer.rank,
        owns_gpu=bool(peers and peers.owns_gpu),
    )


def _whole(array: Array, blocks: int = 1) -> Chunks:
    """The chunks of an array's last three axes."""
    tokens, heads, dim = array.shape[-3:]
    return cut_message(Cut(0, tokens, heads, 1), dim, array.itemsize, blocks)


def copy(launches: LaunchList, source: Array, target: Array, gain: float = 1) -> None:
    chunks, kernel = _whole(target), _rows(source.dtype)["copy"]
    kernel(launches, (chunks.blocks, len(source)), source, source.shape[1], gain, target, chunks.record)


def _storing(store: Store) -> tuple[int, tuple[Any, ...]]:
    """The blocks of the `send` kernel that store and pick, and their arguments."""
    attender, pages, parts, picks, _ = store
    g, blocks, tokens = attender.geometry, len(picks.indices) if picks else 0, (None, None, 0)
    if parts:
        # With whole rows, any second part takes a whole warp.
        second_dim = parts[1].shape[2] and (
            32 * 16 // g.dtype.itemsize if g.format.row_bytes else parts[1].shape[2]
        )
        blocks, tokens = blocks + token_blocks(parts[0], second_dim), (parts[0], parts[1], len(parts[0]))
    cache = cache_record(pages.parts[0], pages.parts[1], pages.scales, attender.given_scales)
    return blocks, (*tokens, cache, attender.plan_record, picks and attender.picking(picks))


def store(launches: LaunchList, store: Store) -> None:
    g, (blocks, arguments) = store.attender.geometry, _storing(store)
    _send(g.dtype, g.format)["send"](launches, blocks, *_NO_QUERIES, *arguments)


def send(
    launches: LaunchList, parts: Sequence[Array], out: Array, buffer: SymmetricBuffer | None,
    store: Store | None, scale: float | None = None,
) -> None:  # fmt: skip
    first, second = parts[0], parts[1] if len(parts) > 1 else None
    g = store and store.attender.geometry
    dtype, cache_format = (g.dtype, g.format) if g else (out.dtype, PLAIN)
    kernel = _send(dtype, cache_format, scale is not None)["send"]
    out = out if scale is None else out.view(dtype)
    if buffer and buffer.peers:
        chunks = _whole(out, min(buffer.peers.channels, NOMINAL_BLOCKS // 2))
        blocks = min(chunks.blocks, buffer.peers.channels)
    else:
        blocks = (chunks := _whole(out)).blocks
    more, storing = _storing(store) if store else (0, _NO_STORE)
    widths = first.shape[2], 0 if second is None else second.shape[2]
    queries = first, second, *widths, 0 if first.dtype == BYTE else scale or 0, chunks.record, blocks
    # A lone row goes even if it is padding, which saves the shortest steps a trip to memory.
    rows = (
        (store.attender.plan_record.fields["tokens"], store.first_row)
        if store and len(first) > 1
        else (None, 0)
    )
    kernel(launches, blocks + more, *queries, *rows, buffer and buffer_record(buffer), out, *storing)


def _cut(partials: Partials, cut: Cut, blocks: int = NOMINAL_BLOCKS) -> Chunks:
    return cut_message(cut, partials.out.shape[2], partials.out.itemsize, blocks, partials.splits is not None)


def _kernel(name: str, partials: Partials) -> launcher.Kernel:
    if partials.splits is None:
        return _combine(partials.out.dtype, False)[name]
    return _combine(partials.out.dtype, True, partials.splits["plan"].fields["ranks"])[name]


def _reading(partials: Partials) -> Record:
    """The first argument of the kernels that start by reading partial results."""
    out, _, lse, local_lens, stats, splits, are_sent = partials
    fields = splits or _NO_SPLITS
    return Record(
        "Partials", out=out, lse=lse, local_lens=local_lens, stats=stats, are_sent=are_sent, **fields
    )


def _writing(partials: Partials, result: Result) -> tuple[Any, ...]:
    """The last arguments of those that end by writing the result."""
    return partials.log2_base, result.sinks, result.out, result.lse


def _by_heads(partials: Partials, dim: int) -> Chunks:
    """For a kernel that sends nothing. With several messages, a thread has several loads in flight."""
    (tokens, heads, _), has_splits = partials.out.shape, partials.splits is not None
    messages = math.gcd(heads, 8) if has_splits else 1
    cut = Cut(0, tokens, heads // messages, messages)
    return cut_message(cut, dim, partials.out.itemsize, NOMINAL_BLOCKS, has_splits)


def reduce(launches: LaunchList, partials: Partials, result: Result) -> None:
    chunks = _by_heads(partials, 0 if result.out is None else partials.out.shape[2])
    writing = *_writing(partials, result), result.stats
    _kernel("reduce", partials)(launches, chunks.blocks, _reading(partials), chunks.record, *writing)


def absorb(launches: LaunchList, extra: Partials, main: Partials, stats: Array) -> None:
    chunks = _by_heads(extra, extra.out.shape[2])
    _kernel("absorb", extra)(
        launches, chunks.blocks, _reading(extra), chunks.record, main.out, main.stats, stats
    )


def pack(launches: LaunchList, partials: Partials, cut: Cut, buffer: SymmetricBuffer) -> None:
    chunks, kernel = _cut(partials, cut), _kernel("pack_partials", partials)
    kernel(launches, chunks.blocks, _reading(partials), chunks.record, buffer_record(buffer))


def unpack(
    launches: LaunchList, partials: Partials, cut: Cut, buffer: SymmetricBuffer, result: Result
) -> None:
    chunks = cut_message(cut, result.out.shape[2], result.out.itemsize, NOMINAL_BLOCKS)
    kernel = _kernel("unpack_partials", partials)
    kernel(launches, chunks.blocks, chunks.record, buffer_record(buffer), *_writing(partials, result))


def _direct_cuts(partials: Partials, cut: Cut, channels: int) -> tuple[Chunks, Record | None]:
    """The chunks of all rows and, unless `exchange_once` can take those, the ladder for `exchange`."""
    chunks, has_splits = _cut(partials, cut, channels), partials.splits is not None
    if has_splits and chunks.fits_block and chunks.blocks <= channels:
        return chunks, None
    return chunks, ladder(cut, partials.out.shape[2], partials.out.itemsize, channels, has_splits)


def outbox_record(partials: Partials, outbox: Outbox, first_row: int) -> Record | None:
    """None if peer memory needs several rounds, or if a piece of a row would not lie together in a chunk."""
    cut, buffer = outbox
    layout: dict[str, Any] = {"chunks": None, "log2_run": 0, "least_tokens": 0}
    if buffer.peers:
        chunks, steps = _direct_cuts(partials, cut, buffer.peers.merge_channels)
        row, log2_run = chunks.row_vectors, chunks.log2_run
        pieces_fit = row.bit_count() == 1 and min(row, OUTBOX_PIECE) <= 2**log2_run
        if chunks.blocks > buffer.peers.merge_channels or not pieces_fit:
            return None
        smaller = [step.fields["tokens"] for step in steps.fields["steps"][1:]] if steps else []
        least_tokens = first_row + max(smaller, default=0) + 1
        layout = {"chunks": divisor(chunks.blocks), "log2_run": log2_run, "least_tokens": least_tokens}
    return Record("Outbox", buffer=buffer_record(buffer), heads=divisor(cut.heads), **layout)


def exchange_direct(launches: LaunchList, partials: Partials, cut: Cut, buffer: Any, result: Result) -> None:
    channels = buffer.peers.merge_channels
    chunks, steps = _direct_cuts(partials, cut, channels)
    arguments = steps or chunks.record, buffer_record(buffer), *_writing(partials, result)
    kernel = _kernel("exchange" if steps else "exchange_once", partials)
    kernel(launches, min(chunks.blocks, channels), _reading(partials), *arguments)


def rescale(
    launches: LaunchList, own: Partials, stats: Array, rank: int, gain: float, result: Result, lse_first: int
) -> None:
    (tokens, heads, dim), (out, lse, sinks, _) = own.out.shape, result
    blocks = ceil_div(tokens * heads * ceil_div(dim * out.itemsize, 64), BLOCK_THREADS)
    weighting = own.out, stats, len(stats), rank, own.log2_base, gain, tokens, heads, dim
    _rows(out.dtype)["rescale"](launches, blocks, *weighting, sinks, out, out.shape[2], lse, lse_first)


def accumulate(launches: LaunchList, part: Result, running: Result, result: Result) -> None:
    (tokens, heads, dim), (out, lse, sinks, _) = part.out.shape, result
    blocks, kernel = ceil_div(32 * tokens * heads, BLOCK_THREADS), _rows(out.dtype)["accumulate"]
    states = part.out, part.stats, tokens, heads, dim, running.out, running.stats
    kernel(launches, blocks, *states, sinks, out, lse)


def merge_states(
    launches: LaunchList, states: Sequence[tuple[Array, Array, float]], log2_base: float, result: Result
) -> None:
    out, lse, *_ = result
    while len(states) > MAX_STATES:  # they are merged in batches first
        batches, states = [states[at : at + MAX_STATES] for at in range(0, len(states), MAX_STATES)], []
        for batch in batches:
            merged = [launches.allocate("a merge", each.shape, each.dtype) for each in (out, lse)]
            merge_states(launches, batch, log2_base, Result(*merged))
            states.append((merged[0], merged[1], 1.0))
    outs, lses, rebase = zip(*states, strict=True)
    chunks, record = _whole(out), Record("States", out=outs, lse=lses, rebase=rebase, count=len(outs))
    _rows(out.dtype)["merge_states"](launches, chunks.blocks, record, chunks.record, log2_base, out, lse)
