"""What `connect` does with callers that are no ranks, and with values that are no data. All on loopback."""

import contextlib
import json
import os
import select
import socket

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.sockets import connected, dial, free_address, ranks_of


def total(group):
    return group.all_reduce(np.array([group.rank + 1])).item()


@pytest.mark.parametrize(("count", "said"), [(30, b""), (30, b"\0"), (200, b"")])
def test_idle_connections_keep_no_rank_out(count, said):
    address = free_address()
    with ranks_of(dcp.unique_id(address), 3, total, timeout=5) as start, contextlib.ExitStack() as idle:
        first = start(0)
        for _ in range(count):
            idle.enter_context(dial(address)).sendall(said)
        assert [rank.result() for rank in (first, start(1), start(2))] == [6] * 3


def overheard(unique_id, address, fn):
    """Runs two ranks that talk through a relay. Returns what each sent, and rank 0's result."""
    with socket.create_server(("127.0.0.1", 0)) as relay:
        relay.settimeout(20)
        detour = json.dumps([*json.loads(unique_id)[:2], *relay.getsockname()]).encode()
        with ranks_of(unique_id, 2, fn) as start, ranks_of(detour, 2, fn) as start_at_relay:
            first, _ = start(0), start_at_relay(1)
            with dial(address) as zero, relay.accept()[0] as one:
                sent, other = {zero: b"", one: b""}, {zero: one, one: zero}
                while data := (end := select.select([zero, one], [], [], 20)[0][0]).recv(2**16):
                    sent[end] += data
                    other[end].sendall(data)
            return sent[zero], sent[one], first.result()


def test_a_recording_of_a_rank_is_not_admitted():
    unique_id = dcp.unique_id(address := free_address())
    _, recording, _ = overheard(unique_id, address, total)
    with ranks_of(unique_id, 2, total, timeout=5) as start:
        first = start(0)
        with dial(address) as stranger, contextlib.suppress(ConnectionError):
            stranger.sendall(recording)
            while stranger.recv(2**16):  # until rank 0 hangs up
                pass
        assert not first.done()
        assert (start(1).result(), first.result()) == (3, 3)


def test_a_recording_of_rank_0_is_not_believed():
    unique_id = dcp.unique_id(address := free_address())
    recording, *_ = overheard(unique_id, address, total)
    with socket.create_server(address) as stranger, ranks_of(unique_id, 2, total, timeout=1) as start:
        stranger.settimeout(20)
        second = start(1)
        with stranger.accept()[0] as caller, pytest.raises(dcp.GroupError, match="rank 0 did not answer"):
            caller.sendall(recording)
            second.result()


def test_the_secret_of_a_fork_is_not_sent():
    def secret_of_a_fork(group):
        return group.fork()._context.transport._rendezvous.secret

    address = free_address()
    *recordings, secret = overheard(dcp.unique_id(address), address, secret_of_a_fork)
    assert not [each for each in recordings if secret in each or secret.hex().encode() in each]


def test_a_value_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (tmp_path / "unpickled",)

    def share_it(group):
        with pytest.raises(dcp.GroupError) as caught:
            group._context.transport.share("a trap", Trap() if group.rank else None)
        return str(caught.value)

    assert "holds a Trap, which is not plain data" in connected(2, share_it)[1]
    assert not list(tmp_path.iterdir())
