import re
import sys

import dcp_cupy as dcp
from tests.harness import ROOT, assert_succeeded, command, mpiexec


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


def test_the_example_in_the_readme_runs(tmp_path):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "this.py").write_text(
        f"{code}assert out.shape == (40, 4, 128) and abs(out - 1).max() < 1e-3\n"
    )
    assert_succeeded(mpiexec(2, tmp_path / "this.py"))
