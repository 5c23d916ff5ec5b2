"""Show each rank's driver, CuPy, NVRTC, NCCL, MPI, GPUs and their links, and how to mend what is missing."""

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
from dcp_cupy._groups.launchers import foreign_launcher
from dcp_cupy._groups.machine import Machine, this_machine
from dcp_cupy._groups.placement import choose_gpu
from dcp_cupy._groups.transport import Transport
from dcp_cupy._groups.wiring import Wiring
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
    own = [Finding("dcp_cupy", f"{_package()}, {sys.executable}"), *_cuda(), *mpi_findings]
    everyone, together = [(socket.gethostname(), own)], []
    speaks = mpi is None or mpi.COMM_WORLD.rank == 0
    if mpi and mpi.COMM_WORLD.size > 1:
        from dcp_cupy._groups.exit import hook_into_exit
        from dcp_cupy._groups.mpi import MpiTransport

        hook_into_exit(with_mpi=True)
        world = MpiTransport.over_copy_of(mpi.COMM_WORLD, ErrorState(args.timeout))
        everyone = world.share("doctor", everyone[0])
        has_gpu = any(what == "GPUs" and not fix for what, _, fix in own) and not why_no_gpu()
        if all(world.share("doctor", has_gpu)):
            together = ["all ranks", *(f"  {line}" for line in group_lines(world, this_machine()))]
        world.close()
    lines, problems = [], 0
    for rank, (host, findings) in enumerate(everyone):
        lines.append(f"rank {rank} on {host}")
        for what, state, fix in findings:
            lines += [f"  {what:13}{state}", *[f"  {'':13}FIX: {fix}"] * bool(fix)]
            problems += bool(fix)
    if speaks:
        print(
            "\n".join([*lines, *together, "", f"{problems} to fix" if problems else "nothing to fix"]),
            flush=True,
        )
    return 1 if problems else 0


def group_lines(world: Transport, machine: Machine) -> list[str]:
    """Where `init` would put the ranks, and what "auto" would then choose. Collective."""
    wiring = Wiring.of_ranks(world, machine, choose_gpu(world, machine))
    return [*describe_wiring(wiring), "{:13}{}".format('"auto"', _choice(wiring))]


def describe_wiring(wiring: Wiring) -> list[str]:
    places = [
        f"{f'rank {rank}':13}{host}, GPU {bus}, {visible} visible, UUID {uuid[:8]}" + ", MIG" * is_mig
        for rank, (host, uuid, bus, is_mig, visible) in enumerate(wiring.places)
    ]
    return [*places, *(f"{'' if i else 'links':13}{line}" for i, line in enumerate(wiring.describe()))]


def versions(with_cuda: bool) -> list[tuple[str, str]]:
    """Of what is in use."""
    looks = [("driver", _driver), ("CuPy", _cupy), ("NVRTC", _nvrtc), ("NCCL", _nccl)] * with_cuda
    if mpi := sys.modules.get("mpi4py.MPI"):
        looks.append(("MPI", lambda: _library(mpi)))
    return [("dcp_cupy", _package()), *((what, _probe(what, look, "").state) for what, look in looks)]


def _package() -> str:
    return f"{dcp.__version__} on Python {sys.version.split()[0]}"


def _choice(wiring: Wiring) -> str:
    if objection := wiring.why_not_direct():
        return f"a2a, since {objection}"
    return "direct, if its self-test passes, which `dcp-cupy check` runs"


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
    yield _probe("peer access", lambda: _peer_access(this_machine()), f"install {extra}, with nvidia-ml-py")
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


def _peer_access(machine: Machine) -> str:
    wiring = Wiring.of_visible_gpus(machine)
    if len(wiring.places) == 1:
        return "not known: this rank sees one GPU"
    if machine.nvml is None:
        raise RuntimeError('NVML does not load, so "auto" cannot know the links and takes NCCL')
    return f"\n{'':15}".join([*wiring.describe(), f'on all of them "auto" takes {_choice(wiring)}'])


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
