"""Other libraries' arrays, seen as NumPy's or CuPy's."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from dcp_cupy._arrays import Array
from dcp_cupy._ops import dlpack, for_device

P = ParamSpec("P")
R = TypeVar("R")

_IMMUTABLE = "jax", "jaxlib", "tensorflow"  # their capsules may not say so
_PLAIN, _FOREIGN, _SEQUENCE = range(3)
_kinds: dict[type, int] = {}


def from_dlpack(array: Any) -> Array:
    """Any DLPack producer's memory as a NumPy or a CuPy array, with no copy.

    The current stream waits for its values. bfloat16 is kept, and e4m3 becomes uint8.
    """
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"array must support DLPack, got {type(array).__name__}")
    return _adopt("array", array, {})


def takes_foreign(fn: Callable[P, R]) -> Callable[P, R]:
    """Lets `fn` take any DLPack producer for an array. A foreign `out` is returned as it was given."""
    parameters = inspect.signature(fn).parameters.values()
    names = [each.name for each in parameters if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)]

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not _has_foreign(args) and not (kwargs and _has_foreign(kwargs.values())):
            return fn(*args, **kwargs)
        seen: dict[int, Any] = {}
        positional = [(names[min(i, len(names) - 1)], value) for i, value in enumerate(args)]
        adopted: Any = [_adopt(name, value, seen) for name, value in positional]
        options: Any = {name: _adopt(name, value, seen) for name, value in kwargs.items()}
        result = fn(*adopted, **options)
        out: Any = (dict(positional) | kwargs).get("out")
        out = tuple(out) if isinstance(out, list) else out
        return result if out is None else out

    return call


def _kind_of(kind: type) -> int:
    cupy = sys.modules.get("cupy")
    is_ours = issubclass(kind, np.ndarray) or (cupy and issubclass(kind, cupy.ndarray))
    is_foreign = hasattr(kind, "__dlpack__") and not is_ours
    _kinds[kind] = _FOREIGN if is_foreign else _SEQUENCE if issubclass(kind, tuple | list) else _PLAIN
    return _kinds[kind]


def _has_foreign(values: Iterable[Any]) -> bool:
    for value in values:
        if (kind := _kinds.get(type(value))) is None:
            kind = _kind_of(type(value))
        # Lists of numbers can be long, and are not searched.
        if kind and (kind == _FOREIGN or (value and type(value[0]) is not int and _has_foreign(value))):
            return True
    return False


def _adopt(name: str, value: Any, seen: dict[int, Any]) -> Any:
    """An array that comes twice stays one array."""
    if not _has_foreign((value,)):
        return value
    if isinstance(value, tuple | list):
        return [_adopt(name, each, seen) for each in value]
    if id(value) not in seen:
        seen[id(value)] = _view(name, value)
    return seen[id(value)]


def _view(name: str, producer: Any) -> Array:
    try:
        place, index = producer.__dlpack_device__()
        if place not in dlpack.DEVICES:
            raise BufferError(f"it lies on a device of DLPack's type {int(place)}")
        ops = for_device(dlpack.DEVICES[place])
        found = dlpack.export(producer, ops.stream_for_producer(None if place == dlpack.MANAGED else index))
    except (AttributeError, BufferError, RuntimeError, TypeError) as error:
        raise TypeError(f"{name} cannot be shared through DLPack: {error}") from error
    writable = found.writable and type(producer).__module__.partition(".")[0] not in _IMMUTABLE
    return ops.view(
        found.address, found.shape, found.dtype, found.strides, ops.lease(found.capsule), writable
    )
