"""Compile the kernels of a kind of layer into the disk cache, so that a deployment starts at once."""

import argparse
import dataclasses
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dcp_cupy as dcp
from dcp_cupy._arrays import BYTE, FLOAT32
from dcp_cupy._attention.prefill import gathered
from dcp_cupy._attention.spec import Spec
from dcp_cupy._cli.common import DTYPES, positive
from dcp_cupy._formats import find_format, names_for
from dcp_cupy._ops.cuda import compiler, dispatch, kernels
from dcp_cupy._ops.cuda.compiler import Program
from dcp_cupy._ops.cuda.tilings import Device
from dcp_cupy._ops.devices import choose_device, why_no_gpu
from dcp_cupy._step import Geometry

_SHARED_KIB = {
    70: 96,
    75: 64,
    80: 163,
    86: 99,
    87: 163,
    89: 99,
    90: 227,
    100: 227,
    103: 227,
    120: 99,
    121: 99,
}
_SMS = 132  # kernels depend only on whether the number is even


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--arch",
        type=int,
        choices=list(_SHARED_KIB),
        help="compile for this GPU, 90 for Hopper (default: the one here)",
    )
    add("--ranks", type=positive, default=8, help="W (default 8)")
    add("--mla", action="store_true", help="MLA instead of GQA")
    add("--q-heads", type=positive, help="of the whole group (default 64; 128 for MLA)")
    add("--kv-heads", type=positive, default=1, help="default 1")
    add("--head-dim", type=positive, help="default 128; for MLA, that of prefill's queries, 192")
    add("--v-dim", type=positive, help="default: the head's; for MLA, that of prefill's output, 128")
    add("--latent-dim", type=positive, default=512, help="default 512")
    add("--rope-dim", type=int, default=64, help="default 64")
    add("--dtype", choices=DTYPES, default="bfloat16")
    add("--kv-format", choices=names_for("MLA"))
    add("--page-size", type=positive, default=16, help="default 16")
    add("--biased", action="store_true", help="the layer has a softcap or ALiBi")
    add("--sparse", action="store_true", help="the layer takes indices")
    add("--index-dim", type=positive, help="also an Indexer with heads of this size")
    add("--index-format", choices=names_for("Indexer"), default="fp8")


def run(args: argparse.Namespace) -> int:
    device, start = _device(args.arch), time.monotonic()
    if problem := compiler.why_not_writable():
        raise RuntimeError(f"{problem}; set DCP_CUPY_CACHE_DIR")
    wanted = list(dict.fromkeys(_programs(device, args)))
    known = sum(compiler.entry_of(program, device.arch).exists() for program in wanted)
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        list(pool.map(lambda program: compiler.cubin(program, device.arch), wanted))
    if not all(compiler.entry_of(program, device.arch).exists() for program in wanted):
        raise RuntimeError(f"some kernels could not be written to {compiler.cache_folder()}")
    print(
        "{} kernel files for sm_{} and NVRTC {}.{} are in {}; {} were new, in {:.0f} s".format(
            len(wanted),
            device.arch,
            *compiler.version(),
            compiler.cache_folder(),
            len(wanted) - known,
            time.monotonic() - start,
        )
    )
    return 0


def _device(arch: int | None) -> Device:
    if arch is None:
        if reason := why_no_gpu():
            raise RuntimeError(f"{reason}; name the GPU to compile for with --arch")
        choose_device("cuda", needs_nccl=False)
        from dcp_cupy._ops.cuda.launcher import device

        return device()
    try:
        compiler.version()
    except Exception as error:
        raise RuntimeError(f'NVRTC is missing ({error}); install the "cuda12" or "cuda13" extra') from error
    return Device(arch, _SMS, 1024 * _SHARED_KIB[arch])


def _spec(args: argparse.Namespace) -> Spec:
    stored = {"dtype": args.dtype, "kv_format": args.kv_format}
    if args.mla:
        if args.biased or args.kv_heads > 1:
            raise ValueError("MLA has neither --biased nor --kv-heads")
        return dcp.MLA(
            args.q_heads or 128, scale=1, latent_dim=args.latent_dim, rope_dim=args.rope_dim, **stored
        )
    softcap = 1 if args.biased else None
    return dcp.GQA(
        args.q_heads or 64, args.kv_heads, args.head_dim or 128, v_dim=args.v_dim, softcap=softcap, **stored
    )


def _programs(device: Device, args: argparse.Namespace) -> list[Program]:
    spec = _spec(args)
    common: dict[str, Any] = dict.fromkeys(("max_tokens", "max_requests", "max_context"), 1)
    common |= {"layout": dcp.Layout(args.ranks), "rank": 0, "page_size": args.page_size}
    g = Geometry(max_topk=args.sparse, **spec._geometry(), **common)
    widths = (args.head_dim or 192, args.v_dim or 128) if args.mla else (g.qk_dim, g.v_dim)
    for_prefill = gathered(g, g.q_heads, *widths)
    found = dispatch.for_attention(device, g) + dispatch.for_attention(device, for_prefill)
    found += kernels.for_exchanges(g.dtype) + kernels.for_exchanges(FLOAT32)  # which tests peer memory
    found += [each.program(t) for each in (kernels.PULL, kernels.TOKENS) for t in (g.dtype, FLOAT32, BYTE)]
    if spec.kv_format:
        found.append(kernels.DEQUANTISE.program(g.dtype, g.format))
    if args.sparse or args.index_dim:
        found += [kernels.TOPK.program(FLOAT32), kernels.TOPK.program(g.dtype), kernels.LOCALISE.program()]
    if args.index_dim:
        keys = dataclasses.replace(g, qk_dim=args.index_dim, format=find_format("Indexer", args.index_format))
        found.append(dispatch.for_indexer(device, keys))
    return found
