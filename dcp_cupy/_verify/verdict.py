"""Compares each stage of a dump with float64, and says what went wrong first."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dcp_cupy._arrays import Array
from dcp_cupy._verify import causes, distances, model, search
from dcp_cupy._verify.distances import Limits
from dcp_cupy._verify.dump import Dump, Options
from dcp_cupy._verify.model import Rules, States
from dcp_cupy._verify.refusals import require_memory
from dcp_cupy._verify.target import Target

UNKNOWN = "no known cause"


class Stage(NamedTuple):
    name: str  # "partials", "lses", "merge" or "out"
    rank: int | None
    errors: Array  # [T, H], in units of the limit
    limit: float

    @property
    def is_right(self) -> bool:
        return distances.passes(self.errors)

    def summary(self) -> dict[str, Any]:
        token, head = map(int, np.unravel_index(self.errors.argmax(), self.errors.shape))
        sizes = {
            "error": distances.rms(self.errors) * self.limit,
            "worst": float(self.errors.max()) * self.limit,
        }
        return {
            "stage": self.name,
            "rank": self.rank,
            "ok": self.is_right,
            **sizes,
            "limit": self.limit,
            "token": token,
            "head": head,
        }


@dataclass
class Verdict:
    dump: Dump
    stages: list[Stage]
    notes: list[str]
    stage: str | None = None  # the first wrong one
    rank: int | None = None
    cause: str | None = None
    detail: str | None = None
    options: dict[str, Any] | None = None  # that the detail suggests

    def as_json(self) -> dict[str, Any]:
        """An error that is not finite becomes null."""
        stages = [
            {key: None if value == math.inf else value for key, value in stage.summary().items()}
            for stage in self.stages
        ]
        found = {name: getattr(self, name) for name in ("stage", "rank", "cause", "detail")}
        return {
            "ok": self.stage is None,
            **found,
            "dtype": self.dump.dtype.name,
            "stages": stages,
            "notes": self.notes,
        }

    def __str__(self) -> str:
        dump = self.dump
        keys, ranks = sum(len(request.k) for request in dump.requests), dump.ranks or "not known"
        lines = [
            f"T = {len(dump.q)}, H = {dump.q.shape[1]}, keys {keys}, ranks {ranks}, judged as {dump.dtype}"
        ]
        lines += [f"note: {note}" for note in self.notes]
        lines += ["", f"{'stage':10}{'rank':>4}{'error':>10}{'limit':>8}  worst row"]
        for row in (stage.summary() for stage in self.stages):
            worst = "{worst:.1e} at token {token}, head {head}".format(**row)
            rank, result = "" if row["rank"] is None else row["rank"], "ok" if row["ok"] else "WRONG"
            lines.append(
                f"{row['stage']:10}{rank:>4}{row['error']:10.1e}{row['limit']:8.0e}  {worst:34}{result}"
            )
        if self.stage is None:
            return "\n".join([*lines, "", "every stage matches float64"])
        lines += ["", f"first wrong stage: {self.stage}" + f", rank {self.rank}" * (self.rank is not None)]
        return "\n".join([*lines, f"cause: {self.cause}" + f": {self.detail}" * bool(self.detail)])


@np.errstate(all="ignore")  # wrong results may hold anything
def judge(dump: Dump, options: Options, *, explain: bool = True) -> Verdict:
    rules, limits = Rules.stated(dump, options), Limits.of(dump, options.tolerance)
    require_memory(f"the results of {rules.ranks} ranks", (rules.ranks + 1) * dump.out.nbytes)
    right = model.attend(dump, rules)
    expected = model.merge(right, dump, rules)
    if not np.isfinite(np.square(expected[0]).sum()):
        raise ValueError(f"the inputs, with a scale of {rules.scale:g}, overflow even float64")
    dump = dump.but(lse=_upright(dump.lse, expected[1]), lses=_upright(dump.lses, right.lses[:-1]))
    bad_copies = [
        rank
        for rank, out in enumerate(dump.copies)
        if not distances.passes(distances.of_output(out, expected[0], limits))
    ]
    dump = dump.but(out=dump.copies[bad_copies[0]]) if bad_copies else dump
    verdict = Verdict(dump, list(_stages(dump, rules, right, expected, limits)), list(dump.notes))
    wrong = [stage for stage in verdict.stages if not stage.is_right]
    if not wrong or not explain:
        return verdict

    first, shards = wrong[0], [stage for stage in wrong if stage.rank is not None]
    target = Target(first.name, sorted({stage.rank or 0 for stage in shards}), limits, right)
    before = np.max([stage.errors for stage in shards or [first]], axis=0)
    guess = search.explain(target, dump, rules, before, causes.guesses(target, dump, rules, options.lse_unit))
    verdict.options = guess.options if guess else None
    verdict.stage = first.name
    verdict.cause, verdict.detail = (guess.cause, guess.detail) if guess else (UNKNOWN, None)
    suspects = first.rank, guess and guess.rank, *bad_copies[:1], _owner_of_wrong_heads(dump, first)
    verdict.rank = next((rank for rank in suspects if rank is not None), None)
    if not guess and dump.partials is None:
        verdict.notes.append("each rank's partials and lses would show which stage goes wrong")
    return verdict


def _upright(lses: Array, expected: Array) -> Array:
    """With as many tokens as heads, only the values show whether an LSE is [T, H] or [H, T]."""
    if lses is None or lses.shape[-1] != lses.shape[-2]:
        return lses

    def scatter(got: Array) -> float:
        ratios = (got / expected)[~model.is_empty(got) & ~model.is_empty(expected) & (expected != 0)]
        mismatched = (model.is_empty(got) != model.is_empty(expected)).mean()
        return mismatched + (np.median(np.abs(ratios - np.median(ratios))) if ratios.size else 0)

    swapped = lses.swapaxes(-1, -2)
    return swapped if scatter(swapped) < scatter(lses) / 2 else lses


def _stages(
    dump: Dump, rules: Rules, right: States, expected: tuple[Array, Array], limits: Limits
) -> Iterator[Stage]:
    for rank in range(rules.ranks if dump.partials is not None else 0):
        yield Stage("partials", rank, distances.of_partial(dump, right, rank, limits), limits.out)
    for rank in range(rules.ranks if dump.lses is not None else 0):
        yield Stage("lses", rank, distances.of_lse(dump.lses[rank], right.lses[rank], limits), limits.lse)
    if dump.partials is not None and dump.lses is not None:
        merged = model.merge(model.engines_states(dump, right), dump, rules)
        yield Stage("merge", None, distances.of_result(dump, *merged, limits), limits.out)
    yield Stage("out", None, distances.of_result(dump, *expected, limits), limits.out)


def _owner_of_wrong_heads(dump: Dump, stage: Stage) -> int | None:
    """The first rank that ends up with wrong ones."""
    if not dump.ranks or stage.errors.shape[1] % dump.ranks:
        return None
    by_rank = np.split(stage.errors, dump.ranks, axis=1)
    return next((rank for rank, own in enumerate(by_rank) if not distances.passes(own)), None)
