"""The rivals, called as their own engines call them. Importing this needs PyTorch and vLLM.

The peer layer is a store, vLLM's query gather, a peer's attention kernel and vLLM's combine, over the same
free wire as ours. FlashInfer takes part if it is installed.
"""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np
import torch
from vllm.third_party.flashmla import flash_mla_interface as flashmla
from vllm.v1.attention.ops import dcp as vllm_dcp
from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func

from bench import tools
from bench.shapes import MLA_SCALE, Shape
from bench.timing import Call, Timed
from dcp_cupy._constants import LATENT_DIM, ROPE_DIM

Attend = Callable[[Any, Sequence[Any]], tuple[Any, Any]]  # (q, a cache's arrays) -> (out, lse)
COMBINES = {"a2a": vllm_dcp.dcp_a2a_lse_reduce, "ag_rs": vllm_dcp.cp_lse_ag_out_rs}


def tensor(array: Any) -> Any:
    return torch.from_dlpack(array)


def ints(values: Any) -> Any:
    return torch.as_tensor(values, dtype=torch.int32, device="cuda")


class Wire:
    """The part of vLLM's group that its combines use, with the layout copies that its communicator makes."""

    rank_in_group = 0
    device_group = None

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size

    def all_gather(self, x: Any, dim: int) -> Any:
        by_rank = torch.empty((self.world_size, *x.shape), dtype=x.dtype, device=x.device)
        tools.spread(x.data_ptr(), by_rank.data_ptr(), x.nbytes, self.world_size)
        return by_rank.movedim(0, dim).flatten(dim, dim + 1)

    def reduce_scatter(self, x: Any, dim: int) -> Any:
        blocks = x.movedim(0, dim).contiguous()
        total = torch.empty_like(blocks[: len(blocks) // self.world_size])
        tools.fold(
            blocks.data_ptr(), total.data_ptr(), total.nbytes, self.world_size, x.dtype == torch.float16
        )
        return total.movedim(0, dim).contiguous()

    @staticmethod
    def all_to_all_single(received: Any, sent: Any, **_: Any) -> Any:
        tools.spread(sent.data_ptr(), received.data_ptr(), sent.nbytes)
        return SimpleNamespace(wait=lambda: None)


@contextlib.contextmanager
def on_our_stream() -> Iterator[None]:
    """Also routes vLLM's all-to-all over the free wire."""
    real, vllm_dcp.dist = vllm_dcp.dist, Wire
    try:
        with torch.cuda.stream(torch.cuda.ExternalStream(cupy.cuda.get_current_stream().ptr)):
            yield
    finally:
        vllm_dcp.dist = real


def captured(calls: Sequence[Call]) -> Timed:
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for call in calls:
            call()
    return Timed(lambda: (graph.replay(), calls), len(calls))  # the calls keep their tensors alive


def _batch(shape: Shape, table: Any) -> tuple[Any, Any, Any, tuple[Any, Any]]:
    """The page table, the local lengths, where each request's queries start, and the table in CSR form."""
    ids = np.concatenate([row[:count] for row, count in zip(table, shape.page_counts, strict=True)])
    packed = ints(np.cumsum([0, *shape.page_counts])), ints(ids)
    return ints(table), ints(shape.contexts), ints(range(0, shape.tokens + 1, shape.q_len)), packed


def _workspace() -> Any:
    return torch.zeros(2**30, dtype=torch.uint8, device="cuda")


def mla_kernels(shape: Shape, table: Any) -> dict[str, Attend]:
    table, lens, q_starts, packed = _batch(shape, table)
    dtype = getattr(torch, shape.dtype)
    schedule, causal = flashmla.get_mla_metadata()[0], shape.q_len > 1

    def halves(x: Any) -> tuple[Any, Any]:
        return x[..., :LATENT_DIM], x[..., LATENT_DIM:]

    def flash_mla(q: Any, cache: Sequence[Any]) -> tuple[Any, Any]:
        by_request = q.unflatten(0, (shape.requests, shape.q_len))
        out, lse = flashmla.flash_mla_with_kvcache(
            by_request, cache[0][:, :, None], table, lens, LATENT_DIM, schedule, None, MLA_SCALE, causal
        )
        return out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1)

    def fa3(q: Any, cache: Sequence[Any]) -> tuple[Any, Any]:
        (q_latent, q_rope), (latent, rope) = halves(q), halves(cache[0][:, :, None])
        out, lse = flash_attn_varlen_func(
            q_rope, rope, latent, shape.q_len, q_starts, max(shape.contexts), q_v=q_latent, seqused_k=lens,
            block_table=table, softmax_scale=MLA_SCALE, causal=True, return_softmax_lse=True, fa_version=3,
        )  # fmt: skip
        return out, lse.T

    kernels: dict[str, Attend] = {"FA3": fa3}
    if shape.page_size == 64:  # it takes no other
        kernels["FlashMLA"] = flash_mla
    if importlib.util.find_spec("flashinfer"):
        import flashinfer

        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace(), backend="fa3")
        wrapper.plan(
            q_starts, *packed, lens, shape.heads, LATENT_DIM, ROPE_DIM, shape.page_size,
            causal, MLA_SCALE, dtype, dtype,
        )  # fmt: skip
        kernels["FlashInfer"] = lambda q, cache: wrapper.run(*halves(q), *halves(cache[0]), return_lse=True)
    return kernels


