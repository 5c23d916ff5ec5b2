"""Check another engine's attention tensors against float64, and look for the cause if they are wrong."""

import argparse
import json
from pathlib import Path

from dcp_cupy._cli.common import DTYPES, positive
from dcp_cupy._formats import names_for
from dcp_cupy._verify import containers, plot, shards, whole
from dcp_cupy._verify.dump import Options
from dcp_cupy._verify.refusals import naming
from dcp_cupy._verify.verdict import Verdict, judge


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "dump",
        nargs="+",
        type=Path,
        metavar="DUMP",
        help="an .npz, a .safetensors or a folder of .npy files, with q, k, v and out; or one for each rank",
    )
    add("--scale", type=float, help="of the scores (default: the head size ** -0.5)")
    add("--window", type=positive, help="keys that a query sees, its own included")
    add("--softcap", type=float)
    add("--ranks", type=positive, help="W, if the dump does not show it")
    add("--interleave", type=positive, default=1, help="consecutive tokens on one rank (default 1)")
    add("--lse-base", choices=("e", "2"), default="e")
    add("--partials-exclude-new", action="store_true", help="the partials leave out this step's new tokens")
    add("--heads-first", action="store_true", help="heads come before tokens, in the arrays or in pages")
    add("--head-dim", type=positive, help="if both q and k have their heads joined with their columns")
    add("--kv-format", choices=names_for("MLA"), help="the keys and values are bytes in this cache format")
    add("--dtype", choices=DTYPES, help="whose tolerance applies (default: the coarsest that the values fit)")
    add("--tolerance", type=float, help="the relative error allowed, in the place of the dtype's")
    add("--json", action="store_true", help="print the result as JSON")
    add("--plot", type=Path, metavar="FILE", help="draw the error by token and head, as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    try:
        verdict = _verdict(args)
        if args.plot:
            plot.draw(verdict, args.plot)
    except (MemoryError, ValueError) as error:
        if args.json:
            print(json.dumps({"ok": False, "error": str(error)}))
        raise
    print(json.dumps(verdict.as_json(), indent=1) if args.json else verdict)
    return 0 if verdict.stage is None else 1


def _verdict(args: argparse.Namespace) -> Verdict:
    options = Options(**{name: getattr(args, name) for name in vars(Options())})
    if args.plot and args.plot.resolve() in [path.resolve() for path in args.dump]:
        raise ValueError(f"--plot would overwrite the dump {args.plot}")
    first, last = args.dump[0], args.dump[-1]
    with naming(f"{first} to {last}" if len(args.dump) > 1 else str(first)):
        tensors = [containers.tensors_in(path, options.dtype) for path in args.dump]
        is_paged = len(tensors) > 1 or ("k" not in tensors[0] and "page_table" in tensors[0])
        verdict = (
            shards.judged(tensors, options) if is_paged else judge(whole.read(tensors[0], options), options)
        )
    if tensors[0].unused:
        verdict.notes.append(f"not used: {', '.join(tensors[0].unused)}")
    return verdict
