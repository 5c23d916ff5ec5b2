"""Saves dumps in each form, and runs `dcp-cupy verify` on them."""

import contextlib
import io
import json

import numpy as np
from safetensors.numpy import save_file

from dcp_cupy._cli import main

FORMS = "npz", "compressed", "safetensors", "folder"


def save(path, arrays, form="npz"):
    path.parent.mkdir(parents=True, exist_ok=True)
    if form == "folder":
        path.mkdir(exist_ok=True)
        for name, array in arrays.items():
            np.save(path / f"{name}.npy", array)
    elif form == "safetensors":
        save_file({name: np.array(array, order="C") for name, array in arrays.items()}, path)
    else:
        with path.open("wb") as file:
            (np.savez if form == "npz" else np.savez_compressed)(file, **arrays)
    return path


def save_ranks(folder, shards, pattern="rank{}.npz", form="npz"):
    """Gives the paths in the order in which a shell would."""
    return sorted((save(folder / pattern.format(i), each, form) for i, each in enumerate(shards)), key=str)


def verify(*arguments):
    """The exit status and the JSON. A traceback fails the test, though it too exits with 2."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(["verify", "--json", *map(str, arguments)])
    assert "Traceback" not in err.getvalue(), err.getvalue()
    return status, json.loads(out.getvalue())


def refusal(*arguments):
    status, found = verify(*arguments)
    assert status == 2, found
    return found["error"]


def only(arrays, *names):
    return {name: arrays[name] for name in names}


def without_stages(arrays):
    return only(arrays, *(name for name in arrays if name not in ("partials", "lses")))
