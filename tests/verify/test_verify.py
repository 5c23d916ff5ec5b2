"""`dcp-cupy verify` and `assert_attention_close` on right results, and on planted faults."""

import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import dcp_cupy as dcp
from dcp_cupy._cli import main
from dcp_cupy.testing import assert_attention_close
from tests.support.engine import Engine
from tests.support.harness import module_of

# The fault, what it needs, and then its first wrong stage, its rank and its cause.
PLANTED = [
    ("LSE in base 2", {}, "lses", 0, "wrong LSE base"),
    ("exp2", {}, "merge", 0, "wrong LSE base"),
    ("LSE in bfloat16", {"length": 900}, "lses", 0, "LSE rounded to 16 bits"),
    ("LSE sent in bfloat16", {"dtype": "float16"}, "merge", 0, "LSE rounded to 16 bits"),
    ("lengths of interleave 16", {"length": 40}, "partials", 2, "wrong interleave"),
    ("local causal", {"tokens": 6}, "partials", 0, "causal mask from local lengths"),
    ("local window", {"window": 9}, "partials", 0, "window per shard"),
    ("sink in shards", {"sinks": True}, "partials", 0, "sink counted per rank"),
    ("sink W times", {"sinks": True}, "merge", 0, "sink counted per rank"),
    ("heads dealt in turn", {}, "merge", 0, "wrong head order"),
    ("KV heads in turn", {}, "partials", 0, "wrong head order"),
    ("scale", {}, "partials", 0, "wrong scale"),
    ("rank 2 dropped", {}, "merge", 2, "a shard left out"),
    ("rank 1 not summed", {}, "merge", 1, "a shard left out"),
    ("NaN times 0", {"length": 5}, "merge", 3, "NaN from an empty shard"),
    ("noise on rank 2", {}, "partials", 2, "no known cause"),
    ("one row", {}, "merge", 2, "no known cause"),
]
planted = pytest.mark.parametrize(
    ("fault", "needs", "stage", "rank", "cause"), PLANTED, ids=[p[0] for p in PLANTED]
)


def flags_of(engine):
    flags = ["--interleave", engine.interleave, *["--window", engine.window] * bool(engine.window)]
    return flags + ["--lse-base", "2"] * engine.base_2 + ["--partials-exclude-new"] * engine.new_apart


@pytest.fixture
def verify(tmp_path, capsys):
    """Saves one dict of arrays, or a list of them, and gives the exit status and the JSON."""

    def call(arrays, *flags):
        paths = []
        for rank, each in enumerate(arrays if isinstance(arrays, list) else [arrays]):
            paths.insert(0, tmp_path / f"layer7-rank{rank}.npz")  # the names give the order
            np.savez(paths[0], **each)
        status = main(["verify", "--json", *map(str, [*paths, *flags])])
        return status, json.loads(capsys.readouterr().out)

    return call


def zero_filled(shard):
    return shard | {name: np.nan_to_num(shard[name].astype("f4")) for name in ("k_cache", "v_cache")}


def without(arrays, *names):
    return {name: array for name, array in arrays.items() if name not in names}


@planted
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("form", ["whole", "by rank"])
def test_each_planted_cause_is_named(verify, fault, needs, stage, rank, cause, dtype, form):
    engine = Engine(fault=fault, **{"dtype": dtype} | needs)
    status, found = verify(engine.run() if form == "whole" else list(engine.by_rank()), *flags_of(engine))
    assert (status, found["stage"], found["rank"], found["cause"]) == (1, stage, rank, cause)


@planted
@pytest.mark.parametrize("ranks", [(), ("--ranks", 4)])
def test_the_final_output_alone_shows_the_cause(verify, fault, needs, stage, rank, cause, ranks):
    engine = Engine(fault=fault, **{"dtype": "float16"} | needs)
    status, found = verify(without(engine.run(), "partials", "lses"), *flags_of(engine), *ranks)
    assert (status, found["stage"], found["cause"]) == (1, "out", cause)


