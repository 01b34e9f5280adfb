"""Two-layer language models of each architecture. The vocabulary must be added first."""

import numpy as np
from gguf import TokenType

WIDTH = 64
HEAD = 32
LAYERS = ("blk.0", "blk.1")
# Far shorter than the real models', so that ordinary tests run past it.
SLIDING_WINDOW = 128

_SECTIONS = {"rope.dimension_sections": [4, 6, 6, 0]}


def _trunk(model, architecture, settings=(), *, width=WIDTH, context=8192, embedding_scale=1.0):
    """Everything but what mixes tokens: the settings, embeddings, norms, feed-forward layers and output."""
    kinds = np.array(model.metadata["tokenizer.ggml.token_type"])
    model.metadata["general.architecture"] = architecture
    common = {
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": 2 * width,
        "block_count": len(LAYERS),
        "attention.head_count": width // HEAD,
        "attention.head_count_kv": 1,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.dimension_count": HEAD,
        "rope.freq_base": 10000.0,
    }
    model.set(architecture, common | dict(settings))
    model.noise("token_embd.weight", len(kinds), width, scale=1 / embedding_scale)
    for layer in LAYERS:
        model.norm(f"{layer}.attn_norm", width)
        model.norm(f"{layer}.ffn_norm", width)
        model.linear(f"{layer}.ffn_gate", 2 * width, width)
        model.linear(f"{layer}.ffn_up", 2 * width, width)
        model.linear(f"{layer}.ffn_down", width, 2 * width)
    model.norm("output_norm", width)
    model.linear("output", len(kinds), width, gain=3)
    model.tensors["output.weight"][np.isin(kinds, [TokenType.CONTROL, TokenType.UNKNOWN])] = 0


def _attention(model, layers=LAYERS, *, bias=False, head_norm=None, gated=False, key_width=HEAD):
    width = model.tensors["token_embd.weight"].shape[1]
    for layer in layers:
        model.linear(f"{layer}.attn_q", width * (2 if gated else 1), width, bias=bias, gain=1.5)
        model.linear(f"{layer}.attn_k", key_width, width, bias=bias)
        model.linear(f"{layer}.attn_v", key_width, width, bias=bias)
        model.linear(f"{layer}.attn_output", width, width, gain=2)
        if head_norm:
            model.norm(f"{layer}.attn_q_norm", HEAD, gain=head_norm)
            model.norm(f"{layer}.attn_k_norm", HEAD)


def llama(model, **sizes):
    _trunk(model, "llama", **sizes)
    _attention(model)


def llama2(model, *, context):
    """As Vicuna and MobileLLaMA, whose heads do not share keys."""
    _trunk(model, "llama", {"attention.head_count_kv": WIDTH // HEAD}, context=context)
    _attention(model, key_width=WIDTH)


def minicpm(model, *, tied):
    """As MiniCPM-2B-128k: trained on 65,536 positions, with a base of a million."""
    settings = {"rope.freq_base": 1e6, "embedding_scale": 12.0, "residual_scale": 1.0, "logit_scale": 1.0}
    _trunk(model, "minicpm", settings, context=65536, embedding_scale=12)
    _attention(model)
    if tied:
        del model.tensors["output.weight"]


def qwen2(model, **sizes):
    _trunk(model, "qwen2", **sizes)
    _attention(model, bias=True)


def qwen2_vl(model):
    _trunk(model, "qwen2vl", _SECTIONS)
    _attention(model, bias=True)


def qwen3_vl(model):
    _trunk(model, "qwen3vl", _SECTIONS | {"n_deepstack_layers": 1})
    _attention(model, head_norm=1.5)


def qwen35(model, architecture="qwen35"):
    """A gated delta net, then attention."""
    heads, inner = 2, 2 * HEAD
    state = {
        "conv_kernel": 4,
        "inner_size": inner,
        "state_size": HEAD,
        "time_step_rank": heads,
        "group_count": 2,
    }
    _trunk(model, architecture, _SECTIONS | {"full_attention_interval": 2})
    model.set(f"{architecture}.ssm", state)
    for layer in LAYERS:
        model.tensors[f"{layer}.post_attention_norm.weight"] = model.tensors.pop(f"{layer}.ffn_norm.weight")
    model.linear("blk.0.attn_qkv", 3 * inner, WIDTH)
    model.linear("blk.0.attn_gate", inner, WIDTH)
    model.linear("blk.0.ssm_conv1d", 3 * inner, 4)
    model.linear("blk.0.ssm_alpha", heads, WIDTH)
    model.linear("blk.0.ssm_beta", heads, WIDTH)
    model.noise("blk.0.ssm_dt.bias", heads, scale=0.1)
    model.noise("blk.0.ssm_a", heads, scale=0.001, mean=-0.01)  # slow to forget
    model.norm("blk.0.ssm_norm", HEAD)
    model.linear("blk.0.ssm_out", WIDTH, inner)
    _attention(model, LAYERS[1:], head_norm=1.5, gated=True)


def qwen35_experts(model):
    """Each token takes two of six experts. The dense feed-forward layer becomes the shared expert."""
    qwen35(model, "qwen35moe")
    n_experts, hidden = 6, HEAD
    model.set(
        "qwen35moe", {"expert_count": n_experts, "expert_used_count": 2, "expert_feed_forward_length": hidden}
    )
    for layer in LAYERS:
        model.linear(f"{layer}.ffn_gate_inp", n_experts, WIDTH, gain=3)
        model.noise(f"{layer}.ffn_gate_inp_shexp.weight", WIDTH, scale=WIDTH**-0.5)
        for part, shape in {"gate": (hidden, WIDTH), "up": (hidden, WIDTH), "down": (WIDTH, hidden)}.items():
            name = f"{layer}.ffn_{part}"
            model.tensors[f"{name}_shexp.weight"] = model.tensors.pop(f"{name}.weight")
            model.noise(f"{name}_exps.weight", n_experts, *shape, scale=shape[1] ** -0.5)


def lfm2(model):
    """A short convolution, then attention."""
    _trunk(model, "lfm2", {"attention.head_count_kv": [0, 1], "shortconv.l_cache": 3})
    model.tensors["token_embd_norm.weight"] = model.tensors.pop("output_norm.weight")
    model.linear("blk.0.shortconv.conv", WIDTH, 3)
    model.linear("blk.0.shortconv.in_proj", 3 * WIDTH, WIDTH)
    model.linear("blk.0.shortconv.out_proj", WIDTH, WIDTH)
    _attention(model, LAYERS[1:], head_norm=1.5)


def _gemma(model, architecture, settings, head_norm):
    """A sliding-window layer, then a full one."""
    window = {"attention.sliding_window": SLIDING_WINDOW, "attention.sliding_window_pattern": [True, False]}
    _trunk(model, architecture, window | settings, embedding_scale=WIDTH**0.5)
    _attention(model, head_norm=head_norm)
    for layer in LAYERS:
        model.norm(f"{layer}.post_attention_norm", WIDTH)
        model.norm(f"{layer}.post_ffw_norm", WIDTH)


def gemma3(model):
    _gemma(model, "gemma3", {}, 1.5)


def gemma4(model):
    sizes = {f"attention.{part}_length{kind}": HEAD for part in ("key", "value") for kind in ("", "_swa")}
    # This architecture does not scale its attention scores, so the norm must.
    _gemma(model, "gemma4", sizes | {"embedding_length_per_layer_input": 0}, 1.5 / HEAD**0.5)
    model.noise("rope_freqs.weight", HEAD // 2, scale=0, mean=1.0)
