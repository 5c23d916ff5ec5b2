"""A dump with a file for each rank."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from dcp_cupy._arrays import Array, Shape
from dcp_cupy._verify import dump, mask_arrays, rank_caches
from dcp_cupy._verify.dump import Dump, Options, fitted
from dcp_cupy._verify.files import Tensors
from dcp_cupy._verify.model import INTERLEAVES
from dcp_cupy._verify.rank_order import by_rank
from dcp_cupy._verify.refusals import NamedError, naming
from dcp_cupy._verify.verdict import UNKNOWN, Verdict, judge


@np.errstate(all="ignore")  # unused rows and slots may hold any bits
def judged(files: Sequence[Tensors], options: Options) -> Verdict:
    if options.head_dim:
        raise ValueError("head_dim is for a dump of one unsharded request")
    if options.ranks not in (None, len(files)):
        raise ValueError(f"{options.ranks} ranks need a file each, got {len(files)}")
    for each in files:
        dump.check_per_head(each)
    files, doubt = by_rank(files)
    if doubt and not _matches(files, options):
        raise ValueError(doubt)
    try:
        verdict = _as_stated(files, options)
    except ValueError as error:
        _refuse_if_misread(files, options)
        if isinstance(error, rank_caches.MisplacedError) and (advice := _window_that_fits(files, options)):
            raise NamedError(f"{error}; {advice}") from error
        raise
    if verdict.cause == UNKNOWN:
        _refuse_if_misread(files, options)
    return verdict


def _matches(files: Sequence[Tensors], options: Options, lengths_are_local: bool = False) -> bool:
    try:
        stages = judge(_read(files, options, lengths_are_local), options, explain=False).stages
    except ValueError:
        return False
    return all(stage.is_right for stage in stages)


def _window_that_fits(files: Sequence[Tensors], options: Options) -> str | None:
    """An engine frees the pages behind its window, so with the window forgotten they seem to be missing."""
    try:
        verdict = judge(_read(files, dataclasses.replace(options, window=1)), options)
    except ValueError:
        return None
    fits = verdict.options and _matches(files, dataclasses.replace(options, **verdict.options))
    return verdict.detail if fits else None


def _refuse_if_misread(files: Sequence[Tensors], options: Options) -> None:
    """Another reading that matches is no proof that the engine is right: it may be the engine's mistake."""
    axes = "page size, KV heads" if options.heads_first else "KV heads, page size"
    change = "leave out" if options.heads_first else "give"
    layout = f"the caches are [pages, {axes}, width] (if they should be, {change} --heads-first)"
    lengths = "seq_lens holds local lengths (if it should, save it as local_lens)"
    for misread in [layout], [lengths], [layout, lengths]:
        other = dataclasses.replace(options, heads_first=options.heads_first != (layout in misread))
        if _matches(files, other, lengths in misread):
            raise ValueError(f"the results are right only if {' and '.join(misread)}")


def _as_stated(files: Sequence[Tensors], options: Options) -> Verdict:
    """Caches that can be read only with another interleave than the stated one are the first wrong stage."""
    try:
        return judge(_read(files, options), options)
    except rank_caches.MisplacedError as error:
        readable = {}
        for other in INTERLEAVES:
            with contextlib.suppress(rank_caches.MisplacedError):
                changed = dataclasses.replace(options, interleave=other)
                readable[other] = judge(_read(files, changed), changed, explain=False)
        if not readable:
            raise
        other = min(readable, key=lambda each: sum(not stage.is_right for stage in readable[each].stages))
        verdict = dataclasses.replace(
            readable[other], stage="cache", rank=error.rank, cause=UNKNOWN, detail=str(error)
        )
        verdict.notes.append(f"the stages were computed with an interleave of {other}, since {error}")
        if all(stage.is_right for stage in verdict.stages):
            verdict.cause, verdict.detail = (
                "wrong interleave",
                f"the tokens were dealt with an interleave of {other}",
            )
        return verdict


