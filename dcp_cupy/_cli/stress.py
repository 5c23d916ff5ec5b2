"""`check --stress`: exchanges back to back, with changing data, sizes and skew, and a report of them.

Every rank draws the same random numbers, and so knows what all the others send. All values are small whole
numbers in float32, so a word that is stale, lost or misplaced shows in the result.
"""

import os
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

import dcp_cupy as dcp
from dcp_cupy._arrays import FLOAT32, INT32, Array
from dcp_cupy._cli import doctor
from dcp_cupy._cli.common import say, worst_of_ranks
from dcp_cupy._exchange.strategy import available, choose
from dcp_cupy._groups.group import context_of

_SIZES = 1, 2, 7, 32, 200  # tokens; they take different numbers of channels and of rounds
_HEADS_PER_RANK, _DIM, _KEYS, _TOPK = 2, 256, 512, 64
_MODULUS = 1021  # of the values
_TOLERANCE = 2e-3  # under 1 / 64, the least by which one rank's wrong value moves a mean
_GRAPHS = 3  # each with its own order of exchanges, and its own pauses between them
_LONGEST_PAUSE_BYTES, _LONGEST_SLEEP_SECONDS = 8 << 20, 5e-3
_VARIABLES = "NCCL_", "CUDA_DEVICE", "CUDA_VISIBLE", "DCP_CUPY_"


class _Exchange(NamedTuple):
    name: str
    rows: slice
    call: Callable[[], Array]
    expected: Array  # which changes in place with every step


class _Traffic:
    """The inputs of one step, and what the exchanges must make of them."""

    def __init__(self, group: dcp.Group) -> None:
        self.group, self.rng, xp = group, np.random.default_rng(0), group.xp
        rows, heads = sum(_SIZES), group.size * _HEADS_PER_RANK
        self._own_heads = slice(group.rank * _HEADS_PER_RANK, (group.rank + 1) * _HEADS_PER_RANK)
        self._noise = xp.asarray(self.rng.integers(_MODULUS, size=(rows, heads, _DIM)).astype(FLOAT32))
        self._partial, self._gathered, self._merged = (xp.zeros_like(self._noise) for _ in range(3))
        self._q, self._lse = (
            xp.zeros((rows, _HEADS_PER_RANK, _DIM), FLOAT32),
            xp.zeros((rows, heads), FLOAT32),
        )
        self._lens, self._keys = xp.zeros(rows, INT32), xp.full(rows, _KEYS, INT32)
        self._scores, self._top = xp.zeros((rows, _KEYS), FLOAT32), xp.zeros((rows, _TOPK), INT32)
        self._ranking = self.rng.permutation(group.size * _KEYS)

    def change(self) -> None:
        """A rank's values are the noise plus a number for each row, and a third of the shards are empty."""
        (rank, size, xp), rng = (self.group.rank, self.group.size, self.group.xp), self.rng
        rows, positions = len(self._noise), len(self._ranking)
        offsets, has_keys = rng.integers(_MODULUS, size=(size, rows)), rng.random((size, rows)) > 1 / 3
        counts, shifts = has_keys.sum(axis=0), rng.integers(positions, size=(rows, 1))

        def by_row(values: Array) -> Array:
            return xp.asarray(values.astype(FLOAT32).reshape(rows, -1, 1))

        noise = (self._noise + float(rng.integers(_MODULUS))) % _MODULUS
        self._partial[...] = noise + by_row(np.where(has_keys[rank], offsets[rank], np.nan))
        self._lens[...] = xp.asarray(has_keys[rank].astype(INT32))
        means = (offsets * has_keys).sum(axis=0) / np.maximum(counts, 1)
        self._merged[...] = (noise + by_row(means)) * by_row(counts > 0)
        self._gathered[...] = noise + by_row(offsets.T.repeat(_HEADS_PER_RANK, axis=1))
        self._q[...] = self._gathered[:, self._own_heads]
        self._scores[...] = xp.asarray(self._ranking[(np.arange(rank, positions, size) + shifts) % positions])
        self._top[...] = xp.asarray(np.sort((np.argsort(self._ranking)[-_TOPK:] - shifts) % positions))

    def exchanges(self, strategy: str) -> Iterator[_Exchange]:
        for end, size in zip(np.cumsum(_SIZES).tolist(), _SIZES, strict=True):
            yield from self._of_rows(slice(end - size, end), strategy)

    def _of_rows(self, rows: slice, strategy: str) -> Iterator[_Exchange]:
        group = self.group

        def combine(scatter: bool) -> Array:
            state, lens = (self._partial[rows], self._lse[rows]), self._lens[rows]
            return dcp.combine(*state, group, strategy=strategy, scatter=scatter, local_lens=lens)

        def gather() -> Array:
            return dcp.gather_heads(self._q[rows], group, strategy=strategy)

        def top() -> Array:
            return dcp.global_topk(self._scores[rows], self._keys[rows], _TOPK, group)

        yield _Exchange("gather_heads", rows, gather, self._gathered[rows])
        yield _Exchange("combine", rows, lambda: combine(True), self._merged[rows, self._own_heads])
        yield _Exchange("combine without scatter", rows, lambda: combine(False), self._merged[rows])
        yield _Exchange("global_topk", rows, top, self._top[rows])


