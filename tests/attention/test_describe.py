"""`describe`, and the warning when a layer falls to the portable kernel."""

import pytest

from tests.support.harness import host, run, strided
from tests.support.scenario import Counting


def test_it_names_kernels_strategy_and_scratch(device, strategy):
    def body(group):
        text = Counting(group, strategy, max_topk=4).attn.describe()
        assert (
            f"strategy: {strategy}, since" in text
            and f"scratch for run: {group.arena.capacity} bytes" in text
        )
        wanted = ["NumPy"] if device == "cpu" else ["steps with indices: mma (", "unaligned rows: portable ("]
        assert all(each in text for each in [*wanted, "\nrun, ", "\nprefill "]), text

    run(2, body, device)


def test_it_shows_where_auto_changes_its_strategy(device):
    [text, _] = run(2, lambda group: Counting(group, heads=64, max_tokens=4096).attn.describe(), device)
    assert (
        "strategy at T = 1: " in text and "strategy at T = 4096: a2a, since the exchange is over 16" in text
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "strides", "message"),
    [
        ({}, "dense", None),
        ({"dtype": "float32"}, "odd", "needs float16 or bfloat16, not float32"),
        ({"dim": 20}, "dense", "in multiples of 8"),
        ({}, "odd", "aligned to 16 bytes"),
    ],
)
def test_falling_to_the_portable_kernel_warns_once(options, strides, message, caplog):
    def body(group):
        layer = Counting(group, **options)
        for _ in range(2):
            layer.cache = layer.attn.wrap_cache(
                *(strided(group.xp, host(x), strides) for x in layer.cache.arrays)
            )
            assert layer.step([2], [2]) == [0, 0.5]
            layer.attn.prefill(group.xp.asarray(layer.inputs([2], [2])[0]), None, layer.cache)

    run(2, body, "cuda")
    assert [message in each and "portable" in each for each in caplog.messages] == [True] * bool(message)
