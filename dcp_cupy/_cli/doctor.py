"""Show each rank's driver, CuPy, NVRTC, NCCL, MPI, GPUs and peer access, and how to mend what is missing."""

import argparse
import ctypes
import importlib
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import dcp_cupy as dcp
from dcp_cupy._error_state import ErrorState
from dcp_cupy._groups.bootstrap import foreign_launcher
from dcp_cupy._ops.cuda import compiler
from dcp_cupy._ops.devices import why_no_gpu

_MPI_FAMILIES = {
    "Open MPI": ("open mpi", "openrte", "open-mpi", "prrte"),
    "MPICH": ("mpich", "hydra", "intel"),
}


class Finding(NamedTuple):
    what: str
    state: str
    fix: str | None = None  # if it is broken


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--timeout", type=float, default=60.0, help="seconds to wait for a rank (default 60)")


def run(args: argparse.Namespace) -> int:
    mpi, mpi_findings = _mpi()
    python = f"{dcp.__version__} on Python {sys.version.split()[0]}, {sys.executable}"
    everyone = [(socket.gethostname(), [Finding("dcp_cupy", python), *_cuda(), *mpi_findings])]
    speaks = mpi is None or mpi.COMM_WORLD.rank == 0
    if mpi and mpi.COMM_WORLD.size > 1:
        from dcp_cupy._groups.exit import hook_into_exit
        from dcp_cupy._groups.mpi import MpiTransport

        hook_into_exit(with_mpi=True)
        world = MpiTransport.over_copy_of(mpi.COMM_WORLD, ErrorState(args.timeout))
        everyone = world.share("doctor", everyone[0])
        world.close()
    lines, problems = [], 0
    for rank, (host, findings) in enumerate(everyone):
        lines.append(f"rank {rank} on {host}")
        for what, state, fix in findings:
            lines += [f"  {what:13}{state}", *[f"  {'':13}FIX: {fix}"] * bool(fix)]
            problems += bool(fix)
    if speaks:
        print("\n".join([*lines, "", f"{problems} to fix" if problems else "nothing to fix"]), flush=True)
    return 1 if problems else 0


def _probe(what: str, look: Callable[[], str], fix: str) -> Finding:
    try:
        return Finding(what, look())
    except Exception as error:  # a broken install fails in any way
        return Finding(what, f"does not work: {(str(error).strip() or repr(error)).splitlines()[0]}", fix)


def _cuda() -> Iterator[Finding]:
    driver = _probe("driver", lambda: why_no_gpu() or _driver(), "reinstall the NVIDIA driver, or reboot")
    has_gpu = not driver.fix and not why_no_gpu()
    extra = f'the "cuda{min(_driver_version() // 1000, 13)}" extra' if has_gpu else "a CUDA extra"
    if has_gpu and _driver_version() < 12000:
        driver, extra = driver._replace(fix="install a driver for CUDA 12 or later"), "a CUDA extra"
    yield driver
    if driver.fix and not has_gpu:  # nothing else can be known
        return
    for what, look in ("CuPy", _cupy), ("NVRTC", _nvrtc), ("NCCL", _nccl):
        found = _probe(what, look, f"install dcp-cupy with {extra}, and keep only one cupy package")
        yield found if has_gpu or not found.fix else Finding(what, "missing, and not needed on the CPU")
    if not has_gpu:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        yield Finding(
            "GPUs", "none, so NumPy does the work" + f"; CUDA_VISIBLE_DEVICES={hidden}" * (hidden is not None)
        )
        yield Finding("peer access", "none")
        return
    yield _probe(
        "GPUs", _gpus, "see the lines above; a GPU needs compute capability 7.0, and an NVRTC that knows it"
    )
    yield _probe("peer access", _peer_access, "see the lines above")
    problem = compiler.why_not_writable()
    is_filled = os.path.isdir(compiler.cache_folder()) and any(os.scandir(compiler.cache_folder()))
    fix = "set DCP_CUPY_CACHE_DIR, or kernels compile at every start" if problem and not is_filled else None
    yield Finding("kernel cache", problem or str(compiler.cache_folder()), fix)


