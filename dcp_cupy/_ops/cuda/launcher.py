"""Loads compiled programs, and makes entries of launch lists from their kernels."""

import array
import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator
from typing import Any

import cupy
from cuda.bindings import driver

from dcp_cupy._launches import SCRATCH, LaunchList, Slots
from dcp_cupy._ops.cuda import abi, compiler
from dcp_cupy._ops.cuda.tilings import SHARED_KIB, Device

_MOST_THREADS = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
_MOST_SHARED_BYTES = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_current_stream = cupy.cuda.get_current_stream
_current_device = cupy.cuda.runtime.getDevice
_launch = driver.cuLaunchKernelEx
_loading = threading.Lock()
_loaded: dict[tuple[int, Device, compiler.Program], dict[str, "Kernel"]] = {}
_older_arch: int | None = None


@contextlib.contextmanager
def acting_as(arch: int | None) -> Iterator[None]:
    """Runs an older GPU's kernels on this one, through their PTX. It is for tests and benchmarks."""
    global _older_arch
    before, _older_arch = _older_arch, arch
    try:
        yield
    finally:
        _older_arch = before


def device() -> Device:
    """The current GPU."""
    return _describe(_current_device(), _older_arch)


@functools.cache
def _describe(index: int, older_arch: int | None) -> Device:
    found = cupy.cuda.runtime.getDeviceProperties(index)
    arch = 10 * found["major"] + found["minor"]
    if arch < 70:
        raise RuntimeError(f"dcp_cupy needs compute capability 7.0 or later; GPU {index} has {arch / 10}")
    real = Device(arch, found["multiProcessorCount"], found["sharedMemPerBlockOptin"])
    if older_arch and (older_arch > arch or 1024 * SHARED_KIB[older_arch] > real.shared_bytes):
        raise ValueError(f"this sm_{arch} GPU cannot run the kernels of sm_{older_arch}")
    return Device(older_arch, real.sms, 1024 * SHARED_KIB[older_arch]) if older_arch else real


class Kernel:
    """`kernel(launches, grid, *arguments)` checks and packs the arguments, and adds a launch to the list.

    `grid` is the blocks along x, or along x and y. The block size is the kernel's launch bound.
    """

    def __init__(self, module: Any, name: str, signature: abi.Signature, program: compiler.Program) -> None:
        self.name, self.program, self.signature, self._module = name, program, signature, module
        self.function = driver.CUfunction(module.get_function(name).ptr)
        self._ask(driver.cuFuncSetAttribute, self.function, _MOST_SHARED_BYTES, program.shared_bytes)
        [self._threads] = self._ask(driver.cuFuncGetAttribute, _MOST_THREADS, self.function)
        self._attributes = _attributes(program)
        self.config = functools.lru_cache(maxsize=256)(self._config)

    def __call__(self, launches: LaunchList, grid: int | tuple[int, int], *arguments: Any) -> None:
        grid = grid if isinstance(grid, tuple) else (grid, 1)
        if grid[0]:
            launches.add(KernelLaunch(self, grid, arguments))

    def _ask(self, function: Any, *arguments: Any) -> list[Any]:
        status, *values = function(*arguments)
        if status:
            raise RuntimeError(f"loading {self.name} failed: {status!r}")
        return values

    def _config(self, grid: tuple[int, int], stream: int) -> Any:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self._threads, 1, 1
        config.sharedMemBytes, config.hStream = self.program.shared_bytes, stream
        if self._attributes:
            config.attrs, config.numAttrs = self._attributes, len(self._attributes)
        return config


def _attributes(program: compiler.Program) -> list[Any]:
    pdl, cluster = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    pdl.value.programmaticStreamSerializationAllowed = 1
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    sides = cluster.value.clusterDim
    sides.x, sides.y, sides.z = program.cluster, 1, 1
    return [pdl] * (program.pdl and device().arch >= 90) + [cluster] * (program.cluster > 1)


class KernelLaunch:
    """A kernel with its arguments packed. All that is left for each run is to write in the addresses."""

    def __init__(self, kernel: Kernel, grid: tuple[int, int], arguments: tuple[Any, ...]) -> None:
        self.kernel, self._grid, self._arguments = kernel, grid, arguments  # which keeps fixed arrays alive
        # The packed arguments, and after them the table of their addresses that the driver reads.
        offsets, count = kernel.signature.offsets, -(-kernel.signature.size // 8)
        self._words = words = array.array("Q", bytes(8 * (count + len(offsets))))
        start = words.buffer_info()[0]
        words[count:], self._table = array.array("Q", [start + at for at in offsets]), start + 8 * count
        self._relocations = kernel.signature.pack_into(words, arguments)
        self._place: tuple[int, int] | None = None

    def _settle(self, scratch: int, stream: int) -> None:
        """Binds what seldom changes, and lists the rest: (word, slot, offset)."""
        self._place, self._config = (scratch, stream), self.kernel.config(self._grid, stream)
        self._pointers, self._derived = [], []
        for at, ref, words_for in self._relocations:
            if words_for:
                self._derived.append((slice(at // 8, at // 8 + 16), ref.slot, ref.offset, words_for))
            elif ref.slot == SCRATCH:
                self._words[at // 8] = scratch + ref.offset
            else:
                self._pointers.append((at // 8, ref.slot, ref.offset))

    def run(self, slots: Slots) -> None:
        words, addresses = self._words, slots.addresses
        if slots.stream is None:
            slots.stream = _current_stream().ptr
        if (place := (addresses[SCRATCH], slots.stream)) != self._place:
            self._settle(*place)
        for at, slot, offset in self._pointers:
            words[at] = addresses[slot] + offset
        for span, slot, offset, words_for in self._derived:
            words[span] = words_for(addresses[slot] + offset)
        (status,) = _launch(self._config, self.kernel.function, self._table, 0)
        if status:
            raise RuntimeError(f"launching {self.kernel.name} failed: {status!r}")


def load(program: compiler.Program) -> dict[str, Kernel]:
    """The program's kernels on the current GPU, by name."""
    key = _current_device(), device(), program
    with _loading:
        if key not in _loaded:
            module, signatures = cupy.cuda.Module(), abi.signatures(program)
            module.load(compiler.cubin(dataclasses.replace(program, as_ptx=bool(_older_arch)), device().arch))
            _loaded[key] = {name: Kernel(module, name, each, program) for name, each in signatures.items()}
        return _loaded[key]


def loader(make_program: Any) -> Any:
    """`load(make_program(*key))`, remembered for each GPU."""

    @functools.cache
    def on_device(index: int, older_arch: int | None, *key: Any) -> dict[str, Kernel]:
        return load(make_program(*key))

    return lambda *key: on_device(_current_device(), _older_arch, *key)
