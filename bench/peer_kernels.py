"""The peers' attention kernels, each planned once for a shape, as their engines do once a step."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from vllm.third_party.flashmla import flash_mla_interface as flashmla
from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func, get_scheduler_metadata

from bench.shapes import MLA_SCALE, Shape
from dcp_cupy._constants import LATENT_DIM, ROPE_DIM

Attend = Callable[[Any, Sequence[Any]], tuple[Any, Any]]  # (q, a cache's arrays) -> (out, lse)
FP8 = torch.float8_e4m3fn


def ints(values: Any) -> Any:
    return torch.as_tensor(values, dtype=torch.int32, device="cuda")


def _halves(x: Any) -> tuple[Any, Any]:
    return x[..., :LATENT_DIM], x[..., LATENT_DIM:]


class Batch:
    """A shape's lengths and pages, in the forms that the peers take."""

    def __init__(self, s: Shape, table: Any) -> None:
        self.shape, self.table, self.lens = s, ints(table), ints(s.contexts)
        self.q_starts, self.causal = ints(range(0, s.tokens + 1, s.q_len)), s.q_len > 1
        ids = np.concatenate([row[:count] for row, count in zip(table, s.page_counts, strict=True)])
        self.csr = ints(np.cumsum([0, *s.page_counts])), ints(ids)
        self.dtype = FP8 if s.kv_format else getattr(torch, s.dtype)

    def by_request(self, attend: Attend) -> Attend:
        """For FlashMLA's builds, which take [requests, queries, heads, width] and an axis of KV heads."""

        def call(q: Any, cache: Sequence[Any]) -> tuple[Any, Any]:
            out, lse = attend(q.unflatten(0, (self.shape.requests, -1)), cache[0][:, :, None])
            return out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1)

        return call


def fa3(batch: Batch, scheduled: bool) -> Attend:
    s = batch.shape
    options = {
        "seqused_k": batch.lens,
        "block_table": batch.table,
        "causal": True,
        "return_softmax_lse": True,
    }
    options |= {"fa_version": 3, "softcap": s.softcap or 0.0}
    if s.local_window:
        options["window_size"] = [s.local_window - 1, 0]
    if batch.causal and not s.mla:
        options |= {"cp_world_size": s.ranks, "cp_tot_seqused_k": batch.lens * s.ranks}
    if scheduled:
        options["scheduler_metadata"] = get_scheduler_metadata(
            s.requests, s.q_len, max(s.contexts), s.heads, s.kv_heads, ROPE_DIM if s.mla else s.head_dim,
            batch.lens, qkv_dtype=batch.dtype, headdim_v=s.v_dim, cu_seqlens_q=batch.q_starts,
            page_size=s.page_size, causal=True, has_softcap=bool(s.softcap),
            window_size=options.get("window_size", (-1, -1)),
        )  # fmt: skip

    def attend(q: Any, cache: Sequence[Any]) -> tuple[Any, Any]:
        more = {}
        if s.mla:
            (q_latent, q), cache = _halves(q), _halves(cache[0][:, :, None])[::-1]
            more = {"q_v": q_latent, "softmax_scale": MLA_SCALE}
        out, lse = flash_attn_varlen_func(
            q, *cache, s.q_len, batch.q_starts, max(s.contexts), **options, **more
        )
        return out, lse.T

    return attend


def flash_mla(batch: Batch) -> Attend:
    arguments = (
        batch.table,
        batch.lens,
        LATENT_DIM,
        flashmla.get_mla_metadata()[0],
        None,
        MLA_SCALE,
        batch.causal,
    )
    return batch.by_request(lambda q, rows: flashmla.flash_mla_with_kvcache(q, rows, *arguments))


def sgl_flash_mla(batch: Batch) -> Attend:
    importlib.import_module("flash_mla")
    ops, s = torch.ops.flash_mla_legacy, batch.shape
    arguments = LATENT_DIM, batch.lens, batch.table, MLA_SCALE, batch.causal
    if s.kv_format:
        schedule = list(ops.get_mla_decoding_metadata_dense_fp8(batch.lens, s.q_len * s.heads, 1))
        one = torch.ones(1, device="cuda")
        return batch.by_request(
            lambda q, rows: ops.fwd_kvcache_mla_fp8(q, rows, *arguments, *schedule, one, one)
        )
    schedule = [None, None]  # the first call makes it

    def attend(q: Any, rows: Any) -> tuple[Any, Any]:
        out, lse, *schedule[:] = ops.dense_decode_fwd(q, rows, *arguments, *schedule)
        return out, lse

    return batch.by_request(attend)


def flashinfer(batch: Batch, backend: str) -> Attend:
    library, s = importlib.import_module("flashinfer"), batch.shape
    workspace = torch.zeros(2**30, dtype=torch.uint8, device="cuda")
    if s.mla:
        wrapper = library.mla.BatchMLAPagedAttentionWrapper(workspace, backend=backend)
        wrapper.plan(
            batch.q_starts, *batch.csr, batch.lens, s.heads, LATENT_DIM, ROPE_DIM, s.page_size, batch.causal,
            MLA_SCALE, batch.dtype, batch.dtype,
        )  # fmt: skip
        return lambda q, cache: wrapper.run(*_halves(q), *_halves(cache[0]), return_lse=True)
    wrapper = library.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=backend)
    wrapper.plan(
        batch.q_starts, *batch.csr, (batch.lens - 1) % s.page_size + 1, s.heads, s.kv_heads, s.head_dim,
        s.page_size, causal=batch.causal, q_data_type=batch.dtype,
    )  # fmt: skip
    return lambda q, cache: wrapper.run(q, tuple(cache), return_lse=True)


def kernels_for(s: Shape, table: Any, only: str) -> dict[str, Attend]:
    """Those that are installed, take the shape, and have a name that starts with `only`."""
    makers: dict[str, Callable[[Batch], Attend]] = {
        "FA3": functools.partial(fa3, scheduled=False),
        "FA3 with metadata": functools.partial(fa3, scheduled=True),
    }
    if s.mla and s.page_size == 64:  # they take no other
        makers["FlashMLA"] = flash_mla
        if importlib.util.find_spec("flash_mla"):
            makers["sgl-flash-mla"] = sgl_flash_mla
    if importlib.util.find_spec("flashinfer") and not s.window:
        backend = "fa3" if s.mla and not s.arch else "fa2"  # which is its code for the A100
        makers[f"FlashInfer {backend}"] = functools.partial(flashinfer, backend=backend)
    batch = Batch(s, table)
    return {name: make(batch) for name, make in makers.items() if name.startswith(only)}
