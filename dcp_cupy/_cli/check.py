"""Take a batch through every kind of step with every strategy, and compare with float64."""

import argparse
from collections.abc import Sequence

import numpy as np

import dcp_cupy as dcp
from dcp_cupy._arrays import Array
from dcp_cupy._cli import common, layer_flags, stress
from dcp_cupy._cli.check_steps import CheckedStep, steps_for
from dcp_cupy._cli.common import on_every_rank, say, say_setting, to_host, worst_of_ranks
from dcp_cupy._cli.workload import Workload
from dcp_cupy._exchange.strategy import available, why_no_direct
from dcp_cupy._groups.group import context_of

LIMITS = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-5}
LSE_LIMIT = 1e-3
FP8_LIMITS = 4e-2, 5e-2  # the same two, with fp8 queries
_HEADS_PER_RANK, _KV_HEADS, _TOPK = 4, 2, 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_group_arguments(parser)
    layer_flags.add_arguments(
        parser, q_heads=f"{_HEADS_PER_RANK} for each rank", kv_heads=str(_KV_HEADS), each_dtype=True
    )
    parser.add_argument(
        "--stress", type=common.positive, metavar="SECONDS",
        help="then hammer the exchanges for this long, and print a report of the machine and the results",
    )  # fmt: skip


@on_every_rank
def run(group: dcp.Group, args: argparse.Namespace) -> int:
    heads = group.size * _HEADS_PER_RANK, _KV_HEADS
    specs = [layer_flags.spec_of(args, dtype, *heads) for dtype in args.dtype or LIMITS]
    loads = [Workload.of(args, spec, group.size, _TOPK) for spec in specs]
    say_setting(group)
    if args.stress:
        stress.say_machine(group)
    say(
        group,
        f"{'device':8}{'transport':11}{'strategy':12}{'dtype':10}"
        f"{'error':>9}{'limit':>9}{'LSE error':>11}  result",
    )
    wrong, wrong_steps = 0, []
    for load in loads:
        name, steps = load.spec.dtype.name, steps_for(load, group.rank)
        for strategy in available(context_of(group)):
            errors = worst_of_ranks(group, _errors(group, load, strategy, steps))
            limit, lse_limit = FP8_LIMITS if load.fp8_queries else (LIMITS[name], LSE_LIMIT)
            (error, lse_error), passed = errors.max(axis=0), (errors < (limit, lse_limit)).all(axis=1)
            right = bool(passed.all())
            wrong += not right
            wrong_steps += [steps[i].name for i in np.flatnonzero(~passed)]
            label = f"{group.device:8}{group.transport:11}{strategy:12}{name:10}"
            say(
                group,
                f"{label}{error:9.1e}{limit:9.0e}{lse_error:11.1e}  {'ok' if right else 'MISMATCH'}",
            )
    if group.device == "cuda" and (reason := why_no_direct(context_of(group))):
        say(group, f"\ndirect was left out: {reason}")
    if group.size == 1:
        say(group, f"\n{common.ONE_RANK}")
    if wrong:
        say(group, f"\nwrong steps: {', '.join(dict.fromkeys(wrong_steps))}")
    say(group, f"\nFAILED: {wrong} rows do not match float64" if wrong else "\nall rows match float64")
    withstands = not args.stress or stress.run(group, args.stress)
    return 1 if wrong or not withstands else 0


def _errors(group: dcp.Group, load: Workload, strategy: str, steps: Sequence[CheckedStep]) -> Array:
    """For each step, the relative error and the worst LSE error."""
    longest, on_device = np.max([step.seq_lens for step in steps], axis=0), group.xp.asarray
    maxima = {"max_tokens": max(len(step.q) for step in steps), "max_requests": len(longest)}
    attn = load.attention(group, **maxima, max_context=max(longest), strategy=strategy)
    num_pages = sum(length // attn.block_tokens + 1 for length in longest)
    cache, pool = load.new_cache(attn, num_pages), dcp.PagePool(attn, num_pages)
    errors = []
    for step in steps:
        for i, length in enumerate(step.seq_lens):
            pool.resize(i, length)
        attn.plan(step.seq_lens, step.q_lens, pool.table(range(len(longest))), **step.mask)
        options = {name: on_device(x) for name, x in step.options.items()}
        result = attn.run(on_device(step.q), [*map(on_device, step.kv)], cache, return_lse=True, **options)
        if step.path is not None:
            attn.accept([cache], step.path)
        out, lse = (to_host(group, x).astype(np.float64) for x in result)
        differs = lse != step.lse  # which leaves out the empty rows that are right
        lse_error = np.abs(lse[differs] - step.lse[differs]).max(initial=0)
        errors.append((np.linalg.norm(out - step.out) / np.linalg.norm(step.out), lse_error))
    return np.array(errors)
