"""The `dcp-cupy` command."""

import argparse
import sys
import warnings
from collections.abc import Sequence

import dcp_cupy as dcp
from dcp_cupy._cli import bench, check
from dcp_cupy._cli.common import positive
from dcp_cupy._groups.exit import end_job_at_exit


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dcp-cupy", description="Decode context parallelism without PyTorch."
    )
    parser.add_argument("--version", action="version", version=dcp.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in (("check", check), ("bench", bench)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument(
            "--ranks", type=positive, help="run this many ranks as threads, instead of under mpiexec"
        )
        command.add_argument("--device", choices=("auto", "cuda", "cpu"), default="auto")
        command.add_argument(
            "--timeout", type=float, default=120.0, help="seconds to wait for a rank (default 120)"
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 on a wrong result, and 2 if the command could not run."""
    args = _parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"dcp-cupy: warning: {message}", file=sys.stderr)
        try:
            if args.ranks:
                return dcp.run_local(
                    args.ranks, lambda g: args.run(g, args), device=args.device, timeout=args.timeout
                )[0]
            with dcp.init(device=args.device, timeout=args.timeout) as group:
                return args.run(group, args)
        except (RuntimeError, ValueError, MemoryError) as error:
            print(f"dcp-cupy: error: {error}", file=sys.stderr, flush=True)
            end_job_at_exit(2)
            return 2
