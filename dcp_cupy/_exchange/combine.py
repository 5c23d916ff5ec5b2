"""`combine` and `merge_states`, for stacks that bring their own attention kernel."""

from collections.abc import Sequence
from typing import Any

from dcp_cupy._arrays import DATA_TYPES, FLOAT32, Array, check_array, one_of
from dcp_cupy._exchange.arguments import merged_result, row_lengths
from dcp_cupy._exchange.merge import merge_ranks
from dcp_cupy._exchange.strategy import check_strategy
from dcp_cupy._groups.group import Group, check_group
from dcp_cupy._ops import for_array
from dcp_cupy._ops.foreign import takes_foreign
from dcp_cupy._ops.interface import LOG2_E, Partials
from dcp_cupy._ops.results import state_result

_LOG2_OF_BASE = {"e": LOG2_E, "2": 1.0}


def _log2_of(base: Any) -> float:
    return _LOG2_OF_BASE[one_of("lse_base", base, ("e", "2"))]


def _check_state(xp: Any, names: tuple[str, str], out: Array, lse: Array) -> None:
    check_array(xp, names[0], out, ("T", "H", "D"), DATA_TYPES)
    if 0 in out.shape[1:]:
        raise ValueError(f"{names[0]} must have heads and columns, got shape {list(out.shape)}")
    check_array(xp, names[1], lse, out.shape[:2], FLOAT32)


@takes_foreign
def combine(
    partial: Array,
    lse: Array,
    group: Group,
    *,
    strategy: str = "auto",
    lse_base: str = "e",
    scatter: bool = True,
    local_lens: Array | Sequence[int] | None = None,
    sinks: Array | Sequence[float] | None = None,
    return_lse: bool = False,
    out: Any = None,
) -> Any:
    """Merges each rank's attention over its shard: `[T, H, D]` and `[T, H]` -> `[T, H / W, D]`.

    Args:
        partial: this rank's normalised output for all heads.
        lse: its float32 log-sum-exp. -inf, +inf or NaN marks an empty shard.
        strategy: "direct", "a2a", "ag_rs", "all_reduce" or "auto".
        lse_base: "e" or "2", for the LSE given and the LSE returned.
        scatter: False gives all H heads on every rank, and then H need not divide by W.
        local_lens: `[T]`. 0 marks a row's shard as empty; above 0, a NaN LSE gives NaN.
        sinks: a natural-log logit for each head of the output. It joins the softmax once, with value 0.
        out: filled and returned; the pair `(o, lse)` with `return_lse`.
    """
    check_group(group)
    check_strategy(group, strategy)
    log2_base = _log2_of(lse_base)
    _check_state(group.xp, ("partial", "lse"), partial, lse)
    tokens, heads, dim = partial.shape
    if scatter and heads % group.size:
        raise ValueError(
            f"partial's {heads} heads must divide by the {group.size} ranks, unless scatter=False"
        )
    inputs = {"partial": partial, "lse": lse}
    if local_lens is not None:
        inputs["local_lens"] = local_lens = row_lengths(group, local_lens, tokens)
    shape = tokens, heads // group.size if scatter else heads, dim
    result = merged_result(group, shape, partial.dtype, sinks, return_lse, out, inputs)
    options = {
        "strategy": strategy,
        "lse_base": lse_base,
        "scatter": bool(scatter),
        "sinks": sinks is not None,
    }
    group._begin("combine", {"partial": partial}, **options)
    if tokens:
        merge_ranks(group, strategy, Partials(partial, lse, log2_base, local_lens), bool(scatter), result)
    return (result.out, result.lse) if return_lse else result.out


@takes_foreign
def merge_states(
    partials: Sequence[Array], lses: Sequence[Array], *, lse_base: str | Sequence[str] = "e", out: Any = None
) -> tuple[Array, Array]:
    """Merges attention states over separate keys, each `[T, H, D]` with its `[T, H]`, into `(o, lse)`.

    `lse_base` is "e" or "2", or one of them for each state; the LSE returned is then natural.
    """
    partials, lses = list(partials), list(lses)
    if not partials or len(partials) != len(lses):
        raise ValueError(
            f"partials and lses must be as many, and not none, got {len(partials)} and {len(lses)}"
        )
    if isinstance(lse_base, tuple | list):
        if len(lse_base) != len(partials):
            raise ValueError(
                f"lse_base must have a base for each of {len(partials)} states, got {len(lse_base)}"
            )
        log2_base, rebase = LOG2_E, [_log2_of(base) / LOG2_E for base in lse_base]
    else:
        log2_base, rebase = _log2_of(lse_base), [1.0] * len(partials)

    ops, inputs = for_array(partials[0]), {}
    for i, (partial, lse) in enumerate(zip(partials, lses, strict=True)):
        names = f"partials[{i}]", f"lses[{i}]"
        if i:
            check_array(ops.xp, names[0], partial, partials[0].shape, partials[0].dtype)
        _check_state(ops.xp, names, partial, lse)
        inputs.update({names[0]: partial, names[1]: lse})
    o, merged_lse = state_result(ops, out, partials[0].shape, partials[0].dtype, True, inputs)
    if o.size:
        ops.merge_states(partials, lses, rebase, log2_base, o, merged_lse)
    return o, merged_lse
