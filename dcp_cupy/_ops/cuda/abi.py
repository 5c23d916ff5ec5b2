"""Checks and packs kernel arguments, by the declarations in the CUDA sources themselves.

Python passes an array or a Ref for a `View<T, N>`, a contiguous one for a pointer, a number for a scalar and
a `Record` for a struct of kernels/common/args.cuh. None stands for an absent array or struct. A Ref has no
address yet, so packing notes a relocation for it, as a linker would.
"""

import functools
import operator
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dcp_cupy._arrays import DType
from dcp_cupy._layout import Layout
from dcp_cupy._ops.cuda.compiler import C_TYPES, CONSTANTS, Program, read_source
from dcp_cupy._refs import Ref

_SCALARS = {"int": "i", "unsigned": "I", "long long": "q", "unsigned long long": "Q", "float": "f"}
_DECLARATION = re.compile(r"(?P<type>.+?)\s*\b(?P<name>\w+)(?:\[(?P<count>\w+)\])?")
_BAD_VALUE = AttributeError, OverflowError, TypeError, struct.error


class Derived(NamedTuple):
    """A tensor map, whose 16 words are worked out from an array's address."""

    ref: Ref
    words_for: Callable[[int], Any]


Relocations = list[tuple[int, Ref, Any]]  # an offset in the packed bytes, a Ref, and any `words_for`


class Record:
    """The value of a struct. It is packed once, and keeps its arrays alive."""

    __slots__ = ("fields", "name", "packed")

    def __init__(self, name: str, /, **fields: Any) -> None:
        self.name, self.fields = name, fields
        self.packed: tuple[bytearray, Relocations] | None = None


@functools.lru_cache(maxsize=1024)
def divisor(value: int) -> Record:
    shift = (value - 1).bit_length()
    return Record("Divisor", value=value, multiplier=((2**shift - value) << 32) // value + 1, shift=shift)


def dealing(layout: Layout, rank: int) -> Record:
    return Record("Dealing", ranks=divisor(layout.size), interleave=divisor(layout.interleave), rank=rank)


class _Type(NamedTuple):
    code: str  # for the struct module, which checks scalars itself
    convert: Callable[[Any, int, Relocations], Any] | None = None  # takes a value that is not None
    alignment: int = 8


def _describe(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)}" if hasattr(value, "shape") else type(value).__name__


def _address(array: Any, at: int, relocations: Relocations) -> int:
    if type(array) is not Ref:
        return array.data.ptr
    relocations.append((at, array, None))
    return 0


def _view(dtype: DType | None, ndim: int) -> _Type:
    layout = struct.Struct(f"Q{ndim}q")

    def convert(array: Any, at: int, relocations: Relocations) -> bytes:
        if len(array.shape) != ndim or not (dtype is None or array.dtype == dtype):
            raise TypeError(f"expected {dtype} with {ndim} axes, got {_describe(array)}")
        return layout.pack(_address(array, at, relocations), *array.strides)

    return _Type(f"{layout.size}s", convert)


def _pointer(dtype: DType | None, contiguous: bool) -> _Type:
    def convert(array: Any, at: int, relocations: Relocations) -> bytes:
        if (contiguous and not array.flags.c_contiguous) or not (dtype is None or array.dtype == dtype):
            raise TypeError(f"expected a contiguous {dtype or 'device'} array, got {_describe(array)}")
        return _address(array, at, relocations).to_bytes(8, "little")

    return _Type("8s", convert)


def _repeated(item: _Type, count: int) -> _Type:
    size = struct.calcsize(item.code)

    def convert(values: Sequence[Any], at: int, relocations: Relocations) -> bytes:
        if len(values) > count:
            raise TypeError(f"expected at most {count} items, got {len(values)}")
        if item.convert:
            values = [item.convert(value, at + i * size, relocations) for i, value in enumerate(values)]
        return struct.pack(item.code * len(values), *values)

    return _Type(f"{count * size}s", convert, item.alignment)


