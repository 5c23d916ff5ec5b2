"""What a guess is measured against: the first wrong stage, on all of a dump or on its worst rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dcp_cupy._arrays import Array
from dcp_cupy._verify import distances, model
from dcp_cupy._verify.distances import Limits
from dcp_cupy._verify.dump import Dump
from dcp_cupy._verify.model import Rules, States

_TOKENS, _HEADS, _COLUMNS = 4, 4, 64  # of a sample
_HUGE = 1e12  # in the place of an infinite error


class Target(NamedTuple):
    """The first wrong stage."""

    stage: str
    ranks: Sequence[int]  # whose shards are wrong, if any
    limits: Limits
    right: States

    def errors(self, dump: Dump, rules: Rules) -> Array:
        if self.stage == "merge":
            states = model.engines_states(dump, self.right)
        else:
            states = model.attend(dump, rules)
        if not self.ranks:
            return distances.of_result(dump, *model.merge(states, dump, rules), self.limits)
        sent = model.as_sent(states, dump, rules)
        return distances.of_shards(dump, sent, list(self.ranks), self.limits)


def squares(found: Array) -> float:
    return float(np.square(np.minimum(found, _HUGE)).sum())


def cost(found: Array) -> float:
    """It grows slowly, so that one stubborn row does not outweigh the rest."""
    return float(np.log1p(np.square(np.minimum(found, _HUGE))).mean()) + 1e-3


def sample_of(dump: Dump, found: Array) -> Dump:
    """The worst rows of one request and KV head."""
    token, head = np.unravel_index(found.argmax(), found.shape)
    request = next(each for each in dump.requests if token in each.rows)
    group = dump.q.shape[1] // request.k.shape[1]
    siblings = head // group * group + np.arange(group)
    heads = siblings[np.argsort(-found[token, siblings])[:_HEADS]]
    chosen = np.argsort(-found[request.rows][:, heads].max(axis=1))[:_TOKENS]
    rows = request.rows[chosen]

    def taken(array: Array, *, wide: bool = False) -> Array:
        if array is None:
            return None
        return array[..., rows[:, None], heads, :_COLUMNS] if wide else array[..., rows[:, None], heads]

    # With the dot products as keys and unit vectors as queries, the scores cost little to make again.
    keys = model.dots(dump.q[rows[:, None], heads], request.k[:, head // group]).reshape(-1, len(request.k)).T
    values = request.v[:, head // group, None, :_COLUMNS].astype(np.float64)
    return Dump(
        np.eye(keys.shape[1]).reshape(len(rows), len(heads), -1),
        [
            request._replace(
                k=keys[:, None], v=values, rows=np.arange(len(rows)), queries=request.queries[chosen]
            )
        ],
        taken(dump.out, wide=True),
        taken(dump.lse),
        taken(dump.partials, wide=True),
        taken(dump.lses),
        None if dump.sinks is None else dump.sinks[heads],
        None if dump.slopes is None else dump.slopes[heads],
        None if dump.indices is None else dump.indices[rows],
        None if dump.rel_bias is None else dump.rel_bias[rows[:, None], heads],
        places=heads / dump.q.shape[1],
    )
