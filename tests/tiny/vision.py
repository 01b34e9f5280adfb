"""Narrow vision encoders with each family's real image size, patch size and projector."""

import numpy as np

WIDTH = 32

_CLIP_COLOURS = {"image_mean": [0.4815, 0.4578, 0.4082], "image_std": [0.2686, 0.2613, 0.2758]}


def _encoder(file, kind, output, size, patch, settings=(), *, layers=1, bias=True, gated=False):
    file.metadata["general.architecture"] = "clip"
    file.set("clip", {"has_vision_encoder": True, "projector_type": kind, "use_gelu": True})
    common = {
        "image_size": size,
        "patch_size": patch,
        "embedding_length": WIDTH,
        "feed_forward_length": 2 * WIDTH,
        "projection_dim": output,
        "block_count": layers,
        "attention.head_count": 2,
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    file.set("clip.vision", common | dict(settings))
    file.linear("v.patch_embd", WIDTH, 3, patch, patch, gain=2)
    for index in range(layers):
        layer = f"v.blk.{index}"
        for part in ("q", "k", "v", "out"):
            file.linear(f"{layer}.attn_{part}", WIDTH, WIDTH, bias=bias)
        file.norm(f"{layer}.ln1", WIDTH, bias=bias and not gated)
        file.norm(f"{layer}.ln2", WIDTH, bias=bias and not gated)
        for part in ("up", "gate") if gated else ("up",):
            file.linear(f"{layer}.ffn_{part}", 2 * WIDTH, WIDTH, bias=bias)
        file.linear(f"{layer}.ffn_down", WIDTH, 2 * WIDTH, bias=bias)


def _siglip(file, kind, output, size, patch, settings=(), *, positions=None):
    _encoder(file, kind, output, size, patch, settings)
    file.noise("v.patch_embd.bias", WIDTH, scale=0.1)
    file.noise("v.position_embd.weight", positions or (size // patch) ** 2, WIDTH, scale=0.5)
    file.norm("v.post_ln", WIDTH, bias=True)


def _clip(file, kind, output, settings=()):
    _encoder(file, kind, output, 336, 14, _CLIP_COLOURS | dict(settings))
    file.set("clip", {"has_llava_projector": True, "use_gelu": False})
    file.noise("v.class_embd", WIDTH)
    file.noise("v.position_embd.weight", 24 * 24 + 1, WIDTH, scale=0.5)
    file.norm("v.pre_ln", WIDTH, bias=True)


def _two_layers(file, first, second, inputs, output):
    file.linear(first, output, inputs, bias=True)
    file.linear(second, output, output, bias=True, gain=1.5)


def _depthwise(file, name, width, *, bias=False):
    file.linear(name, width, 1, 3, 3, bias=bias)
    # llama.cpp requires F16 here.
    file.tensors[f"{name}.weight"] = file.tensors[f"{name}.weight"].astype(np.float16)


def idefics3(file, output, *, size=512, patch=16, merge=4):
    settings = {"projector.scale_factor": merge, "preproc_image_size": 4 * size}
    _siglip(file, "idefics3", output, size, patch, settings)
    file.linear("mm.model.fc", output, WIDTH * merge**2)


def llava(file, output, settings=()):
    _clip(file, "mlp", output, settings)
    _two_layers(file, "mm.0", "mm.2", WIDTH, output)


def llava_next(file, output):
    grids = [336, 672, 672, 336, 672, 672, 1008, 336, 336, 1008]
    llava(file, output, {"image_grid_pinpoints": grids, "mm_patch_merge_type": "spatial_unpad"})
    file.noise("v.image_newline", output)


def ldp(file, output):
    _clip(file, "ldp", output)
    _two_layers(file, "mm.model.mlp.1", "mm.model.mlp.3", WIDTH, output)
    for index in (1, 2):
        block = f"mm.model.mb_block.{index}.block"
        _depthwise(file, f"{block}.0.0", output)
        file.norm(f"{block}.0.1", output, bias=True)
        _two_layers(file, f"{block}.1.fc1", f"{block}.1.fc2", output, output)
        file.linear(f"{block}.2.0", output, output)
        file.norm(f"{block}.2.1", output, bias=True)


def ldp2(file, output):
    _clip(file, "ldpv2", output)
    _two_layers(file, "mm.model.mlp.0", "mm.model.mlp.2", WIDTH, output)
    _depthwise(file, "mm.model.peg.0", output, bias=True)


def resampler(file, output, *, version, queries):
    _siglip(file, "resampler", output, 448, 14, positions=70 * 70)
    file.set("clip", {"has_minicpmv_projector": True, "minicpmv_version": np.int32(version)})
    file.noise("resampler.pos_embed_k", 70, output)  # required, and unused
    file.noise("resampler.query", queries, output)
    file.linear("resampler.kv", output, WIDTH)
    for part in ("q", "k", "v", "out"):
        file.linear(f"resampler.attn.{part}", output, output, bias=True, gain=3 if part == "q" else 1)
    for part in ("q", "kv", "post"):
        file.norm(f"resampler.ln_{part}", output, bias=True)
    file.linear("resampler.proj", output, output)


def _merger(file, output):
    """Qwen's two-frame patches, and its merging of four patches into a row."""
    file.noise("v.patch_embd.weight.1", *file.tensors["v.patch_embd.weight"].shape, scale=0.02)
    _two_layers(file, "mm.0", "mm.2", 4 * WIDTH, output)


def qwen2(file, output):
    _encoder(file, "qwen2vl_merger", output, 560, 14, _CLIP_COLOURS)
    file.norm("v.post_ln", WIDTH, bias=True)
    _merger(file, output)


def qwen25(file, output):
    settings = _CLIP_COLOURS | {"n_wa_pattern": 2}
    _encoder(file, "qwen2.5vl_merger", output, 560, 14, settings, layers=2, gated=True)
    file.set("clip", {"use_gelu": False, "use_silu": True})
    file.norm("v.post_ln", WIDTH)
    _merger(file, output)


def qwen3(file, output, *, deepstack=True):
    _siglip(file, "qwen3vl_merger", output, 768, 16, {"spatial_merge_size": 2})
    for kind in ("weight", "bias"):
        parts = [file.tensors.pop(f"v.blk.0.attn_{part}.{kind}") for part in "qkv"]
        file.tensors[f"v.blk.0.attn_qkv.{kind}"] = np.concatenate(parts)
    _merger(file, output)
    file.metadata["clip.vision.is_deepstack_layers"] = [deepstack]
    if deepstack:
        file.norm("v.deepstack.0.norm", 4 * WIDTH, bias=True)
        _two_layers(file, "v.deepstack.0.fc1", "v.deepstack.0.fc2", 4 * WIDTH, output)


def gemma3(file, output):
    _siglip(file, "gemma3", output, 896, 14)
    file.norm("mm.soft_emb_norm", WIDTH)
    file.noise("mm.input_projection.weight", WIDTH, output, scale=WIDTH**-0.5)


def gemma4(file, output):
    _encoder(
        file,
        "gemma4v",
        output,
        224,
        16,
        {"image_mean": [0.0] * 3, "image_std": [1.0] * 3},
        bias=False,
        gated=True,
    )
    # The newer converters name the projector once for each modality.
    file.metadata["clip.vision.projector_type"] = file.metadata.pop("clip.projector_type")
    file.noise("v.position_embd.weight", 2, 10240, WIDTH, scale=0.3)
    file.norm("v.blk.0.attn_q_norm", WIDTH // 2, gain=0.25)
    file.norm("v.blk.0.attn_k_norm", WIDTH // 2)
    file.norm("v.blk.0.attn_post_norm", WIDTH)
    file.norm("v.blk.0.ffn_post_norm", WIDTH)
    file.linear("mm.input_projection", output, WIDTH)


def lfm2(file, output):
    _siglip(file, "lfm2", output, 256, 16, {"projector.scale_factor": 2})
    file.norm("mm.input_norm", 4 * WIDTH, bias=True)
    _two_layers(file, "mm.1", "mm.2", 4 * WIDTH, output)


def internvl(file, output):
    _siglip(file, "internvl", output, 448, 14, {"projector.scale_factor": 2}, positions=32 * 32 + 1)
    file.noise("v.class_embd", WIDTH)
    file.norm("mm.model.mlp.0", 4 * WIDTH, bias=True)
    _two_layers(file, "mm.model.mlp.1", "mm.model.mlp.3", 4 * WIDTH, output)


def pixtral(file, output):
    _encoder(file, "pixtral", output, 1024, 16, bias=False, gated=True)
    file.norm("v.pre_ln", WIDTH)
    file.noise("v.token_embd.img_break", output)
    _two_layers(file, "mm.1", "mm.2", WIDTH, output)