def _driver_version() -> int:
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    return version.value


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _driver() -> str:
    return f"for CUDA {_dotted(_driver_version())}"


def _cupy() -> str:
    cupy = importlib.import_module("cupy")
    if int(cupy.__version__.split(".")[0]) < 14:
        raise RuntimeError(f"{cupy.__version__} is older than 14")
    return f"{cupy.__version__} for CUDA {_dotted(cupy.cuda.runtime.runtimeGetVersion())}"


def _nvrtc() -> str:
    if compiler.version() < (12, 9):
        raise RuntimeError("{}.{} is older than 12.9".format(*compiler.version()))
    return "{}.{}".format(*compiler.version())


def _nccl() -> str:
    nccl = importlib.import_module("cupy.cuda.nccl")
    if not nccl.available:
        raise RuntimeError("it is not installed")
    version = nccl.get_version()
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def _gpus() -> str:
    runtime, found = importlib.import_module("cupy").cuda.runtime, []
    for index in range(runtime.getDeviceCount()):
        gpu = runtime.getDeviceProperties(index)
        arch = 10 * gpu["major"] + gpu["minor"]
        found.append(f"{index}: {gpu['name'].decode()}, sm_{arch}, {gpu['totalGlobalMem'] / 2**30:.0f} GiB")
        if arch < 70 or arch not in compiler.architectures():
            raise RuntimeError(f"no kernels can be made for GPU {found[-1]}")
    return f"\n{'':15}".join(found)


def _peer_access() -> str:
    runtime = importlib.import_module("cupy").cuda.runtime
    gpus = range(runtime.getDeviceCount())
    if len(gpus) == 1:
        return "not known: this rank sees one GPU; `dcp-cupy check` tries it"
    cut = [f"{a}-{b}" for a in gpus for b in gpus if a < b and not runtime.deviceCanAccessPeer(a, b)]
    return f'none between GPUs {", ".join(cut)}, where "auto" takes NCCL' if cut else "between all GPUs"


def _family(text: str) -> str | None:
    return next(
        (name for name, marks in _MPI_FAMILIES.items() if any(m in text.lower() for m in marks)), None
    )


def _mpi() -> tuple[Any, list[Finding]]:
    """mpi4py's MPI if it loads, and what is known of it and its launcher."""
    install = 'install an MPI and mpi4py, or dcp-cupy with the "mpich" extra; `connect` needs neither'
    library = _probe("MPI", lambda: _library(importlib.import_module("mpi4py.MPI")), install)
    if library.fix:
        return None, [library]
    mpi = sys.modules["mpi4py.MPI"]
    beside_python = shutil.which("mpiexec", path=os.path.dirname(sys.executable))
    own = f", such as {beside_python}" * bool(beside_python)
    if problem := foreign_launcher(mpi.COMM_WORLD.size):
        state, _, fix = problem.partition(": ")
        return mpi, [library, Finding("launcher", state, fix + own)]
    if mpi.COMM_WORLD.size > 1:
        return mpi, [library, Finding("launcher", f"started {mpi.COMM_WORLD.size} ranks")]
    if not (path := shutil.which("mpiexec") or beside_python):
        return mpi, [library, Finding("launcher", "there is no mpiexec", "put this MPI's bin folder on PATH")]
    launcher = _probe("launcher", lambda: _launcher(path), "reinstall it")
    families = {_family(library.state), _family(launcher.state.removeprefix(path))}
    if not launcher.fix and len(families - {None}) > 1:
        launcher = launcher._replace(
            fix=f"it is another MPI's; use the mpiexec of {_family(library.state)}{own}"
        )
    return mpi, [library, launcher]


def _library(mpi: Any) -> str:
    name, version = mpi.get_vendor()
    return f"{name} {'.'.join(map(str, version))}, through mpi4py {sys.modules['mpi4py'].__version__}"


def _launcher(path: str) -> str:
    said = subprocess.run([path, "--version"], capture_output=True, text=True, timeout=20, check=False)
    return f"{path}, of {_family(said.stdout + said.stderr) or 'an unknown MPI'}"