@functools.cache
def record_layout(name: str, elem: DType) -> "Signature":
    pattern = rf"^struct (?:alignas\(64\) )?{name} {{(.*?)^}};"
    if not (body := re.search(pattern, read_source("common/args.cuh"), re.MULTILINE | re.DOTALL)):
        raise TypeError(f"kernels cannot take a {name}")
    return Signature(name, re.sub(r"//.*", "", body[1]).split(";")[:-1], elem)


def _record(name: str, elem: DType) -> _Type:
    layout = record_layout(name, elem)
    in_order = operator.itemgetter(*layout.names) if len(layout.names) > 1 else lambda x: [*x.values()]
    fields = set(layout.names)

    def convert(record: Any, at: int, relocations: Relocations) -> bytes | bytearray:
        if type(record) is Derived:
            relocations.append((at, *record))
            return b""
        if type(record) is not Record or record.name != name:
            raise TypeError(f"expected a {name}, got {getattr(record, 'name', type(record).__name__)}")
        if record.packed is None:
            if record.fields.keys() != fields:
                raise TypeError(f"a {name} has the fields {layout.names}, got {list(record.fields)}")
            packed = bytearray(layout.size)
            record.packed = packed, layout.pack_into(packed, in_order(record.fields))
        for offset, ref, how in record.packed[1]:
            relocations.append((at + offset, ref, how))
        return record.packed[0]

    return _Type(f"{layout.size}s", convert, layout.alignment)


def _parse_type(text: str, elem: DType) -> _Type:
    text = re.sub(r"\b(const|__grid_constant__)\s+", "", text)
    dtypes: dict[str, Any] = {**C_TYPES, "Elem": elem, "Stats": C_TYPES["float"]}
    dtypes |= dict.fromkeys(["void", "Stored", "Strided"])
    if view := re.fullmatch(r"View<(.+), (\d)>", text):
        return _view(dtypes[view[1]], int(view[2]))
    if text.endswith("*"):
        return _pointer(dtypes[text[:-1]], contiguous=text != "Strided*")
    if code := _SCALARS.get(text):
        return _Type(code, alignment=struct.calcsize(code))
    return _record(text, elem)


class Signature:
    """A kernel's parameters or a struct's fields, laid out one after the other."""

    def __init__(self, title: str, declarations: Sequence[str], elem: DType) -> None:
        self._title = title
        self._types: list[_Type] = []
        self.names: list[str] = []
        self.offsets: list[int] = []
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
            self._types.append(kind)
            code += kind.code
        self.alignment = max((kind.alignment for kind in self._types), default=1)
        code += "x" * (-struct.calcsize(code) % self.alignment)
        self._struct = struct.Struct(code)
        self._converters = [(i, t.convert, self.offsets[i]) for i, t in enumerate(self._types) if t.convert]
        self.size = self._struct.size

    def pack_into(self, buffer: Any, values: Sequence[Any]) -> Relocations:
        if len(values) != len(self.names):
            raise TypeError(f"{self._title}: expected {len(self.names)} arguments, got {len(values)}")
        packed = list(values)
        relocations: Relocations = []
        try:
            for i, convert, at in self._converters:
                packed[i] = b"" if packed[i] is None else convert(packed[i], at, relocations)
            self._struct.pack_into(buffer, 0, *packed)
        except _BAD_VALUE:
            self._blame(values)
            raise
        return relocations

    def _blame(self, values: Sequence[Any]) -> None:
        for name, (code, convert, _), value in zip(self.names, self._types, values, strict=True):
            try:
                struct.pack(code, value if not convert else b"" if value is None else convert(value, 0, []))
            except _BAD_VALUE as error:
                raise TypeError(f"{self._title}: bad {name}: {error}") from error


def signatures(program: Program) -> dict[str, Signature]:
    """The program's kernels, by name."""
    pattern = r'extern "C" __global__ void __launch_bounds__\([^)]*\)\s+(\w+)\(([^)]*)\)'
    return {
        name: Signature(
            f"kernel {name}", re.split(r",(?! \d>)", parameters) if parameters else [], program.dtype
        )
        for name, parameters in re.findall(pattern, read_source(program.path))
    }
