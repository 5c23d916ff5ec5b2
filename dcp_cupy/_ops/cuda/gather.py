"""Launches kernels/exchange/tokens.cu. See `Ops` for what each function does."""

import functools
import math
from collections.abc import Sequence

import cupy
import numpy as np

from dcp_cupy._arrays import FLOAT32, Array, ceil_div
from dcp_cupy._constants import BLOCK_THREADS, MAX_TARGETS
from dcp_cupy._ops.cuda import kernels, launcher, memory
from dcp_cupy._ops.cuda.abi import Record
from dcp_cupy._spans import Spans
from dcp_cupy._step import ragged

_tokens = launcher.loader(kernels.TOKENS.program)
_BLOCK_BYTES = 32768


def token_blocks(first: Array, second_dim: int) -> int:
    """The blocks that take a thread for each vector of a token's two parts, as in kernels/kv/token.cuh."""
    rows, heads, dim = first.shape
    vectors = ceil_div(dim * first.itemsize, 16) + ceil_div(second_dim * first.itemsize, 16)
    return ceil_div(rows * heads * vectors, BLOCK_THREADS)


def read_pages(
    cache: Record, plan: Record, width: int, spans: Spans, rank: int, first: Array, second: Array
) -> None:
    counts = spans.counts[rank]
    table = np.array([counts.cumsum(), -spans.row_shifts[rank], np.arange(len(counts)) * width])
    kernel = _tokens(first.dtype)["read_pages"]
    kernel(
        token_blocks(first, second.shape[2]),
        cache,
        plan,
        memory.upload(table),
        len(counts),
        len(first),
        first,
        second,
    )


def _runs(out: Array) -> tuple[int, int, int] | None:
    """A row of `out` as (runs, bytes in a run, stride between runs), if it is so simple."""
    axes = [axis for axis in zip(out.shape[1:], out.strides[1:], strict=True) if axis[0] > 1]
    run_bytes = out.itemsize
    while axes and axes[-1][1] == run_bytes:
        run_bytes *= axes.pop()[0]
    if len(axes) > 1:
        return None
    runs, stride = axes[0] if axes else (1, 0)
    return runs, run_bytes, stride


def _table(spans: Spans, out_starts: Array) -> Array:
    table = np.empty((3 + spans.layout.size, len(spans.lens)), np.int64)
    table[0], table[1] = spans.offsets + spans.lens, spans.starts - spans.offsets
    table[2], table[3:] = 0 if out_starts is None else out_starts - spans.offsets, spans.row_shifts
    return memory.upload(table)


@functools.lru_cache(maxsize=64)
def _repeated_table(spans: Spans, device: int, stream: int) -> Array:
    """Every layer of a step gathers the same spans. The upload is ordered only on its own stream."""
    return _table(spans, None)


def deinterleave(
    recv: Array, offsets: Sequence[int], spans: Spans, outs: Sequence[Array], out_starts: Array
) -> None:
    if out_starts is None:
        table = _repeated_table(spans, recv.data.device_id, cupy.cuda.get_current_stream().ptr)
    else:
        table = _table(spans, out_starts)
    shared = recv, recv.strides[0], table, len(spans.lens), spans.layout.size, spans.layout.interleave

    targets = []
    for out, offset in zip(outs, offsets, strict=False):
        if not out.size:
            continue
        if (shape := _runs(out)) is None:
            dense = cupy.empty((spans.tokens, *out.shape[1:]), out.dtype)
            deinterleave(recv, [offset], spans, [dense], None)
            span, index = ragged(spans.lens)
            out[slice(None) if out_starts is None else cupy.asarray(out_starts[span] + index)] = dense
            continue
        runs, run_bytes, run_stride = shape
        unit = math.gcd(
            16, out.data.ptr, out.strides[0], run_stride, run_bytes, recv.data.ptr, recv.strides[0]
        )
        targets.append((out.data.ptr, out.strides[0], run_stride, offset, runs, run_bytes, unit))

    kernel = _tokens(FLOAT32)["deinterleave"]  # it moves bytes, so any instantiation will do
    for first in range(0, len(targets), MAX_TARGETS):
        batch = tuple(targets[first : first + MAX_TARGETS])
        record, block_rows = _targets(batch)
        kernel(
            ceil_div(spans.tokens, block_rows), *shared, spans.tokens, block_rows, record, blocks_y=len(batch)
        )


@functools.lru_cache(maxsize=256)
def _targets(targets: tuple[tuple[int, ...], ...]) -> tuple[Record, int]:
    """Their record, and the rows that a block takes."""
    names = "address", "row_stride", "run_stride", "offset", "runs", "run_bytes", "unit"
    record = Record("Targets", **dict(zip(names, zip(*targets, strict=True), strict=True)))
    return record, min(
        BLOCK_THREADS, ceil_div(_BLOCK_BYTES, max(target[4] * target[5] for target in targets))
    )
