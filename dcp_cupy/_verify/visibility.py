"""Which keys a request's queries see, and how far behind them those lie."""

from typing import NamedTuple

import numpy as np

from dcp_cupy._arrays import Array
from dcp_cupy._verify.refusals import require_memory


class Mask(NamedTuple):
    """A query sees the keys from its `first` up to its `end`, but for those that a tree or a window hides."""

    length: int  # of the request
    first: Array  # [T]
    end: Array
    positions: Array  # from which windows and biases count; in a tree, they follow from the depths
    tree: Array = None  # [T, T]: whether a new token is the query or one of its ancestors

    @classmethod
    def causal(cls, length: int, tokens: int) -> "Mask":
        positions = np.arange(length - tokens, length)
        return cls(length, np.zeros_like(positions), np.maximum(positions + 1, 0), positions)

    @classmethod
    def of_tree(cls, length: int, parents: Array) -> "Mask":
        tokens = len(parents)
        if (parents == np.arange(tokens) - 1).all():
            return cls.causal(length, tokens)
        require_memory(f"a tree of {tokens} nodes", tokens**2)
        tree = np.eye(tokens, dtype=bool)
        for node in np.flatnonzero(parents >= 0):
            tree[node] |= tree[parents[node]]
        return cls.causal(length, tokens)._replace(positions=length - tokens + tree.sum(1) - 1, tree=tree)

    @property
    def tokens(self) -> int:
        return len(self.end)

    @property
    def has_range(self) -> bool:
        """Whether its ranges are other than the causal ones."""
        return bool(self.first.any() or (self.end != self.as_causal().end).any())

    def as_causal(self) -> "Mask":
        return self.causal(self.length, self.tokens)

    def first_within(self, window: int) -> Array:
        return np.minimum(np.maximum(self.first, self.positions + 1 - window), self.end)

    def seen_by_any(self, window: int) -> Array:
        """For each key."""
        opened, closed = (
            np.bincount(x, minlength=self.length + 1) for x in (self.first_within(window), self.end)
        )
        return (opened - closed).cumsum()[:-1] > 0

    def behind(self, queries: Array) -> Array:
        """[queries, L]. It is below 0 for a key that comes after the query."""
        keys = np.arange(self.length)
        if self.tree is not None:
            keys[-self.tokens :] = self.positions
        return self.positions[queries, None] - keys

    def hidden_nodes(self, queries: Array, window: int) -> Array:
        """[queries, T], for the new tokens of a tree."""
        return ~self.tree[queries] | (self.positions[queries, None] - self.positions >= window)
