"""Sockets between rank 0 and each other rank, for groups without MPI: how they are made, and their frames."""

import contextlib
import hashlib
import hmac
import os
import socket
import struct
import sys
import tempfile
import time
from typing import NamedTuple

_LENGTH, _RANK = struct.Struct("!Q"), struct.Struct("!II")
_PROOF_BYTES = 32
_GREETING_SECONDS = 2.0  # so that a stranger who says nothing cannot keep the ranks out
_RETRY_SECONDS = 0.02
_LONGEST_SECONDS = 2e6  # that a socket can wait


def _left(deadline: float) -> float:
    return min(max(deadline - time.monotonic(), 1e-3), _LONGEST_SECONDS)


class Rendezvous(NamedTuple):
    """Where rank 0 listens. Without a host it is a local socket, named after the secret."""

    secret: bytes
    host: str = ""
    port: int = 0

    def proof(self, role: str) -> bytes:
        return hashlib.sha256(self.secret + role.encode()).digest()

    def local_name(self) -> str:
        name = f"dcp-cupy-{self.proof('name').hex()[:24]}"
        return f"\0{name}" if sys.platform == "linux" else os.path.join(tempfile.gettempdir(), name)


class Connection:
    """Raises TimeoutError at a deadline, and another OSError if the peer has gone."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, frame: bytes, deadline: float) -> None:
        self._socket.settimeout(_left(deadline))
        self._socket.sendall(_LENGTH.pack(len(frame)) + frame)

    def receive(self, deadline: float, most: int = sys.maxsize) -> bytearray:
        (size,) = _LENGTH.unpack(self._read(_LENGTH.size, deadline))
        if size > most:
            raise ConnectionError("it is no rank")
        return self._read(size, deadline)

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int, deadline: float) -> bytearray:
        rest = memoryview(data := bytearray(size))
        while rest:
            self._socket.settimeout(_left(deadline))
            if not (count := self._socket.recv_into(rest)):
                raise ConnectionError("it closed its end")
            rest = rest[count:]
        return data


def listen(rendezvous: Rendezvous) -> socket.socket:
    if rendezvous.host:
        family, *_, address = socket.getaddrinfo(rendezvous.host, rendezvous.port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family)
    return socket.create_server(rendezvous.local_name(), family=socket.AF_UNIX)


def admit(listener: socket.socket, rendezvous: Rendezvous, deadline: float) -> tuple[Connection, int, int]:
    """The next caller who knows the secret, with the rank and the size that it gives. Others are dropped."""
    while time.monotonic() < deadline:
        listener.settimeout(_left(deadline))
        connection = Connection(listener.accept()[0])
        with contextlib.suppress(OSError):
            hello = connection.receive(time.monotonic() + _GREETING_SECONDS, _PROOF_BYTES + _RANK.size)
            if hmac.compare_digest(hello[: -_RANK.size], rendezvous.proof("caller")):
                connection.send(rendezvous.proof("listener"), deadline)
                rank, size = _RANK.unpack(hello[-_RANK.size :])
                return connection, rank, size
        connection.close()
    raise TimeoutError


def call(rendezvous: Rendezvous, rank: int, size: int, deadline: float) -> Connection:
    """Keeps trying until the deadline, since rank 0 may start last."""
    while True:
        with contextlib.ExitStack() as on_failure:
            try:
                if rendezvous.host:
                    left = min(_left(deadline), _GREETING_SECONDS)  # for each of the host's addresses
                    sock = on_failure.enter_context(socket.create_connection(rendezvous[1:], left))
                else:
                    sock = on_failure.enter_context(socket.socket(socket.AF_UNIX))
                    sock.setblocking(False)
                    sock.connect(rendezvous.local_name())
                connection = Connection(sock)
                connection.send(rendezvous.proof("caller") + _RANK.pack(rank, size), deadline)
                proof = connection.receive(deadline, _PROOF_BYTES)
                if not hmac.compare_digest(proof, rendezvous.proof("listener")):
                    raise ConnectionError("something else listens there")
                on_failure.pop_all()
                return connection
            except OSError:
                if time.monotonic() > deadline:
                    raise
        time.sleep(_RETRY_SECONDS)
