"""The bytes that a kernel launch hands to the driver. With a stand-in driver, that needs no GPU."""

import array
import ctypes
import importlib.util
import struct
import sys
import tempfile
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from dcp_cupy._arrays import FLOAT32
from dcp_cupy._launches import SCRATCH
from dcp_cupy._ops.cuda import abi
from dcp_cupy._refs import Ref


@pytest.fixture
def launcher(monkeypatch):
    """A copy of the module of its own, whose launches succeed and do nothing."""
    monkeypatch.setitem(sys.modules, "cupy", Mock())
    spec = importlib.util.find_spec("dcp_cupy._ops.cuda.launcher")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module._launch = Mock(return_value=(0,))
    return module


def test_each_run_binds_its_own_addresses(launcher):
    parameters = ["View<float, 1> view", "float* scratch", "int count", "TmaMaps maps"]
    kernel = Mock(signature=abi.Signature("kernel", parameters, FLOAT32))
    first, second = (Ref.new(slot, (8,), FLOAT32) for slot in (1, 2))
    tensor_map = abi.Derived(second[4:], lambda address: array.array("Q", [address] * 16))
    maps = abi.Record("TmaMaps", k=None, v=tensor_map, rows=0, padding=())
    scratch = Ref.new(SCRATCH, (8,), FLOAT32, offset=256)
    launch = launcher.KernelLaunch(kernel, (1, 1), (first[2::3], scratch, 7, maps))

    for addresses in ([0x1000, 0x2000, 0x3000], [0x1000, 0x5000, 0x4000], [0x6000, 0x5000, 0x4000]):
        launch.run(SimpleNamespace(addresses=addresses, stream=None))
        table = struct.unpack("4Q", ctypes.string_at(launcher._launch.call_args.args[2], 32))
        view, pointer, count, packed_maps = map(ctypes.string_at, table, (16, 8, 4, 256))
        assert struct.unpack("Qq", view) == (addresses[1] + 8, 12)
        assert struct.unpack("Qi", pointer + count) == (addresses[SCRATCH] + 256, 7)
        assert np.frombuffer(packed_maps, np.uint64).tolist() == [0] * 16 + [addresses[2] + 16] * 16


def test_a_launch_follows_the_current_stream(launcher):
    kernel = Mock(signature=abi.Signature("kernel", ["int count"], FLOAT32), config=lambda _, stream: stream)
    launch = launcher.KernelLaunch(kernel, (1, 1), (7,))
    for stream in (5, 5, 9):
        launcher._current_stream.return_value.ptr = stream
        launch.run(SimpleNamespace(addresses=[0], stream=None))
        assert launcher._launch.call_args.args[0] == stream


@pytest.mark.gpu
def test_loading_a_kernel_needs_no_temporary_folder(monkeypatch, tmp_path):
    from dcp_cupy._ops.cuda import kernels, launcher

    monkeypatch.setattr(launcher, "_loaded", {})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert list(launcher.load(kernels.AMEND.program())) == ["amend"]
