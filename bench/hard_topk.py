"""Times `global_topk` on the scores that are hardest for it, against random ones, on concurrent ranks."""

import functools
import itertools
import warnings
from typing import Any

import cupy
import numpy as np

import dcp_cupy as dcp
from bench import command, timing

CALLS = 50  # in a graph, so that the ranks' uneven starts hardly count


def inputs(group: dcp.Group, width: int) -> dict[str, Any]:
    rng = np.random.default_rng(group.rank)
    usual = rng.standard_normal(width, np.float32)
    return {
        "usual": usual,
        "all equal": np.ones_like(usual),
        "last bit": 1 + np.float32(2**-23) * (usual > 0),
        "one rank": usual + np.float32(100 * (group.rank == 0)),
    }


def measure(width: int, k: int, group: dcp.Group) -> dict[str, float]:
    lengths, top, contenders = cupy.full(1, width, cupy.int32), cupy.empty((1, k), cupy.int32), {}
    for name, scores in inputs(group, width).items():
        call = functools.partial(
            dcp.global_topk, own := cupy.asarray(scores[None]), lengths, k, group, out=top
        )
        everyone = group.all_gather(own).get().T.reshape(-1).astype(np.float64)
        if not np.array_equal(call().get()[0], np.sort(np.argsort(-everyone, kind="stable")[:k])):
            raise SystemExit(f"the top {k} of {name} are wrong")
        contenders[name] = timing.captured(group, [call] * CALLS)
    return timing.microseconds(contenders)


def main() -> None:
    args, rows = command.parser(__doc__).parse_args(), []
    warnings.filterwarnings("ignore", ".*share one GPU")
    for ranks, width, k in itertools.product((8, 3, 2, 1), (16384, 131072), (1, 2048, 4096)):
        by_rank = dcp.run_local(ranks, functools.partial(measure, width, k), device="cuda")
        times = {name: max(each[name] for each in by_rank) for name in by_rank[0]}
        rows.append({"ranks": ranks, "width": width, "k": k, "all_us": times})
        ratios = (f"{name} {time / times['usual']:.2f}x" for name, time in times.items() if name != "usual")
        print(f"W = {ranks}, {width:6} keys a rank, k = {k:4}: {times['usual']:5.1f} us;", ", ".join(ratios))
    print(f"{timing.gpu_name()}: one GPU, so nothing here measures NVLink")
    timing.write_report(args.json, rows)


if __name__ == "__main__":
    main()
