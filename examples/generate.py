"""Greedy generation from a Llama-architecture checkpoint, with the KV cache sharded over the ranks.

    mpiexec -n 2 python examples/generate.py --prompt "The capital of France is" --max-new-tokens 32

The prompt is taken as it is, with no chat template. Only the continuation goes to stdout.
"""

import argparse
import sys
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from checkpoint import locate, read_tokenizer, stop_tokens
from llama import Llama

import dcp_cupy as dcp

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pick(group: dcp.Group, logits: Any) -> list[int]:
    """The likeliest token of each row of logits. Ranks may round differently, so all follow rank 0."""
    choices = group.all_gather(logits.argmax(axis=-1).reshape(1, -1))
    group.synchronize()
    return choices[0].tolist()


def generate(
    group: dcp.Group,
    folder: Path,
    prompt: Sequence[int],
    max_new_tokens: int,
    *,
    dtype: str,
    chunk: int = 256,
    stop: Collection[int] = (),
) -> list[int]:
    """The new tokens, up to and with the first one in `stop`."""

    def progress(text: str) -> None:
        if group.rank == 0:
            print(text, file=sys.stderr, flush=True)

    chunk = min(chunk, len(prompt))
    model = Llama(folder, group, dtype=dtype, max_context=len(prompt) + max_new_tokens, chunk=chunk)
    progress(f"{group.size} ranks on {group.device}; KV cache: {model.kv_bytes:,} bytes per rank")

    start = time.perf_counter()
    for first in range(0, len(prompt), chunk):
        new = pick(group, model.feed(prompt[first : first + chunk]))
        rate = model.length / (time.perf_counter() - start)
        progress(f"prefill: {model.length} of {len(prompt)} tokens, {rate:.1f} tokens/s")

    start = time.perf_counter()
    while len(new) < max_new_tokens and new[-1] not in stop:
        new += pick(group, model.feed(new[-1:]))
    progress(f"decode: {len(new) - 1} steps, {(len(new) - 1) / (time.perf_counter() - start):.1f} tokens/s")
    return new[:max_new_tokens]


def parse_arguments(description: str | None = __doc__) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--max-new-tokens", type=int, default=32)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument(
        "--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16", help="of attention"
    )
    parser.add_argument("--device", choices=("auto", "cuda", "cpu"), default="auto")
    parser.add_argument("--chunk", type=int, default=256, help="prompt tokens in one prefill step")
    args = parser.parse_args()
    if args.max_new_tokens < 0 or args.chunk < 1:
        parser.error("--max-new-tokens must be 0 or more, and --chunk 1 or more")
    return args


def main(decode: Callable[..., list[int]] = generate, description: str | None = __doc__) -> None:
    """Runs the command line. Another example can bring its own `decode`, with `generate`'s arguments."""
    args = parse_arguments(description)
    folder = locate(args.model)
    tokenizer = read_tokenizer(folder)
    prompt = list(tokenizer.encode(args.prompt).ids)
    if not prompt:
        raise ValueError("the prompt has no tokens")

    # The timeout covers the slowest rank's loading of the weights.
    with dcp.init(device=args.device, timeout=300) as group:
        stop = stop_tokens(folder)
        new = decode(
            group, folder, prompt, args.max_new_tokens, dtype=args.dtype, chunk=args.chunk, stop=stop
        )
        if group.rank == 0:
            # Decoded alone, a first token can lose its leading space.
            before, after, alone = (
                tokenizer.decode(ids, skip_special_tokens=True) for ids in (prompt, prompt + new, new)
            )
            print(after.removeprefix(before) if after.startswith(before) else alone)


if __name__ == "__main__":
    try:
        main()
    except ValueError as error:
        sys.exit(f"generate.py: error: {error}")
