"""Launches the kernels of kernels/exchange/. See `Ops` for what each function does."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import cupy

from dcp_cupy._arrays import BYTE, Array, DType, ceil_div
from dcp_cupy._formats import ROW_BYTES, Scales
from dcp_cupy._mailbox import Mailbox
from dcp_cupy._ops.cuda import launcher, programs
from dcp_cupy._ops.cuda.abi import Record
from dcp_cupy._ops.cuda.pages import cache_record
from dcp_cupy._ops.cuda.parcels import NOMINAL_BLOCKS, Parcels, cut_message
from dcp_cupy._ops.cuda.programs import THREADS
from dcp_cupy._ops.cuda.tokens import token_blocks
from dcp_cupy._ops.interface import Cut, Partials, Result, Store

_send = launcher.loader(programs.send)
_dequantise = launcher.loader(programs.dequantise)
_combine = launcher.loader(programs.combine)
_rows = launcher.loader(programs.rows)
_pull = launcher.loader(programs.pull)

_MOST_STATES = 32  # per launch, as in `States`
_NO_SPLITS = None, None, None, None
_NO_QUERIES = None, None, 0, None, 0, None, None
_NO_STORE = None, None, 0, None, None, None


def warm_up(dtype: DType) -> None:
    _warm_up(cupy.cuda.runtime.getDevice(), dtype)


@functools.cache
def _warm_up(device: int, dtype: DType) -> None:
    for program in programs.for_exchanges(dtype):
        launcher.load(program)


def _packed(mailbox: Mailbox) -> Record:
    if mailbox.packed is None:
        ranks, slot_bytes = mailbox.inbox.shape
        peers = mailbox.peers
        mailbox.packed = Record(
            "Mailbox",
            peers=peers.destinations if peers else (),
            outbox=mailbox.outbox,
            inbox=mailbox.inbox,
            control=peers and peers.control,
            status=peers and peers.status,
            slot_bytes=slot_bytes,
            patience_ns=min(int(peers.patience * 1e9), 2**61) if peers else 0,
            ranks=ranks,
            rank=mailbox.rank,
            greedy=bool(peers and peers.greedy),
        )
    return mailbox.packed


def _whole(array: Array, blocks: int = 1) -> Parcels:
    """The parcels of an array's last three axes."""
    tokens, heads, dim = array.shape[-3:]
    return cut_message(Cut(0, tokens, heads, 1), dim, array.itemsize, blocks)


def copy(source: Array, target: Array) -> None:
    parcels, kernel = _whole(target), _rows(source.dtype)["copy"]
    kernel(parcels.blocks, source, source.shape[1], target, parcels.record, blocks_y=len(source))


def _storing(store: Store) -> tuple[launcher.Kernel, int, tuple[Any, ...]]:
    """The `send` kernel for the cache's format, the blocks that store and pick, and their arguments."""
    attender, pages, parts, picks = store
    g, blocks, tokens = attender.geometry, len(picks.indices) if picks else 0, (None, None, 0)
    if parts:
        # With whole rows, the second part takes a whole warp.
        second_dim = 32 * 16 // g.dtype.itemsize if g.kv_format in ROW_BYTES else parts[1].shape[2]
        blocks, tokens = blocks + token_blocks(parts[0], second_dim), (parts[0], parts[1], len(parts[0]))
    arguments = *tokens, pages.parts, attender.plan_record, picks and attender.picking(picks)
    return _send(g.dtype, g.kv_format)["send"], blocks, arguments


def store(store: Store) -> None:
    kernel, blocks, arguments = _storing(store)
    kernel(blocks, *_NO_QUERIES, *arguments)


def dequantise(kv_format: str, stored: Sequence[Array], scales: Scales, outs: Sequence[Array]) -> None:
    (first, second), cache = outs, cache_record(stored[0][:, None], stored[1][:, None], scales)
    kernel = _dequantise(first.dtype, kv_format)["dequantise"]
    kernel(token_blocks(first, second.shape[2]), cache, first, first.shape[2], second, second.shape[2])


