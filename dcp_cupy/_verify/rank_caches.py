"""Puts requests together from the ranks' paged caches, tables and lengths."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dcp_cupy._arrays import INT32_MAX, Array
from dcp_cupy._layout import Layout
from dcp_cupy._verify import dump, quantised
from dcp_cupy._verify.dump import Options, Request
from dcp_cupy._verify.files import Tensors
from dcp_cupy._verify.refusals import NamedError, require_memory
from dcp_cupy._verify.visibility import Mask


class Shard(NamedTuple):
    title: str
    k: Array  # [pages, page size, KV heads, width]
    v: Array
    table: Array


class MisplacedError(NamedError):
    """A rank does not hold the tokens that the interleave deals it."""

    def __init__(self, rank: int, message: str) -> None:
        super().__init__(message)
        self.rank = rank


def require_alike(files: Sequence[Tensors], what: str, found: Sequence[Any]) -> None:
    for each, own in zip(files, found, strict=True):
        if own != found[0]:
            raise NamedError(
                f"{what} must be the same on every rank, got {found[0]} in {files[0].title} "
                f"and {own} in {each.title}"
            )


def shard_of(tensors: Tensors, options: Options, notes: list[str]) -> Shard:
    for roles in (
        ("page_table",),
        ("k_cache", "kv_cache", "k"),
        ("seq_lens", "local_lens"),
        ("q",),
        ("out",),
    ):
        tensors.require(*roles)
    role = next(role for role in ("k_cache", "kv_cache", "k") if role in tensors)
    roles = role, "v" if role == "k" else "v_cache"
    k, v = (quantised.decoded(tensors, each, options, paged=True) for each in roles)
    if v is None and k.ndim == 5 and 2 in k.shape[:2]:
        k, v = k if len(k) == 2 else k.swapaxes(0, 1)
    k, v = (x.swapaxes(1, 2) if options.heads_first and x is not None and x.ndim == 4 else x for x in (k, v))
    k, v = (x[:, :, None] if x is not None and x.ndim == 3 else x for x in (k, v))
    if k.ndim != 4 or not k.size or (v is not None and (v.shape[:-1] != k.shape[:-1] or not v.size)):
        got = " and ".join(str(list(x.shape)) for x in (k, v) if x is not None)
        raise NamedError(
            f"the cache in {tensors.title} must be [pages, page size, KV heads, width], got {got}"
        )
    k, v = quantised.scaled(tensors, options, k, v)
    table = np.atleast_2d(tensors.integers("page_table"))
    return Shard(
        tensors.title,
        k,
        dump.values_in_keys(tensors, k, np.atleast_1d(tensors.floats("out")).shape[-1], notes)
        if v is None
        else v,
        table,
    )


def global_lengths(files: Sequence[Tensors], interleave: int, are_local: bool, notes: list[str]) -> Array:
    role = "seq_lens" if "seq_lens" in files[0] else "local_lens"
    given = []
    for each in files:
        each.require(role)
        given.append(lens := each.integers(role).reshape(-1))
        if (odd := lens[(lens < 0) | (lens > INT32_MAX)]).size:
            raise NamedError(f"{role} in {each.title} must be from 0 to {INT32_MAX}, got {odd[0]}")
    require_alike(files, f"the number of requests in {role}", [len(lens) for lens in given])
    if role == "seq_lens" and not are_local:
        if all((lens == given[0]).all() for lens in given):
            return given[0]
        notes.append("seq_lens differs by rank, so it was read as local lengths")
    total = np.sum(given, axis=0)
    due = Layout(len(files), interleave).local_len(total, np.arange(len(files))[:, None])
    for i in np.flatnonzero((due != given).any(axis=0)):
        found = [int(lens[i]) for lens in given]
        problem = f"{role}, read as local lengths, gives the ranks {found} tokens of request {i}"
        rank = int((due[:, i] != found).argmax())
        raise MisplacedError(
            rank,
            f"{problem}, but they are due {due[:, i].tolist()}; the first to differ is {files[rank].title}",
        )
    return total


def query_counts(tensors: Tensors, seq_lens: Array, rows: int) -> Array:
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
    if len(q_lens) == len(seq_lens):  # requests of no tokens at the end are padding
        q_lens[len(np.trim_zeros(seq_lens, "b")) :] = 0
    most = rows if "key_range" in tensors else seq_lens
    if len(q_lens) != len(seq_lens) or not 0 < q_lens.sum() <= rows or ((q_lens < 0) | (q_lens > most)).any():
        raise ValueError(
            f"q_lens {q_lens.tolist()} does not fit {rows} rows and the lengths {seq_lens.tolist()}"
        )
    return q_lens


def _require_pages(shards: Sequence[Shard], layout: Layout, request: int, length: int) -> None:
    for rank, shard in enumerate(shards):
        needed = -(-layout.local_len(length, rank) // shard.k.shape[1])
        if shard.table.ndim != 2 or len(shard.table) <= request or shard.table.shape[1] < needed:
            raise MisplacedError(
                rank,
                f"request {request} of {length} tokens needs {needed} pages, but the page table in "
                f"{shard.title} is {list(shard.table.shape)}; is a rank's file missing?",
            )


def requests_of(
    shards: Sequence[Shard], seq_lens: Array, masks: Sequence[Mask], window: int | None, interleave: int
) -> list[Request]:
    """Puts each request together. Tokens that no query sees, and whose pages are gone, become zeros."""
    layout, requests = Layout(len(shards), interleave), []
    q_lens = np.array([mask.tokens for mask in masks])
    for i in np.flatnonzero(q_lens):
        _require_pages(shards, layout, int(i), int(seq_lens[i]))
    # Requests may share pages, so together they can be far larger than the caches.
    total, token_bytes = int(seq_lens[q_lens > 0].sum()), shards[0].k[0, 0].nbytes + shards[0].v[0, 0].nbytes
    require_memory(f"the requests' {total} tokens", total * token_bytes)
    for i in np.flatnonzero(q_lens):
        length, mask = int(seq_lens[i]), masks[int(i)]
        is_seen = mask.seen_by_any(window or INT32_MAX)
        k, v = (np.zeros((mask.length, *x.shape[2:]), x.dtype) for x in (shards[0].k, shards[0].v))
        for rank, shard in enumerate(shards):
            local = np.arange(layout.local_len(length, rank))
            positions, (column, slot) = layout.position(local, rank), np.divmod(local, shard.k.shape[1])
            pages = shard.table[i, column]
            held, seen = (pages >= 0) & (pages < len(shard.k)), is_seen[positions]
            if (missing := pages[seen & ~held]).size:
                raise MisplacedError(
                    rank, f"{shard.title} names page {missing[0]}, but its cache has {len(shard.k)} pages"
                )
            for whole, part in (k, shard.k), (v, shard.v):
                tokens = part[pages[held], slot[held]]
                unused = ~np.isfinite(tokens).all(axis=(1, 2))
                if (spoilt := positions[held][unused & seen[held]]).size:
                    raise MisplacedError(
                        rank, f"{shard.title} holds NaN or infinity where position {spoilt[0]} should be"
                    )
                tokens[unused] = 0
                whole[positions[held]] = tokens
        requests.append(dump.whole_request(k, v, mask, int(q_lens[:i].sum())))
    return requests
