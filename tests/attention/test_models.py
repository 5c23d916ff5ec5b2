"""Real models' attention layers, through chunked prefill and decode, against recordings of `transformers`.

The inputs are exact in every type and in `fp8_ds_v4`, so each query must meet the documented limit by itself.
"""

import numpy as np
import pytest

from tests.support import model_layers
from tests.support.harness import LIMITS
from tests.support.layer_replay import Recipe, replay
from tests.support.model_layers import ATTENTION_CHUNK, IMAGES, LAYERS, WINDOW


def own_chunk(positions):
    return positions - positions % ATTENTION_CHUNK, positions + 1


def whole_images(positions):
    ends = positions + 1
    for image in IMAGES:
        ends[np.isin(positions, image)] = image.stop
    return None, ends


def complete_entries(rate, late=0):
    """A query sees the entry that its own token completes, unless it is `late`."""
    return lambda positions: (None, (positions + 1 - late) // rate)


V4 = Recipe(512**-0.5, WINDOW, sinks=True)
RECIPES = {
    "v4-sliding": V4,
    "v4-4x": V4._replace(rate=4, entry_range=complete_entries(4), indexed=True),
    "v4-128x": V4._replace(rate=128, entry_range=complete_entries(128)),
    "gemma3-images": Recipe(256**-0.5, WINDOW, key_range=whole_images),
    "gemma4-global": Recipe(1),
    "gpt-oss-sliding": Recipe(64**-0.5, WINDOW, sinks=True),
    "gpt-oss-full": Recipe(64**-0.5, sinks=True),
    "inkling-sliding": Recipe(1 / 64, WINDOW, rel_bias=True),
    "inkling-full": Recipe(1 / 64, rel_bias=True),
    "llama4-chunked": Recipe(64**-0.5, key_range=own_chunk),
}
every_size = pytest.mark.parametrize("size", [1, 2, 4])


def assert_matches(name, recipe, size, device, dtype, kv_format=None):
    result = replay(name, recipe, size, device, dtype, kv_format)
    print(f"{name} in {dtype}: the worst query's error is {result.errors.max():.1e}")
    assert result.errors.max() <= LIMITS[dtype], "the output differs"
    assert len(result.tops) == (size if recipe.indexed else 0)
    for top in result.tops:
        np.testing.assert_array_equal(top, result.recorded_top)


@every_size
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_matched_in_bfloat16(device, name, size):
    assert_matches(name, RECIPES[name], size, device, "bfloat16")


@every_size
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_matched_in_float32(name, size):
    """This runs only on the CPU, since on the GPU float32 never reaches the kernels that models use."""
    assert_matches(name, RECIPES[name], size, "cpu", "float32")


@every_size
@pytest.mark.parametrize("name", [name for name in LAYERS if name.startswith("v4")])
def test_deepseek_v4_is_matched_in_its_own_cache_format(device, name, size):
    assert_matches(name, RECIPES[name], size, device, "bfloat16", "fp8_ds_v4")


def test_the_recorded_indexer_drops_three_quarters_of_the_prompts_entries():
    end = LAYERS["v4-4x"].chunk_ends[-1]
    chosen, entries = (model_layers.load("v4-4x")["top"][end:] >= 0).sum(axis=1), end // 4
    assert 0 < chosen.min() <= chosen.max() <= entries / 4


MISTAKES = {
    "a window that is one too long": ("v4-sliding", {"window": WINDOW + 1}),
    "a window that is one too short": ("gpt-oss-sliding", {"window": WINDOW - 1}),
    "a window on a global layer": ("gemma4-global", {"window": WINDOW}),
    "the default scale": ("gemma4-global", {"scale": 512**-0.5}),
    "no 4x source": ("v4-4x", {"rate": None, "indexed": False}),
    "no 128x source": ("v4-128x", {"rate": None}),
    "4x entries seen a token late": ("v4-4x", {"entry_range": complete_entries(4, late=1)}),
    "128x entries seen a token late": ("v4-128x", {"entry_range": complete_entries(128, late=1)}),
    "no indexer": ("v4-4x", {"indexed": False}),
    "no sinks in V4": ("v4-128x", {"sinks": False}),
    "no sinks in gpt-oss": ("gpt-oss-full", {"sinks": False}),
    "no bias": ("inkling-full", {"rel_bias": False}),
    "no window beside the bias": ("inkling-sliding", {"window": None}),
    "causal images": ("gemma3-images", {"key_range": None}),
    "a window in place of chunks": ("llama4-chunked", {"key_range": None, "window": ATTENTION_CHUNK}),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_fails_even_the_widest_limit(mistake):
    name, changes = MISTAKES[mistake]
    with pytest.raises(AssertionError, match="the output differs"):
        assert_matches(name, RECIPES[name]._replace(**changes), 2, "cpu", "bfloat16")
