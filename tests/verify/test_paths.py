"""Where a dump may lie: ranks in the names of folders, and folders of .npy files."""

import os

import numpy as np
import pytest

from tests.support.dumps import refusal, save, save_ranks, verify
from tests.support.engine import Engine

SIXTEEN = list(Engine(ranks=16, heads=16, tokens=1, dim=8, length=40).by_rank())
FOUR = list(Engine().by_rank())


@pytest.mark.parametrize(
    "pattern", ["w/rank{}/dump.npz", "w/{}/layer7.npz", "rank3/tp_rank_{}/step2/dump.npz", "rank3/gpu{}.npz"]
)
def test_the_rank_may_be_in_any_part_of_the_path(tmp_path, pattern):
    assert verify(*save_ranks(tmp_path, SIXTEEN, pattern))[0] == 0


def test_paths_may_be_relative_to_a_ranks_folder(tmp_path, monkeypatch):
    paths = save_ranks(tmp_path, FOUR, "rank{}/dump.npz")
    monkeypatch.chdir(paths[0].parent)
    assert verify(*map(os.path.relpath, reversed(paths)))[0] == 0


@pytest.mark.parametrize(
    "folders", [["a/rank0", "a/rank1", "b/rank0", "b/rank1"], ["rank0", "rank1", "rank4", "rank5"], "dcba"]
)
def test_folders_that_do_not_count_the_ranks_keep_their_order(tmp_path, folders):
    paths = [save(tmp_path / name / "dump.npz", each) for name, each in zip(folders, FOUR, strict=True)]
    assert verify(*paths)[0] == 0


@pytest.mark.parametrize("pattern", ["rank{}/dump.npz", "rank{}.npz"])
def test_a_rank_that_is_missing_or_there_twice(tmp_path, pattern):
    a, b, _, d = save_ranks(tmp_path, FOUR, pattern)
    assert "one file for each rank, got ranks [0, 1, 3]" in refusal(a, b, d)
    assert "one file for each rank, got ranks [0, 1, 1, 3]" in refusal(a, b, b, d)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda a: {name: x for name, x in a.items() if name != "out"},
        lambda a: a | {"q": a["q"][..., :9]},
        lambda a: a | {"q": a["q"][1:]},
        lambda a: a | {"q": a["q"].view("u1")},
        lambda a: a | {"partial": a["partial"][1:]},
        lambda a: a | {"k_cache": a["k_cache"][..., :9]},
        lambda a: a | {"block_table": a["block_table"] + 99},
        lambda a: a | {"block_table": a["block_table"] * 1.0},
        lambda a: a | {"seq_lens": [-1]},
        lambda a: a | {"seq_lens": [61, 61]},
    ],
)
def test_an_error_names_the_whole_path_of_the_file_at_fault(tmp_path, spoil):
    paths = save_ranks(tmp_path, [*FOUR[:2], spoil(FOUR[2]), FOUR[3]], "rank{}/dump.npz")
    assert str(tmp_path / "rank2/dump.npz") in refusal(*paths)


def test_an_error_in_one_requests_file_names_it(tmp_path):
    arrays = Engine().run()
    path = save(tmp_path / "dump.npz", arrays | {"out": arrays["out"][1:]})
    assert refusal(path) == f"{path}: out must have shape [3, 8, 64], got [2, 8, 64]"


def test_a_folder_of_npy_files_is_a_dump(tmp_path):
    folder = save(tmp_path / "dump", Engine().run() | {"config": np.array({"a": 1})}, "folder")
    (folder / "notes.txt").write_text("layer 7")
    status, found = verify(folder)
    assert (status, found["dtype"], found["notes"]) == (0, "bfloat16", ["not used: config"])
    assert verify(folder) == verify(save(tmp_path / "a.npz", Engine().run() | {"config": np.ones(1)}))
    assert verify(save(folder, Engine(fault="scale").run(), "folder"))[1]["cause"] == "wrong scale"
    np.save(folder / "q.npy", np.array([{}]))
    assert f"{folder / 'q.npy'} as .npy: it holds Python objects" in refusal(folder)
    assert "give the folder" in refusal(folder / "k.npy", folder / "v.npy")


def test_a_folder_for_each_rank(tmp_path):
    paths = save_ranks(tmp_path, SIXTEEN, "rank{}", "folder")
    assert verify(*paths)[0] == 0
    assert verify(*paths[1:], save(tmp_path / "rank0.npz", SIXTEEN[0]))[0] == 0
    assert f"give {tmp_path}/*" in refusal(tmp_path)


def test_bits_in_the_other_byte_order(tmp_path):
    arrays = Engine().run()
    arrays["k"] = arrays["k"].view("u2").astype(">u2")
    assert verify(save(tmp_path / "dump.npz", arrays), "--dtype", "bfloat16")[0] == 0


@pytest.mark.timeout(10)
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "dump.npz")
    assert "neither a regular file nor a folder" in refusal(tmp_path / "dump.npz")
