"""A program written against the released interface keeps working. Only additions are allowed."""

import json
from pathlib import Path

import pytest

import dcp_cupy as dcp
from tests.support import interface

RELEASED = json.loads((Path(__file__).parent / "data/interface.json").read_text())
FLAGS = {name: value for name, value in RELEASED.items() if " " in name}
SIGNATURES = {name: value for name, value in RELEASED.items() if " " not in name}


def by_position(parameters):
    return [each for each in parameters if each["kind"] != "KEYWORD_ONLY"]


def without_default(parameter):
    return {key: value for key, value in parameter.items() if key != "default"}


def test_every_released_call_still_binds():
    current = interface.signatures()
    assert len(SIGNATURES) > 100 and not SIGNATURES.keys() - current.keys()
    for name, released in SIGNATURES.items():
        now, released = current[name] or [], released or []
        required = [each["name"] for each in released if "default" not in each]  # these may gain a default
        now = [without_default(each) if each["name"] in required else each for each in now]
        assert not [each for each in released if each not in now], name
        assert by_position(now)[: len(by_position(released))] == by_position(released), name
        assert all("default" in each for each in now if each not in released), name


def test_every_released_command_line_still_parses():
    current = interface.flags()
    assert len(FLAGS) > 60 and not FLAGS.keys() - current.keys()
    for name, released in FLAGS.items():
        now = current[name]
        assert (now["nargs"], now["default"]) == (released["nargs"], released["default"]), name
        assert now["required"] <= released["required"], name
        assert now["choices"] is None or set(now["choices"]) >= set(released["choices"]), name
    programs = {name.rpartition(" ")[0] for name in FLAGS}
    added = [name for name in current.keys() - FLAGS.keys() if name.rpartition(" ")[0] in programs]
    assert not [name for name in added if current[name]["required"]]


@pytest.mark.parametrize(("error", "base"), [(dcp.GroupError, RuntimeError), (dcp.ArenaError, MemoryError)])
def test_errors_keep_their_bases(error, base):
    assert issubclass(error, base)
