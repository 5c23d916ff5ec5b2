"""Compiles kernels/ with NVRTC, through a cache on disk."""

import contextlib
import functools
import hashlib
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dcp_cupy import _constants
from dcp_cupy._arrays import BFLOAT16, FLOAT16, DType
from dcp_cupy._error_state import Status
from dcp_cupy._formats import FORMATS

_PACKAGE = Path(__file__).resolve().parents[2]
# Inside the package when installed from a wheel, beside it in a checkout.
KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"

C_TYPES: dict[str, DType] = {
    "BFloat16": BFLOAT16,
    "Half": FLOAT16,
    "float": np.dtype("float32"),
    "double": np.dtype("float64"),
    "signed char": np.dtype("int8"),
    "unsigned char": np.dtype("uint8"),
    "int": np.dtype("int32"),
    "unsigned": np.dtype("uint32"),
    "long long": np.dtype("int64"),
    "unsigned long long": np.dtype("uint64"),
}
# Formats count from 1, since the preprocessor reads a name that it does not know as 0.
CONSTANTS: dict[str, int] = {
    **{name: value for name, value in vars(_constants).items() if name.isupper()},
    **{word.name: word.value for word in Status},
    **{each.macro: number for number, each in enumerate(FORMATS, 1)},
}
_DIGEST_BYTES = 32


@dataclass(frozen=True)
class Program:
    """One instantiation of a .cu file."""

    path: str
    dtype: DType
    defines: tuple[tuple[str, int | str], ...] = ()
    pdl: bool = False
    arch_specific: bool = False  # whether it uses instructions that later GPUs lack
    shared_bytes: int = 0  # dynamic shared memory per CTA
    cluster: int = 1  # CTAs
    as_ptx: bool = False  # for the driver to finish, on a later GPU than it is compiled for

    def options(self, arch: int) -> list[str]:
        defines = CONSTANTS | {
            "ELEM": next(name for name, dtype in C_TYPES.items() if dtype == self.dtype),
            "ELEM_PTX": '"bf16"' if self.dtype == BFLOAT16 else '"f16"',
            "SHARED_BYTES": self.shared_bytes,
            "CLUSTER": self.cluster,
            "SPARSE": 0,
            **dict(self.defines),
        }
        target = f"-arch={'compute' if self.as_ptx else 'sm'}_{arch}{'a' * self.arch_specific}"
        return ["-std=c++17", "-default-device", target, *(f"-D{name}={x}" for name, x in defines.items())]


@functools.cache
def read_source(path: str) -> str:
    return (KERNELS / path).read_text(encoding="utf-8")


def _with_headers(path: str) -> dict[str, str]:
    """The text of a file and of all that it includes."""
    files, pending = {}, [path]
    while pending:
        name = pending.pop()
        if name not in files:
            files[name] = read_source(name)
            pending += re.findall(r'^#include "(.+)"', files[name], re.MULTILINE)
    return files


def _nvrtc(function: str, *args: Any) -> Any:
    from cuda.bindings import nvrtc

    status, *values = getattr(nvrtc, function)(*args)
    if status:
        raise RuntimeError(f"{function} failed: {status!r}")
    return values[0] if len(values) == 1 else values


def architectures() -> list[int]:
    """The compute capabilities, times 10, that the installed NVRTC can compile for."""
    return list(_nvrtc("nvrtcGetSupportedArchs"))


def compile_uncached(program: Program, arch: int, *extra_options: str) -> tuple[bytes, str]:
    """The cubin and the compiler's log."""
    if arch not in architectures():
        major, minor = version()
        raise RuntimeError(f"NVRTC {major}.{minor} cannot compile for this GPU (sm_{arch})")
    headers = _with_headers(program.path)
    source = headers.pop(program.path)
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    handle = _nvrtc("nvrtcCreateProgram", source.encode(), program.path.encode(), len(names), texts, names)

    def fetch(what: str) -> bytes:
        buffer = bytearray(_nvrtc(f"nvrtcGet{what}Size", handle))
        _nvrtc(f"nvrtcGet{what}", handle, buffer)
        return bytes(buffer)

    def log() -> str:
        return fetch("ProgramLog").rstrip(b"\0").decode()

    options = [option.encode() for option in (*program.options(arch), *extra_options)]
    try:
        _nvrtc("nvrtcCompileProgram", handle, len(options), options)
        return fetch("PTX" if program.as_ptx else "CUBIN"), log()
    except RuntimeError as error:
        raise RuntimeError(f"{program} does not compile:\n{log()}") from error
    finally:
        _nvrtc("nvrtcDestroyProgram", handle)


def cache_folder() -> Path:
    if chosen := os.environ.get("DCP_CUPY_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "dcp_cupy"


def version() -> tuple[int, int]:
    """NVRTC's."""
    return tuple(_nvrtc("nvrtcVersion"))


def entry_of(program: Program, arch: int) -> Path:
    inputs = version(), program.options(arch), sorted(_with_headers(program.path).items())
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
    return cache_folder() / f"{Path(program.path).stem}-{digest[:40]}"


def why_not_writable() -> str | None:
    """None if the cache can be added to."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_folder()).close()
    except OSError as error:
        return f"{cache_folder()} cannot be written: {error.strerror}"
    return None


def cubin(program: Program, arch: int) -> bytes:
    """The compiled program. An entry is its SHA-256 and then the cubin; a damaged one is made again."""
    entry = entry_of(program, arch)
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        if stored[:_DIGEST_BYTES] == hashlib.sha256(stored[_DIGEST_BYTES:]).digest():
            return stored[_DIGEST_BYTES:]
    binary, _ = compile_uncached(program, arch)
    # Ranks may race here, so the entry appears whole or not at all. Without a writable cache we go on.
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as folder:
            draft = Path(folder, entry.name)
            draft.write_bytes(hashlib.sha256(binary).digest() + binary)
            draft.replace(entry)
    return binary
