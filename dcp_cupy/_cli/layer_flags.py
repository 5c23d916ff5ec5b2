"""The flags that describe a kind of layer to `check`, `bench` and `warmup`."""

import argparse

import dcp_cupy as dcp
from dcp_cupy._attention.spec import Spec
from dcp_cupy._cli.common import DTYPES, positive
from dcp_cupy._constants import ROPE_DIM
from dcp_cupy._formats import find_format, names_for

HEAD_DIM = 128
_SOFTCAP = 30


class _Default(int):
    """A flag's default, which can be told from the same number on the command line."""


def add_arguments(
    parser: argparse.ArgumentParser, *, q_heads: str, kv_heads: str | None = None, each_dtype: bool = False
) -> None:
    """`q_heads` and `kv_heads` word the defaults that the command itself gives to `spec_of`."""
    add = parser.add_argument_group("the layer").add_argument
    add("--mla", action="store_true", help="MLA instead of GQA")
    add("--q-heads", type=positive, help=f"of the whole group (default {q_heads})")
    add("--kv-heads", type=positive, default=None if kv_heads else 1, help=f"default {kv_heads or 1}")
    add("--head-dim", type=positive, help=f"default {HEAD_DIM}; for MLA, that of prefill's queries, 192")
    add("--v-dim", type=positive, help="default: the head's; for MLA, that of prefill's output, 128")
    add("--latent-dim", type=positive, default=512, help="default 512")
    add("--rope-dim", type=int, default=_Default(ROPE_DIM), help=f"default {ROPE_DIM}; 0 for fp8_ds_v4")
    if each_dtype:
        add("--dtype", choices=DTYPES, action="append", help="may be repeated (default: all)")
    else:
        add("--dtype", choices=DTYPES, default="bfloat16", help="default bfloat16")
    add("--kv-format", choices=names_for("MLA"), help="default: the cache holds the dtype")
    add("--q-format", choices=["fp8"], help="for MLA with a --kv-format (default: the dtype)")
    add("--head-scales", action="store_true", help="GQA's fp8 cache has scales for each KV head")
    add("--page-size", type=positive, default=16, help="default 16")
    add("--biased", action="store_true", help="the layer has a softcap or ALiBi")
    add("--rel-bias", type=positive, default=0, metavar="N", help="calls have a rel_bias of N distances")
    add("--window", type=positive, help="keys that a query sees, its own included (default: all)")
    add("--sparse", action="store_true", help="the layer takes indices")


def spec_of(args: argparse.Namespace, dtype: str, q_heads: int, kv_heads: int = 1) -> Spec:
    """The numbers of heads apply where the flags give none."""
    q_heads = args.q_heads or q_heads
    if args.head_scales and (args.mla or args.kv_format != "fp8"):
        raise ValueError("--head-scales needs GQA with --kv-format fp8")
    if args.mla:
        if args.biased or args.kv_heads not in (None, 1):
            raise ValueError("MLA has neither --biased nor --kv-heads")
        is_given = not isinstance(args.rope_dim, _Default)
        rope_dim = args.rope_dim if is_given else find_format("MLA", args.kv_format).rope_dim
        scale = (args.latent_dim + max(rope_dim, 0)) ** -0.5
        return dcp.MLA(
            q_heads, scale=scale, latent_dim=args.latent_dim, rope_dim=rope_dim, window=args.window,
            dtype=dtype, kv_format=args.kv_format, q_format=args.q_format,
        )  # fmt: skip
    if args.q_format:
        raise ValueError("--q-format needs --mla")
    return dcp.GQA(
        q_heads, args.kv_heads or kv_heads, args.head_dim or HEAD_DIM, v_dim=args.v_dim, window=args.window,
        softcap=_SOFTCAP if args.biased else None, dtype=dtype, kv_format=args.kv_format,
    )  # fmt: skip
