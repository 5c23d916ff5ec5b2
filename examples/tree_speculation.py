"""Speculative decoding with a draft tree. It gives the tokens of generate.py, in fewer steps.

    mpiexec -n 2 python examples/tree_speculation.py --prompt "Monday: rain. Tuesday: sun. Wednesday: rain."

The drafts need no second model: they are what followed the last few tokens earlier in the text. One step
checks a whole tree of them, and `accept` then keeps the path that the model agrees with. In 16-bit types,
rounding may turn a near tie another way than in generate.py.
"""

import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from generate import main, pick
from llama import Llama

import dcp_cupy as dcp

NGRAM, BRANCHES, DEPTH = 3, 4, 4
MOST_NODES = 1 + BRANCHES * DEPTH


def draft(text: list[int]) -> tuple[list[int], list[int]]:
    """A tree's tokens and their parents. Its root is the text's last token, which the model has not seen."""
    branches = [
        tuple(text[end : end + DEPTH])
        for n in range(NGRAM, 0, -1)  # the longest matches first, and of those the latest
        for end in range(len(text) - 1, n - 1, -1)
        if text[end - n : end] == text[-n:]
    ]
    best = list(dict.fromkeys(branches))[:BRANCHES]
    # A node is named by the tokens that lead to it, so branches that start alike share nodes.
    nodes = [(), *dict.fromkeys(branch[:depth] for depth in range(1, DEPTH + 1) for branch in best)]
    tokens = [text[-1], *(node[-1] for node in nodes[1:])]
    return tokens, [-1, *(nodes.index(node[:-1]) for node in nodes[1:])]


def agreed_path(tokens: list[int], parents: list[int], choices: list[int]) -> list[int]:
    """The nodes from the root down, for as long as each is the model's choice after its parent."""
    path = [0]
    for node in range(1, len(tokens)):
        if parents[node] == path[-1] and tokens[node] == choices[path[-1]]:
            path.append(node)
    return path


def speculate(
    group: dcp.Group,
    folder: Path,
    prompt: Sequence[int],
    max_new_tokens: int,
    *,
    dtype: str,
    chunk: int = 256,
    stop: Collection[int] = (),
) -> list[int]:
    """The new tokens, up to and with the first one in `stop`."""
    room = len(prompt) + max_new_tokens + MOST_NODES
    model = Llama(folder, group, dtype=dtype, max_context=room, chunk=max(min(chunk, room), MOST_NODES))
    for first in range(0, len(prompt) - 1, chunk):
        model.feed(prompt[:-1][first : first + chunk])

    new: list[int] = []
    steps = moved = sent = 0
    while len(new) < max_new_tokens and not any(token in stop for token in new):
        tokens, parents = draft([*prompt, *new])
        choices = pick(group, model.feed_tree(tokens, parents))
        path = agreed_path(tokens, parents, choices)
        model.accept(path)
        new += [choices[node] for node in path]

        # The path's j-th node has moved to the tree's j-th slot, which may be on another rank.
        steps += 1
        moved += sum(node != j for j, node in enumerate(path))
        sent += sum((node - j) % group.size != 0 for j, node in enumerate(path))

    end = next((i + 1 for i, token in enumerate(new) if token in stop), len(new))
    new = new[: min(end, max_new_tokens)]
    if group.rank == 0:
        print(f"{len(new)} tokens in {steps} steps; {moved} moved, {sent} to another rank", file=sys.stderr)
    return new


if __name__ == "__main__":
    try:
        main(speculate, __doc__)
    except ValueError as error:
        sys.exit(f"tree_speculation.py: error: {error}")
