"""Peer memory: inboxes that the other ranks' kernels write into. See docs/direct.md."""

import abc
import dataclasses
import itertools
import threading

import cupy
import numpy as np

from dcp_cupy._arrays import BYTE, FLOAT32, Array
from dcp_cupy._groups.transport import Transport
from dcp_cupy._mailbox import Mailbox, PeerLinks
from dcp_cupy._ops import for_device
from dcp_cupy._ops.cuda import launcher, memory
from dcp_cupy._ops.cuda.parcels import BUFFER_BYTES
from dcp_cupy._ops.cuda.programs import SEND_BLOCKS, THREADS
from dcp_cupy._watch import SILENT_RANK, Watch, poll

_MOST_PEERS = 32  # as in `Mailbox` of kernels/common/args.cuh
_SELF_TEST_SECONDS = 5.0
_SELF_TEST_LAUNCHES = 2

# Memory that a lost rank might still write into, so it can never be used again.
_abandoned: list[object] = []


class NoPeerMemoryError(Exception):
    """Raised on every rank alike."""


class _Seats:
    """Divides the GPU among this process's groups, so that waiting blocks can never fill it between them.

    Seat n may have 1 / 2**(n + 1) of the processors. Seat 0 alone may instead be greedy and take them all.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._taken: set[int] = set()

    def take(self) -> int:
        with self._lock:
            seat = next(n for n in itertools.count() if n not in self._taken)
            self._taken.add(seat)
            return seat

    def leave(self, seat: int | None) -> None:
        with self._lock:
            self._taken.discard(-1 if seat is None else seat)


_seats = _Seats()


class CudaTransport(Transport):
    """A transport that sets up peer memory when it is first asked for."""

    device = "cuda"
    ranks_share_process = False

    def __init__(self, rank: int, size: int, watch: Watch) -> None:
        super().__init__(rank, size, watch)
        self._ops = for_device("cuda")
        self._tried = False
        self._seat: int | None = None
        self._inbox: Array = None
        self._mailbox: Mailbox | None = None

    @abc.abstractmethod
    def _map_inboxes(self, inbox: Array) -> list[int]:
        """The address of this rank's slot in each rank's inbox. Collective; may raise NoPeerMemoryError."""

    def peer_mailbox(self) -> Mailbox | None:
        if not self._tried:
            if self._ops.capturing():
                raise ValueError(
                    "peer memory cannot be set up during a capture: call dcp.reserve or run once first"
                )
            self._tried = True
            try:
                self._mailbox = self._open()
            except NoPeerMemoryError as error:
                self.no_peers_because = str(error)
        return self._mailbox

    def _open(self) -> Mailbox:
        if self.size > _MOST_PEERS:
            raise NoPeerMemoryError(f"peer memory is for at most {_MOST_PEERS} ranks")
        self._ops.warm_up(FLOAT32)
        if self.rank == 0 or not self.ranks_share_process:
            self._seat = _seats.take()
        seats, counts = zip(
            *self.share("peer set-up", (self._seat or 0, launcher.card().processors)), strict=True
        )
        greedy = max(seats) == 0 and not self.ranks_share_process
        fair_share = (min(counts) >> max(seats) + 1) // (self.size if self.ranks_share_process else 1)
        channels = SEND_BLOCKS * min(counts) if greedy else max(1, fair_share)

        # An IPC handle names a whole allocation, so this one comes from no pool.
        shape = self.size, 2 * channels * BUFFER_BYTES
        self._inbox = cupy.ndarray(
            shape, BYTE, cupy.cuda.MemoryPointer(cupy.cuda.Memory(shape[0] * shape[1]), 0)
        )
        self._inbox.data.memset_async(0xFF, self._inbox.nbytes)
        control = cupy.zeros(1 + channels, np.uint32)
        self.watch.wait(self._ops.idle, "peer set-up")
        destinations = self._map_inboxes(self._inbox)
        status = memory.seen_from_device(self.watch.status)
        links = PeerLinks(destinations, control, status, channels, greedy, self.watch.timeout)
        self._self_test(links)
        return Mailbox(self.rank, self._inbox, peers=links)

    def _self_test(self, links: PeerLinks) -> None:
        """Gathers known values over every channel, in enough rounds to use each buffer twice."""
        trial = self._ops.new_watch(_SELF_TEST_SECONDS)
        links = dataclasses.replace(
            links, status=memory.seen_from_device(trial.status), patience=trial.timeout
        )
        mailbox = Mailbox(self.rank, self._inbox, peers=links)
        shape = _SELF_TEST_LAUNCHES, 2 * links.channels, 1, 4 * THREADS
        pattern = np.arange(np.prod(shape), dtype=FLOAT32).reshape(shape)
        mine = cupy.asarray(pattern + self.rank)
        gathered = cupy.empty((_SELF_TEST_LAUNCHES, self.size, *shape[1:]), FLOAT32)
        ranks = self.share("the peer self-test", self.rank)
        for part, out in zip(mine, gathered, strict=True):
            with self.together("the peer self-test"):
                self._ops.send([part], out, mailbox, None)
        if not poll(self._ops.idle, 2 * _SELF_TEST_SECONDS + self.watch.timeout):
            self.watch.fail("the peer self-test did not end")
        right = all(np.array_equal(gathered[:, i].get(), pattern + rank) for i, rank in enumerate(ranks))
        verdict = "timed out" if trial.status[SILENT_RANK] else None if right else "gave wrong values"
        for rank, problem in enumerate(self.share("the peer self-test", verdict)):
            if problem:
                raise NoPeerMemoryError(f"the peer memory self-test {problem} on rank {rank}")

    def close(self) -> None:
        if self.watch.failure is not None and self._inbox is not None:
            _abandoned.append(self._inbox)
        _seats.leave(self._seat)
        self._seat = self._inbox = self._mailbox = None
