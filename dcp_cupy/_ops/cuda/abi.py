"""Checks and packs kernel arguments, by the declarations in the CUDA sources themselves.

Python passes an array for a `View<T, N>`, a contiguous array for a pointer, a number for a scalar and a
`Record` for a struct of kernels/common/args.cuh. None stands for an absent array or struct.
"""

import functools
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dcp_cupy._arrays import DType
from dcp_cupy._ops.cuda.compiler import C_TYPES, CONSTANTS, Program, read_source

_SCALARS = {"int": "i", "unsigned": "I", "long long": "q", "unsigned long long": "Q", "float": "f"}
_DECLARATION = re.compile(r"(?P<type>.+?)\s*\b(?P<name>\w+)(?:\[(?P<count>\w+)\])?")


class Record:
    """The value of a struct. It is packed once, and keeps its arrays alive."""

    __slots__ = ("fields", "name", "packed")

    def __init__(self, name: str, /, **fields: Any) -> None:
        self.name, self.fields = name, fields
        self.packed: bytes | None = None


def divisor(value: int) -> Record:
    shift = (value - 1).bit_length()
    return Record("Divisor", value=value, multiplier=((2**shift - value) << 32) // value + 1, shift=shift)


@dataclass(frozen=True)
class _Type:
    code: str  # for the struct module
    convert: Callable[[Any], Any] | None = None  # scalars are checked by the struct module itself
    pointers: tuple[int, ...] = ()  # the offsets of those that it holds

    @property
    def alignment(self) -> int:
        return min(8, struct.calcsize(self.code) & -struct.calcsize(self.code))


def _describe(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)}" if hasattr(value, "shape") else type(value).__name__


def _view(dtype: DType | None, ndim: int) -> _Type:
    layout = struct.Struct(f"Q{ndim}q")
    pack = layout.pack

    def convert(array: Any) -> bytes:
        if array is None:
            return b""
        if array.ndim != ndim or not (array.dtype is dtype or dtype is None or array.dtype == dtype):
            raise TypeError(f"expected {dtype} with {ndim} axes, got {_describe(array)}")
        return pack(array.data.ptr, *array.strides)

    return _Type(f"{layout.size}s", convert, (0,))


def _pointer(dtype: DType | None) -> _Type:
    def convert(array: Any) -> int:
        if array is None:
            return 0
        if not array.flags.c_contiguous or not (
            dtype is None or array.dtype is dtype or array.dtype == dtype
        ):
            raise TypeError(f"expected a contiguous {dtype or 'device'} array, got {_describe(array)}")
        return array.data.ptr

    return _Type("Q", convert, (0,))


def _repeated(item: _Type, count: int) -> _Type:
    def convert(values: Sequence[Any]) -> bytes:
        if len(values) > count:
            raise TypeError(f"expected at most {count} items, got {len(values)}")
        return struct.pack(item.code * len(values), *(map(item.convert, values) if item.convert else values))

    size = struct.calcsize(item.code)
    return _Type(
        f"{count * size}s", convert, tuple(i * size + at for i in range(count) for at in item.pointers)
    )


@functools.cache
def record_layout(name: str, elem: DType) -> "Signature":
    body = re.search(
        rf"^struct (?:alignas\(64\) )?{name} {{(.*?)^}};",
        read_source("common/args.cuh"),
        re.MULTILINE | re.DOTALL,
    )
    if body is None:
        raise TypeError(f"kernels cannot take a {name}")
    return Signature(name, re.sub(r"//.*", "", body[1]).split(";")[:-1], elem)


def _record(name: str, elem: DType) -> _Type:
    layout = record_layout(name, elem)

    def convert(record: Any) -> bytes:
        if record is None:
            return b""
        if type(record) is not Record or record.name != name:
            raise TypeError(f"expected a {name}, got {getattr(record, 'name', type(record).__name__)}")
        if record.packed is None:
            if record.fields.keys() != set(layout.names):
                raise TypeError(f"a {name} has the fields {layout.names}, got {list(record.fields)}")
            buffer = bytearray(layout.size)
            layout.pack_into(buffer, [record.fields[field] for field in layout.names])
            record.packed = bytes(buffer)
        return record.packed

    return _Type(f"{layout.size}s", convert, tuple(layout.pointers))


def _parse_type(text: str, elem: DType) -> _Type:
    text = re.sub(r"\b(const|__grid_constant__)\s+", "", text)
    dtypes: dict[str, Any] = {**C_TYPES, "Elem": elem, "void": None, "Stored": None}
    if view := re.fullmatch(r"View<(.+), (\d)>", text):
        return _view(dtypes[view[1]], int(view[2]))
    if text.endswith("*"):
        return _pointer(dtypes[text[:-1]])
    return _Type(_SCALARS[text]) if text in _SCALARS else _record(text, elem)


class Signature:
    """A kernel's parameters or a struct's fields, laid out one after the other."""

    def __init__(self, title: str, declarations: Sequence[str], elem: DType) -> None:
        self._title = title
        self._types: list[_Type] = []
        self.names: list[str] = []
        self.offsets: list[int] = []
        self.pointers: list[int] = []  # their offsets, within views and structs too
        code = "="
        for declaration in declarations:
            parts = _DECLARATION.fullmatch(" ".join(declaration.split()))
            if parts is None:
                raise TypeError(f"cannot read {declaration!r} in {title}")
            kind = _parse_type(parts["type"], elem)
            code += "x" * (-struct.calcsize(code) % kind.alignment)
            if parts["count"]:
                kind = _repeated(kind, CONSTANTS.get(parts["count"]) or int(parts["count"]))
            self.names.append(parts["name"])
            self.offsets.append(struct.calcsize(code))
            self.pointers += [self.offsets[-1] + at for at in kind.pointers]
            self._types.append(kind)
            code += kind.code
        code += "x" * (-struct.calcsize(code) % max(kind.alignment for kind in self._types))
        self._struct = struct.Struct(code)
        self._converters = [(i, kind.convert) for i, kind in enumerate(self._types) if kind.convert]
        self.size = self._struct.size

    def pack_into(self, buffer: Any, values: Sequence[Any]) -> None:
        packed = list(values)
        try:
            for i, convert in self._converters:
                packed[i] = convert(packed[i])
            self._struct.pack_into(buffer, 0, *packed)
        except (AttributeError, IndexError, OverflowError, TypeError, struct.error) as error:
            raise TypeError(f"{self._title}: {self._blame(values)}") from error

    def _blame(self, values: Sequence[Any]) -> str:
        if len(values) == len(self.names):
            for name, kind, value in zip(self.names, self._types, values, strict=True):
                try:
                    struct.pack(kind.code, kind.convert(value) if kind.convert else value)
                except (AttributeError, OverflowError, TypeError, struct.error) as error:
                    return f"bad {name}: {error}"
        return f"expected {len(self.names)} arguments, got {len(values)}"


def signatures(program: Program) -> dict[str, Signature]:
    """The program's kernels, by name."""
    pattern = r'extern "C" __global__ void __launch_bounds__\([^)]*\)\s+(\w+)\(([^)]*)\)'
    return {
        name: Signature(f"kernel {name}", re.split(r",(?! \d>)", parameters), program.dtype)
        for name, parameters in re.findall(pattern, read_source(program.path))
    }
