"""The `dcp-cupy` command."""

import argparse
import sys
import traceback
import warnings
from collections.abc import Sequence

import dcp_cupy as dcp
from dcp_cupy._cli import bench, check, doctor, verify, warmup
from dcp_cupy._groups.exit import end_job_at_exit


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dcp-cupy", description="Decode context parallelism without PyTorch."
    )
    parser.add_argument("--version", action="version", version=dcp.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (check, bench, verify, doctor, warmup):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 on a wrong result or set-up, and 2 if the command could not run."""
    args = _parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"dcp-cupy: warning: {message}", file=sys.stderr)
        try:
            return args.run(args)
        except Exception as error:
            if not isinstance(error, RuntimeError | ValueError | MemoryError):  # a bug, which must not exit 1
                traceback.print_exc()
            print(f"dcp-cupy: error: {error}", file=sys.stderr, flush=True)
            end_job_at_exit(2)
            return 2
