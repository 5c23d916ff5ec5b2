"""Launches the kernels of kernels/exchange/. See `Ops` for what each function does."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import cupy

from dcp_cupy._arrays import BYTE, Array, DType, ceil_div
from dcp_cupy._constants import BLOCK_THREADS, MAX_STATES, MERGE_BLOCKS_PER_SM, SEND_BLOCKS_PER_SM
from dcp_cupy._formats import PLAIN, Format, Scales
from dcp_cupy._messages import SymmetricBuffer
from dcp_cupy._ops.cuda import kernels, launcher
from dcp_cupy._ops.cuda.abi import Record
from dcp_cupy._ops.cuda.chunks import NOMINAL_BLOCKS, Chunks, cut_message
from dcp_cupy._ops.cuda.gather import token_blocks
from dcp_cupy._ops.cuda.paging import cache_record
from dcp_cupy._ops.interface import Cut, Partials, Result, Store

_send = launcher.loader(kernels.SEND.program)
_dequantise = launcher.loader(kernels.DEQUANTISE.program)
_combine = launcher.loader(kernels.combine)
_rows = launcher.loader(kernels.ROWS.program)
_pull = launcher.loader(kernels.PULL.program)

_NO_SPLITS = None, None, None, None
_NO_QUERIES = None, None, 0, None, 0, None, None
_NO_STORE = None, None, 0, None, None, None


def warm_up(dtype: DType) -> None:
    _warm_up(cupy.cuda.runtime.getDevice(), dtype)


@functools.cache
def _warm_up(device: int, dtype: DType) -> None:
    for program in kernels.for_exchanges(dtype):
        launcher.load(program)


def _packed(buffer: SymmetricBuffer) -> Record:
    if buffer.packed is None:
        ranks, slot_bytes = buffer.recv.shape
        peers = buffer.peers
        buffer.packed = Record(
            "SymmetricBuffer",
            peers=peers.destinations if peers else (),
            send=buffer.send,
            recv=buffer.recv,
            control=peers and peers.control,
            status=peers and peers.status,
            slot_bytes=slot_bytes,
            timeout_ns=min(int(peers.timeout * 1e9), 2**61) if peers else 0,
            ranks=ranks,
            rank=buffer.rank,
            owns_gpu=bool(peers and peers.owns_gpu),
        )
    return buffer.packed


def _whole(array: Array, blocks: int = 1) -> Chunks:
    """The chunks of an array's last three axes."""
    tokens, heads, dim = array.shape[-3:]
    return cut_message(Cut(0, tokens, heads, 1), dim, array.itemsize, blocks)


def copy(source: Array, target: Array) -> None:
    chunks, kernel = _whole(target), _rows(source.dtype)["copy"]
    kernel(chunks.blocks, source, source.shape[1], target, chunks.record, blocks_y=len(source))


def _storing(store: Store) -> tuple[launcher.Kernel, int, tuple[Any, ...]]:
    """The `send` kernel for the cache's format, the blocks that store and pick, and their arguments."""
    attender, pages, parts, picks = store
    g, blocks, tokens = attender.geometry, len(picks.indices) if picks else 0, (None, None, 0)
    if parts:
        # With whole rows, the second part takes a whole warp.
        second_dim = 32 * 16 // g.dtype.itemsize if g.format.row_bytes else parts[1].shape[2]
        blocks, tokens = blocks + token_blocks(parts[0], second_dim), (parts[0], parts[1], len(parts[0]))
    arguments = *tokens, pages.parts, attender.plan_record, picks and attender.picking(picks)
    return _send(g.dtype, g.format)["send"], blocks, arguments


def store(store: Store) -> None:
    kernel, blocks, arguments = _storing(store)
    kernel(blocks, *_NO_QUERIES, *arguments)


def dequantise(cache_format: Format, stored: Sequence[Array], scales: Scales, outs: Sequence[Array]) -> None:
    (first, second), cache = outs, cache_record(stored[0][:, None], stored[1][:, None], scales)
    kernel = _dequantise(first.dtype, cache_format)["dequantise"]
    kernel(token_blocks(first, second.shape[2]), cache, first, first.shape[2], second, second.shape[2])


