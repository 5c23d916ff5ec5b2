"""The top-k rule written out, a check of `global_topk`, and a small indexer."""

import numpy as np

import dcp_cupy as dcp
from tests.support.harness import host, run, strided


def best(scores, k):
    """By the rule itself: highest first, NaN last, and the lower position among equals."""
    order = np.argsort(-np.asarray(scores, np.float64), kind="stable")[:k]
    return np.sort(order).tolist() + [-1] * (k - len(order))


def shard(group, scores, lengths, interleave=1):
    """This rank's scores, with tempting ones past each row's end, and its lengths."""
    own = np.arange(scores.shape[1]) // interleave % group.size == group.rank
    visible = np.arange(scores.shape[1]) < np.array(lengths)[:, None]
    return np.where(visible, scores, np.inf).astype(scores.dtype)[:, own], visible[:, own].sum(axis=1)


def check_topk(device, ranks, scores, lengths, k, interleave=1, strides="dense"):
    expected = [best(row[:n].astype(np.float64), k) for row, n in zip(scores, lengths, strict=True)]

    def body(group):
        local, local_lens = shard(group, scores, lengths, interleave)
        top = dcp.global_topk(strided(group.xp, local, strides), local_lens, k, group, interleave=interleave)
        assert top.dtype == np.int32 and host(top).tolist() == expected
        layout = dcp.Layout(ranks, interleave)
        for row, own, count in zip(
            expected, *map(host, dcp.local_indices(top, group, interleave=interleave)), strict=True
        ):
            assert layout.position(own[:count], group.rank).tolist() == [
                p for p in row if p >= 0 and layout.owner(p) == group.rank
            ]
            assert (own[count:] == -1).all()

    run(ranks, body, device)


HEADS, TOPK = 12, 40


def make_indexer(group, **options):
    maxima = {"max_tokens": 640, "max_requests": 3, "max_context": 700}
    return dcp.Indexer(group, **{"heads": HEADS, "head_dim": 128, "topk": TOPK, **maxima, **options})