def test_flags_that_do_not_fit_a_right_engine(verify):
    for engine, cause, detail in [
        (Engine(interleave=8), "wrong interleave", "interleave of 8"),
        (Engine(base_2=True), "wrong LSE base", "in base 2"),
        (Engine(new_apart=True), "new tokens not as stated", "leave out"),
    ]:
        status, found = verify(engine.run())
        assert (status, found["cause"], found["stages"][-1]["ok"]) == (1, cause, True) and detail in found[
            "detail"
        ]
    poisoned = list(Engine(interleave=8).by_rank())
    zeroed = list(map(zero_filled, poisoned))
    for shards, stage in (poisoned, "cache"), (zeroed, "partials"):
        status, found = verify(shards)
        assert (status, found["stage"], found["detail"]) == (
            1,
            stage,
            "the tokens were dealt with an interleave of 8",
        )


def test_a_fault_of_one_rank_and_the_scale_that_was_used(verify):
    found = verify(Engine(fault="LSE in base 2 on rank 1").run())[1]
    assert (found["stage"], found["rank"], found["cause"]) == ("lses", 1, "wrong LSE base")
    assert verify(Engine(fault="scale", dtype="float32").run())[1]["detail"] == "the scale was 0.1, not 0.125"


@settings(max_examples=40)
@given(
    st.builds(
        Engine,
        ranks=st.sampled_from([1, 2, 3, 8]),
        length=st.integers(8, 300),
        tokens=st.sampled_from([1, 3, 8]),
        dtype=st.sampled_from(["bfloat16", "float16", "float32"]),
        interleave=st.sampled_from([1, 3, 64]),
        window=st.sampled_from([None, 9]),
        sinks=st.booleans(),
        base_2=st.booleans(),
        new_apart=st.booleans(),
        seed=st.integers(0, 99),
    )
)
def test_a_right_engine_raises_no_alarm_and_a_spoilt_row_does(engine):
    options = {"window": engine.window, "interleave": engine.interleave, "lse_base": "e2"[engine.base_2]}
    arrays = engine.run() | options | {"partials_exclude_new": engine.new_apart}
    assert_attention_close(**arrays)
    arrays["out"][-1, -1] += 1
    with pytest.raises(AssertionError, match="first wrong stage: merge"):
        assert_attention_close(**arrays)


def test_every_variant_agrees_with_the_reference():
    q, k, v = Engine(dtype="float32").inputs()
    variant = {"scale": 0.2, "window": 30, "softcap": 5, "alibi_slopes": np.linspace(0, 1, 8)}
    variant |= {"sinks": np.arange(8.0), "indices": [[50, 40, -1], [2, 3, 60], [58, 59, 60]]}
    out, lse = dcp.reference.attention(q, k, v, **variant)
    assert_attention_close(out, q, k, v, lse=lse, ranks=3, tolerance=1e-12, **variant)
    with pytest.raises(AssertionError, match="wrong LSE base"):
        assert_attention_close(out, q, k, v, lse=lse / np.log(2), **variant)


def test_the_function_takes_device_arrays_and_refuses_nonsense(device):
    arrays = {name: module_of(device).asarray(x) for name, x in Engine().run().items()}
    assert_attention_close(**arrays | {"partials": list(arrays["partials"])})
    with pytest.raises(TypeError, match="no option 'windows'"):
        assert_attention_close(**arrays, windows=3)
    with pytest.raises(ValueError, match="lse_base must be one of"):
        assert_attention_close(**arrays, lse_base=10)
    with pytest.raises(ValueError, match=r"out must have shape \[3, 8, 64\], got \[2, 8, 64\]"):
        assert_attention_close(**arrays | {"out": arrays["out"][1:]})


LONG_NAMES = {"q": "query", "k": "Key", "v": "layer.0.value", "out": "output"}
AS_SAVED = {
    "LSE as [H, T]": lambda a: a | {"lses": a["lses"].swapaxes(1, 2)},
    "a batch axis": lambda a: {name: x[None] for name, x in a.items()},
    "float64": lambda a: {name: x.astype("f8") for name, x in a.items()},
    "Fortran order": lambda a: {name: np.asfortranarray(x.astype("f4")) for name, x in a.items()},
    "long names": lambda a: {LONG_NAMES.get(name, name): x for name, x in a.items()},
    "extra arrays": lambda a: (
        a | {"config": np.array({"a": 1}), "lengths": np.ones(2), "name": np.array("x")}
    ),
    "heads first": lambda a: {n: x.swapaxes(0, 1)[None] for n, x in without(a, "partials", "lses").items()},
    "heads joined": lambda a: a | {name: a[name].reshape(len(a["q"]), -1) for name in ("q", "out")},
    "axes of 1 left out": lambda a: {name: x.squeeze() for name, x in a.items()},
    "big-endian": lambda a: {name: x.astype(">f4") for name, x in a.items()},
    "lse for lses": lambda a: without(a, "lses") | {"lse": a["lses"][..., None]},
}