def send(parts: Sequence[Array], out: Array, buffer: SymmetricBuffer | None, store: Store | None) -> None:
    if buffer and buffer.peers:
        chunks, box = _whole(out, min(buffer.peers.channels, NOMINAL_BLOCKS // 2)), _packed(buffer)
        blocks = min(chunks.blocks, buffer.peers.channels)
    else:
        chunks, box = _whole(out), None
        blocks = chunks.blocks
    kernel, store_blocks, storing = (
        _storing(store) if store else (_send(out.dtype, PLAIN)["send"], 0, _NO_STORE)
    )
    first, rest = parts[0], parts[1] if len(parts) > 1 else None
    kernel(blocks + store_blocks, first, rest, first.shape[2], chunks.record, blocks, box, out, *storing)


def _cut(partials: Partials, cut: Cut, blocks: int = NOMINAL_BLOCKS) -> Chunks:
    out = partials.out
    return cut_message(cut, out.shape[2], out.itemsize, blocks, partials.splits is not None)


def _kernel(name: str, partials: Partials) -> launcher.Kernel:
    if partials.splits is None:
        return _combine(partials.out.dtype, False)[name]
    _, _, plan, _ = partials.splits
    return _combine(partials.out.dtype, True, plan.fields["ranks"])[name]


def _launch(name: str, blocks: int, partials: Partials, *arguments: Any) -> None:
    """Launches one of the kernels that start by reading partial results."""
    out, lse, _, local_lens, splits = partials
    _kernel(name, partials)(blocks, out, lse, local_lens, *(splits or _NO_SPLITS), *arguments)


def reduce(partials: Partials, result: Result) -> None:
    (tokens, heads, dim), (out, lse, sinks) = partials.out.shape, result
    has_splits = partials.splits is not None
    messages = math.gcd(heads, 8) if has_splits else 1  # a thread then has several loads in flight
    cut = Cut(0, tokens, heads // messages, messages)
    chunks = cut_message(cut, 0 if out is None else dim, partials.out.itemsize, NOMINAL_BLOCKS, has_splits)
    _launch("reduce", chunks.blocks, partials, chunks.record, partials.log2_base, sinks, out, lse)


def pack(partials: Partials, cut: Cut, buffer: SymmetricBuffer) -> None:
    chunks = _cut(partials, cut)
    _launch("pack_partials", chunks.blocks, partials, chunks.record, _packed(buffer))


def unpack(partials: Partials, cut: Cut, buffer: SymmetricBuffer, result: Result) -> None:
    out, lse, sinks = result
    chunks = cut_message(cut, out.shape[2], out.itemsize, NOMINAL_BLOCKS)
    kernel = _kernel("unpack_partials", partials)
    kernel(chunks.blocks, chunks.record, _packed(buffer), partials.log2_base, sinks, out, lse)


def exchange_direct(partials: Partials, cut: Cut, buffer: Any, result: Result) -> None:
    channels, (out, lse, sinks) = buffer.peers.channels, result
    if buffer.peers.owns_gpu:
        channels = channels // SEND_BLOCKS_PER_SM * MERGE_BLOCKS_PER_SM
    chunks = _cut(partials, cut, channels)
    blocks = min(chunks.blocks, channels)
    once = partials.splits is not None and chunks.fits_block and chunks.blocks <= channels
    arguments = chunks.record, _packed(buffer), partials.log2_base, sinks, out, lse
    _launch("exchange_once" if once else "exchange", blocks, partials, *arguments)


def rescale(partial: Array, lses: Array, rank: int, log2_base: float, result: Result, lse_first: int) -> None:
    (tokens, heads, dim), (out, lse, sinks) = partial.shape, result
    blocks = ceil_div(tokens * heads * ceil_div(dim * partial.itemsize, 64), BLOCK_THREADS)
    weighting = partial, lses, len(lses), rank, log2_base, tokens, heads, dim
    _rows(partial.dtype)["rescale"](blocks, *weighting, sinks, out, out.shape[2], lse, lse_first)


def accumulate(part: Result, running: Result, result: Result) -> None:
    (tokens, heads, dim), (out, lse, sinks) = part.out.shape, result
    blocks, kernel = ceil_div(32 * tokens * heads, BLOCK_THREADS), _rows(out.dtype)["accumulate"]
    kernel(blocks, part.out, part.lse, tokens, heads, dim, running.out, running.lse, sinks, out, lse)


def merge_states(
    outs: Sequence[Array],
    lses: Sequence[Array],
    rebase: Sequence[float],
    log2_base: float,
    out: Array,
    lse: Array,
) -> None:
    if len(outs) > MAX_STATES:
        batches = [slice(first, first + MAX_STATES) for first in range(0, len(outs), MAX_STATES)]
        merged_outs = cupy.empty((len(batches), *out.shape), out.dtype)
        merged_lses = cupy.empty((len(batches), *lse.shape), lse.dtype)
        for i, batch in enumerate(batches):
            merge_states(outs[batch], lses[batch], rebase[batch], log2_base, merged_outs[i], merged_lses[i])
        outs, lses, rebase = list(merged_outs), list(merged_lses), [1.0] * len(batches)
        return merge_states(outs, lses, rebase, log2_base, out, lse)
    chunks, states = _whole(out), Record("States", out=outs, lse=lses, rebase=rebase, count=len(outs))
    _rows(out.dtype)["merge_states"](chunks.blocks, states, chunks.record, log2_base, out, lse)


def pull_sum(addresses: Sequence[int], out: Array) -> None:
    """Sums arrays like the contiguous `out`, which lie at these addresses."""
    sources = Record("Sources", address=addresses, count=len(addresses))
    _pull(out.dtype)["sum"](ceil_div(out.size, BLOCK_THREADS), sources, out, out.size)


def pull_concatenation(addresses: Sequence[int], out: Array) -> None:
    """Fills the contiguous `out` with an equal part from each address."""
    sources, nbytes = Record("Sources", address=addresses, count=len(addresses)), out.nbytes // len(addresses)
    _pull(BYTE)["concatenate"](
        ceil_div(nbytes, 16 * BLOCK_THREADS), sources, out, nbytes, blocks_y=len(addresses)
    )


def warm_up_pulls(dtype: DType) -> None:
    _pull(BYTE), _pull(dtype)
