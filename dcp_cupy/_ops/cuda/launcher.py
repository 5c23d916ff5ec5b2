"""Loads compiled programs and launches their kernels."""

import ctypes
import functools
import tempfile
import threading
from typing import Any

import cupy
from cuda.bindings import driver

from dcp_cupy import _tape
from dcp_cupy._ops.cuda import abi, compiler
from dcp_cupy._ops.cuda.tilings import Device

_current_stream = cupy.cuda.get_current_stream
_current_device = cupy.cuda.runtime.getDevice
_launch = driver.cuLaunchKernelEx
_loading = threading.Lock()
_loaded: dict[tuple[int, compiler.Program], dict[str, "Kernel"]] = {}


def device() -> Device:
    """The current GPU."""
    return _describe(_current_device())


@functools.cache
def _describe(index: int) -> Device:
    found = cupy.cuda.runtime.getDeviceProperties(index)
    arch = 10 * found["major"] + found["minor"]
    if arch < 70:
        raise RuntimeError(f"dcp_cupy needs compute capability 7.0 or later; GPU {index} has {arch / 10}")
    return Device(arch, found["multiProcessorCount"], found["sharedMemPerBlockOptin"])


class _Frame(threading.local):
    """The memory that one launch is described in. Ranks that are threads each have their own."""

    def __init__(self, signature: abi.Signature, threads: int, program: compiler.Program) -> None:
        self.arguments = ctypes.create_string_buffer(signature.size)
        addresses = [ctypes.addressof(self.arguments) + offset for offset in signature.offsets]
        self.pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        self.address = ctypes.addressof(self.pointers)
        self.place = None
        self.config = config = driver.CUlaunchConfig()
        config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.blockDimX, config.sharedMemBytes = threads, program.shared_bytes
        if attributes := _attributes(program):
            config.attrs, config.numAttrs = attributes, len(attributes)


def _attributes(program: compiler.Program) -> list[Any]:
    pdl, clustered = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    pdl.value.programmaticStreamSerializationAllowed = 1
    clustered.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    sides = clustered.value.clusterDim
    sides.x, sides.y, sides.z = program.cluster, 1, 1
    return [pdl] * (program.pdl and device().arch >= 90) + [clustered] * (program.cluster > 1)


class Kernel:
    """`kernel(blocks, *arguments)` checks the arguments and launches on the current stream.

    The block size is the kernel's launch bound. A program that waits for its prior kernel is launched
    chained where the GPU can: it may start before the kernel ahead of it in the stream has ended.
    """

    def __init__(self, raw: Any, signature: abi.Signature, program: compiler.Program) -> None:
        if program.shared_bytes:
            raw.max_dynamic_shared_size_bytes = program.shared_bytes
        self._raw = raw
        self._function = driver.CUfunction(raw.kernel.ptr)
        self._pack_into = signature.pack_into
        self._pointer_words = [offset // 8 for offset in signature.pointers]
        self._frame: Any = _Frame(signature, raw.max_threads_per_block, program)

    def __call__(self, blocks: int, *arguments: Any, blocks_y: int = 1) -> None:
        frame = self._frame
        self._pack_into(frame.arguments, arguments)
        if not blocks:
            return
        if (tape := _tape.current.tape) is not None:
            packed = bytearray(frame.arguments)
            words = memoryview(packed).cast("Q")
            tape.calls.append((self._repeat, (packed, blocks, blocks_y)))
            tape.pointers += [(words, at) for at in self._pointer_words]
        self._launch(frame, blocks, blocks_y)

    def _repeat(self, arguments: bytearray, blocks: int, blocks_y: int) -> None:
        frame = self._frame
        frame.arguments.raw = arguments
        self._launch(frame, blocks, blocks_y)

    def _launch(self, frame: Any, blocks: int, blocks_y: int) -> None:
        config, place = frame.config, (blocks, blocks_y, _current_stream().ptr)
        if place != frame.place:
            config.gridDimX, config.gridDimY, config.hStream = frame.place = place
        (status,) = _launch(config, self._function, frame.address, 0)
        if status:
            raise RuntimeError(f"launching {self._raw.name} failed: {status!r}")


def load(program: compiler.Program) -> dict[str, Kernel]:
    """The program's kernels on the current GPU, by name."""
    key = _current_device(), program
    with _loading:
        if key not in _loaded:
            with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
                file.write(compiler.cubin(program, device().arch))
                file.flush()
                module = cupy.RawModule(path=file.name)
                _loaded[key] = {
                    name: Kernel(module.get_function(name), signature, program)
                    for name, signature in abi.signatures(program).items()
                }
        return _loaded[key]


def loader(make_program: Any) -> Any:
    """`load(make_program(*key))`, remembered for each GPU: quick enough to call for every launch."""

    @functools.cache
    def on_device(device: int, *key: Any) -> dict[str, Kernel]:
        return load(make_program(*key))

    return lambda *key: on_device(_current_device(), *key)