@pytest.mark.parametrize("how", AS_SAVED)
@pytest.mark.parametrize("tokens", [1, 3, 8])  # with 8 there are as many tokens as heads
def test_dumps_as_people_save_them(verify, how, tokens):
    status, found = verify(AS_SAVED[how](Engine(tokens=tokens).run()))
    assert (status, found.get("dtype")) == (0, "bfloat16"), found
    assert verify(AS_SAVED[how](Engine(tokens=tokens, fault="scale").run()))[1]["cause"] == "wrong scale"


def test_mla_without_values(verify):
    q, k, _ = Engine(kv_heads=1, dtype="float32").inputs()
    out, _ = dcp.reference.attention(q, k, k[..., :48], scale=0.07)
    for keys in k[:, 0], k[None, :, 0]:
        assert verify({"q": q, "k": keys, "out": out}, "--scale", 0.07)[0] == 0
    cache = np.concatenate([k[:, 0], np.full((3, 64), np.nan)]).reshape(4, 16, 64)
    paged = {"q": q, "kv_cache": cache, "page_table": np.arange(4), "seq_lens": 61, "out": out}
    assert verify(paged, "--scale", 0.07)[0] == 0


def test_a_batch_by_rank_with_local_lengths_padding_and_freed_pages(verify):
    first = Engine(window=9, interleave=2, tokens=2)
    engines, shards = (first, dataclasses.replace(first, tokens=5, seed=1)), []
    for rank, (a, b) in enumerate(zip(*(each.by_rank() for each in engines), strict=True)):
        rows = {name: np.concatenate([a[name], b[name], b[name][:1] * 0]) for name in ("q", "out")}
        halves = [np.concatenate([a[name], b[name]]) for name in ("k_cache", "v_cache")]
        table = np.concatenate([a["block_table"], b["block_table"] + len(a["k_cache"])])
        table[:, 0] = -1
        lengths = {"local_lens": [len(first.held(rank))] * 2, "query_start_loc": [0, 2, 7], "rank": rank}
        shards.insert(0, rows | lengths | {"kv_cache": np.stack(halves), "page_table": table})
    assert verify(shards, *flags_of(first))[0] == 0
    assert "names page -1" in verify(shards, "--interleave", 2)[1]["error"]
    assert "is a rank's file missing?" in verify(list(first.by_rank())[:-1], *flags_of(first))[1]["error"]
    assert "one file for each rank" in verify(shards[:-1], *flags_of(first))[1]["error"]
    assert verify(shards, "--window", 9, "--interleave", 16)[1]["cause"] == "wrong interleave"


@pytest.mark.parametrize("page_size", [2, 4, 16])  # 2 is the number of KV heads too
def test_a_right_engine_that_would_be_misread_is_told_how_to_save(verify, page_size):
    def heads_first(shards):
        return [a | {name: a[name].swapaxes(1, 2) for name in ("k_cache", "v_cache")} for a in shards]

    shards = list(Engine(length=64).by_rank(page_size))
    local = [each | {"seq_lens": [16]} for each in shards]
    for saved, flags, hints in [
        (heads_first(shards), [], ["give --heads-first"]),
        (shards, ["--heads-first"], ["leave out --heads-first"]),
        (local, [], ["save it as local_lens"]),
        (heads_first(local), [], ["give --heads-first", "save it as local_lens"]),
    ]:
        status, found = verify(saved, *flags)
        assert status == 2 and found["error"].count("(if") == len(hints), found
        assert all(hint in found["error"] for hint in hints)
    assert verify(heads_first(shards), "--heads-first")[0] == 0
    wrong = heads_first(Engine(fault="scale").by_rank(page_size))
    assert verify(wrong, "--heads-first")[1]["cause"] == "wrong scale"


def test_no_cause_is_named_that_explains_only_part(verify):
    assert verify(Engine(fault="no causal mask").run())[1]["cause"] == "no known cause"
    shards = [zero_filled(each) for each in Engine(length=66).by_rank()]
    shards[1]["k_cache"][shards[1]["block_table"][0, 4], 0] = np.nan  # its newest key
    status, found = verify(shards)
    assert (status, found["stage"], found["rank"], found["cause"]) == (1, "cache", 1, "no known cause")


