"""NumPy collectives over MPI. Every wait is bounded. Importing this module starts MPI."""

import pickle
import struct
import zlib
from typing import Any

import numpy as np
from mpi4py import MPI

from dcp_cupy._arrays import BYTE, FLOAT32, Array
from dcp_cupy._error_state import ErrorState
from dcp_cupy._groups.transport import Transport, mismatch

# MPI cannot cancel a collective, so the buffers of one that we gave up on must stay.
_abandoned: list[object] = []
_HEADER = struct.Struct("=Iq52s")  # a checksum of what the rank is doing, a value's size, and its start


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(BYTE)


def _wait(errors: ErrorState, what: str, request: MPI.Request, *buffers: object) -> None:
    try:
        errors.wait(request.Test, what)
    except BaseException as error:
        _abandoned.append((request, buffers))
        if isinstance(error, MPI.Exception):
            errors.fail(f"{what} failed: {error}")
        errors.mark_failed(f"{what} was interrupted")
        raise


class MpiTransport(Transport):
    """Owns `comm`."""

    name = "mpi"
    device = "cpu"

    def __init__(self, comm: MPI.Intracomm, errors: ErrorState) -> None:
        super().__init__(comm.rank, comm.size, errors)
        self.comm = comm

    @classmethod
    def over_copy_of(cls, comm: MPI.Intracomm, errors: ErrorState) -> "MpiTransport":
        copy, request = comm.Idup()
        _wait(errors, "forming the group", request, copy)
        return cls(copy, errors)

    def _run(self, what: str, start: Any, x: Array, out: Array) -> None:
        _wait(self.errors, what, start(x, out), x, out)

    def _meet(self, operation: str, x: Array) -> str:
        """Makes sure that every rank is in the same collective: MPI would mix up their bytes."""
        what = self._label(operation, x)
        self.share(what, None)
        return what

    def _sum(self, operation: str, start: Any, x: Array, out: Array) -> None:
        what = self._meet(operation, x)
        if x.itemsize == 2:  # MPI has no 16-bit floats
            total = np.empty(out.shape, FLOAT32)
            self._run(what, start, x.astype(FLOAT32), total)
            with np.errstate(all="ignore"):
                out[...] = total
        else:
            self._run(what, start, MPI.IN_PLACE if x is out else x, out)

    def all_gather(self, x: Array, out: Array) -> None:
        self._run(self._meet("all_gather", _bytes(x)), self.comm.Iallgather, _bytes(x), _bytes(out))

    def all_to_all(self, x: Array, out: Array) -> None:
        self._run(self._meet("all_to_all", _bytes(x)), self.comm.Ialltoall, _bytes(x), _bytes(out))

    def reduce_scatter(self, x: Array, out: Array) -> None:
        self._sum("reduce_scatter", self.comm.Ireduce_scatter_block, x, out)

    def all_reduce(self, x: Array, out: Array) -> None:
        self._sum("all_reduce", self.comm.Iallreduce, x, out)

    def share(self, what: str, value: Any) -> list[Any]:
        """A small value takes one round."""
        mine = pickle.dumps(value)
        headers = self._gather(what, _HEADER.pack(zlib.crc32(what.encode()), len(mine), mine))
        doings, sizes, starts = zip(*_HEADER.iter_unpack(headers), strict=True)
        if len(set(doings)) > 1 and (problem := mismatch(self.share("comparing calls", what))):
            self.errors.fail(problem)
        if (size := max(sizes)) > len(starts[0]):
            whole = self._gather(what, mine.ljust(size))
            starts = tuple(whole[at : at + size] for at in range(0, len(whole), size))
        return [pickle.loads(each) for each in starts]

    def _gather(self, what: str, mine: bytes) -> bytearray:
        everyone = bytearray(self.size * len(mine))
        self._run(what, self.comm.Iallgather, mine, everyone)
        return everyone

    def fork(self, errors: ErrorState) -> "MpiTransport":
        return self.over_copy_of(self.comm, errors)

    def close(self) -> None:
        if self.errors.failure is None and not MPI.Is_finalized():
            self.comm.Free()
