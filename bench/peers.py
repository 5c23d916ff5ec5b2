"""The rivals, called as their own engines call them. Importing this needs PyTorch and vLLM.

The peer layer is a store, a query gather, a peer's attention kernel and one of vLLM's combines, over the same
free wire as ours. The gather is one kernel, as vLLM's multicast is. FlashInfer and sgl-flash-mla take part if
they are installed.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import cupy
import torch
from vllm.third_party.flashmla import flash_mla_interface as flashmla
from vllm.v1.attention.ops import dcp as vllm_dcp

from bench import peer_sparse as peer_sparse
from bench import tools
from bench.peer_kernels import FP8, Attend, kernels_for
from bench.shapes import MLA_SCALE
from bench.timing import Call, Timed, at_least
from bench.workload import Workload
from dcp_cupy._constants import LATENT_DIM

Combine = Callable[[Any, Any], Any]  # (out, lse) -> this rank's heads, merged
COMBINES = {"a2a": vllm_dcp.dcp_a2a_lse_reduce, "ag_rs": vllm_dcp.cp_lse_ag_out_rs}  # over NCCL


def tensor(array: Any) -> Any:
    return torch.from_dlpack(array)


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


def direct_combine(ranks: int, tokens: int, heads: int, dim: int, dtype: Any) -> Combine:
    """vLLM's exchange over peer memory, with every peer's address leading back into this rank's inbox."""
    importlib.import_module("vllm._C_stable_libtorch")
    zeros, rows = functools.partial(torch.zeros, device="cuda"), (2, ranks, tokens, heads // ranks)
    boxes = zeros(*rows, dim, dtype=dtype), zeros(rows), zeros(2, ranks, dtype=torch.int32)
    tables = [torch.tensor([slot.data_ptr() for slot in box[0]], device="cuda") for box in boxes]
    epoch, merged = zeros(1, dtype=torch.int64), zeros(*rows[2:], dim, dtype=dtype)

    def combine(out: Any, lse: Any) -> Any:
        state = out.contiguous(), lse.contiguous(), None, None
        torch.ops._C.direct_dcp_a2a_lse_reduce(*state, *tables, *boxes, epoch, merged, ranks, 0, tokens, True)
        return merged

    return combine


def all_combines(ranks: int, tokens: int, heads: int, dim: int, dtype: Any) -> dict[str, Combine]:
    found: dict[str, Combine] = {
        name: functools.partial(x, cp_group=Wire(ranks)) for name, x in COMBINES.items()
    }
    return found | {"direct": direct_combine(ranks, tokens, heads, dim, dtype)}


def contenders(work: Workload, only: str = "") -> dict[str, Timed]:
    """The layer with each combine and each kernel whose name starts with `only`.

    The peers take an fp8 cache only with fp8 queries, so the gather then rounds those.
    """
    s, q, spare = work.shape, tensor(work.q), cupy.empty_like(work.new)
    dtype = FP8 if s.kv_format else q.dtype
    by_rank = torch.empty((s.tokens, s.ranks, *q.shape[1:]), dtype=dtype, device="cuda")
    caches = [[tensor(array).view(dtype) for array in arrays] for arrays in work.caches]

    def layer(attend: Attend, combine: Combine, cache: Sequence[Any]) -> Any:
        work.write_q()
        tools.copy(work.new, spare)  # no real store of the new tokens can be cheaper
        by_rank.copy_(q[:, None].expand_as(by_rank))
        return combine(*attend(by_rank.flatten(1, 2), cache))

    found = {}
    for kernel, attend in kernels_for(s, work.table, only).items():
        for name, combine in all_combines(s.ranks, s.tokens, s.heads, s.v_dim, q.dtype).items():
            calls = [functools.partial(layer, attend, combine, cache) for cache in caches]
            found[f"peer {kernel} + {name}"] = captured(at_least(8, calls))
    return found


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
    out, lses = tensor(partial), tensor(lse)
    tokens, heads, dim = partial.shape
    found = all_combines(ranks, tokens, heads, dim, out.dtype)
    return {name: functools.partial(combine, out, lses) for name, combine in found.items()}
