"""A free wire: one rank of a group whose every transfer is one local kernel that moves the same bytes."""

from typing import Any

import cupy

import dcp_cupy as dcp
from bench import tools
from dcp_cupy._error_state import ErrorState
from dcp_cupy._groups.context import Context
from dcp_cupy._groups.peers import CudaTransport
from dcp_cupy._ops import for_device
from dcp_cupy._ops.cuda import memory


class FreeWire(CudaTransport):
    """What this rank sends to rank p comes back as if rank p had sent it."""

    name = "a free wire"

    def all_gather(self, x: Any, out: Any) -> None:
        tools.spread(x.data.ptr, out.data.ptr, x.nbytes, self.size)

    def all_to_all(self, x: Any, out: Any) -> None:
        tools.copy(x, out)

    def reduce_scatter(self, x: Any, out: Any) -> None:
        tools.fold(x.data.ptr, out.data.ptr, out.nbytes, self.size, x.dtype == cupy.float16)

    def all_reduce(self, x: Any, out: Any) -> None:
        """For tensor parallelism's sums. A real one moves twice the bytes, so it times no strategy."""
        tools.copy(x, out)

    def share(self, what: str, value: Any) -> list[Any]:
        return [value] * self.size

    def fork(self, errors: ErrorState) -> "FreeWire":
        return FreeWire(self.rank, self.size, errors)

    def _map_peers(self, recv: Any) -> list[int]:
        return [slot.data.ptr for slot in recv]


def free_wire_group(size: int) -> dcp.Group:
    """The last rank, which owns the newest token of a context that divides evenly."""
    return dcp.Group(Context(FreeWire(size - 1, size, for_device("cuda").new_error_state(20.0))))


def looped_back(out: Any, lse: Any, size: int, strategy: str, sinks: Any = None) -> Any:
    """What a strategy makes, over a free wire, of this rank's float64 results [T, H, D] and [T, H]."""
    out, lse = (x.reshape(len(x), size, -1, *x.shape[2:]) for x in (out, lse))
    weights = cupy.exp(lse)
    # With "ag_rs", every rank seems to have this rank's LSE.
    total = size * weights if strategy == "ag_rs" else weights.sum(axis=1, keepdims=True)
    if sinks is not None:
        total = total + cupy.exp(sinks.astype(cupy.float64))
    return (out * (weights / total)[..., None]).sum(axis=1)


def in_host_memory(transport: CudaTransport, nbytes: int) -> Any:
    """Stands in for `_allocate`, so that thread ranks exchange over PCIe."""
    return memory.seen_from_device(memory.pinned_words(nbytes // 4)).data
