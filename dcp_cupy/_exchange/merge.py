"""From each rank's partial results to the merged output: the strategies, and the scratch that they need."""

import functools
from typing import NamedTuple

from dcp_cupy import _tape
from dcp_cupy._arena import Request, footprint
from dcp_cupy._arrays import BYTE, FLOAT32, DType, ceil_div
from dcp_cupy._exchange.strategy import LARGE_BYTES, resolve
from dcp_cupy._groups.group import Group
from dcp_cupy._messages import SymmetricBuffer, message_bytes
from dcp_cupy._ops.interface import Cut, Partials, Result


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


def merge_ranks(group: Group, strategy: str, partials: Partials, scatter: bool, result: Result) -> None:
    """Merges every rank's `partials` into `result`."""
    tokens, heads, dim = partials.out.shape
    job = Job(group.size, tokens, heads, dim, result.out.dtype, scatter, partials.splits is not None)
    strategy = resolve(group, strategy, job.nbytes, scatter)
    if strategy == "local":
        group._ops.reduce(partials, result)
    elif strategy == "direct":
        transport = group._transport
        group._ops.warm_up(job.dtype)
        with transport.together("a direct combine", tokens, heads, dim, job.dtype.char, scatter):
            group._ops.exchange_direct(partials, job.cut(0, job.tokens), transport.peer_buffer(), result)
    elif strategy == "a2a":
        _packed(group, job, partials, result)
    else:
        _weighted_sum(group, strategy, job, partials, result)


def scratch_bytes(group: Group, strategy: str, job: Job) -> int:
    """The most scratch that `merge_ranks` takes for up to `job.tokens` rows. It may set up peer memory."""
    needs = [0]
    # "auto" goes one way for few rows and may go another for many.
    for chosen in {resolve(group, strategy, 0), resolve(group, strategy, job.nbytes, job.scatter)}:
        if chosen == "a2a":
            needs.append(footprint(_packed_scratch(job, _rounds(job)[0])))
        elif chosen in ("ag_rs", "all_reduce"):
            needs.append(footprint(_weighted_scratch(chosen, job)))
    return max(needs)


@functools.lru_cache(maxsize=1024)
def _rounds(job: Job) -> list[Cut]:
    """When every rank gets all heads an recv is W times the output, so many rows go in several rounds."""
    step = job.tokens if job.scatter else max(1, LARGE_BYTES // (job.ranks * job._replace(tokens=1).nbytes))
    return [job.cut(first, min(step, job.tokens - first)) for first in range(0, job.tokens, step)]


def _packed_scratch(job: Job, cut: Cut) -> tuple[Request, ...]:
    slot = message_bytes(cut.tokens * cut.heads, job.dim * job.dtype.itemsize)
    return ((job.ranks, slot), BYTE), ((cut.messages, slot), BYTE)


def _packed(group: Group, job: Job, partials: Partials, result: Result) -> None:
    """Output and LSE bits travel in one collective, and the receiver merges."""
    ops, transport = group._ops, group._transport
    for cut in _rounds(job):
        with group.arena.scratch(*_packed_scratch(job, cut)) as (recv, send):
            buffer = SymmetricBuffer(group.rank, recv, send)
            ops.pack(partials, cut, buffer)
            _tape.call(transport.all_to_all if job.scatter else transport.all_gather, send, recv)
            ops.unpack(partials, cut, buffer, result)


@functools.lru_cache(maxsize=1024)
def _weighted_scratch(strategy: str, job: Job) -> tuple[Request, ...]:
    count, lse_shape = job.tokens * job.heads * job.dim, (job.tokens + 1, job.heads)  # a row for the sinks
    block = ceil_div(count, job.ranks)
    return (
        (lse_shape, FLOAT32),
        ((job.ranks, *lse_shape), FLOAT32),
        ((job.tokens, job.heads, job.dim) if job.splits else (0,), job.dtype),
        ((job.ranks * block,), job.dtype),
        ((block if strategy == "ag_rs" else count,), job.dtype),
    )


def _weighted_sum(group: Group, strategy: str, job: Job, partials: Partials, result: Result) -> None:
    """The LSEs are gathered, each rank weights its own output, and the transport sums."""
    ops, transport = group._ops, group._transport
    _, _, heads, messages = job.cut(0, job.tokens)
    out, lse, sinks = result
    first_head = group.rank * heads if job.scatter else 0
    with group.arena.scratch(*_weighted_scratch(strategy, job)) as (own_lse, lses, reduced, flat, summed):
        ops.reduce(partials, Result(reduced if job.splits else None, own_lse[:-1]))
        if sinks is not None:  # a rank has only the sinks of its own heads, but weights them all
            own_lse[-1, :heads] = sinks
            sinks = lses[:messages, -1, :heads]
        transport.all_gather(own_lse, lses)
        weighted = flat[: messages * out.size].reshape(messages, *out.shape)
        partial = reduced if job.splits else partials.out
        ops.rescale(
            partial, lses[:, :-1], group.rank, partials.log2_base, Result(weighted, lse, sinks), first_head
        )

        if strategy == "all_reduce":
            merged = out if out.flags.c_contiguous and not job.scatter else summed
            transport.all_reduce(weighted, merged)
        elif job.scatter:
            merged = out if out.flags.c_contiguous else summed
            transport.reduce_scatter(weighted, merged)
        else:
            # Whatever pads `flat` to W equal blocks is summed too, and dropped.
            transport.reduce_scatter(flat, summed)
            transport.all_gather(summed, merged := flat)
        if merged is not out:
            start = first_head // heads * out.size if strategy == "all_reduce" else 0
            ops.copy(merged[start : start + out.size].reshape(1, *out.shape), out[None])
