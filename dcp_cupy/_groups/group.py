"""The ranks that share each request's KV cache."""

import functools
import warnings
import weakref
import zlib
from collections.abc import Callable, Mapping
from typing import Any, Self

from dcp_cupy._arena import Arena
from dcp_cupy._arrays import SUM_TYPES, Array, Shape, check_array
from dcp_cupy._error_state import poll
from dcp_cupy._errors import GroupError
from dcp_cupy._groups.agreement import Facts, agree
from dcp_cupy._groups.graph import Graph, recording
from dcp_cupy._groups.transport import Transport
from dcp_cupy._ops import for_device
from dcp_cupy._ops.foreign import takes_foreign
from dcp_cupy._ops.results import result

_NONE: Mapping[str, Array] = {}
_GIVE_UP_SECONDS = 2.0  # for kernels that have been told to stop waiting


class Group:
    """Get one from `init`, `connect` or `run_local`. Every rank must make the same calls in the same order.

    Attributes:
        rank, size: this rank, and the number of ranks, W.
        device: "cuda" or "cpu".
        transport: "nccl", "mpi", "sockets" or "threads".
        xp: cupy or numpy.
        arena: this rank's scratch memory.
    """

    def __init__(self, transport: Transport, check: bool = False, memory_pool: Any = None) -> None:
        self._transport, self._check, self._memory_pool = transport, bool(check), memory_pool
        self._calls = 0  # collective ones
        self._errors = transport.errors
        self._ops = for_device(transport.device)
        self._gpu = self._ops.current_gpu()
        self._closed = False
        self._dependents: weakref.WeakSet[Graph] = weakref.WeakSet()
        self._forks: list[Group] = []
        self._logged: set[tuple[str, str]] = set()
        self.rank, self.size = transport.rank, transport.size
        self.device, self.transport = transport.device, transport.name
        self.xp: Any = self._ops.xp
        self.arena = Arena(
            functools.partial(self._ops.allocate, pool=memory_pool), keep_outgrown=self.device == "cuda"
        )

    def __repr__(self) -> str:
        return f"<Group: rank {self.rank} of {self.size}, {self.device} over {self.transport}>"

    @takes_foreign
    def all_gather(self, x: Array, out: Array = None) -> Array:
        """`[n, ...]` -> `[W * n, ...]`, in rank order."""
        shape = self._checked(x, has_rows=True)
        return self._collective(self._transport.all_gather, x, out, (self.size * shape[0], *shape[1:]))

    @takes_foreign
    def reduce_scatter(self, x: Array, out: Array = None) -> Array:
        """`[W * n, ...]` -> `[n, ...]`: rank i gets the sum of every rank's block i."""
        shape = self._checked(x, has_blocks=True, sums=True)
        return self._collective(self._transport.reduce_scatter, x, out, (shape[0] // self.size, *shape[1:]))

    @takes_foreign
    def all_reduce(self, x: Array, out: Array = None) -> Array:
        """The sum of every rank's `x`. `out` may be `x` itself."""
        return self._collective(
            self._transport.all_reduce, x, out, self._checked(x, sums=True), in_place=x is out
        )

    @takes_foreign
    def all_to_all(self, x: Array, out: Array = None) -> Array:
        """`[W * n, ...]` -> `[W * n, ...]`: block i goes to rank i; block i of the result came from it."""
        return self._collective(self._transport.all_to_all, x, out, self._checked(x, has_blocks=True))

    def synchronize(self) -> None:
        """Waits for the current stream, at most the group's timeout.

        Raises GroupError if a rank failed, and ValueError if a kernel met a bad value or plan.
        """
        self._drain()
        self._ready()
        self._errors.check_values()

    def capture(self, fn: Callable[[], Any]) -> Graph:
        """Runs `fn()` once to warm up, and then records it. On the CPU, a replay calls `fn`."""
        self._ready()
        fn()
        graph = Graph(self._transport, functools.partial(self._count, "a graph replay"))
        self._join(graph)
        graph._record(self._ops, fn)
        return graph

    def fork(self) -> "Group":
        """A second group over the same ranks, with its own communicator and scratch. Collective.

        Use one for each micro-batch that runs on a stream of its own. It is closed with this group.
        """
        self._ready()
        self._forks = [fork for fork in self._forks if not fork._closed]
        transport = self._transport.fork(self._ops.new_error_state(self._errors.timeout))
        self._forks.append(Group(transport, self._check, self._memory_pool))
        return self._forks[-1]

    def close(self) -> None:
        """Releases graphs, then the communicator, then memory. Collective; closing twice is fine."""
        if not self._closed:
            self._closed = True
            with self._ops.on_gpu(self._gpu):
                self._release()

    def _release(self) -> None:
        errors, elsewhere_done = self._errors, self._ops.borrowed_work()
        healthy = errors.failure is None
        poll(lambda: errors.failure is not None or elsewhere_done(), errors.timeout)
        drained = self._drain() and elsewhere_done()
        for fork in self._forks:
            if self._errors.failure is not None:
                fork._errors.mark_failed(self._errors.failure)
            fork.close()
        for graph in list(self._dependents):
            graph.close()
        self._transport.close()
        if drained:
            self.arena._release()
        if healthy and self._errors.failure is not None:
            warnings.warn(f"the group did not close cleanly: {self._errors.failure}", stacklevel=3)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and kind is not SystemExit:
            self._errors.mark_failed(
                f"rank {self.rank} left the group with {kind.__name__}"
            )  # so wait for nobody
        self.close()

    def _drain(self) -> bool:
        """Waits for the stream, marks the group as failed if need be, and returns whether it is idle."""
        errors, idle = self._errors, self._ops.idle
        poll(lambda: errors.failure is not None or idle(), errors.timeout)
        late = not idle()
        if late:
            errors.stop_kernels()
        drained = poll(idle, _GIVE_UP_SECONDS)
        self._ops.end_leases()
        errors.look()
        if late:
            errors.mark_stuck()
        return drained

    def _ready(self) -> None:
        """The start of every call."""
        if self._closed:
            raise GroupError("the group is closed")
        if self._ops.current_gpu() != self._gpu:
            raise ValueError(
                f"the group is on GPU {self._gpu}, but this thread's is {self._ops.current_gpu()}"
            )
        self._errors.check()
        if (graph := recording.get()) is not None:
            self._join(graph)

    def _begin(self, operation: str, arrays: Mapping[str, Array] = _NONE, **options: Any) -> None:
        """Comes after a collective call's own checks. `arrays` must have one shape and type on every rank."""
        self._count(operation)
        if self._check and not self._ops.capturing():
            shapes = {name: f"{array.dtype} {list(array.shape)}" for name, array in arrays.items()}
            self._agree(operation, shapes | options)

    def _count(self, operation: str) -> None:
        self._errors.operation = operation
        self._calls += 1

    def _agree(self, what: str, facts: Facts, refusal: Exception | None = None) -> None:
        agree(self._transport, what, {"the number of collective calls so far": self._calls, **facts}, refusal)

    def _checksums(self, arrays: Mapping[str, Array]) -> dict[str, int]:
        """With `check`, of arrays that every rank must have alike. It waits for the GPU."""
        if not self._check or self._ops.capturing():
            return {}
        return {f"the checksum of {name}": zlib.crc32(self._fetch(x).tobytes()) for name, x in arrays.items()}

    def _fetch(self, array: Array) -> Array:
        """Its values on the host, after a wait for the GPU that is bounded."""
        self._drain()
        self._ready()
        return self._ops.to_host(array)

    def _join(self, graph: Graph) -> None:
        self._dependents.add(graph)
        graph._guards[self] = self._ready

    def _checked(
        self, x: Array, *, has_rows: bool = False, has_blocks: bool = False, sums: bool = False
    ) -> Shape:
        self._ready()
        check_array(self.xp, "x", x, None, SUM_TYPES if sums else None)
        if x.dtype.hasobject:
            raise TypeError(f"x must hold plain data, got {x.dtype}")
        if (has_rows or has_blocks) and x.ndim == 0:
            raise ValueError("x must have at least one axis, got a scalar")
        if has_blocks and len(x) % self.size:
            raise ValueError(f"the first axis of x must divide by the {self.size} ranks, got {len(x)}")
        return x.shape

    def _collective(
        self, run: Callable[[Array, Array], None], x: Array, out: Array, shape: Shape, in_place: bool = False
    ) -> Array:
        out = result(self._ops, "out", out, shape, x.dtype, {} if in_place else {"x": x})
        self._begin(run.__name__, {"x": x})
        stage_x = not x.flags.c_contiguous or (in_place and not self._transport.reduces_in_place)
        stage_out = not out.flags.c_contiguous
        if self.size == 1 or x.size == 0:
            self.xp.copyto(out, x.reshape(shape))
        elif not stage_x and not stage_out:
            run(x, out)
        else:
            requests = (x.shape if stage_x else (0,), x.dtype), (shape if stage_out else (0,), x.dtype)
            with self.arena.scratch(*requests) as (dense_x, dense_out):
                if stage_x:
                    self.xp.copyto(dense_x, x)
                run(dense_x if stage_x else x, dense_out if stage_out else out)
                if stage_out:
                    self.xp.copyto(out, dense_out)
        return out


def check_pool(memory_pool: Any, device: str) -> None:
    if memory_pool is not None and not callable(getattr(memory_pool, "malloc", None)):
        raise TypeError(
            f"memory_pool must have a malloc as CuPy's pools do, got {type(memory_pool).__name__}"
        )
    if memory_pool is not None and device != "cuda":
        raise ValueError("memory_pool is for groups on the GPU, but this one is on the CPU")


def check_group(group: Any) -> None:
    if not isinstance(group, Group):
        raise TypeError(f"group must be a Group, got {type(group).__name__}")
    group._ready()
