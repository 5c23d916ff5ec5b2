"""Launches the kernels that move whole tokens of a cache."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import numpy as np

from dcp_cupy._arrays import BYTE, FLOAT32, Array, ceil_div
from dcp_cupy._constants import BLOCK_THREADS, MAX_CACHES, MAX_TARGETS, TABLE_WORDS
from dcp_cupy._formats import UNSCALED, Format, Scales, has_head_scales
from dcp_cupy._launches import LaunchList
from dcp_cupy._ops.cuda import kernels, launcher, memory
from dcp_cupy._ops.cuda.abi import Record
from dcp_cupy._ops.operands import Moves, Pages
from dcp_cupy._refs import Ref
from dcp_cupy._spans import Spans
from dcp_cupy._step import ragged

_tokens = launcher.loader(kernels.TOKENS.program)
_dequantise = launcher.loader(kernels.DEQUANTISE.program)
_BLOCK_BYTES = 32768


def token_blocks(first: Array, second_dim: int) -> int:
    """The blocks that take a thread for each vector of a token's two parts, as in kernels/kv/token.cuh."""
    rows, heads, dim = first.shape
    vectors = ceil_div(dim * first.itemsize, 16) + ceil_div(second_dim * first.itemsize, 16)
    return ceil_div(rows * heads * vectors, BLOCK_THREADS)


def cache_record(k: Array, v: Array, scales: Scales, given_scales: Array = None) -> Record:
    sizes = {"pages": len(k), "heads": k.shape[2], "k_dim": k.shape[3], "v_dim": v.shape[3]}
    by_head, (k_scale, v_scale) = split_scales(scales, given_scales)
    return Record("Cache", k=k, v=v, head_scales=by_head, k_scale=k_scale, v_scale=v_scale, **sizes)


def split_scales(scales: Scales, given: Array) -> tuple[Array, Any]:
    """As kernels take them: any that they read from memory for each KV head, and two numbers."""
    return (head_scales(scales), UNSCALED) if has_head_scales(scales) else (given, scales)


def head_scales(scales: Scales) -> Array:
    """The keys' and the values' of each KV head in turn."""
    return memory.constants(tuple(np.stack(np.broadcast_arrays(*scales), axis=1).reshape(-1).tolist()))


def dequantise(
    launches: LaunchList, cache_format: Format, stored: Sequence[Array], scales: Scales, outs: Sequence[Array]
) -> None:
    (first, second), cache = outs, cache_record(stored[0][:, None], stored[1][:, None], scales)
    kernel = _dequantise(first.dtype, cache_format)["dequantise"]
    blocks = token_blocks(first, second.shape[2])
    kernel(launches, blocks, cache, first, first.shape[2], second, second.shape[2])


def _as_stored(pages: Pages) -> Record:
    return cache_record(pages.parts[0], pages.parts[1], UNSCALED)


def _in_batches(caches: Sequence[Pages]) -> Iterator[tuple[int, int, Record]]:
    """As many as a launch takes: the index of the first, their number, and they themselves."""
    for first in range(0, len(caches), MAX_CACHES):
        some = [_as_stored(pages) for pages in caches[first : first + MAX_CACHES]]
        yield first, len(some), Record("Caches", each=some)


def _table(words: Array) -> Record:
    if words.size > TABLE_WORDS:
        return Record("Table", uploaded=memory.upload(words), own=None)
    return Record("Table", uploaded=None, own=words.ravel().tolist())


def read_pages(
    launches: LaunchList, pages: Pages, plan: Record, starts: Array, spans: Spans, parts: Sequence[Array]
) -> None:
    (first, second), rank = parts, plan.fields["rank"]
    counts, blocks = spans.counts[rank], token_blocks(first, second.shape[2])
    ends = np.add.accumulate(counts)
    table = _table(np.array([ends, spans.local_ends[rank] - ends, starts]))
    _tokens(first.dtype)["read_pages"](
        launches, blocks, _as_stored(pages), plan, table, len(counts), len(first), *parts
    )


def write_pages(launches: LaunchList, pages: Pages, plan: Record, parts: Sequence[Array]) -> None:
    first, second = parts
    blocks = token_blocks(first, second.shape[2])
    _tokens(first.dtype)["write_pages"](launches, blocks, _as_stored(pages), plan, len(first), *parts)


