"""Runs `dcp-cupy verify` on right bfloat16 dumps of FlashAttention-3 with vLLM's combines, and times it.

Unlike the timings, every rank is computed here, each over its own shard. It needs PyTorch and vLLM.
"""

import contextlib
import io
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from vllm.v1.attention.ops import dcp as vllm_dcp
from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func

from bench import peers
from bench.peer_kernels import ints
from dcp_cupy import _cli

PAGE, DIM = 16, 128


class Case(NamedTuple):
    ranks: int
    tokens: int
    length: int
    spread: float  # of the scores
    heads: int = 16
    kv_heads: int = 2
    new_apart: bool = False  # as vLLM's FlashAttention backend does it


CASES = [
    *(Case(ranks, 1, 3001, spread) for ranks in (2, 8) for spread in (0.1, 1, 8)),
    Case(8, 1, 3, 4),
    Case(4, 4, 1001, 4),
    Case(8, 256, 256, 1),
    Case(8, 64, 2000, 4, new_apart=True),
    Case(8, 1, 100_000, 4, heads=64, kv_heads=8),
]


class Rank:
    """Its collectives read what the others sent last time, so they are right after enough passes."""

    device_group = None

    def __init__(self, rank: int, size: int, sent: dict[tuple[str, int], Any]) -> None:
        self.rank_in_group, self.world_size, self._sent = rank, size, sent

    def _everyone(self, what: str, x: Any) -> list[Any]:
        self._sent[what, self.rank_in_group] = x.clone()
        return [self._sent.get((what, rank), x) for rank in range(self.world_size)]

    def all_gather(self, x: Any, dim: int) -> Any:
        return torch.cat(self._everyone("gather", x), dim)

    def reduce_scatter(self, x: Any, dim: int) -> Any:
        first, *rest = self._everyone("sum", x)  # rounded at every hop, as in a ring
        return sum(rest, first).chunk(self.world_size, dim)[self.rank_in_group]

    def all_to_all_single(self, received: Any, sent: Any, **_: Any) -> Any:
        parts = [x.chunk(self.world_size)[self.rank_in_group] for x in self._everyone("swap", sent)]
        received.copy_(torch.cat(parts))
        return SimpleNamespace(wait=lambda: None)


def combined(combine: Callable[..., Any], shards: list[dict[str, Any]]) -> list[tuple[Any, Any]]:
    sent: dict[tuple[str, int], Any] = {}
    for _ in range(3):
        results = []
        for rank, shard in enumerate(shards):
            vllm_dcp.dist = group = Rank(rank, len(shards), sent)
            results.append(combine(shard["partial"].clone(), shard["lse"].T.clone(), group, return_lse=True))
    return results


def attended(q: Any, k: Any, v: Any, keys: int, **options: Any) -> dict[str, Any]:
    """Over shuffled pages that hold `k` and `v`, of which the first `keys` count."""
    table = torch.randperm(len(k) // PAGE + 1, dtype=torch.int32, device="cuda")
    caches = torch.zeros(2, len(table), PAGE, *k.shape[1:], dtype=k.dtype, device="cuda")
    local = torch.arange(len(k), device="cuda")
    caches[:, table[local // PAGE], local % PAGE] = torch.stack([k, v])
    out, lse = flash_attn_varlen_func(
        q, *caches, len(q), ints([0, len(q)]), max(keys, 1), seqused_k=ints([keys]),
        block_table=table[None], return_softmax_lse=True, fa_version=3, **options,
    )  # fmt: skip
    return {"partial": out, "lse": lse, "kv_cache": caches, "block_table": table[None]}


def dumps(case: Case, combine: Callable[..., Any]) -> list[list[dict[str, Any]]]:
    """As one file, and as a file for each rank."""
    q = (case.spread * torch.randn(case.tokens, case.heads, DIM, device="cuda")).bfloat16()
    k, v = torch.randn(2, case.length, case.kv_heads, DIM, device="cuda").bfloat16()
    old, lengths, shards = case.length - case.tokens * case.new_apart, ints([case.length]), []
    for rank in range(case.ranks):
        mask = {"causal": True, "cp_world_size": case.ranks, "cp_rank": rank, "cp_tot_seqused_k": lengths}
        own, is_masked = slice(rank, None, case.ranks), case.tokens > 1 and not case.new_apart
        shards.append(attended(q, k[own], v[own], len(range(old)[own]), **mask if is_masked else {}))
    out, lse = (torch.cat(parts, 1) for parts in zip(*combined(combine, shards), strict=True))
    if case.new_apart:
        new = attended(q, k[old:], v[old:], case.tokens, causal=True)
        share = torch.sigmoid(lse - new["lse"].T)[..., None]
        out = (share * out + (1 - share) * new["partial"]).bfloat16()
    states = {f"{name}s": torch.stack([shard[name] for shard in shards]) for name in ("partial", "lse")}
    own_heads = zip(shards, q.chunk(case.ranks, 1), out.chunk(case.ranks, 1), strict=True)
    return [
        [{"q": q, "k": k, "v": v, "out": out, **states}],
        [shard | {"q": own_q, "out": own_out, "seq_lens": lengths} for shard, own_q, own_out in own_heads],
    ]


def verified(files: list[dict[str, Any]], *flags: str) -> tuple[dict[str, Any], float]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as printed:
        paths = [str(Path(folder, f"{rank}.safetensors")) for rank in range(len(files))]
        for path, tensors in zip(paths, files, strict=True):
            save_file({name: x.cpu().contiguous() for name, x in tensors.items()}, path)
        start = time.perf_counter()
        _cli.main(["verify", "--json", *flags, *paths])
        return json.loads(printed.getvalue()), time.perf_counter() - start


def main() -> None:
    torch.manual_seed(0)
    alarms = 0
    for case, (name, combine) in itertools.product(CASES, peers.COMBINES.items()):
        for files in dumps(case, combine):
            found, seconds = verified(files, *["--partials-exclude-new"] * case.new_apart)
            alarms += not found["ok"]
            used = max(
                (float(row["error"] or 0) / row["limit"] for row in found.get("stages", ())), default=0
            )
            result = (
                "right" if found["ok"] else f"ALARM {found.get('error') or (found['stage'], found['cause'])}"
            )
            label = f"{tuple(case)!s:42}{name:6}{len(files)} files"
            print(f"{label}: {result}, {used:.0%} of a limit, {seconds:.1f} s")
    sys.exit(f"{alarms} false alarms" if alarms else None)


if __name__ == "__main__":
    main()
