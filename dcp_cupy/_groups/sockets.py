"""Ranks that find each other by a `unique_id`, with no MPI. All host values go through rank 0."""

import contextlib
import json
import os
import secrets
import socket
import time
from typing import Any, NoReturn

import numpy as np

from dcp_cupy._arrays import BYTE, Array, integer
from dcp_cupy._error_state import ErrorState
from dcp_cupy._groups.frames import FRAME_BYTES, Connection, FrameError, encode
from dcp_cupy._groups.pulling import SharingTransport
from dcp_cupy._groups.rendezvous import Reception, Rendezvous, call, listen
from dcp_cupy._groups.transport import mismatch

ID_BYTES = 384
_GRACE_SECONDS = 1.0  # lets rank 0, which knows who is missing, speak first
_PIECE_BYTES = FRAME_BYTES // 16  # of an array, from all ranks together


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


def read_id(given: Any) -> Rendezvous:
    if not isinstance(given, bytes | bytearray | memoryview):
        raise TypeError(f"unique_id must be the bytes from dcp.unique_id(), got {type(given).__name__}")
    with contextlib.suppress(TypeError, ValueError):
        kind, secret, host, port = json.loads(bytes(given))
        if kind == "dcp_cupy 1":
            return Rendezvous(bytes.fromhex(secret), str(host), int(port))
    raise ValueError("unique_id must come from dcp.unique_id(); an id of NCCL's own will not do")


class SocketTransport(SharingTransport):
    """Only peers that have shown the secret are listened to, and all that they can send is data."""

    name = "sockets"

    def __init__(self, rendezvous: Rendezvous, rank: int, size: int, errors: ErrorState) -> None:
        super().__init__(rank, size, errors)
        self._rendezvous = rendezvous
        self._connections: dict[int, Connection] = {}  # by the rank at the other end

    @classmethod
    def at(cls, rendezvous: Rendezvous, rank: int, size: int, errors: ErrorState) -> "SocketTransport":
        transport = cls(rendezvous, rank, size, errors)
        if rank:
            transport._call()
        elif size > 1:
            transport._admit(transport._listen(rendezvous))
        return transport

    def fork(self, errors: ErrorState) -> "SocketTransport":
        if self.rank:
            salt, port = self.share("fork", None)[0]
            return self.at(self._rendezvous.derive(salt, port), self.rank, self.size, errors)
        rendezvous = self._rendezvous.derive(salt := secrets.token_bytes(16), port=0)
        with self._listen(rendezvous) as listener:
            self.share("fork", (salt, listener.getsockname()[1] if rendezvous.host else 0))
            transport = SocketTransport(rendezvous, 0, self.size, errors)
            transport._admit(listener)
        return transport

    def share(self, what: str, value: Any) -> list[Any]:
        self.errors.check()
        deadline, peer = time.monotonic() + self.errors.timeout + _GRACE_SECONDS * bool(self.rank), 0
        try:
            if self.rank:
                with contextlib.suppress(ConnectionError):  # rank 0 may have left its reason
                    self._connections[0].write(encode([[what, value]]), deadline)
                everyone = self._receive(0, self.size, deadline)
            else:
                everyone = [[what, value]]
                for peer in range(1, self.size):
                    everyone += self._receive(peer, 1, deadline)
                frame = encode(everyone)
                for peer in range(1, self.size):
                    self._connections[peer].write(frame, deadline)
        except TimeoutError:
            late = "rank 0, or one that it waits for," if self.rank and self.size > 2 else f"rank {peer}"
            self._fail(f"{what} cannot finish: {late} took over {self.errors.timeout:g} s")
        except OSError:
            self._fail(f"{what} cannot finish: rank {peer} has failed or left")
        except FrameError as error:
            self._fail(f"{what} cannot finish: a message between ranks {self.rank} and {peer} {error}")
        except BaseException:
            self.errors.mark_failed(f"{what} was interrupted")
            raise
        if problem := mismatch([doing for doing, _ in everyone]):
            self.errors.fail(problem)
        return [each for _, each in everyone]

    def _receive(self, peer: int, count: int, deadline: float) -> list[Any]:
        """What each of `count` ranks is doing, and its value."""
        match self._connections[peer].receive(deadline):
            case str(reason) if reason:
                self._fail(reason)
            case list(pairs) if len(pairs) == count and all(type(p) is list and len(p) == 2 for p in pairs):
                return pairs
        raise FrameError("is damaged")

    def _share_array(self, what: str, x: Array) -> list[Array]:
        """In pieces, since it may not fit a frame."""
        mine, step = x.view(BYTE), _PIECE_BYTES // self.size
        everyone = np.empty((self.size, x.nbytes), BYTE)
        for at in range(0, x.nbytes, step):
            pieces = self.share(what, own := mine[at : at + step].tobytes())
            if any(type(piece) is not bytes or len(piece) != len(own) for piece in pieces):
                self._fail(f"ranks disagree in {what}: their arrays differ in size")
            everyone[:, at : at + step] = np.frombuffer(b"".join(pieces), BYTE).reshape(self.size, -1)
        return list(everyone.view(x.dtype))

    def take_leave(self) -> None:
        if self.errors.failure is None:
            self.share("close", None)

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    def _fail(self, reason: str) -> NoReturn:
        """Rank 0 tells the others why."""
        for connection in self._connections.values() if self.rank == 0 else ():
            with contextlib.suppress(OSError):
                connection.write(encode(reason), 0)
        self.close()
        self.errors.fail(reason)

    def _listen(self, rendezvous: Rendezvous) -> socket.socket:
        try:
            return listen(rendezvous)
        except OSError as error:
            _, host, port = rendezvous
            where = f"{host}:{port}" if host else "its socket; is another process rank 0?"
            self._fail(f"rank 0 cannot listen on {where} ({error})")

    def _admit(self, listener: socket.socket) -> None:
        deadline = time.monotonic() + self.errors.timeout
        reception = Reception(listener, self._rendezvous)
        try:
            while missing := [rank for rank in range(1, self.size) if rank not in self._connections]:
                connection, rank, size = reception.admit(deadline)
                if size != self.size or rank not in missing:
                    self._connections[-1] = connection
                    sizes = f"size is {self.size} on rank 0 and {size} on rank {rank}"
                    problem = sizes if size != self.size else f"two processes are rank {rank}"
                    self._fail(f"ranks disagree in connect: {problem}")
                self._connections[rank] = connection
        except TimeoutError:
            where = f"; rank 0 listened on {listener.getsockname()[0]}" * bool(self._rendezvous.host)
            self._fail(f"connect cannot finish: rank {missing[0]} took over {self.errors.timeout:g} s{where}")
        except OSError as error:
            self._fail(f"connect cannot finish: rank 0 cannot take calls ({error})")
        finally:
            reception.close()
            listener.close()
            if not self._rendezvous.host and not (name := self._rendezvous.local_name()).startswith("\0"):
                os.unlink(name)

    def _call(self) -> None:
        try:
            deadline = time.monotonic() + self.errors.timeout
            self._connections[0] = call(self._rendezvous, self.rank, self.size, deadline)
        except OSError as error:
            hint = "" if self._rendezvous.host else "; across nodes, give unique_id an address"
            self._fail(
                f"connect cannot finish: rank 0 did not answer in {self.errors.timeout:g} s ({error}){hint}"
            )
