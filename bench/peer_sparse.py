"""The rivals on the sparse path: vLLM's top-k, DeepGEMM's scores and FlashMLA's sparse prefill."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import cupy
import torch
from vllm.third_party.flashmla import flash_mla_interface as flashmla

import dcp_cupy as dcp
from bench.index_workload import PAGE, TOPK, IndexWorkload
from bench.peer_kernels import FP8, ints
from bench.shapes import MLA_SCALE
from bench.timing import Call
from bench.workload import Workload


def _selectors(lengths: Any, k: int, width: int) -> dict[str, Callable[[Any], Any]]:
    """Neither sorts its result, nor fixes which of equal scores win."""
    importlib.import_module("vllm._C_stable_libtorch")
    top = torch.zeros(len(lengths), k, dtype=torch.int32, device="cuda")
    space = torch.zeros(2**20, dtype=torch.uint8, device="cuda")

    def select(name: str, scores: Any) -> Any:
        getattr(torch.ops._C, name)(scores, lengths, top, space, k, width)
        return top

    return {name: functools.partial(select, name) for name in ("cooperative_topk", "persistent_topk")}


def topks(scores: Any, lengths: Any, k: int) -> dict[str, Call]:
    selectors = _selectors(torch.from_dlpack(lengths), k, scores.shape[1])
    return {name: functools.partial(each, torch.from_dlpack(scores)) for name, each in selectors.items()}


def indexers(work: IndexWorkload) -> dict[str, list[Call]]:
    """For each top-k, a layer's call on each cache."""
    deep_gemm, lengths = importlib.import_module("deep_gemm"), ints([[work.context]] * work.requests)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE, deep_gemm.get_num_sms())
    q = torch.from_dlpack(work.q).view(FP8)[:, None], None
    rest = torch.from_dlpack(work.weights), lengths, ints(work.table), schedule, work.context

    def layer(select: Callable[[Any], Any], cache: Any) -> Any:
        work.write_weights()
        return select(deep_gemm.fp8_fp4_paged_mqa_logits(q, cache, *rest))

    return {
        name: [functools.partial(layer, select, torch.from_dlpack(x)[:, :, None]) for x in work.caches]
        for name, select in _selectors(lengths[:, 0], TOPK, work.context).items()
    }


def on_gathered_kv(work: Workload, rows: Any, indices: Any) -> Call:
    """Our `gather_kv` of this rank's dense `rows`, and then FlashMLA with this rank's heads."""
    whole = cupy.empty((len(rows) * work.group.size, *rows.shape[1:]), rows.dtype)
    q, keys, picks = (torch.from_dlpack(x) for x in (work.q, whole, indices[:, None]))

    def layer() -> Any:
        work.write_q()
        dcp.gather_kv(rows, [len(whole)], work.group, out=whole)
        return flashmla.flash_mla_sparse_fwd(q, keys, picks, MLA_SCALE)[0]

    return layer
