"""Ranks that find each other by a `unique_id`, with no MPI. All host values go through rank 0."""

import contextlib
import json
import os
import pickle
import secrets
import socket
import time
from typing import Any, NoReturn

from dcp_cupy._arrays import integer
from dcp_cupy._groups import links
from dcp_cupy._groups.links import Link, Venue
from dcp_cupy._groups.pulling import SharingTransport
from dcp_cupy._groups.transport import mismatch
from dcp_cupy._watch import Watch

ID_BYTES = 384
_GRACE_SECONDS = 1.0  # lets rank 0, which knows who is missing, speak first


def unique_id(address: tuple[str, int] | None = None) -> bytes:
    """What the ranks of one group give to `connect`. Any process may make it; it is a secret.

    Args:
        address: for ranks on several nodes, a `(host, port)` of rank 0's node that it can listen on and
            that all can reach. Without one, no port is opened and the ranks must share a node.
    """
    host, port = "", 0
    if address is not None:
        if not isinstance(address, tuple | list) or len(address) != 2 or not isinstance(address[0], str):
            raise TypeError(f"address must be a pair (host, port), got {address!r}")
        host, port = address[0], integer("the port", address[1], most=65535)
        if not 0 < len(json.dumps(host)) - 2 <= 255:
            raise ValueError(f"the host must have 1 to 255 characters, got {host!r}")
    return json.dumps(["dcp_cupy 1", secrets.token_hex(24), host, port]).encode().ljust(ID_BYTES)


def read_id(given: Any) -> Venue:
    if not isinstance(given, bytes | bytearray | memoryview):
        raise TypeError(f"unique_id must be the bytes from dcp.unique_id(), got {type(given).__name__}")
    with contextlib.suppress(TypeError, ValueError):
        kind, secret, host, port = json.loads(bytes(given))
        if kind == "dcp_cupy 1":
            return Venue(bytes.fromhex(secret), str(host), int(port))
    raise ValueError("unique_id must come from dcp.unique_id(); an id of NCCL's own will not do")


class SocketTransport(SharingTransport):
    """Only peers that have shown the secret are listened to, and they are trusted."""

    name = "sockets"

    def __init__(self, venue: Venue, rank: int, size: int, watch: Watch) -> None:
        super().__init__(rank, size, watch)
        self._venue = venue
        self._links: dict[int, Link] = {}  # by the rank at the other end

    @classmethod
    def at(cls, venue: Venue, rank: int, size: int, watch: Watch) -> "SocketTransport":
        transport = cls(venue, rank, size, watch)
        if rank:
            transport._call()
        elif size > 1:
            transport._admit(transport._listen(venue))
        return transport

    def fork(self, watch: Watch) -> "SocketTransport":
        venue = self._venue._replace(secret=secrets.token_bytes(24), port=0)
        if self.rank:
            return self.at(self.share("fork", None)[0], self.rank, self.size, watch)
        with self._listen(venue) as listener:
            venue = venue._replace(port=listener.getsockname()[1] if venue.host else 0)
            self.share("fork", venue)
            transport = SocketTransport(venue, 0, self.size, watch)
            transport._admit(listener)
        return transport

    def share(self, what: str, value: Any) -> list[Any]:
        self.watch.check()
        deadline, peer = time.monotonic() + self.watch.timeout + _GRACE_SECONDS * bool(self.rank), 0
        try:
            if self.rank:
                with contextlib.suppress(ConnectionError):  # rank 0 may have left its reason
                    self._links[0].send(pickle.dumps((what, value)), deadline)
                everyone = pickle.loads(self._links[0].receive(deadline))
            else:
                everyone = [(what, value)]
                for peer in range(1, self.size):
                    everyone.append(pickle.loads(self._links[peer].receive(deadline)))
                frame = pickle.dumps(everyone)
                for peer in range(1, self.size):
                    self._links[peer].send(frame, deadline)
        except TimeoutError:
            late = "rank 0, or one that it waits for," if self.rank and self.size > 2 else f"rank {peer}"
            self._fail(f"{what} cannot finish: {late} took over {self.watch.timeout:g} s")
        except OSError:
            self._fail(f"{what} cannot finish: rank {peer} has failed or left")
        except BaseException:
            self.watch.mark_failed(f"{what} was interrupted")
            raise
        if problem := everyone if isinstance(everyone, str) else mismatch([doing for doing, _ in everyone]):
            self.watch.fail(problem)
        return [each for _, each in everyone]

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()

    def _fail(self, reason: str) -> NoReturn:
        """Rank 0 tells the others why."""
        for link in self._links.values() if self.rank == 0 else ():
            with contextlib.suppress(OSError):
                link.send(pickle.dumps(reason), 0)
        self.close()
        self.watch.fail(reason)

    def _listen(self, venue: Venue) -> socket.socket:
        try:
            return links.listen(venue)
        except OSError as error:
            where = f"{venue.host}:{venue.port}" if venue.host else "its socket; is another process rank 0?"
            self._fail(f"rank 0 cannot listen on {where} ({error})")

    def _admit(self, listener: socket.socket) -> None:
        deadline = time.monotonic() + self.watch.timeout
        try:
            while missing := [rank for rank in range(1, self.size) if rank not in self._links]:
                link, rank, size = links.admit(listener, self._venue, deadline)
                if size != self.size or rank not in missing:
                    self._links[-1] = link
                    sizes = f"size is {self.size} on rank 0 and {size} on rank {rank}"
                    problem = sizes if size != self.size else f"two processes are rank {rank}"
                    self._fail(f"ranks disagree in connect: {problem}")
                self._links[rank] = link
        except TimeoutError:
            where = f"; rank 0 listened on {listener.getsockname()[0]}" * bool(self._venue.host)
            self._fail(f"connect cannot finish: rank {missing[0]} took over {self.watch.timeout:g} s{where}")
        finally:
            listener.close()
            if not self._venue.host and not (name := self._venue.local_name()).startswith("\0"):
                os.unlink(name)

    def _call(self) -> None:
        try:
            self._links[0] = links.call(
                self._venue, self.rank, self.size, time.monotonic() + self.watch.timeout
            )
        except OSError as error:
            hint = "" if self._venue.host else "; across nodes, give unique_id an address"
            self._fail(
                f"connect cannot finish: rank 0 did not answer in {self.watch.timeout:g} s ({error}){hint}"
            )
