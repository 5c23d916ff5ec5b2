"""The frames of `connect`: plain data arrives as it was sent, and anything else is refused cleanly."""

import contextlib
import math
import pickle
import socket
import struct
import time

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import dcp_cupy as dcp
from dcp_cupy._error_state import ErrorState
from dcp_cupy._groups import sockets
from dcp_cupy._groups.frames import FRAME_BYTES, Connection, FrameError, encode
from dcp_cupy._groups.placement import Sight
from dcp_cupy._groups.rendezvous import Rendezvous
from tests.support.collectives import check_collectives
from tests.support.disagreements import ALWAYS, WITH_CHECK, check_disagreement
from tests.support.sockets import connected

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab"), inner, max_size=3),
    max_leaves=6,
)


@contextlib.contextmanager
def arriving(data):
    """A connection whose peer has sent `data` and will send no more."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.settimeout(5)
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        yield Connection(ours)


def received(data):
    with arriving(data) as connection:
        return connection.receive(time.monotonic() + 5)


def framed(text, contents=b""):
    return struct.pack("!II", len(text), len(contents)) + text + contents


def is_plain(value):
    if type(value) in (list, dict):
        return all(map(is_plain, value.values() if type(value) is dict else value))
    return type(value) in (type(None), bool, int, float, str, bytes)


@st.composite
def damaged(draw, values):
    """A frame in which some runs of bytes have been changed, dropped or added."""
    data = bytearray(encode(draw(values)))
    for _ in range(draw(st.integers(1, 3))):
        at, new = draw(st.integers(0, len(data))), draw(st.binary(max_size=3) | st.sampled_from(b'[]{}",-9'))
        new = bytes([new]) if isinstance(new, int) else new
        data[at : at + draw(st.sampled_from([len(new), 0, 1, len(data)]))] = new
    return bytes(data)


@given(VALUES)
@example([math.inf, "\udc80", b"", 2**70])
def test_plain_data_arrives_as_it_was_sent(value):
    assert repr(received(encode(value))) == repr(value)


def test_a_tuple_arrives_as_a_list():
    sight = Sight(["00" * 16, "ff" * 16], 1, None)
    assert Sight(*received(encode(sight))) == sight


@given(damaged(VALUES) | st.binary() | st.builds(framed, st.binary(), st.binary()))
def test_damage_gives_data_or_a_refusal(data):
    with contextlib.suppress(FrameError, ConnectionError):
        assert is_plain(received(data))


@pytest.mark.parametrize("rank", [0, 1])
@given(data=st.data())
def test_damage_gives_values_or_fails_the_group(rank, data):
    messages = st.lists(st.tuples(st.just("plan"), VALUES), min_size=rank + 1, max_size=rank + 1)
    transport = sockets.SocketTransport(Rendezvous(b""), rank, 2, ErrorState(5))
    with arriving(data.draw(damaged(messages) | VALUES.map(encode))) as transport._connections[1 - rank]:
        try:
            values = transport.share("plan", None)
        except dcp.GroupError as error:
            assert transport.errors.failure == str(error)
        else:
            assert len(values) == 2 and is_plain(values)


NO_FRAMES = {
    "a pickle": framed(pickle.dumps(print)),
    "deep nesting": framed(b"[" * 100_000),  # left open, since the deepest that parses differs by Python
    "a long number": framed(b"9" * 5000),
    "bytes left over": framed(b"null", b"ab"),
    **{
        f"a length of {length}": framed(f'{{"$bytes": {length}}}'.encode(), b"ab")
        for length in (3, -1, 10**30, 2.0, "null", '"2"')
    },
}


@pytest.mark.parametrize("name", NO_FRAMES)
def test_what_is_no_frame_is_refused(name):
    with pytest.raises(FrameError, match="is damaged"):
        received(NO_FRAMES[name])


def test_a_frame_over_the_limit_is_neither_read_nor_sent():
    for lengths in (FRAME_BYTES, 1), (2**32 - 1, 2**32 - 1):
        with pytest.raises(FrameError, match=f"the limit is {FRAME_BYTES}"):
            received(struct.pack("!II", *lengths))
    with pytest.raises(dcp.GroupError, match=f"the limit is {FRAME_BYTES}"):
        connected(2, lambda group: group._context.transport.share("plan", bytes(FRAME_BYTES // 2)))


def test_arrays_larger_than_a_frame():
    inputs = np.random.default_rng(0).integers(0, 2**16, (2, FRAME_BYTES // 2 + 1), np.uint16)
    for gathered in connected(2, lambda group: group.all_gather(inputs[group.rank])):
        assert np.array_equal(gathered, inputs.reshape(-1))


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_pieces_that_end_within_an_element(dtype, monkeypatch):
    monkeypatch.setattr(sockets, "_PIECE_BYTES", 3 * 7)
    connected(3, lambda group: check_collectives(group, dtype, "odd"))


def test_arrays_whose_elements_differ_in_size():
    with pytest.raises(dcp.GroupError, match="ranks disagree"):
        connected(2, lambda group: group.all_gather(np.zeros(2, f"S{1 + group.rank}")))


@pytest.mark.parametrize("name", [*ALWAYS, *WITH_CHECK])
def test_the_facts_of_a_disagreement_are_plain_data(name):
    connected(2, lambda group: check_disagreement(group, name), check=name in WITH_CHECK)