def _hammer(traffic: _Traffic, strategy: str, seconds: float) -> tuple[int, list[str]]:
    """How many exchanges ran, and the wrong ones of this rank. It stops at a step that has any."""
    group, rng, xp = traffic.group, traffic.rng, traffic.group.xp
    own_rng, exchanges = np.random.default_rng([1, group.rank]), list(traffic.exchanges(strategy))
    ballast = xp.empty(_LONGEST_PAUSE_BYTES, np.uint8)

    def capture() -> dcp.Graph:
        order = rng.permutation(len(exchanges)).tolist()
        pauses = (own_rng.random(len(order)) ** 4 * len(ballast)).astype(int) * own_rng.integers(
            2, size=len(order)
        )

        def burst() -> dict[int, Array]:
            results = {}
            for index, pause in zip(order, pauses.tolist(), strict=True):
                ballast[:pause].fill(0)  # a write that takes each rank another time, and half of them none
                results[index] = exchanges[index].call()
            return results

        return group.capture(burst)

    traffic.change()
    graphs = [capture() for _ in range(_GRAPHS)]
    steps, end, is_over, wrong = 0, time.monotonic() + seconds, False, xp.zeros(len(exchanges), bool)
    while not is_over:
        traffic.change()
        time.sleep(own_rng.random() ** 8 * _LONGEST_SLEEP_SECONDS)
        for index, result in graphs[rng.integers(_GRAPHS)].replay().items():
            wrong[index] = ~(abs(result - exchanges[index].expected) < _TOLERANCE).all()
        steps, found = steps + 1, np.flatnonzero(context_of(group).fetch(wrong))
        is_over = worst_of_ranks(group, [len(found) or time.monotonic() > end])[0]
    for graph in graphs:
        graph.close()
    return steps * len(exchanges), [
        f"rank {group.rank}, step {steps}: {name} of {rows.stop - rows.start} tokens"
        for name, rows, *_ in (exchanges[index] for index in found)
    ]


def say_machine(group: dcp.Group) -> None:
    """What a reader of a bug report would ask first. It comes before anything that may fail."""
    ctx = context_of(group)
    variables = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(_VARIABLES)]
    lines = [f"{what:13}{state}" for what, state in doctor.versions(group.device == "cuda")]
    lines += [f"{'variables':13}{' '.join(sorted(variables)) or 'none'}"]
    if wiring := ctx.transport.wiring:
        lines += doctor.describe_wiring(wiring)
    say(group, "\n".join(lines))
    say(group, "{:13}{}, since {}\n".format('"auto"', *choose(ctx, "auto", 0)))


def run(group: dcp.Group, seconds: float) -> bool:
    """Divides the time among the strategies, and returns whether all results were right."""
    ctx, traffic, failures = context_of(group), _Traffic(group), 0
    strategies = available(ctx)
    say(group, f"\nstress for {seconds:g} s\n")
    say(group, f"{'strategy':12}{'exchanges':>10}  result")
    for strategy in strategies:
        try:
            count, own = _hammer(traffic, strategy, seconds / len(strategies))
        except dcp.GroupError:
            say(group, f"{strategy:12}{'':10}  DID NOT FINISH")
            raise
        wrong = [line for lines in ctx.transport.share("the stress report", own) for line in lines]
        say(group, "\n  ".join([f"{strategy:12}{count:10}  {'WRONG' if wrong else 'ok'}", *wrong]))
        failures += bool(wrong)
    say(group, "\nFAILED: please report all of the above" if failures else "\nall exchanges were right")
    return not failures
