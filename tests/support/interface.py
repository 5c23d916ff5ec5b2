"""The public interface as plain data. `python -m tests.support.interface` prints it, to pin a release."""

import argparse
import inspect
import json
import runpy
import sys
from unittest import mock

import dcp_cupy as dcp
from dcp_cupy._cli import _parser
from tests.support.harness import ROOT

MADE_FOR_USERS = {"Arena", "Cache", "Graph", "Group"}  # users get these, and never construct them
SPECIAL = {"__init__", "__enter__", "__exit__"}


def _parameters(function):
    return [
        {"name": p.name, "kind": p.kind.name} | ({} if p.default is p.empty else {"default": repr(p.default)})
        for p in inspect.signature(function).parameters.values()
    ]


def _objects():
    def body(group):
        maxima = {"max_tokens": 1, "max_requests": 1, "max_context": 1}
        attn = dcp.Attention(dcp.GQA(1, 1, 8), group, **maxima)
        indexer = dcp.Indexer(group, heads=1, head_dim=32, topk=1, **maxima)
        made = attn.new_cache(1), dcp.PagePool(attn, 1), group.capture(list), dcp.MLA(1, scale=1)
        return group, group.arena, attn, attn.spec, attn.layout, indexer, *made

    return dcp.run_local(1, body, device="cpu")[0]


def signatures():
    """The parameters of each function and method. An attribute has None."""
    found = {}
    for module in (dcp, dcp.reference, dcp.testing):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = _parameters(value) if inspect.isfunction(value) else None
    for instance in _objects():
        kind = type(instance)
        for name in dir(instance):
            hidden = name.startswith("_") and name not in SPECIAL
            if not hidden and not (name == "__init__" and kind.__name__ in MADE_FOR_USERS):
                value = getattr(kind, name, None)
                found[f"{kind.__name__}.{name}"] = _parameters(value) if inspect.isfunction(value) else None
    return found


def _parser_of(example):
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse_args:
        parse_args.side_effect = StopIteration
        with mock.patch.object(sys, "path", [str(example.parent), *sys.path]):
            try:
                runpy.run_path(str(example), run_name="__main__")
            except StopIteration:
                return parse_args.call_args.args[0]


def flags():
    """What each flag of each command and example takes."""
    root = _parser()
    [commands] = [action.choices for action in root._actions if isinstance(action.choices, dict)]
    parsers = {"dcp-cupy": root} | {f"dcp-cupy {name}": parser for name, parser in commands.items()}
    for example in sorted((ROOT / "examples").glob("*.py")):
        if "argparse" in example.read_text():
            parsers[example.name] = _parser_of(example)
    return {
        f"{program} {name}": {
            "required": action.required,
            "nargs": action.nargs,
            "default": repr(action.default),
            "choices": action.choices and sorted(action.choices),
        }
        for program, parser in parsers.items()
        for action in parser._actions
        for name in action.option_strings or [action.metavar]
    }


if __name__ == "__main__":
    rows = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in (signatures() | flags()).items()]
    print("{\n" + ",\n".join(rows) + "\n}")
