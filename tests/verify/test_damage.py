"""Whatever has happened to a dump, the answer is a verdict, or a refusal in one line that names the file."""

import io
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.support.dumps import FORMS, refusal, save, save_ranks, verify
from tests.support.engine import Engine

ENGINE = Engine(ranks=2, length=6, tokens=2, heads=2, kv_heads=1, dim=4, dtype="float32", sinks=True)
DUMPS = {"whole": [ENGINE.run()], "by rank": list(ENGINE.by_rank())}
EXAMPLES = settings(max_examples=60)

# Random bytes, and ones that mean something in a header.
INSERTS = st.binary(max_size=4) | st.sampled_from([b"\xff" * 4, b"9" * 12, b"-", b"0", b"O", b"(", b"\n"])
ODD_ARRAYS = arrays.arrays(
    arrays.scalar_dtypes() | st.sampled_from(["f4", "i8", "U1"]),
    arrays.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=3),
)


@st.composite
def damaged_bytes(draw, content):
    at, new = draw(st.integers(0, len(content) - 1)), draw(INSERTS)
    lost = draw(st.sampled_from([len(new), len(new), 0, 1, len(content)]))
    return content[:at] + new + content[at + lost :]


@st.composite
def damaged_array(draw, array):
    """Another array altogether, or this one with another shape, or with one extreme value."""
    extremes = [-(2**63), -1, 0, 2**31 - 1, 2**63 - 1] if array.dtype.kind == "i" else [np.nan, np.inf, -3e38]
    spoilt = array.copy()
    spoilt.flat[draw(st.integers(0, array.size - 1))] = draw(st.sampled_from(extremes))
    part = array[draw(arrays.basic_indices(array.shape, allow_newaxis=True))]
    return draw(ODD_ARRAYS | st.sampled_from([spoilt, part, array.T, array.reshape(-1)]))


def status_of(paths):
    status, found = verify(*paths)
    if status == 2:
        assert str(paths[0].parent) in found["error"] and len(found["error"].splitlines()) == 1
    return status


@pytest.mark.parametrize("form", FORMS)
@EXAMPLES
@given(st.data())
def test_damaged_bytes(form, data):
    with tempfile.TemporaryDirectory() as folder:
        paths = save_ranks(Path(folder), DUMPS[data.draw(st.sampled_from(list(DUMPS)))], "rank{}", form)
        file = data.draw(st.sampled_from(sorted(x for x in Path(folder).rglob("*") if x.is_file())))
        file.write_bytes(data.draw(damaged_bytes(file.read_bytes())))
        has_checksums = form in ("npz", "compressed")  # so damage is never blamed on the engine
        assert status_of(paths) in ((0, 2) if has_checksums else (0, 1, 2))


@pytest.mark.parametrize("kind", DUMPS)
@EXAMPLES
@given(st.data())
def test_damaged_arrays(kind, data):
    name = data.draw(st.sampled_from(list(DUMPS[kind][0])))
    change = {name: data.draw(damaged_array(DUMPS[kind][0][name]))}
    spared = data.draw(st.sampled_from([None, *range(1, len(DUMPS[kind]))]))
    with tempfile.TemporaryDirectory() as folder:
        files = [each if rank == spared else each | change for rank, each in enumerate(DUMPS[kind])]
        assert status_of(save_ranks(Path(folder), files)) in (0, 1, 2)


def test_a_header_that_claims_more_than_there_is(tmp_path):
    header, path = io.BytesIO(), save(tmp_path / "dump.npz", {"k": np.ones((1, 4)), "out": np.ones((1, 4))})
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (2**40,)})
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("q.npy", header.getvalue())
    assert f"its header claims float32 [{2**40}], which is {2**42} bytes, but 0 follow" in refusal(path)


@pytest.mark.parametrize(("entry", "offset"), [(b"sinks.npy", 0), (b"lses.npy", -14), (b"lses.npy", -15)])
def test_an_array_is_not_lost_from_an_archives_list(tmp_path, entry, offset):
    """The list has no checksum. These bytes are a name, and lengths that can swallow the next entry."""
    content = bytearray((path := save(tmp_path / "dump.npz", ENGINE.run())).read_bytes())
    content[content.rindex(entry) + offset] = ord("9")
    path.write_bytes(content)
    assert "cut short or damaged" in refusal(path)
