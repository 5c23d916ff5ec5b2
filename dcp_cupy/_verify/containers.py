"""Opens the three forms of a dump: .npz, .safetensors, and a folder of .npy files.

No file stays open between reads, since there may be more ranks than a process may have open files.
"""

import contextlib
import io
import math
import re
import stat
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from dcp_cupy._arrays import Array, DType
from dcp_cupy._verify.files import IF_QUANTISED, Tensors
from dcp_cupy._verify.refusals import NamedError, require_memory

_Contents = tuple[list[str], Callable[[str], Array]]  # the arrays' names, and what reads one
_NO_PICKLES = "pickles are never loaded; save plain arrays with numpy.savez or safetensors"
_HEADER_BYTES = 2**14  # more than the longest .npy header that NumPy takes
_CHUNK_BYTES = 2**20
_LIST_ENTRY = b"PK\x01\x02"  # starts each entry in the list of a zip archive


def tensors_in(path: Path, bits: DType | None) -> Tensors:
    """A file's form is told by its first bytes, whatever it is called."""
    try:
        contents = _folder(path) if path.is_dir() else _file(path)
    except OSError as error:
        raise NamedError(f"cannot read {path}: {error.strerror}") from error
    return Tensors(str(path), *contents, bits)


def _file(path: Path) -> _Contents:
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe can wait for ever
        raise NamedError(f"{path} is neither a regular file nor a folder")
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] == b"{":
        return _safetensors(path)
    if start.startswith(b"PK"):
        return _npz(path)
    if start.startswith(b"\x80"):
        raise NamedError(f"{path} is a pickle, and {_NO_PICKLES}")
    if start.startswith(b"\x93NUMPY"):
        raise NamedError(f"{path} holds one unnamed array; give the folder with q.npy, k.npy and the others")
    raise NamedError(f"{path} is {'neither .npz nor .safetensors' if start else 'empty'}")


def _folder(path: Path) -> _Contents:
    files = {each.stem: each for each in sorted(path.iterdir()) if each.suffix == ".npy" and each.is_file()}
    if not files:
        raise NamedError(f"{path} holds no .npy files; if it holds the ranks' dumps, give {path / '*'}")

    def read(name: str) -> Array:
        with _reading(files[name], "as .npy"), files[name].open("rb") as file:
            return _npy(file, files[name].stat().st_size)

    return list(files), read


def _npz(path: Path) -> _Contents:
    with _reading(path, "as .npz"), zipfile.ZipFile(path) as archive:
        _check_list(archive)
        members = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}
    if any(name.endswith(".pkl") for name in members):
        raise NamedError(f"{path} was written by torch.save, and {_NO_PICKLES}")

    def read(name: str) -> Array:
        with _reading(path, f"for {name}"), zipfile.ZipFile(path) as whole, whole.open(members[name]) as file:
            return _npy(file, members[name].file_size)

    return list(members), read


def _check_list(archive: zipfile.ZipFile) -> None:
    """An archive's list has no checksum, and with an array such as `sinks` lost, a right dump looks wrong."""
    for member in archive.infolist():
        archive.open(member).close()  # this compares the name with its copy beside the data
        if _LIST_ENTRY in member.extra + member.comment:
            raise zipfile.BadZipFile(f"the entry of {member.filename} runs into the next")


def _safetensors(path: Path) -> _Contents:
    """The library checks every size in the header against the file's."""
    from safetensors import safe_open

    def read(name: str) -> Array:
        with _reading(path, f"for {name}"), safe_open(path, framework="numpy") as file:
            return file.get_tensor(name)

    with _reading(path, "as safetensors"), safe_open(path, framework="numpy") as file:
        return list(file.keys()), read


def _npy(file: IO[bytes], size: int) -> Array:
    """`numpy.load` allocates whatever a header claims. Here memory grows only as the bytes arrive."""
    start = io.BytesIO(file.read(_HEADER_BYTES))
    is_short = np.lib.format.read_magic(start) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read_header(start)
    if dtype.hasobject:
        raise ValueError(f"it holds Python objects, and {_NO_PICKLES}")
    claimed, held = math.prod(shape) * dtype.itemsize, size - start.tell()
    if claimed != held:
        raise EOFError(
            f"its header claims {dtype} {list(shape)}, which is {claimed} bytes, but {held} follow"
        )
    require_memory(f"{dtype} {list(shape)}", claimed)
    data = bytearray(start.read())
    while chunk := file.read(_CHUNK_BYTES):
        data += chunk
    if len(data) != claimed:
        raise EOFError(f"its header claims {claimed} bytes, but {len(data)} follow")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")


@contextlib.contextmanager
def _reading(path: Path, how: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise NamedError(f"cannot read {path} {how}: it is cut short or damaged ({error})") from error
    except Exception as error:  # the readers have many kinds of their own
        reason = str(error).partition("\n")[0] or repr(error)
        reason = f"it is quantised; {IF_QUANTISED}" if re.search("float[48]", reason) else reason
        raise NamedError(f"cannot read {path} {how}: {reason}") from error
