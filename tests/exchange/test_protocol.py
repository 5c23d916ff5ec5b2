"""The model of the peer protocol in lamport.pml, checked by spin."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.support.harness import assert_succeeded, command

MODEL = Path(__file__).with_name("lamport.pml")


def missing(what):
    (pytest.fail if os.environ.get("REQUIRE_SPIN") else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="module")
def spin():
    """The model checker, which an unrelated program of the same name may precede on the PATH."""
    if not shutil.which("gcc"):
        missing("gcc, to compile spin's verifier")
    for folder in os.get_exec_path():
        if (path := shutil.which("spin", path=folder)) and command(path, "-V").stdout.startswith("Spin Ver"):
            return path
    missing('the model checker spin (Debian\'s package "spin", not the one on PyPI or conda-forge)')


def output_of(*arguments, cwd):
    result = command(*arguments, cwd=cwd)
    assert_succeeded(result)
    return result.stdout


def build_verifier(spin, folder, *switches):
    shutil.copy(MODEL, folder)
    output_of(spin, *switches, "-a", MODEL.name, cwd=folder)
    output_of("gcc", "-O1", "-DSAFETY", "-DNOREDUCE", "-DMEMLIM=2048", "-o", "pan", "pan.c", cwd=folder)
    return folder / "pan"


def test_the_protocol_is_right_in_every_order_of_events(spin, tmp_path):
    report = output_of(build_verifier(spin, tmp_path), cwd=tmp_path)
    assert "errors: 0\n" in report, report
    assert re.search(r"Full statespace search.*assertion violations\s+\+.*end states\s+\+", report, re.DOTALL)
    # A search that is cut short also reports no errors.
    assert not re.search("not completed|depth too small|MEMLIM|out of memory", report), report
    # Every statement has run, apart from the end of `land`, which loops for ever.
    assert re.findall(r'state \d+, "(.*)"', report) == ["-end-"], report


@pytest.mark.parametrize("switch", ["NO_FENCE", "ONE_BUFFER", "SILENT_EMPTY_SHARD", "EARLY_OUTBOX"])
def test_a_broken_protocol_overwrites_a_value_and_can_hang(spin, switch, tmp_path):
    verifier = build_verifier(spin, tmp_path, f"-D{switch}")
    report = output_of(verifier, cwd=tmp_path)
    assert re.search(r"assertion violated .*value.*memory\[address\]", report), report

    replay = command(spin, f"-D{switch}", "-t", MODEL.name, cwd=tmp_path).stdout
    assert re.search(r"lands on .*\n.*assertion violated", replay), replay

    # With -A the search goes on past failed assertions.
    report = output_of(verifier, "-A", cwd=tmp_path)
    assert "pan:1: invalid end state" in report, report