def gqa_kernels(shape: Shape, table: Any) -> dict[str, Attend]:
    table, lens, q_starts, packed = _batch(shape, table)
    dtype = getattr(torch, shape.dtype)
    sharded_mask = (
        {"cp_world_size": shape.ranks, "cp_tot_seqused_k": lens * shape.ranks} if shape.q_len > 1 else {}
    )

    def fa3(q: Any, cache: Sequence[Any]) -> tuple[Any, Any]:
        out, lse = flash_attn_varlen_func(
            q, *cache, shape.q_len, q_starts, max(shape.contexts), seqused_k=lens, block_table=table,
            causal=True, return_softmax_lse=True, fa_version=3, **sharded_mask,
        )  # fmt: skip
        return out, lse.T

    kernels: dict[str, Attend] = {"FA3": fa3}
    if importlib.util.find_spec("flashinfer"):
        import flashinfer

        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), backend="fa2")
        wrapper.plan(
            q_starts, *packed, (lens - 1) % shape.page_size + 1,
            shape.heads, shape.kv_heads, shape.head_dim,
            shape.page_size, causal=shape.q_len > 1, q_data_type=dtype,
        )  # fmt: skip
        kernels["FlashInfer"] = lambda q, cache: wrapper.run(q, tuple(cache), return_lse=True)
    return kernels


def layers(
    shape: Shape, table: Any, write_q: Call, q: Any, new: Any, caches: Sequence[Any]
) -> dict[str, list[Call]]:
    """For each pair of kernel and combine, one layer's call on each cache."""
    wire, q = Wire(shape.ranks), tensor(q)

    def layer(attend: Attend, combine: Any, arrays: Sequence[Any]) -> Call:
        tensors = [tensor(array) for array in arrays]

        def call() -> Any:
            write_q()
            tools.copy(new, arrays[0])  # no real store of the new tokens can be cheaper
            return combine(*attend(wire.all_gather(q, 1), tensors), wire)

        return call

    return {
        f"{kernel} + {name}": [layer(attend, combine, arrays) for arrays in caches]
        for kernel, attend in (mla_kernels if shape.mla else gqa_kernels)(shape, table).items()
        for name, combine in COMBINES.items()
    }


def sparse_layers(write_q: Call, q: Any, new: Any, cache: Any, slots: Any) -> list[Call]:
    """FlashMLA's sparse decode for each layer's `slots`, which are places in the cache and not positions."""
    queries, rows, spare = tensor(q)[:, None], tensor(cache)[:, :, None], cupy.empty_like(new)
    schedule = flashmla.get_mla_metadata()[0]

    def call(indices: Any) -> Any:
        write_q()
        tools.copy(new, spare)  # no real store of the new tokens can be cheaper
        out, _ = flashmla.flash_mla_with_kvcache(
            queries,
            rows,
            None,
            None,
            LATENT_DIM,
            schedule,
            None,
            MLA_SCALE,
            is_fp8_kvcache=True,
            indices=indices,
        )
        return out[:, 0]

    return [functools.partial(call, indices[:, None]) for indices in tensor(slots)]


def combines(ranks: int, partial: Any, lse: Any) -> dict[str, Call]:
    arguments = tensor(partial), tensor(lse), Wire(ranks)
    return {name: lambda combine=combine: combine(*arguments) for name, combine in COMBINES.items()}  # type: ignore[misc]
