"""The ranks that share each request's KV cache."""

from collections.abc import Callable
from typing import Any, Self

from dcp_cupy._arrays import SUM_TYPES, Array, check_array
from dcp_cupy._groups.context import Context
from dcp_cupy._groups.graph import Graph
from dcp_cupy._interop.foreign import takes_foreign
from dcp_cupy._launches import Builder, Call, LaunchList


class Group:
    """Get one from `init`, `connect` or `run_local`. Every rank must make the same calls in the same order.

    Attributes:
        rank, size: this rank, and the number of ranks, W.
        device: "cuda" or "cpu".
        transport: "nccl", "mpi", "sockets" or "threads".
        xp: cupy or numpy.
        arena: this rank's scratch memory.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self.rank, self.size, self.arena = context.rank, context.size, context.arena
        self.device, self.transport = context.transport.device, context.transport.name
        self.xp: Any = context.xp

    def __repr__(self) -> str:
        return f"<Group: rank {self.rank} of {self.size}, {self.device} over {self.transport}>"

    @takes_foreign
    def all_gather(self, x: Array, out: Array = None) -> Array:
        """`[n, ...]` -> `[W * n, ...]`, in rank order."""
        return context_of(self).call(_check_collective, (x, out), "all_gather", False)

    @takes_foreign
    def reduce_scatter(self, x: Array, out: Array = None) -> Array:
        """`[W * n, ...]` -> `[n, ...]`: rank i gets the sum of every rank's block i."""
        return context_of(self).call(_check_collective, (x, out), "reduce_scatter", False)

    @takes_foreign
    def all_reduce(self, x: Array, out: Array = None) -> Array:
        """The sum of every rank's `x`. `out` may be `x` itself."""
        arguments = x, None if x is out else out
        return context_of(self).call(_check_collective, arguments, "all_reduce", x is out)

    @takes_foreign
    def all_to_all(self, x: Array, out: Array = None) -> Array:
        """`[W * n, ...]` -> `[W * n, ...]`: block i goes to rank i; block i of the result came from it."""
        return context_of(self).call(_check_collective, (x, out), "all_to_all", False)

    def synchronize(self) -> None:
        """Waits for the current stream, at most the group's timeout.

        Raises GroupError if a rank failed, ValueError if a kernel met a bad value or plan, and CUDA's own
        error after a fault.
        """
        self._context.refuse_capture("synchronize", "it waits on the host")
        self._context.synchronize()
        self._context.errors.check_values()

    def capture(self, fn: Callable[[], Any]) -> Graph:
        """Runs `fn()` once to warm up, and then records it. On the CPU, a replay calls `fn`."""
        return context_of(self).capture(fn)

    def fork(self) -> "Group":
        """A second group over the same ranks, with its own communicator and scratch. Collective.

        Use one for each micro-batch that runs on a stream of its own. It is closed with this group.
        """
        return Group(context_of(self).fork())

    def close(self) -> None:
        """Releases graphs, then the communicator, then memory. Collective; closing twice is fine."""
        self._context.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and kind is not SystemExit:  # then closing waits for nobody
            self._context.errors.mark_failed(f"rank {self.rank} left the group with {kind.__name__}")
        self._context.close()


def context_of(group: Any) -> Context:
    """The start of every call on a group. It raises if the group is closed or has failed."""
    if not isinstance(group, Group):
        raise TypeError(f"group must be a Group, got {type(group).__name__}")
    group._context.ready()
    return group._context


def _check_collective(call: Call, x: Array, out: Array, ctx: Context, name: str, in_place: bool) -> Builder:
    check_array(ctx.xp, "x", x, None, SUM_TYPES if "reduce" in name else None)
    if x.dtype.hasobject:
        raise TypeError(f"x must hold plain data, got {x.dtype}")
    if name != "all_reduce" and x.ndim == 0:
        raise ValueError("x must have at least one axis, got a scalar")
    if name in ("reduce_scatter", "all_to_all") and len(x) % ctx.size:
        raise ValueError(f"the first axis of x must divide by the {ctx.size} ranks, got {len(x)}")
    shape = x.shape
    if name in ("all_gather", "reduce_scatter"):
        shape = len(x) * ctx.size if name == "all_gather" else len(x) // ctx.size, *shape[1:]
    call.inputs = {} if in_place else {"x": x}
    call.returns = out = call.result("out", x if in_place else out, shape, x.dtype)
    call.collective(name, {"x": x})

    def build(launches: LaunchList) -> None:
        if ctx.size == 1 or not x.size:
            return launches.call(ctx.xp.copyto, out, x) if x.size else None
        source, target = x, out
        if not x.flags.c_contiguous or (in_place and not ctx.transport.reduces_in_place):
            [source] = launches.scratch((x.shape, x.dtype))
            launches.call(ctx.xp.copyto, source, x)
        if not out.flags.c_contiguous:
            [target] = launches.scratch((shape, x.dtype))
        launches.call(getattr(ctx.transport, name), source, target)
        if target is not out:
            launches.call(ctx.xp.copyto, out, target)

    return build


def check_pool(memory_pool: Any, device: str) -> None:
    if memory_pool is not None and not callable(getattr(memory_pool, "malloc", None)):
        raise TypeError(
            f"memory_pool must have a malloc as CuPy's pools do, got {type(memory_pool).__name__}"
        )
    if memory_pool is not None and device != "cuda":
        raise ValueError("memory_pool is for groups on the GPU, but this one is on the CPU")
