"""NumPy collectives over MPI. Every wait is bounded. Importing this module starts MPI."""

import contextlib
import pickle
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from mpi4py import MPI

from dcp_cupy._arrays import BYTE, FLOAT32, Array
from dcp_cupy._error_state import ErrorState, poll
from dcp_cupy._groups.transport import Transport, mismatch

# MPI cannot cancel a collective, so the buffers of one that we gave up on must stay.
_abandoned: list[object] = []
_HEADER = struct.Struct("=Iq52s")  # a checksum of what the rank is doing, a value's size, and its start
_PIECE_BYTES = 2**28  # of one call's larger buffer; before MPI 4, and in Open MPI 5, a count has 32 bits


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(BYTE)


@contextlib.contextmanager
def _calling_mpi(errors: ErrorState, what: str, held: object = None) -> Iterator[None]:
    """Whatever goes wrong inside fails the group. MPI may then still use what is `held`."""
    if MPI.Is_finalized():  # then any other call of MPI's aborts the process
        errors.fail(f"{what} cannot start: MPI has been finalized")
    try:
        yield
    except BaseException as error:
        _abandoned.append(held)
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
        with _calling_mpi(errors, "forming the group", held := list[object]()):
            copy, request = comm.Idup()
            held += copy, request
            errors.wait(request.Test, "forming the group")
        return cls(copy, errors)

    def split(self, size: int, errors: ErrorState) -> "MpiTransport":
        """Over this rank's run of `size` ranks. MPI's split has no time limit, so all must have just met."""
        with _calling_mpi(self.errors, "forming the group"):
            return MpiTransport(MPI.Intracomm(self.comm.Split(self.rank // size, self.rank)), errors)

    def _run(self, what: str, start: Any, x: Any, out: Any) -> None:
        with _calling_mpi(self.errors, what, held := [x, out]):
            held.append(request := start(x, out))
            self.errors.wait(request.Test, what)

    def _collective(self, operation: str, start: Any, x: Array, out: Array, width: int) -> None:
        """Both arrays are blocks of `width` elements. A piece is the same range of every block."""
        what = self._label(operation, x)
        self.share(what, None)  # MPI would mix up the bytes of ranks that are in different collectives
        sources, targets = x.reshape(-1, width), out.reshape(-1, width)
        carried = FLOAT32 if x.itemsize == 2 else x.dtype  # MPI has no 16-bit floats
        step = max(1, _PIECE_BYTES // (max(len(sources), len(targets)) * carried.itemsize))
        for at in range(0, width, step):
            source = np.ascontiguousarray(sources[:, at : at + step], carried)
            target = targets[:, at : at + step]
            if target.flags.c_contiguous and target.dtype == carried:
                self._run(what, start, MPI.IN_PLACE if x is out else source, target)
            else:
                self._run(what, start, source, result := np.empty(target.shape, carried))
                with np.errstate(all="ignore"):
                    target[...] = result

    def all_gather(self, x: Array, out: Array) -> None:
        self._collective("all_gather", self.comm.Iallgather, _bytes(x), _bytes(out), x.nbytes)

    def all_to_all(self, x: Array, out: Array) -> None:
        self._collective("all_to_all", self.comm.Ialltoall, _bytes(x), _bytes(out), x.nbytes // self.size)

    def reduce_scatter(self, x: Array, out: Array) -> None:
        self._collective("reduce_scatter", self.comm.Ireduce_scatter_block, x, out, out.size)

    def all_reduce(self, x: Array, out: Array) -> None:
        self._collective("all_reduce", self.comm.Iallreduce, x, out, x.size)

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
        self.share("fork", None)
        return self.over_copy_of(self.comm, errors)

    def take_leave(self) -> None:
        """By a message to each rank: unlike a collective, that shows who is late, and mixes with no other."""
        if MPI.Is_finalized():
            return
        peers = [rank for rank in range(self.size) if rank != self.rank]
        with _calling_mpi(self.errors, "close", requests := list[tuple[int, MPI.Request]]()):
            for peer in peers:  # after a failure too, or the others would wait for this rank
                requests += (peer, self.comm.Isend(b"", peer)), (peer, self.comm.Irecv(bytearray(), peer))

            def late() -> list[int]:
                return [peer for peer, request in requests if not request.Test()]

            poll(lambda: self.errors.failure or not late(), self.errors.timeout)
            if ranks := late():
                self.errors.fail(f"close cannot finish: rank {ranks[0]} took over {self.errors.timeout:g} s")

    def close(self) -> None:
        if self.errors.failure is None and not MPI.Is_finalized():
            self.comm.Free()
