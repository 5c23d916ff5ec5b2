"""The compiler, its cache and the launcher's checks. None of this needs a GPU."""

import dataclasses
import itertools
import os
import re
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dcp_cupy as dcp
from dcp_cupy._arrays import BFLOAT16, BYTE, DATA_TYPES, FLOAT16, FLOAT32, SUM_TYPES
from dcp_cupy._formats import FP8, FP8_DS_MLA, FP8_DS_V4, INDEX_FP8, INDEX_MXFP4, NVFP4_DS_MLA
from dcp_cupy._ops.cuda import abi, compiler, dispatch, kernels
from dcp_cupy._ops.cuda.tilings import SHARED_KIB, Device
from tests.support.harness import assert_succeeded, geometry_of, mpiexec

SMALL = kernels.PULL.program(BYTE)


def device_of(arch):
    return Device(arch, 100, 1024 * SHARED_KIB.get(arch, 99))


def loops(arch, spec, **options):
    """The portable kernel, and the fast ones for pages that do and do not suit TMA."""
    device = device_of(arch)
    geometries = [geometry_of(spec, page_size=size, **options) for size in (16, 5)]
    fast = [choice for g in geometries for choice in dispatch.for_steps(device, g)]
    portable = dispatch.for_odd_cache(device, geometry_of(spec, **options))
    return list(dict.fromkeys(choice.program for choice in (portable, *fast)))


def every_program(arch, dtype):
    found = [kernels.SCHEDULE.program(), kernels.AMEND.program(), kernels.LOCALISE.program()]
    found += [kernels.STACK.program()]
    found += [source.program(dtype) for source in (kernels.PULL, kernels.TOKENS, kernels.TOPK)]
    found += [*kernels.for_exchanges(dtype), kernels.combine(dtype, True)]
    found += loops(arch, dcp.GQA(1, 1, 128, dtype=dtype, softcap=1))
    found += loops(arch, dcp.MLA(128, scale=1, dtype=dtype))
    found += loops(arch, dcp.MLA(1, scale=1, latent_dim=384, dtype=dtype))[1:]
    found += loops(arch, dcp.MLA(1, scale=1, dtype=dtype, kv_format="fp8", q_format="fp8"))[1:]
    found += loops(arch, dcp.GQA(1, 1, 64, dtype=dtype, kv_format="fp8"), max_topk=1)[1:]
    found += [kernels.send(dtype, NVFP4_DS_MLA, True), kernels.DEQUANTISE.program(dtype, FP8_DS_MLA)]
    keys = geometry_of(dcp.GQA(1, 1, 64, dtype=dtype), format=INDEX_FP8)
    wide_keys = geometry_of(dcp.GQA(64, 1, 160, dtype=dtype), format=INDEX_MXFP4)
    return [*found, *(x for g in (keys, wide_keys) for x in dispatch.for_indexer(device_of(arch), g))]


def test_the_list_here_has_every_kernel_file():
    files = {path.relative_to(compiler.KERNELS).as_posix() for path in compiler.KERNELS.rglob("*.cu")}
    assert {program.path for arch in (75, 80, 90) for program in every_program(arch, FLOAT16)} == files


