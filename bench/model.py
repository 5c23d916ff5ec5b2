"""Times whole decode steps of examples/generate.py's model, on random weights.

A step is timed by the wall clock: the plan, the graph's replay, and the wait for its token.
"""

import contextlib
import dataclasses
import importlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cupy
import numpy as np

from bench import command, timing, tools
from bench.wire import free_wire_group

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from checkpoint import Checkpoint, with_defaults
from llama import Llama

QWEN25_7B = {
    "model_type": "qwen2", "vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944,
    "num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4, "rope_theta": 1e6,
}  # fmt: skip
QWEN3_8B = {
    "model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288,
    "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "rope_theta": 1e6,
}  # fmt: skip
TP, CONTEXTS = 16, [2**n for n in range(13, 21)]
SPARE = 64  # tokens, for the steps that are timed
GOAL = 0.65


class RandomWeights(Checkpoint):
    def __init__(self, config: dict[str, Any]) -> None:
        self.config, self.dtype, self.is_tied = with_defaults(config), np.dtype(tools.BF16), False

    def read(self, name: str, shape: tuple[int, ...], *part: slice) -> Any:
        own = np.broadcast_to(0, shape)[part].shape
        return tools.normal(*own, spread=shape[-1] ** -0.5) if "norm" not in name else cupy.ones(own, "f4")


@dataclasses.dataclass
class OneRank:
    """A rank's model with a cache full of random tokens. Every collective is a local copy."""

    model: Llama

    def steps(self, context: int) -> Iterator[list[int]]:
        """The graph's first step is checked against an eager one."""
        model = self.model
        model.lengths[0] = context
        expected = model.fetch(model.pick(model.feed([1])[None]))
        model.lengths[0] = context
        if next(steps := model.decode([1])) != expected:
            raise SystemExit(f"the graph's token differs from the eager step's at {context} tokens")
        return steps

    def bytes_read(self, context: int) -> float:
        """The weights, but for the embedding, and this rank's KV."""
        matrices = [x for layer in self.model.layers for x in (layer.qkv, layer.o, layer.gate_up, layer.down)]
        return sum(x.weight.nbytes for x in matrices) + self.model._head.nbytes + context * self.token_bytes

    @property
    def token_bytes(self) -> float:
        """What a token of a request costs this rank, on average."""
        return len(self.model.layers) * self.model.attn.page_bytes / self.model.attn.block_tokens


@contextlib.contextmanager
def one_rank(config: dict[str, Any], tp: int, dcp: int, context: int) -> Iterator[OneRank]:
    with free_wire_group(tp) as world, free_wire_group(dcp) as group:
        options: Any = {"dtype": "bfloat16", "max_context": context + SPARE, "chunk": 256}
        model = Llama(RandomWeights(config), group, world=world, **options)
        for array in (array for layer in model.layers for array in layer.cache.arrays):
            array[...] = tools.normal(*array.shape)
        yield OneRank(model)


def step_microseconds(contenders: Mapping[str, Iterator[Any]]) -> dict[str, float]:
    """The median time of a step. The contenders take turns, and each timed step follows an untimed one."""
    steps = {name: timing.Timed(each.__next__, 1) for name, each in contenders.items()}
    return timing.step_microseconds(steps, 2 * timing.ROUNDS + 1)


def whole_model(context: int = 32768) -> dict[str, Any]:
    contenders = {}
    try:
        peer = importlib.import_module("bench.peer_model")
    except ImportError as error:
        print(f"timing without transformers: {error}", file=sys.stderr)
    else:
        contenders["transformers"] = peer.steps(QWEN25_7B, context, SPARE)
    with one_rank(QWEN25_7B, 1, 1, context) as rank:
        contenders["ours"] = rank.steps(context)
        floor, times = rank.bytes_read(context) / timing.read_bandwidth(), step_microseconds(contenders)
    ours, theirs = times["ours"], times.get("transformers")
    print(f"7b-32k: ours {ours:.0f} us, floor {floor:.0f} us, {floor / ours:.2f} of it (goal {GOAL})")
    if theirs:
        print(f"transformers with a compiled static cache: {theirs:.0f} us, {theirs / ours:.2f}x ours")
    row = {"shape": "7b-32k", "ours_us": ours, "peer_us": floor, "peer": "its floor", "goal": GOAL}
    return row | {"transformers_us": theirs}


def with_and_without_dcp() -> Iterator[dict[str, Any]]:
    """The tokens that fit are those of all requests together, if their KV gets all of the free memory."""
    for dcp in (1, 2):
        with one_rank(QWEN3_8B, TP, dcp, CONTEXTS[-1]) as rank:
            times = [step_microseconds({"ours": rank.steps(context)})["ours"] for context in CONTEXTS]
            cupy.get_default_memory_pool().free_all_blocks()
            fit = int((cupy.cuda.runtime.memGetInfo()[0] + rank.model.kv_bytes) / rank.token_bytes)
        del rank
        for context, ours in zip(CONTEXTS, times, strict=True):
            print(f"8b, TP {TP}, DCP {dcp}, {context:9,} tokens: {ours:6.0f} us; {fit:,} tokens fit")
            row = {"shape": f"8b-tp{TP}-dcp{dcp}-{context // 1024}k", "ours_us": ours, "peer_us": None}
            yield row | {"tp": TP, "dcp": dcp, "context": context, "tokens_that_fit": fit}


def main() -> None:
    parser = command.parser(__doc__)
    parser.add_argument("--only", choices=("7b", "8b"), help="leave out the other model")
    args, rows = parser.parse_args(), list[dict[str, Any]]()
    with command.bench_stream(with_peers=False):
        if args.only != "7b":  # first, since torch would keep its memory
            rows += with_and_without_dcp()
        if args.only != "8b":
            rows.insert(0, whole_model())
    timing.write_report(args.json, rows)


if __name__ == "__main__":
    main()
