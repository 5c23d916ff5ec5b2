"""Checks of captured layers, for thread ranks and for real processes."""

import pytest

from tests.support.harness import refill
from tests.support.scenario import Counting, row_values


class Replayed(Counting):
    """A `Counting` layer whose run is in a graph of `rows` rows."""

    def capture(self, rows, by_hand=False):
        self.rows = rows
        self.buffers = [self.xp.asarray(x) for x in self.inputs([], [], rows)]
        q, k, v = self.buffers
        self.out = self.xp.empty_like(q)
        self.plan([], [])
        if not by_hand:
            self.graph = self.group.capture(lambda: self.attn.run(q, (k, v), self.cache, out=self.out))
            self.launch = self.graph.replay
            return
        stream = self.xp.cuda.get_current_stream()
        stream.begin_capture()  # with no run before it
        self.attn.run(q, (k, v), self.cache, out=self.out)
        self.graph = stream.end_capture()
        self.graph.upload()

        def launch():
            self.group._context.transport.meet("a launch")
            self.graph.launch()
            self.group._context.transport.meet("a launch")

        self.launch = launch

    def replay(self, seq_lens, q_lens, **options):
        refill(self.buffers, self.inputs(seq_lens, q_lens, self.rows))
        self.plan(seq_lens, q_lens, **options)
        self.launch()
        self.group.synchronize()
        return row_values(self.out)


def check_replays_follow_the_plan(group, strategy, by_hand=False):
    layer = Replayed(group, strategy)
    layer.step([33], [33])
    layer.capture(2, by_hand)
    for length in (3, 4, 9, 33):
        assert layer.replay([length], [1]) == pytest.approx([(length - 1) / 2, 0], rel=3e-3)
    assert layer.replay([9, 1], [1, 1]) == pytest.approx([4, 0], rel=3e-3)
    return layer


def check_forks_overlap(group, strategy, may_differ=True):
    """Two micro-batches on two streams, which the ranks start in opposite orders where they can."""
    import cupy

    layers, streams = [], [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    for each, stream, length in zip((group, group.fork()), streams, (9, 33), strict=True):
        with stream:
            layers.append(layer := Replayed(each, strategy))
            layer.step([length], [length])
            layer.capture(1)
            layer.replay([length], [1])
    may_differ &= group.transport != "threads" and strategy == "direct"
    order = [1, 0] if may_differ and group.rank % 2 else [0, 1]
    for i in order * 5:
        with streams[i]:
            layers[i].launch()
    for layer, stream, expected in zip(layers, streams, (4, 16), strict=True):
        with stream:
            layer.group.synchronize()
            assert row_values(layer.out) == pytest.approx([expected], rel=3e-3)
