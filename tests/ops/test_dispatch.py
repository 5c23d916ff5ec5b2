"""The kernel table against the sources, and the choices made from it. None of this needs a GPU."""

import dataclasses
import itertools

import pytest

import dcp_cupy as dcp
from dcp_cupy._arrays import BFLOAT16, FLOAT16
from dcp_cupy._formats import FORMATS, Format, find_format, names_for
from dcp_cupy._ops.cpu import codecs
from dcp_cupy._ops.cuda import compiler, dispatch, kernels
from dcp_cupy._ops.cuda.dispatch import SHORT, TALL, THIN
from dcp_cupy._ops.cuda.tilings import SHARED_KIB, Device
from tests.support.harness import geometry_of

H100, A100, T4 = Device(90, 132, 232448), Device(80, 108, 166912), Device(75, 40, 65536)
GQA, MLA = dcp.GQA(8, 1, 128), dcp.MLA(128, scale=1)
NEW = Format("NEW", "new", ("GQA", "MLA", "Indexer"))


def program_of(source, cache_format):
    if source in kernels.ATTENTION:
        takes_mla = "MLA" in source.layers and source.widths[1](geometry_of(MLA))
        mla = dcp.MLA(128, scale=1, rope_dim=cache_format.rope_dim)
        g = geometry_of(mla if takes_mla else GQA, format=cache_format)
        return dispatch.instantiate(source, H100, g).program
    sizes = {"DIM": 64, "HELD_HEADS": 16}
    if source in kernels.SCORERS:
        keys = cache_format if cache_format in source.formats else source.formats[0]
        tiling = source.tiling(H100, geometry_of(dcp.GQA(16, 1, 64), format=keys))
        program = source.program(FLOAT16, cache_format, **sizes, **dict(tiling.defines))
        return dataclasses.replace(program, shared_bytes=tiling.shared_bytes)
    return source.program(BFLOAT16, cache_format, **sizes, SPLITS=1, MOST_STATES=2, FP8_QUERIES=0)


def test_the_table_has_every_kernel_file():
    files = [path.relative_to(compiler.KERNELS).as_posix() for path in compiler.KERNELS.rglob("*.cu")]
    assert sorted(source.path for source in kernels.SOURCES) == sorted(files)


@pytest.mark.parametrize("source", [each for each in kernels.SOURCES if each.formats], ids=lambda x: x.path)
def test_a_kernel_compiles_only_for_the_formats_that_it_declares(source, monkeypatch):
    monkeypatch.setitem(compiler.CONSTANTS, NEW.macro, 99)
    for cache_format in (*FORMATS, NEW):
        if cache_format in source.formats:
            assert compiler.cubin(program_of(source, cache_format), 90)
        else:
            with pytest.raises(RuntimeError, match=r"#error.*does not take this cache format"):
                compiler.compile_uncached(program_of(source, cache_format), 90)


def test_a_format_that_only_has_a_row_is_refused_on_both_devices():
    with pytest.raises(ValueError, match="no kernel takes kv_format 'new'"):
        dispatch.choose(H100, geometry_of(GQA, format=NEW))
    with pytest.raises(KeyError):
        codecs.decode(NEW, BFLOAT16, None)


@pytest.mark.parametrize("source", kernels.SOURCES, ids=lambda x: x.path)
def test_a_kernel_waits_for_the_one_before_it_exactly_if_it_is_launched_with_pdl(source):
    """The line information in a cubin holds its PTX."""
    program = program_of(source, next(iter(source.formats), None))
    cubin, _ = compiler.compile_uncached(program, 90, "-lineinfo")
    kernels_with_wait = [b"griddepcontrol.wait" in code for code in cubin.split(b".visible .entry")[1:]]
    assert set(kernels_with_wait) == {source.pdl}


@pytest.mark.parametrize(
    ("gpu", "spec", "options", "names", "why"),
    [
        (H100, GQA, {}, "sm90_gqa mma", "first choice"),
        (
            H100,
            GQA,
            {"page_size": 5},
            "sm90_gqa_rows mma",
            "sm90_gqa needs a page_size that is a multiple of 8",
        ),
        (H100, GQA, {"max_topk": 1}, "mma mma", "few rows"),
        (A100, GQA, {}, "mma_tall mma", "needs an sm_90 GPU"),
        (A100, MLA, {}, "mma_tall mma_tall", "needs an sm_90 GPU"),
        (T4, GQA, {}, "portable portable", "a GPU from sm_80 on, not sm_75"),
        (
            H100,
            dcp.GQA(8, 1, 128, dtype="float32"),
            {},
            "portable portable",
            "float16 or bfloat16, not float32",
        ),
        (H100, MLA, {}, "sm90_mla sm90_mla", "first choice"),
        (H100, MLA, {"max_topk": 1}, "sm90_mla_rows sm90_mla_rows", "sm90_mla needs dense attention"),
        (H100, dcp.MLA(8, scale=1, kv_format="fp8"), {}, "sm90_mla sm90_mla", "first choice"),
        (
            H100,
            dcp.MLA(8, scale=1, kv_format="fp8_ds_mla"),
            {},
            "sm90_mla_rows sm90_mla_rows",
            "kv_format None",
        ),
        (H100, dcp.MLA(8, scale=1, latent_dim=256), {}, "sm90_mla_any sm90_mla_any", "a latent of 512"),
    ],
)
def test_the_first_kernel_that_fits_is_chosen(gpu, spec, options, names, why):
    g = geometry_of(spec, **options)
    tall, short, _ = dispatch.for_steps(gpu, g)
    assert f"{tall.source.name} {short.source.name}" == names and why in tall.why
    assert tall.why in " ".join(dispatch.describe(gpu, g).values())


