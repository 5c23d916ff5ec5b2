"""The table of kernels: what each file of kernels/ takes, and how it is launched."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import PurePath

from dcp_cupy._arrays import FLOAT32, DType
from dcp_cupy._formats import FP8, FP8_DS_MLA, FP8_DS_V4, INDEX_FP8, INDEX_MXFP4, NVFP4_DS_MLA, PLAIN, Format
from dcp_cupy._ops.cuda import tilings
from dcp_cupy._ops.cuda.compiler import Program
from dcp_cupy._ops.cuda.tilings import Device, Tiling
from dcp_cupy._step import Geometry

_HOPPER, _FROM_AMPERE, _FROM_VOLTA = range(90, 91), range(80, 1000), range(70, 1000)
_KV_FORMATS = PLAIN, FP8, FP8_DS_MLA, NVFP4_DS_MLA, FP8_DS_V4
_INDEX_FORMATS = INDEX_FP8, INDEX_MXFP4
Widths = tuple[str, Callable[[Geometry], bool]]  # in words, and as a test


@dataclass(frozen=True)
class Source:
    path: str
    pdl: bool  # whether its kernels call pdl_wait(), and so are launched with PDL where the GPU has it
    formats: tuple[Format, ...] = ()  # the caches that it can read or write; it has an #error for others
    archs: range = _FROM_VOLTA

    def program(self, dtype: DType = FLOAT32, cache_format: Format | None = None, **defines: int) -> Program:
        """Kernels that never see an element are compiled for float32."""
        options = ({"FORMAT": cache_format.macro} if cache_format else {}) | defines
        return Program(self.path, dtype, tuple(options.items()), self.pdl, self.archs == _HOPPER)


@dataclass(frozen=True, kw_only=True)
class AttentionSource(Source):
    how: str
    layers: tuple[str, ...]
    widths: Widths
    tiling: Callable[[Device, Geometry], Tiling | None]
    tensor_cores: bool = True  # they need a 16-bit type, and cache rows that are aligned to 16 bytes
    tma: bool = False  # it needs dense attention, on pages that are a multiple of 8 tokens
    tall: bool = False  # it is made for many query rows, and leaves steps with few to MMA
    fp8_products: bool = False  # it multiplies fp8 queries and an "fp8" cache as they are
    cluster: int = 1  # CTAs that divide a token's heads and share each TMA copy, if the heads allow it

    @property
    def name(self) -> str:
        return PurePath(self.path).stem


def _multiples(g: Geometry, plain: int, quantised: int) -> bool:
    return not any(dim % (quantised if g.format.name else plain) for dim in (g.qk_dim, g.v_dim))


def _heads(fp8_step: int) -> Widths:
    return (
        f"heads of up to 256 in multiples of 8, or of {fp8_step} with fp8",
        lambda g: max(g.qk_dim, g.v_dim) <= 256 and _multiples(g, 8, fp8_step),
    )


def _deepseek(fp8_step: int) -> Widths:
    return (
        f"a latent of 512 and a rope part of up to 64 in multiples of 8, or of {fp8_step} with fp8",
        lambda g: g.v_dim == 512 and g.qk_dim <= 576 and _multiples(g, 8, fp8_step),
    )


_WHOLE_VECTORS = "widths in multiples of 8, or of 16 with fp8", lambda g: _multiples(g, 8, 16)
_ANY_LATENT = (
    "a latent in multiples of 128 and a rope part in multiples of 8",
    (lambda g: g.v_dim % 128 == g.qk_dim % 8 == 0),
)

# A layer gets the first of these that takes it, and with a tall one also MMA.
ATTENTION = (
    AttentionSource(
        "attend/sm90_gqa.cu", pdl=True, formats=(PLAIN,), archs=_HOPPER, layers=("GQA",), widths=_heads(16),
        tma=True, tall=True, tiling=tilings.sm90_gqa, how="wgmma, fed by TMA",
    ),
    AttentionSource(
        "attend/sm90_gqa_rows.cu", pdl=True, formats=(PLAIN, FP8), archs=_HOPPER, layers=("GQA",),
        widths=_heads(16), tall=True, tiling=tilings.sm90_gqa_rows, how="wgmma, fed row by row",
    ),
    AttentionSource(
        "attend/sm90_mla.cu", pdl=True, formats=(PLAIN, FP8), archs=_HOPPER, layers=("MLA",),
        widths=_deepseek(32), tma=True, fp8_products=True, cluster=2, tiling=tilings.sm90_mla,
        how="wgmma, fed by TMA",
    ),
    AttentionSource(
        "attend/sm90_mla_rows.cu", pdl=True, formats=_KV_FORMATS, archs=_HOPPER, layers=("MLA",),
        widths=_deepseek(16), tiling=tilings.sm90_mla_rows, how="wgmma, fed row by row by cp.async",
    ),
    AttentionSource(
        "attend/sm90_mla_any.cu", pdl=True, formats=(PLAIN,), archs=_HOPPER, layers=("MLA",),
        widths=_ANY_LATENT, tiling=tilings.sm90_mla_any, how="wgmma, fed by cp.async",
    ),
    AttentionSource(
        "attend/mma_tall.cu", pdl=True, formats=_KV_FORMATS, archs=_FROM_AMPERE, layers=("GQA", "MLA"),
        widths=_WHOLE_VECTORS, tall=True, tiling=tilings.mma_tall, how="mma.sync, warps dividing the rows",
    ),
    MMA := AttentionSource(
        "attend/mma.cu", pdl=True, formats=(PLAIN, FP8), archs=_FROM_AMPERE, layers=("GQA", "MLA"),
        widths=_heads(32), tiling=tilings.mma, how="mma.sync, warps dividing the keys",
    ),
    PORTABLE := AttentionSource(
        "attend/portable.cu", pdl=True, formats=_KV_FORMATS, layers=("GQA", "MLA"), tensor_cores=False,
        widths=("any width", lambda g: True), tiling=tilings.portable, how="no tensor cores",
    ),
)  # fmt: skip
# Two CTAs of half the size share an SM, so that one reads on while the other starts or ends a split.
MMA_PAIRED = replace(MMA, tiling=functools.partial(tilings.mma, per_sm=2))


@dataclass(frozen=True, kw_only=True)
class ScorerSource(Source):
    tiling: Callable[[Device, Geometry], Tiling]
    tensor_cores: bool = True


# An indexer gets the first of these that takes it.
SCORERS = (
    ScorerSource("select/score_sm90.cu", True, _INDEX_FORMATS, _HOPPER, tiling=tilings.score_sm90),
    ScorerSource("select/score_mma.cu", True, _INDEX_FORMATS, _FROM_AMPERE, tiling=tilings.score_mma),
    ScorerSource(
        "select/score_portable.cu", True, _INDEX_FORMATS, tiling=tilings.score_portable, tensor_cores=False
    ),
)

SOURCES = (
    *ATTENTION,
    SCHEDULE := Source("plan/schedule.cu", pdl=False),
    AMEND := Source("plan/amend.cu", pdl=False),
    STACK := Source("plan/stack.cu", pdl=False),
    SEND := Source("exchange/send.cu", pdl=True, formats=_KV_FORMATS),
    COMBINE := Source("exchange/combine.cu", pdl=True),
    ROWS := Source("exchange/rows.cu", pdl=True),
    PULL := Source("exchange/pull.cu", pdl=False),
    TOKENS := Source("exchange/tokens.cu", pdl=False),
    DEQUANTISE := Source("kv/dequantise.cu", pdl=False, formats=_KV_FORMATS + _INDEX_FORMATS),
    INDEX_PREPARE := Source("select/prepare.cu", pdl=True, formats=_INDEX_FORMATS),
    *SCORERS,
    TOPK := Source("select/topk.cu", pdl=True),
    LOCALISE := Source("select/localise.cu", pdl=True),
)


def combine(dtype: DType, splits: bool, ranks: int = 1) -> Program:
    """It is unrolled for few ranks if there are few: code that is jumped over still slows a short merge."""
    return COMBINE.program(dtype, SPLITS=int(splits), MOST_STATES=8 if not splits else 2 if ranks == 2 else 4)


def send(dtype: DType, cache_format: Format = PLAIN, fp8_queries: bool = False) -> Program:
    return SEND.program(dtype, cache_format, FP8_QUERIES=int(fp8_queries))


def for_exchanges(dtype: DType) -> list[Program]:
    return [send(dtype), combine(dtype, False), ROWS.program(dtype)]
