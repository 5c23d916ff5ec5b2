import re
import sys

import dcp_cupy as dcp
from tests.support.harness import ROOT, assert_succeeded, command


def test_neither_import_nor_cpu_threads_start_mpi_or_cuda():
    program = """
import sys, dcp_cupy
dcp_cupy.run_local(2, lambda group: group.all_reduce(group.xp.ones(1)), device="cpu")
print(sorted({"mpi4py", "cupy", "cuda.bindings.driver", "torch"} & sys.modules.keys()))
"""
    result = command(sys.executable, "-c", program)
    assert_succeeded(result)
    assert result.stdout == "[]\n"


def test_nothing_imports_torch():
    sources = [*(ROOT / "dcp_cupy").rglob("*.py"), *(ROOT / "examples").rglob("*.py")]
    assert sources and not [path for path in sources if re.search(r"(import|from) torch", path.read_text())]


def test_only_the_public_api_has_public_names():
    assert {name for name in vars(dcp) if not name.startswith("_")} == set(dcp.__all__)