@pytest.mark.parametrize("arch", [80, 89, 90, 100, 120])
@pytest.mark.parametrize("kv_format", [None, "fp8"])
def test_two_ctas_of_a_thin_step_fit_one_sm(arch, kv_format):
    gpu = Device(arch, 132, 1024 * SHARED_KIB[arch])
    for dim in (32, 64, 96, 128):
        thin = dispatch.for_steps(gpu, geometry_of(dcp.GQA(8, 1, dim, kv_format=kv_format)))[THIN]
        assert thin.tiling.ctas == 2 * gpu.sms and dict(thin.tiling.defines)["WARPS"] <= 4
        assert 2 * (thin.program.shared_bytes + 2048) <= gpu.shared_bytes + 1024


@pytest.mark.parametrize(
    ("planned", "batch", "options", "expected"),
    [
        (THIN, 64, {}, THIN),
        (THIN, 4, {}, THIN),
        (THIN, 3, {}, SHORT),  # six work tiles
        (THIN, 129, {}, SHORT),  # some request must have over 16 rows
        (THIN, 257, {}, TALL),
        (THIN, 64, {"rel_bias": True}, SHORT),
        (SHORT, 64, {}, SHORT),
        (TALL, 64, {}, TALL),
        (TALL, 257, {"max_topk": 1}, THIN),
    ],
)
def test_a_launch_takes_the_kernel_that_suits_the_plan_and_the_batch(planned, batch, options, expected):
    g = geometry_of(dcp.GQA(16, 2, 128), max_requests=64, **options)
    assert dispatch.kind_of_launch(g, planned, batch, has_bias=g.rel_bias) == expected


@pytest.mark.parametrize("gpu", [H100, A100])
def test_the_kernels_of_gqa_do_not_depend_on_its_head_counts(gpu):
    """So one `dcp-cupy warmup` serves them all."""
    few, many = (dispatch.for_attention(gpu, geometry_of(dcp.GQA(heads, 1, 128))) for heads in (4, 64))
    assert few == many


def layers_in_multiples_of_32(dtype):
    widths = range(32, 513, 32)
    for kv_format, dim, v_dim in itertools.product((None, "fp8"), widths, widths):
        yield dcp.GQA(8, 2, dim, v_dim=v_dim, dtype=dtype, kv_format=kv_format)
    for kv_format, latent, rope in itertools.product((None, "fp8"), range(32, 1025, 32), range(0, 993, 32)):
        if latent + rope <= 1024:
            yield dcp.MLA(128, scale=1, latent_dim=latent, rope_dim=rope, dtype=dtype, kv_format=kv_format)
    for kv_format, q_format in itertools.product(names_for("MLA"), (None, "fp8")):
        rope = find_format("MLA", kv_format).rope_dim
        yield dcp.MLA(16, scale=1, rope_dim=rope, dtype=dtype, kv_format=kv_format, q_format=q_format)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("arch", [80, 89, 90, 100, 120])
def test_no_aligned_16_bit_layer_gets_the_portable_kernel(arch, dtype):
    gpu = Device(arch, 132, 1024 * SHARED_KIB[arch])
    for spec, page_size, topk in itertools.product(layers_in_multiples_of_32(dtype), (1, 16), (0, 64)):
        for choice in dispatch.for_steps(gpu, geometry_of(spec, page_size=page_size, max_topk=topk)):
            assert choice.source is not kernels.PORTABLE, (spec, choice.why)
            assert choice.program.shared_bytes <= gpu.shared_bytes, spec


def test_only_hopper_multiplies_in_fp8_and_only_an_fp8_cache():
    def multiplies(gpu, kv_format):
        spec = dcp.MLA(8, scale=1, kv_format=kv_format, q_format="fp8")
        return "fp8 products" in dispatch.describe(gpu, geometry_of(spec))["dense steps"]

    assert multiplies(H100, "fp8") and not multiplies(H100, "fp8_ds_mla") and not multiplies(A100, "fp8")


def test_a_cluster_needs_heads_to_divide_and_room_for_both_ctas():
    def cluster(spec, **options):
        return dispatch.choose(H100, dataclasses.replace(geometry_of(spec), **options)).program.cluster

    assert [cluster(MLA), cluster(dcp.MLA(64, scale=1)), cluster(MLA, split_bytes=1000)] == [2, 1, 1]