def test_every_kernel_compiles_for_every_architecture():
    archs = [arch for arch in compiler.architectures() if arch >= 70]
    # Every type on the oldest architecture and on Hopper; elsewhere the 16-bit types take turns.
    targets = {
        *itertools.product((archs[0], 90), DATA_TYPES),
        *zip(archs, itertools.cycle((BFLOAT16, FLOAT16))),
    }
    jobs = [(program, arch) for arch, dtype in targets for program in every_program(arch, dtype)]
    jobs += [(kernels.PULL.program(dtype), 90) for dtype in SUM_TYPES]
    for arch, (qk_dim, v_dim) in itertools.product((86, 90), [(8, 256), (72, 72), (192, 128), (256, 256)]):
        jobs += [(program, arch) for program in loops(arch, dcp.GQA(1, 1, qk_dim, v_dim=v_dim))[1:]]
    for arch in (86, 90):
        spec = dcp.GQA(1, 1, 128, kv_format="fp8")
        found = loops(arch, spec, rel_bias=True, head_scales=True) + loops(arch, dcp.GQA(1, 1, 512))
        jobs += [(program, arch) for program in (*found, kernels.TOKENS.program(BYTE))]
    jobs += [(x, 90) for x in loops(90, dcp.MLA(1, scale=1, kv_format="fp8"), head_scales=True)]
    for each in (FP8, FP8_DS_MLA, NVFP4_DS_MLA, FP8_DS_V4):
        found = [kernels.send(FLOAT16, each), kernels.DEQUANTISE.program(FLOAT16, each)]
        spec = dcp.MLA(1, scale=1, rope_dim=each.rope_dim, dtype=FLOAT16, kv_format=each.name)
        found += loops(90, spec, max_topk=1)
        jobs += [(program, 90) for program in found]
    jobs += [(kernels.DEQUANTISE.program(FLOAT16, each), 90) for each in (INDEX_FP8, INDEX_MXFP4)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for (program, _), cubin in zip(jobs, pool.map(lambda job: compiler.cubin(*job), jobs), strict=True):
            names = abi.signatures(program)
            assert names and all(name.encode() in cubin for name in names)


def test_the_launcher_lays_out_structs_as_the_compiler_does(monkeypatch):
    read = compiler.read_source
    checks = ['#include "common/args.cuh"']
    names = re.findall(r"^struct (?:alignas\(64\) )?(\w+) {", read("common/args.cuh"), re.MULTILINE)
    assert {"Divisor", "TmaMaps", "Results"} < set(names)
    for name in set(names) - {"View"}:
        layout = abi.record_layout(name, FLOAT16)
        checks.append(f"static_assert(sizeof({name}) == {layout.size});")
        for field, offset in zip(layout.names, layout.offsets, strict=True):
            checks.append(
                f"static_assert((unsigned long long)__INTADDR__(&(({name}*)0)->{field}) == {offset});"
            )
    monkeypatch.setattr(
        compiler, "read_source", lambda path: "\n".join(checks) if path == "check.cu" else read(path)
    )
    assert compiler.compile_uncached(compiler.Program("check.cu", FLOAT16), 90)[0]


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """An empty cache, and the list of what then gets compiled."""
    monkeypatch.setenv("DCP_CUPY_CACHE_DIR", str(tmp_path / "cache"))
    calls, real = [], compiler.compile_uncached
    monkeypatch.setattr(compiler, "compile_uncached", lambda *job: calls.append(job) or real(*job))
    return calls


def test_the_cache_is_keyed_on_options_and_headers(compilations, monkeypatch):
    assert compiler.cubin(SMALL, 90) == compiler.cubin(SMALL, 90) and len(compilations) == 1
    compiler.cubin(SMALL, 80)
    compiler.cubin(dataclasses.replace(SMALL, defines=(("UNUSED", 1),)), 90)
    read = compiler.read_source
    monkeypatch.setattr(compiler, "read_source", lambda path: read(path) + "\n" * (path == "common/elem.cuh"))
    compiler.cubin(SMALL, 90)
    assert len(compilations) == 4


def test_the_cache_is_keyed_on_the_compiler(compilations, monkeypatch):
    compiler.cubin(SMALL, 90)
    real = compiler._nvrtc
    monkeypatch.setattr(
        compiler, "_nvrtc", lambda name, *rest: [99, 0] if name == "nvrtcVersion" else real(name, *rest)
    )
    compiler.cubin(SMALL, 90)
    assert len(compilations) == 2


def test_eight_ranks_fill_one_cache_at_once(compilations):
    program = "from dcp_cupy._ops.cuda import compiler, kernels; import numpy, mpi4py.MPI as M; "
    program += "M.COMM_WORLD.Barrier(); "
    program += "assert compiler.cubin(kernels.PULL.program(numpy.dtype('u1')), 90)[1:4] == b'ELF'"
    assert_succeeded(mpiexec(8, "-c", program))
    assert len(list(compiler.cache_folder().iterdir())) == 1
    assert compiler.cubin(SMALL, 90) and not compilations


def test_a_home_that_cannot_be_written_is_done_without(monkeypatch):
    for name in ("DCP_CUPY_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", "/proc/self")  # not even root may write there
    assert compiler.cubin(SMALL, 90).startswith(b"\x7fELF")


def test_a_damaged_entry_is_made_again(compilations):
    binary = compiler.cubin(SMALL, 90)
    [entry] = compiler.cache_folder().iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert compiler.cubin(SMALL, 90) == compiler.cubin(SMALL, 90) == binary and len(compilations) == 2


def test_a_cache_that_cannot_be_written_is_done_without(compilations):
    compiler.cache_folder().write_text("a file in the folder's place")
    assert compiler.cubin(SMALL, 90).startswith(b"\x7fELF")


def device_array(array):
    described = {name: getattr(array, name) for name in ("ndim", "shape", "strides", "dtype", "flags")}
    return types.SimpleNamespace(data=types.SimpleNamespace(ptr=4096), **described)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (
            "partial",
            device_array(np.zeros((1, 1, 1), np.float16)),
            "expected float32 with 3 axes, got float16",
        ),
        ("partial", device_array(np.zeros((1, 1), np.float32)), "expected float32 with 3 axes"),
        ("partial", np.zeros((1, 1, 1), np.float32), ""),
        ("ranks", 1.0, "integer"),
        ("ranks", 2**31, ""),
        ("log2_base", "e", "float"),
    ],
)
def test_the_launcher_names_a_wrong_argument(name, value, message):
    signature = abi.signatures(kernels.ROWS.program(FLOAT32))["rescale"]
    arguments = dict.fromkeys(signature.names, 1) | dict.fromkeys(["partial", "stats", "sinks", "out", "lse"])
    signature.pack_into(bytearray(signature.size), list(arguments.values()))
    with pytest.raises(TypeError, match=f"kernel rescale: bad {name}: .*{message}"):
        signature.pack_into(bytearray(signature.size), list((arguments | {name: value}).values()))


def test_the_launcher_checks_structs_and_counts():
    parameters = ["View<Elem, 4> from", "int filled", "View<Elem, 4> to", "Chunks chunks"]
    signature = abi.Signature("kernel", parameters, FLOAT32)
    for arguments, message in [
        ([None, None], "expected 4 arguments, got 2"),
        ([None, 0, None, abi.Record("Scoring", scale=1)], "expected a Chunks, got Scoring"),
        ([None, 0, None, abi.Record("Chunks", dim=1)], "has the fields"),
    ]:
        with pytest.raises(TypeError, match=message):
            signature.pack_into(bytearray(signature.size), arguments)


def test_the_launcher_wants_a_pointer_contiguous():
    signature = abi.Signature("kernel", ["const float* x"], FLOAT32)
    with pytest.raises(TypeError, match="bad x: expected a contiguous float32"):
        signature.pack_into(bytearray(8), [device_array(np.zeros(4, np.float32)[::2])])
