"""Records the layers that model_layers.py lists. It needs torch and transformers.

    python -m tests.support.record_layers

Each model has one layer of random weights. It runs once on the whole sequence, with its own masks,
compressors and indexer, and we record what enters and leaves its attention function. Queries, keys and
values are rounded to e4m3 on the way in, so that each takes one byte.
"""

import importlib
from unittest import mock

import numpy as np
import torch
import transformers as hf
from safetensors.numpy import save_file

from tests.support import codecs
from tests.support.model_layers import (
    ATTENTION_CHUNK,
    FOLDER,
    HEADS,
    IMAGES,
    INDEX_DIM,
    INDEX_HEADS,
    KV_HEADS,
    LAYERS,
    TOPK,
    WINDOW,
    path_of,
    sample,
)

HIDDEN, BIAS_EXTENT = 64, 17
GROUPED = dict(num_key_value_heads=KV_HEADS, intermediate_size=8)
EXPERTS = dict(n_routed_experts=2, num_experts_per_tok=1, moe_intermediate_size=8)

# The class, the weight of its norms, and its options. That weight spreads the scores as in a trained model.
MODELS = {
    "deepseek_v4": (hf.DeepseekV4Model, 2, dict(
        EXPERTS, mlp_layer_types=["moe"], sliding_window=WINDOW, q_lora_rank=32, o_groups=2, o_lora_rank=8,
        index_n_heads=INDEX_HEADS, index_head_dim=INDEX_DIM, index_topk=TOPK,
    )),
    "gemma3": (hf.Gemma3TextModel, 1, dict(GROUPED, head_dim=64, sliding_window=WINDOW)),
    "gemma4": (hf.Gemma4TextModel, 0.4, dict(GROUPED, hidden_size_per_layer_input=0)),
    "gpt_oss": (hf.GptOssModel, 1, dict(
        GROUPED, sliding_window=WINDOW, num_local_experts=2, num_experts_per_tok=1,
    )),
    "inkling": (hf.InklingTextModel, 4, dict(
        GROUPED | EXPERTS, head_dim=64, swa_num_attention_heads=HEADS, swa_num_key_value_heads=KV_HEADS,
        swa_head_dim=64, sliding_window_size=WINDOW, rel_extent=BIAS_EXTENT,
    )),
    "llama4": (hf.Llama4TextModel, 1, dict(
        GROUPED, head_dim=64, attention_chunk_size=ATTENTION_CHUNK, moe_layers=[], intermediate_size_mlp=8,
    )),
}  # fmt: skip


def build(layer):
    kind, gain, options = MODELS[layer.model]
    config = kind.config_class(
        vocab_size=8, hidden_size=HIDDEN, num_hidden_layers=1, num_attention_heads=HEADS,
        layer_types=[layer.layer_type], attn_implementation="eager", **options,
    )  # fmt: skip
    torch.manual_seed(0)
    model = kind(config).eval().requires_grad_(False)
    for name, weight in model.layers[0].self_attn.named_parameters():
        if "norm" in name:
            weight.uniform_(0.8 * gain, 1.2 * gain)
        elif name == "sinks":
            weight.uniform_(2, 6)  # as large as the best scores, so that it counts
        else:
            weight.normal_(0, 1.3 * weight.shape[-1] ** -0.5)
    return model


def rounded(tensor):
    return tensor.new_tensor(codecs.e4m3(tensor.numpy()).astype(np.float32))


def as_bytes(tensor):
    return codecs.raw(codecs.e4m3(tensor.numpy()))


def watch_indexer(indexer, found):
    """Gives the indexer its keys in fp8, as an `Indexer` stores them, and records its inputs and choices."""
    scorer = indexer.scorer

    def before_scores(_, inputs):
        q, keys, hidden = inputs
        keys = keys[0].bfloat16().float().numpy()
        weights = scorer.weights_proj(hidden)[0] * scorer.weights_scaling * scorer.softmax_scale
        found.update(index_q=as_bytes(q[0]), index_keys=keys, index_weights=weights.numpy())
        return rounded(q), q.new_tensor(codecs.index_keys("fp8", keys)[2][None]), hidden

    def after_scores(_, inputs, scores):
        # Rounding could turn a near tie for the last place either way, so a recording must not have one.
        for t, row in enumerate(scores[0].numpy()):
            best = np.sort(row[: (t + 1) // indexer.compress_rate])[::-1]
            assert len(best) <= TOPK or best[TOPK - 1] - best[TOPK] > 1e-4 * abs(best).max(), t

    scorer.register_forward_pre_hook(before_scores)
    scorer.register_forward_hook(after_scores)
    indexer.register_forward_hook(lambda _, inputs, top: found.update(top=top[0].int().numpy()))


def image_masks(source, config, x):
    """The masks that Gemma 3's vision model hands to its text model."""
    is_image = torch.tensor([[any(t in image for image in IMAGES) for t in range(x.shape[1])]])
    blocks = source.get_block_sequence_ids_for_mask(is_image.int())
    return source.create_masks_for_vision_model(config, x, None, None, None, blocks)


def recorded_rows(layer, head_dim):
    """All of them, but for wide heads only those at the edge of a step, of the window or of 128 tokens."""
    ends = np.array(layer.step_ends)
    edges = [0, *ends, *ends - 1, WINDOW - 1, WINDOW, 126, 127, 128]
    return np.arange(ends[-1]) if head_dim < 512 else np.intersect1d(edges, np.arange(ends[-1]))


def record(layer):
    model, length, found = build(layer), layer.step_ends[-1], {}
    source = importlib.import_module(type(model).__module__)
    attention, their_function = model.layers[0].self_attn, source.eager_attention_forward

    def attend(module, q, k, v, mask, **options):
        result = their_function(module, rounded(q), rounded(k), rounded(v), mask, **options)
        q, k, v = (as_bytes(x[0].transpose(0, 1)) for x in (q, k, v))
        rows = recorded_rows(layer, q.shape[2])
        found.update(rows=rows, q=q[rows], out=sample(result[0][0].numpy()[rows]))
        if layer.model == "deepseek_v4":  # its values are its keys, and the compressed ones come last
            found.update(latent=k[:length, 0], compressed=k[length:, 0])
        else:
            found.update(k=k, v=v)
        return result

    if hasattr(attention, "sinks"):
        found["sinks"] = attention.sinks.numpy()
    if layer.model == "inkling":
        attention.rel_logits_proj.register_forward_pre_hook(
            lambda module, inputs: found.update(rel_bias=(inputs[0][0] @ module.proj).numpy())
        )
    if layer.layer_type == "compressed_sparse_attention":
        watch_indexer(attention.compressor.indexer, found)
    x = torch.randn(1, length, HIDDEN)
    masks = image_masks(source, model.config, x) if layer.model == "gemma3" else None
    with mock.patch.object(source, "eager_attention_forward", attend):
        model(inputs_embeds=x, attention_mask=masks, use_cache=False)
    return {key: np.ascontiguousarray(array) for key, array in found.items() if array.size}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, layer in LAYERS.items():
        save_file(record(layer), path_of(name), {"transformers": hf.__version__})
