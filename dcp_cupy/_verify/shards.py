"""A dump with a file for each rank, which holds that rank's paged cache, table and lengths."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dcp_cupy._arrays import Array
from dcp_cupy._layout import Layout
from dcp_cupy._verify import dump
from dcp_cupy._verify.dump import Dump, Options, Request, fitted
from dcp_cupy._verify.files import Tensors
from dcp_cupy._verify.model import INTERLEAVES
from dcp_cupy._verify.verdict import Verdict, judge


class Shard(NamedTuple):
    title: str
    k: Array  # [pages, page size, KV heads, width]
    v: Array
    table: Array


class _MisplacedError(ValueError):
    """A rank does not hold the tokens that the interleave deals it."""

    def __init__(self, rank: int, message: str) -> None:
        super().__init__(message)
        self.rank = rank


def judged(files: Sequence[Tensors], options: Options) -> Verdict:
    """If the caches can be read only with another interleave than the stated one, that is what is wrong."""
    try:
        return judge(_read(files, options), options)
    except _MisplacedError as error:
        readable = {}
        for other in INTERLEAVES:
            with contextlib.suppress(_MisplacedError):
                changed = dataclasses.replace(options, interleave=other)
                readable[other] = judge(_read(files, changed), changed, explain=False)
        if not readable:
            raise
        other = min(readable, key=lambda each: sum(not stage.is_right for stage in readable[each].stages))
        verdict = readable[other]
        verdict.notes.append(f"with an interleave of {options.interleave}, {error}")
        detail = f"the tokens were dealt with an interleave of {other}"
        return dataclasses.replace(
            verdict, stage="cache", rank=error.rank, cause="wrong interleave", detail=detail
        )


def _read(files: Sequence[Tensors], options: Options) -> Dump:
    files, notes = _by_rank(files, options), list[str]()
    shards = [_shard(each, notes) for each in files]
    if len({(shard.k.shape[2:], shard.v.shape[2:]) for shard in shards}) > 1:
        raise ValueError("the ranks' caches differ in their KV heads or widths")
    queries = [dump.queries_for(each.floats("q"), shards[0].k) for each in files]
    q, ranks, width = _joined_queries(queries), len(files), shards[0].v.shape[3]
    rows, heads = q.shape[:2]
    if heads % shards[0].k.shape[2]:
        raise ValueError(f"the {heads} query heads are no multiple of the {shards[0].k.shape[2]} KV heads")
    seq_lens = _seq_lens(files, options.interleave, notes)
    q_lens = _q_lens(files[0], seq_lens, rows)

    def of_ranks(role: str, shape: tuple[int, ...]) -> Array:
        """Every rank's array for all heads, or None."""
        if not any(role in each for each in files):
            return None
        for each in files:
            each.require(role)
        return np.array([fitted(f"{role} in {each.title}", each.floats(role), shape, 0) for each in files])

    def by_heads(role: str, shape: tuple[int, ...], axis: int) -> Sequence[Array]:
        """The same, but if each rank has only its own heads, they make one array."""
        if role in files[0] and files[0].floats(role).size * ranks == np.prod(shape) and heads % ranks == 0:
            own = of_ranks(role, (*shape[:axis], heads // ranks, *shape[axis + 1 :]))
            return [np.concatenate(own, axis)]
        return [None] if (whole := of_ranks(role, shape)) is None else whole

    # Beside a partial result, `lse` is its LSE.
    lse_is_partial = "lses" not in files[0] and "partials" in files[0]
    used = int(q_lens.sum())
    outs = [out[:used] for out in by_heads("out", (rows, heads, width), 1)]
    lse = None if lse_is_partial else by_heads("lse", (rows, heads), 1)[0]
    partials, lses = (
        of_ranks("partials", (rows, heads, width)),
        of_ranks("lse" if lse_is_partial else "lses", (rows, heads)),
    )
    sinks, slopes = (by_heads(role, (1, heads), 1)[0] for role in ("sinks", "alibi_slopes"))
    indices = dump.picks(files[0], rows)
    redeal = functools.partial(_requests, shards, seq_lens, q_lens, options.window)
    found = Dump(
        q[:used],
        redeal(options.interleave),
        outs[0],
        lse=None if lse is None else lse[:used],
        partials=None if partials is None else partials[:, :used],
        lses=None if lses is None else lses[:, :used],
        sinks=None if sinks is None else sinks[0],
        slopes=None if slopes is None else slopes[0],
        indices=indices,
        ranks=ranks,
        copies=outs if len(outs) > 1 else (),
        redeal=redeal,
        notes=list(dict.fromkeys(notes)),
    )
    return dump.completed(found, options)


def _by_rank(files: Sequence[Tensors], options: Options) -> list[Tensors]:
    """By their `rank` arrays, or else by the numbers in their names, or else as given."""
    if options.heads_first:
        raise ValueError("heads_first is for a dump of one unsharded request")
    if options.ranks not in (None, len(files)):
        raise ValueError(f"{options.ranks} ranks need a file each, got {len(files)}")
    everyone = list(range(len(files)))
    if all("rank" in each for each in files):
        ranks = [int(each.integers("rank").sum()) for each in files]
        if sorted(ranks) != everyone:
            raise ValueError(f"there must be one file for each rank from 0 on, got ranks {sorted(ranks)}")
        return [files[ranks.index(rank)] for rank in everyone]
    for numbers in zip(*(map(int, re.findall(r"\d+", each.title)) for each in files), strict=False):
        if sorted(numbers) == everyone:
            return [files[numbers.index(rank)] for rank in everyone]
    return list(files)


def _shard(tensors: Tensors, notes: list[str]) -> Shard:
    for roles in (
        ("page_table",),
        ("k_cache", "kv_cache", "k"),
        ("seq_lens", "local_lens"),
        ("q",),
        ("out",),
    ):
        tensors.require(*roles)
    role = next(role for role in ("k_cache", "kv_cache", "k") if role in tensors)
    k, v = tensors.floats(role), tensors.floats("v" if role == "k" else "v_cache")
    if v is None and k.ndim == 5 and 2 in k.shape[:2]:
        k, v = k if len(k) == 2 else k.swapaxes(0, 1)
    k, v = (x[:, :, None] if x is not None and x.ndim == 3 else x for x in (k, v))
    if k.ndim != 4 or not k.size or (v is not None and (v.shape[:-1] != k.shape[:-1] or not v.size)):
        got = " and ".join(str(list(x.shape)) for x in (k, v) if x is not None)
        raise ValueError(
            f"the cache in {tensors.title} must be [pages, page size, KV heads, width], got {got}"
        )
    table = np.atleast_2d(tensors.integers("page_table"))
    return Shard(tensors.title, k, dump.values_in_keys(tensors, k, notes) if v is None else v, table)


def _joined_queries(queries: Sequence[Array]) -> Array:
    """Ranks that have the same queries have all heads."""
    if len({q.shape for q in queries}) > 1:
        raise ValueError(f"q must have one shape on every rank, got {[list(q.shape) for q in queries]}")
    are_alike = all(q.tobytes() == queries[0].tobytes() for q in queries)
    return queries[0] if are_alike else np.concatenate(queries, axis=1)


def _seq_lens(files: Sequence[Tensors], interleave: int, notes: list[str]) -> Array:
    role = "seq_lens" if "seq_lens" in files[0] else "local_lens"
    for each in files:
        each.require(role)
    given = [each.integers(role).reshape(-1) for each in files]
    if len({len(lens) for lens in given}) > 1 or min(lens.min(initial=0) for lens in given) < 0:
        raise ValueError(f"{role} must have a length from 0 on for each request, on every rank")
    if role == "seq_lens":
        if all((lens == given[0]).all() for lens in given):
            return given[0]
        notes.append("seq_lens differs by rank, so it was read as local lengths")
    total = np.sum(given, axis=0)
    for rank, lens in enumerate(given):
        if (lens != (due := Layout(len(files), interleave).local_len(total, rank))).any():
            raise _MisplacedError(
                rank, f"rank {rank} should have {due.tolist()} tokens, but has {lens.tolist()}"
            )
    return total


def _q_lens(tensors: Tensors, seq_lens: Array, rows: int) -> Array:
    if "q_lens" in tensors:
        q_lens = tensors.integers("q_lens").reshape(-1)
    elif "query_start_loc" in tensors:
        q_lens = np.diff(tensors.integers("query_start_loc").reshape(-1))
    elif len(seq_lens) and rows % len(seq_lens) == 0:
        q_lens = np.full(len(seq_lens), rows // len(seq_lens))
    else:
        raise ValueError(
            f"the {rows} rows of q do not divide among {len(seq_lens)} requests; save q_lens too"
        )
    if (
        len(q_lens) != len(seq_lens)
        or not 0 < q_lens.sum() <= rows
        or ((q_lens < 0) | (q_lens > seq_lens)).any()
    ):
        raise ValueError(
            f"q_lens {q_lens.tolist()} does not fit {rows} rows and the lengths {seq_lens.tolist()}"
        )
    return q_lens


def _requests(
    shards: Sequence[Shard], seq_lens: Array, q_lens: Array, window: int | None, interleave: int
) -> list[Request]:
    """Puts each request together. Tokens behind the window whose pages are gone become zeros."""
    layout, requests = Layout(len(shards), interleave), []
    for i in np.flatnonzero(q_lens):
        length = int(seq_lens[i])
        first_seen = 0 if window is None else length - q_lens[i] + 1 - window
        for rank, shard in enumerate(shards):
            needed = -(-layout.local_len(length, rank) // shard.k.shape[1])
            if shard.table.ndim != 2 or len(shard.table) <= i or shard.table.shape[1] < needed:
                raise _MisplacedError(
                    rank,
                    f"request {i} of {length} tokens needs {needed} pages, but the page table in "
                    f"{shard.title} is {list(shard.table.shape)}; is a rank's file missing?",
                )
        k, v = (np.zeros((length, *x.shape[2:]), x.dtype) for x in (shards[0].k, shards[0].v))
        for rank, shard in enumerate(shards):
            local = np.arange(layout.local_len(length, rank))
            positions, (column, slot) = layout.position(local, rank), np.divmod(local, shard.k.shape[1])
            pages = shard.table[i, column]
            held, seen = (pages >= 0) & (pages < len(shard.k)), positions >= first_seen
            if (missing := pages[seen & ~held]).size:
                raise _MisplacedError(
                    rank, f"{shard.title} names page {missing[0]}, but its cache has {len(shard.k)} pages"
                )
            for whole, part in (k, shard.k), (v, shard.v):
                tokens = part[pages[held], slot[held]]
                unused = ~np.isfinite(tokens).all(axis=(1, 2))
                if (spoilt := positions[held][unused & seen[held]]).size:
                    raise _MisplacedError(
                        rank, f"{shard.title} holds NaN or infinity where position {spoilt[0]} should be"
                    )
                tokens[unused] = 0
                whole[positions[held]] = tokens
        requests.append(dump.last_queries(k, v, int(q_lens[:i].sum()), int(q_lens[i])))
    return requests
