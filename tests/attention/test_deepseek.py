"""A small DeepSeek-V3 attention layer of `transformers`, with random weights, through both forms of MLA."""

import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.harness import mine, run, wide

HEADS, HIDDEN, LATENT, NOPE, ROPE, V_DIM = 8, 256, 512, 128, 64, 128
STEPS = 130, 67, 3, 1, 1  # chunked prefill, speculative tokens, decode


@pytest.fixture(scope="module")
def layer():
    """The layer's float64 inputs to attention, its weights, and its own output."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.DeepseekV3Config(
        vocab_size=8,
        hidden_size=HIDDEN,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        q_lora_rank=96,
        kv_lora_rank=LATENT,
        qk_nope_head_dim=NOPE,
        qk_rope_head_dim=ROPE,
        v_head_dim=V_DIM,
        initializer_range=0.1,
        rope_interleave=False,
        attn_implementation="eager",
    )
    model = transformers.DeepseekV3Model(config).eval()
    module, seen, length = model.layers[0].self_attn, {}, sum(STEPS)
    for name in ("q_b_proj", "kv_a_proj_with_mqa", "kv_a_layernorm", "o_proj"):
        getattr(module, name).register_forward_hook(
            lambda _, __, y, name=name: seen.update({name: y.double().numpy()})
        )
    with torch.no_grad():
        x = torch.randn(1, length, HIDDEN)
        model(inputs_embeds=x)
        cos, sin = (y[0].double().numpy() for y in model.rotary_emb(x, torch.arange(length)[None]))

    def rotate(y, cos, sin):
        return y * cos + np.concatenate([-y[..., ROPE // 2 :], y[..., : ROPE // 2]], axis=-1) * sin

    q = seen["q_b_proj"].reshape(length, HEADS, -1)
    up = module.kv_b_proj.weight.detach().double().numpy().reshape(HEADS, -1, LATENT).swapaxes(1, 2)
    return {
        "q_nope": q[..., :NOPE],
        "q_rope": rotate(q[..., NOPE:], cos[:, None], sin[:, None]),
        "latent": seen["kv_a_layernorm"].reshape(length, LATENT),
        "rope": rotate(seen["kv_a_proj_with_mqa"][0, :, LATENT:], cos, sin),
        "w_uk": up[..., :NOPE],
        "w_uv": up[..., NOPE:],
        "w_o": module.o_proj.weight.detach().double().numpy(),
        "scale": module.scaling,
        "expected": seen["o_proj"][0],
    }


def attend(layer, group, method, dtype):
    """This rank's heads of the attention output and LSE, for all tokens."""

    def put(x):
        return group.xp.asarray(np.ascontiguousarray(x).astype(dtype))

    spec = dcp.MLA(HEADS, scale=layer["scale"], dtype=dtype)
    attn = dcp.Attention(
        spec, group, max_tokens=130, max_requests=1, max_context=256, workspace_bytes=2_000_000
    )
    cache, results = attn.new_cache(16), []
    w_uk, w_uv = (np.split(layer[name], group.size)[group.rank] for name in ("w_uk", "w_uv"))
    for count, end in zip(STEPS, np.cumsum(STEPS), strict=True):
        q_nope, q_rope = (mine(group, layer[name][end - count : end]) for name in ("q_nope", "q_rope"))
        kv = [put(layer[name][end - count : end]) for name in ("latent", "rope")]
        attn.plan([end], [count], [range(16)])
        if method == "run":
            absorbed = np.einsum("thn,hcn->thc", q_nope, w_uk)
            out, lse = attn.run((put(absorbed), put(q_rope)), kv, cache, return_lse=True)
            results.append((np.einsum("thc,hcv->thv", wide(out), w_uv), wide(lse)))
        else:
            up_proj = put(w_uk), put(w_uv)
            results.append(
                map(
                    wide,
                    attn.prefill((put(q_nope), put(q_rope)), kv, cache, up_proj=up_proj, return_lse=True),
                )
            )
    return [np.concatenate(each) for each in zip(*results, strict=True)]


@pytest.mark.parametrize(("dtype", "limit", "lse_limit"), [("float32", 1e-5, 1e-3), ("bfloat16", 1e-2, 5e-2)])
@pytest.mark.parametrize("method", ["run", "prefill"])
def test_the_layer_is_matched(device, layer, method, dtype, limit, lse_limit):
    by_rank = run(4, lambda group: attend(layer, group, method, dtype), device)
    out, lse = (np.concatenate(each, axis=1) for each in zip(*by_rank, strict=True))
    error = np.linalg.norm(out.reshape(len(out), -1) @ layer["w_o"].T - layer["expected"]) / np.linalg.norm(
        layer["expected"]
    )

    q = np.concatenate([np.einsum("thn,hcn->thc", layer["q_nope"], layer["w_uk"]), layer["q_rope"]], axis=2)
    rows = np.concatenate([layer["latent"], layer["rope"]], axis=1)[:, None]
    lse_error = np.abs(lse - dcp.reference.attention(q, rows, rows, scale=layer["scale"])[1]).max()
    print(f"{method} {dtype}: error {error:.1e}, LSE {lse_error:.1e}")
    assert error < limit and lse_error < lse_limit