def _read(files: Sequence[Tensors], options: Options, lengths_are_local: bool = False) -> Dump:
    notes: list[str] = []
    shards = [rank_caches.shard_of(each, options, notes) for each in files]
    tokens = [f"keys {list(shard.k.shape[2:])} and values {list(shard.v.shape[2:])}" for shard in shards]
    rank_caches.require_alike(files, "the caches' KV heads and widths", tokens)
    (_, page_size, kv_heads, _), width = shards[0].k.shape, shards[0].v.shape[3]
    notes.append(f"the caches were read as pages of {page_size} tokens with {kv_heads} KV heads")
    q = _queries(files, shards[0], notes)
    rows, heads = q.shape[:2]
    if heads % kv_heads:
        raise ValueError(f"{notes[-1]}, which the {heads} query heads are no multiple of")
    outs = _by_heads(files, "out", (rows, heads, width))
    seq_lens = rank_caches.global_lengths(files, options.interleave, lengths_are_local, notes)
    q_lens = rank_caches.query_counts(files[0], seq_lens, rows)
    used = int(q_lens.sum())

    partials, lses = (
        _of_ranks(files, "partials", (rows, heads, width)),
        _of_ranks(files, "lses", (rows, heads)),
    )
    lse = _by_heads(files, "lse", (rows, heads))
    # A final LSE with all heads would be the same on most ranks.
    if (
        lses is None
        and len(lse) == len(files)
        and (partials is not None or 2 * _variety(lse) > len(files) + 1)
    ):
        lses, lse = np.array(lse), []
    sinks, slopes = (_by_heads(files, role, (1, heads)) for role in ("sinks", "alibi_slopes"))
    masks = mask_arrays.masks_of(files, seq_lens, q_lens, rows)
    redeal = functools.partial(rank_caches.requests_of, shards, seq_lens, masks, options.window)
    found = Dump(
        q[:used],
        redeal(options.interleave),
        outs[0][:used],
        lse=_oddest(lse)[:used] if lse else None,
        partials=None if partials is None else partials[:, :used],
        lses=None if lses is None else lses[:, :used],
        sinks=sinks[0][0] if sinks else None,
        slopes=slopes[0][0] if slopes else None,
        indices=dump.picks(files[0], rows),
        rel_bias=mask_arrays.bias_of(files, used, rows, heads),
        ranks=len(files),
        copies=[out[:used] for out in outs] if len(outs) > 1 else (),
        redeal=redeal,
        notes=list(dict.fromkeys(notes)),
    )
    return dump.completed(found, options)


def _variety(arrays: Sequence[Array]) -> int:
    return len({array.tobytes() for array in arrays})


def _oddest(copies: Sequence[Array]) -> Array:
    return min(copies, key=lambda copy: sum(copy.tobytes() == other.tobytes() for other in copies))


def _queries(files: Sequence[Tensors], shard: rank_caches.Shard, notes: list[str]) -> Array:
    """With all heads. Ranks have them all if they have the same, or as many as their results show."""
    queries = []
    for each in files:
        with naming(each.title):
            queries.append(dump.queries_for(each.floats("q"), shard.k))
    rank_caches.require_alike(files, "the shape of q", [list(q.shape) for q in queries])
    if _variety(queries) == 1:
        return queries[0]
    own = math.prod(queries[0].shape[:2]) * shard.v.shape[3]
    if files[0].floats("out").size >= own and (
        "partials" not in files[0] or files[0].floats("partials").size > own
    ):
        return np.concatenate(queries, axis=1)
    usual = max(queries, key=lambda q: sum(q.tobytes() == other.tobytes() for other in queries))
    odd = [rank for rank, q in enumerate(queries) if q.tobytes() != usual.tobytes()]
    notes.append(f"q has all heads, but differs on ranks {odd}: look at the gather of the queries")
    return usual


def _of_ranks(files: Sequence[Tensors], role: str, shape: Shape) -> Array:
    """Every rank's array, or None."""
    if not any(role in each for each in files):
        return None
    for each in files:
        each.require(role)
    try:
        return np.array([fitted(f"{role} in {each.title}", each.floats(role), shape, 0) for each in files])
    except NamedError:
        raise
    except ValueError as error:
        raise NamedError(f"{error}, if the ranks are {len(files)}; is a rank's file missing?") from error


def _by_heads(files: Sequence[Tensors], role: str, shape: Shape) -> list[Array]:
    """The same as a list, but if each rank has only its own heads, they make one array."""
    (rows, heads, *inner), ranks = shape, len(files)
    if role in files[0] and heads % ranks == 0 and files[0].floats(role).size * ranks == math.prod(shape):
        return [np.concatenate(_of_ranks(files, role, (rows, heads // ranks, *inner)), axis=1)]
    return [] if (whole := _of_ranks(files, role, shape)) is None else list(whole)
