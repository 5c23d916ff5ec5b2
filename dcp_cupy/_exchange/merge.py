"""From each rank's partial results to the merged output: the strategies, and the scratch that they need."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from dcp_cupy._arena import Request, footprint
from dcp_cupy._arrays import BYTE, FLOAT16, FLOAT32, Array, DType, Shape, ceil_div
from dcp_cupy._exchange.strategy import LARGE_BYTES, over_peer_memory, resolve
from dcp_cupy._groups.context import Context
from dcp_cupy._launches import Call, LaunchList
from dcp_cupy._messages import SymmetricBuffer, message_layout
from dcp_cupy._ops.operands import Cut, Outbox, Partials, Result


class Job(NamedTuple):
    """The sizes of one merge."""

    ranks: int
    tokens: int
    heads: int
    dim: int
    dtype: DType
    scatter: bool
    splits: bool  # whether the partial results come from our own attention

    @property
    def nbytes(self) -> int:
        return self.tokens * self.heads * self.dim * self.dtype.itemsize

    def cut(self, first_token: int, tokens: int) -> Cut:
        messages = self.ranks if self.scatter else 1
        return Cut(first_token, tokens, self.heads // messages, messages)


def check_merged(call: Call, shape: Shape, dtype: DType, sinks: Array, with_lse: bool, out: Any) -> Result:
    """Where a merge of `shape` goes, with its sinks."""
    if sinks is not None:
        call.input("sinks", sinks, shape[1:2])
    return Result(*call.state(out, shape, dtype, with_lse), sinks)


def open_outbox(launches: LaunchList, ctx: Context, strategy: str, job: Job) -> Outbox | None:
    """The messages of a merge that scatters. None for the strategies that weight the outputs first."""
    strategy, cut = resolve(ctx, strategy, job.nbytes), job.cut(0, job.tokens)
    if strategy == "a2a":
        return Outbox(cut, _packed_buffer(launches, ctx, job, cut))
    buffer = ctx.transport.peer_buffer() if strategy == "direct" else None
    return Outbox(cut, buffer) if buffer else None


def merge_ranks(
    launches: LaunchList, ctx: Context, strategy: str, partials: Partials, scatter: bool, result: Result,
    outbox: Outbox | None = None,
) -> None:  # fmt: skip
    """Merges every rank's `partials` into `result`."""
    tokens, heads, dim = partials.out.shape
    if not tokens:
        return
    job = Job(ctx.size, tokens, heads, dim, result.out.dtype, scatter, partials.lse is None)
    strategy = resolve(ctx, strategy, job.nbytes, scatter)
    if strategy == "local":
        ctx.ops.reduce(launches, partials, result)
    elif strategy == "direct":
        what = f"a direct combine of {tokens, heads, dim, job.dtype.char, scatter}"
        with over_peer_memory(launches, ctx, what) as buffer:
            ctx.ops.exchange_direct(launches, partials, job.cut(0, tokens), buffer, result)
    elif strategy == "a2a":
        _packed(launches, ctx, job, partials, result, outbox)
    else:
        _weighted_sum(launches, ctx, strategy, job, partials, result)


def scratch_bytes(ctx: Context, strategy: str, job: Job) -> int:
    """The most scratch that `merge_ranks` takes for up to `job.tokens` rows. It may set up peer memory."""
    needs = [0]
    # "auto" goes one way for few rows and may go another for many.
    for chosen in {resolve(ctx, strategy, 0), resolve(ctx, strategy, job.nbytes, job.scatter)}:
        if chosen == "a2a":
            needs.append(footprint(_packed_scratch(job, next(_rounds(job)))))
        elif chosen in ("ag_rs", "all_reduce"):
            needs.append(footprint(_weighted_scratch(chosen, job)))
    return max(needs)


