"""Other libraries' arrays, seen as NumPy's or CuPy's."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from dcp_cupy._arrays import Array
from dcp_cupy._interop import dlpack, keepalive
from dcp_cupy._interop.streams import NO_WAIT, stream_for_producer
from dcp_cupy._ops import for_array, for_device

P = ParamSpec("P")
R = TypeVar("R")

_JAX = "jax", "jaxlib"
_IMMUTABLE = *_JAX, "tensorflow"  # for capsules that do not say
_plain_types: set[type] = {type(None)}  # those met so far that are neither foreign arrays nor sequences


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
        if not _has_foreign((*args, *kwargs.values()) if kwargs else args):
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


def _has_foreign(values: Sequence[Any]) -> bool:
    """It runs in every call, so the usual types cost one look-up each."""
    for value in values:
        if type(value) in _plain_types:
            continue
        if isinstance(value, (tuple, list)):  # those of numbers can be long, and are not searched
            if value and type(value[0]) is not int and _has_foreign(value):
                return True
        elif hasattr(type(value), "__dlpack__") and not isinstance(value, for_array(value).xp.ndarray):
            return True
        else:
            _plain_types.add(type(value))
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
    library = type(producer).__module__.partition(".")[0]
    try:
        place, index = producer.__dlpack_device__()
        if place not in dlpack.DEVICES:
            raise BufferError(f"it lies on a device of DLPack's type {int(place)}")
        device, gpu = dlpack.DEVICES[place], None if place == dlpack.MANAGED else index
        stream = stream_for_producer(gpu) if device == "cuda" else None
        # JAX takes DLPack's -1 for a real stream. With none, it waits for the values on the host.
        found = dlpack.export(producer, None if stream == NO_WAIT and library in _JAX else stream)
    except (AttributeError, BufferError, RuntimeError, TypeError) as error:
        raise TypeError(f"{name} cannot be shared through DLPack: {error}") from error
    writable = library not in _IMMUTABLE if found.writable is None else found.writable
    owner = keepalive.owner_for(device, found.capsule)
    return for_device(device).view(found.address, found.shape, found.dtype, found.strides, owner, writable)