def send(parts: Sequence[Array], out: Array, mailbox: Mailbox | None, store: Store | None) -> None:
    if mailbox and mailbox.peers:
        parcels, box = _whole(out, min(mailbox.peers.channels, NOMINAL_BLOCKS // 2)), _packed(mailbox)
        blocks = min(parcels.blocks, mailbox.peers.channels)
    else:
        parcels, box = _whole(out), None
        blocks = parcels.blocks
    kernel, store_blocks, storing = _storing(store) if store else (_send(out.dtype)["send"], 0, _NO_STORE)
    first, rest = parts[0], parts[1] if len(parts) > 1 else None
    kernel(blocks + store_blocks, first, rest, first.shape[2], parcels.record, blocks, box, out, *storing)


def _cut(partials: Partials, cut: Cut, blocks: int = NOMINAL_BLOCKS) -> Parcels:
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
    parcels = cut_message(cut, 0 if out is None else dim, partials.out.itemsize, NOMINAL_BLOCKS, has_splits)
    _launch("reduce", parcels.blocks, partials, parcels.record, partials.log2_base, sinks, out, lse)


def post(partials: Partials, cut: Cut, mailbox: Mailbox) -> None:
    parcels = _cut(partials, cut)
    _launch("post", parcels.blocks, partials, parcels.record, _packed(mailbox))


def collect(partials: Partials, cut: Cut, mailbox: Mailbox, result: Result) -> None:
    out, lse, sinks = result
    parcels = cut_message(cut, out.shape[2], out.itemsize, NOMINAL_BLOCKS)
    kernel = _kernel("collect", partials)
    kernel(parcels.blocks, parcels.record, _packed(mailbox), partials.log2_base, sinks, out, lse)


def post_and_collect(partials: Partials, cut: Cut, mailbox: Any, result: Result) -> None:
    channels, (out, lse, sinks) = mailbox.peers.channels, result
    if mailbox.peers.greedy:
        channels = channels // programs.SEND_BLOCKS * programs.EXCHANGE_BLOCKS
    parcels = _cut(partials, cut, channels)
    blocks = min(parcels.blocks, channels)
    once = partials.splits is not None and parcels.fits_block and parcels.blocks <= channels
    arguments = parcels.record, _packed(mailbox), partials.log2_base, sinks, out, lse
    _launch("exchange_once" if once else "exchange", blocks, partials, *arguments)


def rescale(partial: Array, lses: Array, rank: int, log2_base: float, result: Result, lse_first: int) -> None:
    (tokens, heads, dim), (out, lse, sinks) = partial.shape, result
    blocks = ceil_div(tokens * heads * ceil_div(dim * partial.itemsize, 64), THREADS)
    weighting = partial, lses, len(lses), rank, log2_base, tokens, heads, dim
    _rows(partial.dtype)["rescale"](blocks, *weighting, sinks, out, out.shape[2], lse, lse_first)


def accumulate(part: Result, running: Result, result: Result) -> None:
    (tokens, heads, dim), (out, lse, sinks) = part.out.shape, result
    blocks, kernel = ceil_div(32 * tokens * heads, THREADS), _rows(out.dtype)["accumulate"]
    kernel(blocks, part.out, part.lse, tokens, heads, dim, running.out, running.lse, sinks, out, lse)


def merge(
    outs: Sequence[Array],
    lses: Sequence[Array],
    rebase: Sequence[float],
    log2_base: float,
    out: Array,
    lse: Array,
) -> None:
    if len(outs) > _MOST_STATES:
        batches = [slice(first, first + _MOST_STATES) for first in range(0, len(outs), _MOST_STATES)]
        merged_outs = cupy.empty((len(batches), *out.shape), out.dtype)
        merged_lses = cupy.empty((len(batches), *lse.shape), lse.dtype)
        for i, batch in enumerate(batches):
            merge(outs[batch], lses[batch], rebase[batch], log2_base, merged_outs[i], merged_lses[i])
        outs, lses, rebase = list(merged_outs), list(merged_lses), [1.0] * len(batches)
        return merge(outs, lses, rebase, log2_base, out, lse)
    parcels, states = _whole(out), Record("States", out=outs, lse=lses, rebase=rebase, count=len(outs))
    _rows(out.dtype)["merge"](parcels.blocks, states, parcels.record, log2_base, out, lse)


def pull_sum(addresses: Sequence[int], out: Array) -> None:
    """Sums arrays like the contiguous `out`, which lie at these addresses."""
    sources = Record("Sources", address=addresses, count=len(addresses))
    _pull(out.dtype)["sum"](ceil_div(out.size, THREADS), sources, out, out.size)


def pull_concatenation(addresses: Sequence[int], out: Array) -> None:
    """Fills the contiguous `out` with an equal part from each address."""
    sources, nbytes = Record("Sources", address=addresses, count=len(addresses)), out.nbytes // len(addresses)
    _pull(BYTE)["concatenate"](ceil_div(nbytes, 16 * THREADS), sources, out, nbytes, blocks_y=len(addresses))


def warm_up_pulls(dtype: DType) -> None:
    _pull(BYTE), _pull(dtype)
