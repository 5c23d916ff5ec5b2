"""A dump of one unsharded request."""

import math

import numpy as np

from dcp_cupy._arrays import Array
from dcp_cupy._verify import dump, mask_arrays, quantised
from dcp_cupy._verify.dump import Dump, Options, fitted
from dcp_cupy._verify.files import Tensors


@np.errstate(all="ignore")  # unused rows may hold any bits
def read(tensors: Tensors, options: Options) -> Dump:
    for role in ("q", "k", "out"):
        tensors.require(role)
    dump.check_per_head(tensors)
    notes: list[str] = []
    q, k, v, swap = _inputs(tensors, options, notes)
    shape = len(q), q.shape[1], v.shape[2]
    partials, lses, lse = map(tensors.floats, ("partials", "lses", "lse"))
    if lses is None and lse is not None and lse.size > math.prod(shape[:2]):
        lses, lse = lse, None
    ranks = options.ranks
    if ranks is None and partials is not None:
        ranks = max(1, partials.size // math.prod(shape))
    if ranks is None and lses is not None:
        ranks = max(1, lses.size // math.prod(shape[:2]))
    [mask] = mask_arrays.masks_of([tensors], np.array([len(k)]), np.array([len(q)]), len(q))
    found = Dump(
        q,
        [dump.whole_request(k, v, mask, 0)],
        fitted("out", tensors.floats("out"), shape, 0, swap),
        fitted("lse", lse, shape[:2], 0),
        fitted("partials", partials, (ranks or 1, *shape), 1, swap),
        fitted("lses", lses, (ranks or 1, *shape[:2]), 1),
        *(fitted(name, tensors.floats(name), shape[1:2]) for name in ("sinks", "alibi_slopes")),
    )
    indices, bias = dump.picks(tensors, len(q)), mask_arrays.bias_of([tensors], len(q), *shape[:2], swap)
    return dump.completed(found.but(indices=indices, rel_bias=bias, ranks=ranks, notes=notes), options)


def _inputs(tensors: Tensors, options: Options, notes: list[str]) -> tuple[Array, Array, Array, bool]:
    """q, k and v with tokens first, and whether they came with heads first."""
    given_q = tensors.floats("q")
    given_k, v = (quantised.decoded(tensors, role, options, paged=False) for role in "kv")
    k, v = _tokens("k", given_k), None if v is None else _tokens("v", v)
    if given_k.ndim == 2:
        dim = options.head_dim or (given_q.shape[-1] if given_q.ndim > 2 and given_q.size else k.shape[2])
        kv_heads = 1 if k.shape[2] % dim else k.shape[2] // dim
        k = k.reshape(len(k), kv_heads, -1)
        v = v if v is None or v[0].size % kv_heads else v.reshape(len(v), kv_heads, -1)
        notes.append(f"k has no axis of heads, and was read as {kv_heads} of {k.shape[2]}; see head_dim")
    if options.head_dim not in (None, k.shape[2]):
        raise ValueError(f"head_dim is {options.head_dim}, but k has shape {list(given_k.shape)}")
    q, ranged = dump.queries_for(given_q, k), mask_arrays.range_rows(tensors)

    def fits(tokens_at: int) -> bool:
        """Under a key range T may exceed L, and the range shows which axis it is."""
        if ranged is None:
            tokens_fit = q.shape[tokens_at] <= k.shape[tokens_at]
        else:
            tokens_fit = q.shape[tokens_at] == ranged or ranged not in q.shape[:2]
        return tokens_fit and q.shape[1 - tokens_at] % k.shape[1 - tokens_at] == 0

    swap = options.heads_first
    if not swap and not fits(0):
        swap = given_k.ndim != 3 or len(k) > 1  # or else it is MLA's [1, L, D]
        if not swap:
            k, v = (None if x is None else x.swapaxes(0, 1) for x in (k, v))
    if not fits(swap):
        tokens = "T at most L" if ranged is None else "a key range for each of the T queries"
        raise ValueError(
            f"q and k must be [T, H, D] and [L, KV heads, D], with {tokens} and H a multiple of "
            f"the KV heads, got {list(q.shape)} and {list(given_k.shape)}"
        )
    if swap:
        notes.append("the arrays were read with heads before tokens")
        q, k, v = (None if x is None else x.swapaxes(0, 1) for x in (q, k, v))
    elif fits(1) and given_k.ndim == 4 and len(q) > 1:
        notes.append("the shapes would also fit heads before tokens; if they are so, say heads_first")
    if v is not None and v.shape[:2] != k.shape[:2]:
        raise ValueError(
            f"k and v must have the same tokens and heads, got {list(k.shape)} and {list(v.shape)}"
        )
    k, v = quantised.scaled(tensors, options, k, v)
    if v is None:
        v = dump.values_in_keys(tensors, k, tensors.floats("out").size // math.prod(q.shape[:2]), notes)
    return q, k, v, swap


def _tokens(name: str, array: Array) -> Array:
    if array.ndim < 2 or not array.size:
        raise ValueError(f"{name} must be [L, KV heads, D] and not empty, got shape {list(array.shape)}")
    return array[:, None] if array.ndim == 2 else dump.without_batch(name, array, 3)