def copy_pages(launches: LaunchList, caches: Sequence[Pages], plan: Record, pairs: Array) -> None:
    for _, count, some in _in_batches(caches):
        _tokens(caches[0].k.dtype)["copy_pages"](launches, (len(pairs), count), some, plan, pairs)


def move_paths(
    launches: LaunchList, moves: Moves, plan: Record, dealing: Record, buffer: Array, unpacks: bool
) -> None:
    (caches, path, *rows), kernel = moves, _tokens(buffer.dtype)["move_paths"]
    for first, count, some in _in_batches(caches):
        arguments = some, plan, dealing, path, path.shape[1], *rows
        kernel(launches, (len(path), count), *arguments, buffer[:, first:], unpacks)


def _runs(out: Array) -> tuple[int, int, int] | None:
    """A row of `out` as (runs, bytes in a run, stride between runs), if it is so simple."""
    if out.flags.c_contiguous:
        return 1, out.nbytes // len(out), 0
    axes = [axis for axis in zip(out.shape[1:], out.strides[1:], strict=True) if axis[0] > 1]
    run_bytes = out.itemsize
    while axes and axes[-1][1] == run_bytes:
        run_bytes *= axes.pop()[0]
    if len(axes) > 1:
        return None
    runs, stride = axes[0] if axes else (1, 0)
    return runs, run_bytes, stride


def _shifts(spans: Spans, out_starts: Array) -> Record:
    table = np.zeros((3 + spans.layout.size, len(spans.lens)), np.int64)
    table[0] = ends = np.add.accumulate(spans.lens)
    table[1], table[3:] = spans.ends - ends, spans.row_shifts
    if out_starts is not None:
        table[2] = out_starts + spans.lens - ends
    return _table(table)


@functools.lru_cache(maxsize=256)  # steps differ in their lengths, but seldom in these
def _targets(*targets: tuple[int, ...]) -> Record:
    """Each is a Ref's slot and offset, and then the other fields of a `Target`."""
    names, each = ("row_stride", "run_stride", "offset", "runs", "run_bytes", "unit"), []
    for slot, offset, *fields in targets:
        data = Ref.new(slot, (), BYTE, offset=offset)
        each.append(Record("Target", data=data, **dict(zip(names, fields, strict=True))))
    return Record("Targets", each=each)


def deinterleave(
    launches: LaunchList, recv: Array, offsets: Sequence[int], spans: Spans, outs: Sequence[Array],
    out_starts: Array,
) -> None:  # fmt: skip
    targets, widest = [], 1
    for out, offset in zip(outs, offsets, strict=False):
        if not out.size:
            continue
        if (shape := _runs(out)) is None:  # CuPy's indexing takes the last step
            dense = launches.allocate("the gathered rows", (spans.tokens, *out.shape[1:]), out.dtype)
            deinterleave(launches, recv, [offset], spans, [dense], None)
            span, index = ragged(spans.lens)
            rows = slice(None) if out_starts is None else cupy.asarray(out_starts[span] + index)
            launches.call(operator.setitem, out, rows, dense)
            continue
        runs, run_bytes, run_stride = shape
        addresses = out.misalignment, out.strides[0], recv.misalignment, recv.strides[0]
        unit = math.gcd(16, *addresses, run_stride, run_bytes)
        targets.append((out.slot, out.offset, out.strides[0], run_stride, offset, runs, run_bytes, unit))
        widest = max(widest, runs * run_bytes)

    kernel = _tokens(FLOAT32)["deinterleave"]  # it moves bytes, so any instantiation will do
    layout, table = spans.layout, _shifts(spans, out_starts)
    shared = recv, recv.strides[0], table, len(spans.lens), layout.size, layout.interleave, spans.tokens
    block_rows = min(BLOCK_THREADS, ceil_div(_BLOCK_BYTES, widest))
    for first in range(0, len(targets), MAX_TARGETS):
        record = _targets(*(batch := targets[first : first + MAX_TARGETS]))
        kernel(launches, (ceil_div(spans.tokens, block_rows), len(batch)), *shared, block_rows, record)