def test_a_ranks_lse_may_be_its_shards_or_the_final_one(verify):
    shards = [without(each, "partial") for each in Engine().by_rank()]
    assert verify(shards)[0] == 0
    final = np.logaddexp.reduce([each["lse"] for each in shards])
    for miss in 0, 5:
        assert verify([each | {"lse": final + miss * (i == 2)} for i, each in enumerate(shards)])[0] == bool(
            miss
        )


def test_every_array_with_its_heads_joined(verify):
    arrays = {name: x.reshape(len(x), -1) for name, x in without(Engine().run(), "partials", "lses").items()}
    assert verify(arrays, "--head-dim", 64)[0] == 0


def test_one_wrong_copy_of_an_all_reduce(verify):
    whole = Engine().run()
    shards = [each | {"q": whole["q"], "out": whole["out"].copy()} for each in Engine().by_rank()]
    assert verify(shards)[0] == 0
    shards[3]["out"][0, 0] = 0
    assert verify(shards)[1]["rank"] == 3


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda a: without(a, "q"), "no array named q or query; it has k, v, out"),
        (lambda a: without(a, "v"), "no array named v or value"),
        (lambda a: a | {"q": np.array([a["q"]] * 2)}, "q must be of one request"),
        (lambda a: a | {"q": a["q"][..., :9]}, "q and k must be equally wide"),
        (lambda a: a | {"q": a["q"][:, :7]}, "H a multiple of the KV heads"),
        (lambda a: a | {"q": a["q"][:0]}, "not empty"),
        (lambda a: a | {"v": a["v"][1:]}, "k and v must have the same tokens"),
        (lambda a: a | {"lses": a["lses"][1:]}, "lses must have shape [4, 3, 8], got [3, 3, 8]"),
        (lambda a: a | {"k": a["k"].astype("f4") * np.nan}, "holds NaN"),
        (lambda a: a | {"k": a["k"].view("u1")}, "dequantise it first"),
        (lambda a: a | {"k": a["k"].view("u2")}, "if those are bits, give their dtype"),
        (lambda a: a | {"q": np.array([{}])}, "pickles are never loaded"),
        (lambda a: without(a, "q") | {"0.q": a["q"], "1.q": a["q"]}, "several of q"),
    ],
)
def test_arrays_that_cannot_be_used(verify, spoil, message):
    status, found = verify(spoil(Engine().run()))
    assert status == 2 and message in found["error"]


def test_files_that_cannot_be_used(tmp_path, capsys):
    arrays, trap = Engine().run(), tmp_path / "unpickled"
    np.savez(tmp_path / "a.npz", **arrays), np.save(tmp_path / "b.npy", np.ones(3))
    np.savez(tmp_path / "torch.npz", **{"data.pkl": 1}), save_file(arrays, tmp_path / "c.safetensors")
    for content, message in [
        (b"", "is empty"),
        (b"q,k,v\n1,2,3\n", "neither .npz nor .safetensors"),
        (b"\x80\x02cos\nmkdir\n(V%b\ntR." % bytes(trap), "pickles are never loaded"),
        ((tmp_path / "torch.npz").read_bytes(), "was written by torch.save"),
        ((tmp_path / "a.npz").read_bytes()[:5000], "cut short"),
        ((tmp_path / "c.safetensors").read_bytes()[:5000], "as safetensors"),
        ((tmp_path / "b.npy").read_bytes(), "one unnamed array"),
    ]:
        (tmp_path / "dump").write_bytes(content)
        assert main(["verify", str(tmp_path / "dump")]) == 2
        assert message in capsys.readouterr().err
    assert main(["verify", str(tmp_path / "missing")]) == main(["verify", str(tmp_path)]) == 2
    assert not trap.exists()


def test_safetensors_the_report_and_the_plot(tmp_path, capsys):
    dump, picture = str(tmp_path / "dump.safetensors"), tmp_path / "errors.png"
    save_file(Engine().run(), dump)
    assert main(["verify", dump]) == 0 and "every stage matches" in capsys.readouterr().out
    save_file(Engine(fault="NaN times 0", length=5).run(), dump)
    assert main(["verify", dump, "--plot", str(picture)]) == 1
    assert "first wrong stage: merge, rank 3\ncause: NaN from an empty shard" in capsys.readouterr().out
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert main(["verify", dump, "--plot", dump]) == main(["verify", dump, "--plot", f"{dump}/x.png"]) == 2
