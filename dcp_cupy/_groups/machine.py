"""Asks the driver, NVML and NCCL's settings about this node. Tests put a described machine in their place."""

import contextlib
import enum
import functools
import importlib
import os
import socket
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple


class Link(enum.IntEnum):
    """What joins two ranks, from the best to the worst."""

    SAME_GPU, NVLINK, PCIE, FAR_PCIE, NO_P2P, UNKNOWN, MIG, NETWORK = range(8)

    @property
    def in_words(self) -> str:
        return _LINKS_IN_WORDS[self]


_LINKS_IN_WORDS = {
    Link.SAME_GPU: "one shared GPU",
    Link.NVLINK: "NVLink",
    Link.PCIE: "PCIe with P2P",
    Link.FAR_PCIE: "PCIe across host bridges",
    Link.NO_P2P: "PCIe without P2P",
    Link.UNKNOWN: "a link that NVML does not show",
    Link.MIG: "MIG instances, which have no P2P",
    Link.NETWORK: "the network, since their host names differ",
}


class Place(NamedTuple):
    """A GPU, as one process sees it."""

    host: str
    uuid: str  # the same in every process and container; a MIG instance has its own
    bus: str  # its PCI address, which the MIG instances of a card share
    is_mig: bool
    visible: int  # how many GPUs the process sees


@dataclass(frozen=True)
class Machine:
    host: str
    environ: MutableMapping[str, str]
    driver: Any  # cuda.bindings.driver, after cuInit
    import_nvml: Callable[[], Any]
    nccl_files: Sequence[Path] = ()

    def nccl_setting(self, name: str) -> str | None:
        """As NCCL reads it: from the environment, or else from the first of its files that has it."""
        lines = [f"{name}={self.environ[name]}"] if name in self.environ else []
        for path in self.nccl_files:
            with contextlib.suppress(OSError):
                lines += path.read_text(errors="replace").splitlines()
        return next((x.partition("=")[2].strip() for x in lines if x.startswith(f"{name}=")), None)

    def _ask(self, function: str, *arguments: Any) -> Any:
        status, answer = getattr(self.driver, function)(*arguments)
        if status:
            raise RuntimeError(f"{function} failed: {status!r}")
        return answer

    def gpus(self) -> list[Place]:
        """Those that this process sees, by their CUDA index."""
        # Before CUDA 13, only the second version tells MIG instances apart.
        uuid_of = "cuDeviceGetUuid_v2" if hasattr(self.driver, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
        count = self._ask("cuDeviceGetCount")
        return [
            Place(
                self.host,
                bytes(self._ask(uuid_of, index).bytes).hex(),
                _text(self._ask("cuDeviceGetPCIBusId", 32, index)),
                "MIG" in _text(self._ask("cuDeviceGetName", 256, index)).split(),
                count,
            )
            for index in range(count)
        ]

    def current(self) -> int | None:
        """The GPU that this thread has chosen or used, if any."""
        status, device = self.driver.cuCtxGetDevice()
        return None if status else int(device)

    def link(self, one: Place, other: Place) -> Link:
        """`one` is on this node."""
        if one.host != other.host:
            return Link.NETWORK
        if one.uuid == other.uuid:
            return Link.SAME_GPU
        if one.is_mig or other.is_mig:
            return Link.MIG
        if (nvml := self.nvml) is None:
            return Link.UNKNOWN
        try:
            pair = [nvml.nvmlDeviceGetHandleByPciBusId(gpu.bus) for gpu in (one, other)]
            if nvml.nvmlDeviceGetP2PStatus(*pair, nvml.NVML_P2P_CAPS_INDEX_NVLINK) == nvml.NVML_P2P_STATUS_OK:
                return Link.NVLINK
            if nvml.nvmlDeviceGetP2PStatus(*pair, nvml.NVML_P2P_CAPS_INDEX_WRITE) != nvml.NVML_P2P_STATUS_OK:
                return Link.NO_P2P
            is_near = nvml.nvmlDeviceGetTopologyCommonAncestor(*pair) <= nvml.NVML_TOPOLOGY_HOSTBRIDGE
        except nvml.NVMLError:  # as when a cgroup hides the other GPU
            return Link.UNKNOWN
        return Link.PCIE if is_near else Link.FAR_PCIE

    @functools.cached_property
    def nvml(self) -> Any:
        """None if it is not installed or does not start. Only ranks on different GPUs need it."""
        try:
            nvml = self.import_nvml()
        except ImportError:
            return None
        try:
            nvml.nvmlInit()
        except nvml.NVMLError:
            return None
        return nvml


def _text(buffer: bytes) -> str:
    return buffer.partition(b"\0")[0].decode()


@functools.cache
def this_machine() -> Machine:
    from cuda.bindings import driver

    own_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    files = Path(own_file), Path("/etc/nccl.conf")
    return Machine(socket.gethostname(), os.environ, driver, lambda: importlib.import_module("pynvml"), files)