def _rounds(job: Job) -> Iterator[Cut]:
    """When every rank gets all heads it receives W times the output, so many rows go in several rounds."""
    step = job.tokens if job.scatter else max(1, LARGE_BYTES // (job.ranks * job._replace(tokens=1).nbytes))
    return (job.cut(first, min(step, job.tokens - first)) for first in range(0, job.tokens, step))


def _packed_scratch(job: Job, cut: Cut) -> tuple[Request, ...]:
    slot = message_layout(cut.tokens * cut.heads, job.dim * job.dtype.itemsize)[-1]
    return ((job.ranks, slot), BYTE), ((cut.messages, slot), BYTE)


def _packed_buffer(launches: LaunchList, ctx: Context, job: Job, cut: Cut) -> SymmetricBuffer:
    recv, send = launches.scratch(*_packed_scratch(job, cut))
    return SymmetricBuffer(ctx.rank, recv, send)


def _packed(
    launches: LaunchList, ctx: Context, job: Job, partials: Partials, result: Result, outbox: Outbox | None
) -> None:
    """Output and statistics travel in one collective, and the receiver merges."""
    collective = ctx.transport.all_to_all if job.scatter else ctx.transport.all_gather
    for cut in _rounds(job):
        with launches.scope():
            buffer = outbox.buffer if outbox else _packed_buffer(launches, ctx, job, cut)
            ctx.ops.pack(launches, partials, cut, buffer)
            launches.call(collective, buffer.send, buffer.recv)
            ctx.ops.unpack(launches, partials, cut, buffer, result)


def _weighted_scratch(strategy: str, job: Job) -> tuple[Request, ...]:
    count, stats = job.tokens * job.heads * job.dim, (job.tokens + 1, job.heads, 2)  # a row for the sinks
    block = ceil_div(count, job.ranks)
    return (
        (stats, FLOAT32),
        ((job.ranks, *stats), FLOAT32),
        ((job.tokens, job.heads, job.dim) if job.splits else (0,), job.dtype),
        ((job.ranks * block,), job.dtype),
        ((block if strategy == "ag_rs" else count,), job.dtype),
    )


def _weighted_sum(
    launches: LaunchList, ctx: Context, strategy: str, job: Job, partials: Partials, result: Result
) -> None:
    """The statistics are gathered, each rank weights its own output, and the transport sums."""
    ops, transport = ctx.ops, ctx.transport
    _, _, heads, messages = job.cut(0, job.tokens)
    out, lse, sinks, _ = result
    # A sum in float16 could round past the largest value on its way, so it is taken at half the size.
    gain = 0.5 if job.dtype == FLOAT16 else 1
    first_head = ctx.rank * heads if job.scatter else 0
    with launches.scope(*_weighted_scratch(strategy, job)) as (own_stats, stats, reduced, flat, summed):
        ops.reduce(launches, partials, Result(reduced if job.splits else None, stats=own_stats[:-1]))
        if sinks is not None:  # a rank has only the sinks of its own heads, but weights them all
            launches.call(ctx.xp.copyto, own_stats[-1, :heads, 0], sinks)
            sinks = stats[:messages, -1, :heads, 0]
        launches.call(transport.all_gather, own_stats, stats)
        weighted = flat[: messages * out.size].reshape(messages, *out.shape)
        own = partials._replace(out=reduced) if job.splits else partials
        ops.rescale(launches, own, stats[:, :-1], ctx.rank, gain, Result(weighted, lse, sinks), first_head)

        if strategy == "all_reduce":
            merged = out if out.flags.c_contiguous and not job.scatter else summed
            launches.call(transport.all_reduce, weighted, merged)
        elif job.scatter:
            merged = out if out.flags.c_contiguous else summed
            launches.call(transport.reduce_scatter, weighted, merged)
        else:
            # Whatever pads `flat` to W equal blocks is summed too, and dropped.
            launches.call(transport.reduce_scatter, flat, summed)
            launches.call(transport.all_gather, summed, merged := flat)
        if merged is not out or gain != 1:
            start = first_head // heads * out.size if strategy == "all_reduce" else 0
            own_part = merged.reshape(-1)[start : start + out.size]
            ops.copy(launches, own_part.reshape(1, *out.shape), out[None], 1 / gain)
