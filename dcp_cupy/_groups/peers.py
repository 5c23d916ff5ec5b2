"""Peer memory: a symmetric buffer that the other ranks' kernels write into. See docs/direct.md."""

import abc
from typing import Any

import cupy
import numpy as np

from dcp_cupy._arrays import BYTE, FLOAT32, Array
from dcp_cupy._constants import BLOCK_THREADS, CHUNK_BYTES, CONTROL_WORDS, MAX_PEERS
from dcp_cupy._error_state import ErrorState, Status, poll
from dcp_cupy._groups import sm_budget
from dcp_cupy._groups.transport import Transport
from dcp_cupy._launches import AT_ONCE
from dcp_cupy._messages import PeerMemory, SymmetricBuffer
from dcp_cupy._ops import for_device
from dcp_cupy._ops.cuda import launcher

_SELF_TEST_SECONDS = 5.0
_SELF_TEST_LAUNCHES = 2

# Memory that a lost rank might still write into, so it can never be used again.
_abandoned: list[object] = []


class NoPeerMemoryError(Exception):
    """Raised on every rank alike."""


class CudaTransport(Transport):
    """A transport that sets up peer memory when it is first asked for."""

    device = "cuda"
    can_have_peers = True
    ranks_share_process = False

    def __init__(self, rank: int, size: int, errors: ErrorState) -> None:
        super().__init__(rank, size, errors)
        self._ops = for_device("cuda")
        self._tried = False
        self._level: int | None = None
        self._recv: Array = None
        self._buffer: SymmetricBuffer | None = None

    @abc.abstractmethod
    def _map_peers(self, recv: Array) -> list[int]:
        """The address of this rank's slot in each rank's buffer. Collective; may raise NoPeerMemoryError."""

    def _unmap_peers(self) -> None:
        """Lets go of as much as `_map_peers` got."""

    def _allocate(self, nbytes: int) -> Any:
        """An IPC handle names a whole allocation, so the buffer comes from no pool."""
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(nbytes), 0)

    def peer_buffer(self) -> SymmetricBuffer | None:
        if not self._tried:
            if self._ops.capturing():
                raise ValueError(
                    "peer memory cannot be set up during a capture: call dcp.reserve or run once first"
                )
            self._tried = True
            try:
                self._buffer = self._open()
            except NoPeerMemoryError as error:
                self.no_peers_because = str(error)
                self._unmap_peers()
                self.share("giving up peer memory", None)  # importers let go before an owner frees
                self._release()
        return self._buffer

    def _open(self) -> SymmetricBuffer:
        if self.size > MAX_PEERS:
            raise NoPeerMemoryError(f"peer memory is for at most {MAX_PEERS} ranks")
        self._ops.warm_up(FLOAT32)
        if self.rank == 0 or not self.ranks_share_process:
            self._level = sm_budget.take_level()
        everyone = self.share("peer set-up", (self._level or 0, launcher.device().sms))
        levels, counts = zip(*everyone, strict=True)
        threads = self.size if self.ranks_share_process else 1
        channels, owns_gpu = sm_budget.channels_at(max(levels), min(counts), threads)

        shape = self.size, 2 * channels * CHUNK_BYTES
        self._recv = cupy.ndarray(shape, BYTE, self._allocate(shape[0] * shape[1]))
        self._recv.data.memset_async(0xFF, self._recv.nbytes)
        control = cupy.zeros(CONTROL_WORDS + channels, np.uint32)
        self.errors.wait(self._ops.idle, "peer set-up")
        peers = PeerMemory(self._map_peers(self._recv), control, self.errors, channels, owns_gpu)
        self._self_test(peers)
        return SymmetricBuffer(self.rank, self._recv, peers=peers)

    def _self_test(self, peers: PeerMemory) -> None:
        """Gathers known values over every channel, in enough rounds to use each buffer twice."""
        trial = self._ops.new_error_state(_SELF_TEST_SECONDS)
        buffer = SymmetricBuffer(self.rank, self._recv, peers=peers._replace(errors=trial))
        shape = _SELF_TEST_LAUNCHES, 2 * peers.channels, 1, 4 * BLOCK_THREADS
        pattern = np.arange(np.prod(shape), dtype=FLOAT32).reshape(shape)
        mine = cupy.asarray(pattern + self.rank)
        gathered = cupy.empty((_SELF_TEST_LAUNCHES, self.size, *shape[1:]), FLOAT32)
        ranks = self.share("the peer self-test", self.rank)
        for part, out in zip(mine, gathered, strict=True):
            self.meet("the peer self-test")
            self._ops.send(AT_ONCE, [part], out, buffer, None)
            self.meet("the peer self-test")
        if not poll(self._ops.idle, 2 * _SELF_TEST_SECONDS + self.errors.timeout):
            self.errors.fail("the peer self-test did not end")
        right = all(np.array_equal(gathered[:, i].get(), pattern + rank) for i, rank in enumerate(ranks))
        verdict = "timed out" if trial.status[Status.SILENT_RANK] else None if right else "gave wrong values"
        for rank, problem in enumerate(self.share("the peer self-test", verdict)):
            if problem:
                raise NoPeerMemoryError(f"the peer memory self-test {problem} on rank {rank}")

    def close(self) -> None:
        if self.errors.failure is not None and self._recv is not None:
            _abandoned.append(self._recv)
        self._release()

    def _release(self) -> None:
        sm_budget.give_back(self._level)
        self._level = self._recv = self._buffer = None
