"""A check of the four collectives, for any transport."""

import numpy as np

from tests.support.harness import bits, strided


def check_collectives(group, dtype, strides="dense"):
    size, rank = group.size, group.rank
    inputs = np.random.default_rng(0).integers(0, 9, (size, 2 * size, 3))
    expected = {
        "all_gather": np.concatenate(inputs),
        "reduce_scatter": np.split(inputs.sum(axis=0), size)[rank],
        "all_reduce": inputs.sum(axis=0),
        "all_to_all": np.concatenate([np.split(each, size)[rank] for each in inputs]),
    }
    x = strided(group.xp, inputs[rank].astype(dtype), strides)
    for name, wanted in expected.items():
        out = strided(group.xp, np.zeros(wanted.shape, dtype), strides)
        assert getattr(group, name)(x, out=out) is out
        group.synchronize()
        assert bits(out) == wanted.astype(dtype).tobytes(), name
    assert bits(x) == inputs[rank].astype(dtype).tobytes()
    assert group.all_reduce(x, out=x) is x
    assert bits(x) == expected["all_reduce"].astype(dtype).tobytes()
