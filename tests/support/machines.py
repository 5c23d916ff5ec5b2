"""Described machines: stand-ins for the answers of the driver and NVML, under the real decisions."""

import dataclasses
import types
import uuid
from typing import NamedTuple

import numpy as np

from dcp_cupy._groups import sm_budget
from dcp_cupy._groups.machine import Machine
from dcp_cupy._groups.placement import place_on_gpu
from dcp_cupy._groups.wiring import Wiring
from dcp_cupy._messages import PeerMemory, SymmetricBuffer
from tests.support.harness import run

SMS = 132
NO_CONTEXT, NOT_SUPPORTED = 201, 5  # the driver's error, and NVML's P2P status
PCIE_SWITCH, HOST_BRIDGE, OTHER_SOCKET = 10, 30, 50  # NVML's levels of common ancestor


@dataclasses.dataclass(frozen=True)
class Node:
    """Half of its cards are on each socket, and every two behind a PCIe switch."""

    name: str = "node"
    cards: int = 8
    nvlink: int = 8  # each run of this many cards is joined by NVLink
    has_p2p: bool = True
    instances: int = 1  # MIG instances on each card


class Process(NamedTuple):
    node: Node
    environ: dict
    visible: tuple | None = None  # the node's GPUs that CUDA shows it; by default all
    current: int | None = None
    container: str | None = None  # its host name
    has_cgroup: bool = False  # whether NVML too sees only the visible GPUs
    has_nvml: bool = True
    nccl_files: tuple = ()

    def gpu(self, index):
        return index if self.visible is None else self.visible[index]

    def machine(self):
        host = self.container or self.node.name
        return Machine(host, self.environ, _driver(self), lambda: _nvml(self), self.nccl_files)


def _padded(text, length):
    return 0, text.encode() + b"\0".ljust(length - len(text))


def _driver(process):
    node = process.node

    def identity(number):
        return 0, types.SimpleNamespace(bytes=uuid.uuid5(uuid.NAMESPACE_DNS, f"{node.name}-{number}").bytes)

    def card(index):
        return process.gpu(index) // node.instances

    name = "NVIDIA H100 80GB HBM3" + " MIG 3g.40gb" * (node.instances > 1)
    return types.SimpleNamespace(
        cuDeviceGetCount=lambda: (0, len(process.visible or range(node.cards))),
        cuDeviceGetUuid=lambda index: identity(card(index)),
        cuDeviceGetUuid_v2=lambda index: identity(process.gpu(index)),
        cuDeviceGetPCIBusId=lambda length, index: _padded(f"0000:{card(index):02X}:00.0", length),
        cuDeviceGetName=lambda length, index: _padded(name, length),
        cuCtxGetDevice=lambda: (NO_CONTEXT, None) if process.current is None else (0, process.current),
    )


class NvmlError(Exception):
    pass


def _nvml(process):
    node = process.node
    if not process.has_nvml:
        raise ModuleNotFoundError("pynvml")

    def handle(bus):
        card = int(bus.split(":")[1], 16)
        if process.has_cgroup and card not in process.visible:
            raise NvmlError("Not Found")
        return card

    def p2p_status(a, b, capability):
        has_nvlink = a // node.nvlink == b // node.nvlink
        return 0 if has_nvlink or (capability == "write" and node.has_p2p) else NOT_SUPPORTED

    def ancestor(a, b):
        same_socket = 2 * a // node.cards == 2 * b // node.cards
        return PCIE_SWITCH if a // 2 == b // 2 else HOST_BRIDGE if same_socket else OTHER_SOCKET

    return types.SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByPciBusId=handle,
        nvmlDeviceGetP2PStatus=p2p_status,
        nvmlDeviceGetTopologyCommonAncestor=ancestor,
        NVMLError=NvmlError,
        NVML_P2P_CAPS_INDEX_NVLINK="nvlink",
        NVML_P2P_CAPS_INDEX_WRITE="write",
        NVML_P2P_STATUS_OK=0,
        NVML_TOPOLOGY_HOSTBRIDGE=HOST_BRIDGE,
    )


def launched(node, local_ranks, variable="OMPI_COMM_WORLD_LOCAL_RANK", **environ):
    return [Process(node, {variable: str(rank), **environ}) for rank in local_ranks]


def start(processes, then, level=0):
    """Places the processes as `init` does, and returns `then(context, the node's GPU)` of each.

    The context is a CPU rank's, with that machine's wiring, and peer memory that passes its self-test.
    """

    def body(group):
        process, ctx = processes[group.rank], group._context
        machine, transport = process.machine(), ctx.transport
        index = place_on_gpu(transport, machine, may_move=True)
        transport.wiring, transport.set_ups = Wiring.of_ranks(transport, machine, index), 0
        peers = PeerMemory([], None, ctx.errors, *sm_budget.channels_at(level, SMS))

        def peer_buffer():
            transport.set_ups += 1
            return SymmetricBuffer(ctx.rank, np.empty((ctx.size, 0)), peers=peers)

        transport.can_have_peers, transport.peer_buffer = True, peer_buffer
        return then(ctx, process.gpu(index))

    return run(len(processes), body, "cpu")
