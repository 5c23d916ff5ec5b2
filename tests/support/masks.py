"""Random masks for one request's queries in one step."""

import numpy as np


def random_ranges(rng, queries, length):
    """`(first, end)`, in one of the patterns that models have, or in none."""
    position = np.arange(length - queries, length)
    size, kind = rng.choice([3, 16, 50]), rng.integers(5)
    block = position // size * size
    first, end = [
        (0 * position, 0 * position + length),  # no mask
        (0 * position, np.where(block // size % 2, block + size, position + 1)),  # bidirectional spans
        (block, position + 1),  # chunks
        (0 * position, (position + 1) // 4),  # compressed keys
        np.cumsum([rng.integers(0, length + 1, queries), rng.integers(-5, 4 * size, queries)], axis=0),
    ][kind]
    return first.clip(0), end.clip(0, length)


def random_tree(rng, queries):
    """A chain if it is too large for a tree. Parents are mostly recent, so that some paths are long."""
    index = np.arange(queries)
    return index - 1 if queries > 64 else np.maximum(index - rng.geometric(0.4, queries), -1)


def random_path(rng, parents):
    """From the root to one of the first 64 nodes."""
    path = [rng.integers(-1, min(len(parents), 64))]
    while path[-1] >= 0:
        path.append(parents[path[-1]])
    return np.array(path[-2::-1], np.int64)
