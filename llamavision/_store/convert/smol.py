"""Converts SmolVLM, SmolLM and granite-docling with numpy alone, as llama.cpp's converter would."""

import math
from functools import partial
from pathlib import Path

import gguf

from llamavision._store.convert.checkpoint import (
    Checkpoint,
    Weight,
    pair_rotary_rows,
    pre_tokenizer_name,
    read_image_settings,
    read_json,
    read_weights,
)
from llamavision._store.convert.tensors import Tensor, converting, write_tensors

_ALWAYS_F32 = ("v.patch_embd.weight", "v.position_embd.weight")


def write(checkpoint: Checkpoint, quant: str, target: Path, *, projector: bool = False) -> None:
    """Writes the language model or the projector. `target` is in a scratch folder."""
    architecture, describe = ("clip", _describe_projector) if projector else ("llama", _describe_model)
    with converting(checkpoint, architecture, quant, target) as (writer, folder):
        write_tensors(writer, describe(writer, folder, quant), target.name)


def _tensor(name: str, weight: Weight, quant: str, rotary_heads: int = 0) -> Tensor:
    change = partial(pair_rotary_rows, heads=rotary_heads) if rotary_heads else None
    return Tensor(weight, "F32" if len(weight.shape) == 1 or name in _ALWAYS_F32 else quant, change)


def _renamed_weights(folder: Path, *, vision: bool) -> dict[str, Weight]:
    weights, renamed = read_weights(folder), {}
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.MMPROJ if vision else gguf.MODEL_ARCH.LLAMA, len(weights))
    for name, weight in sorted(weights.items()):
        layer, _, suffix = name.removeprefix("model.").removeprefix("text_model.").rpartition(".")
        if layer.startswith(("vision_model.", "connector.")) == vision and suffix != "inv_freq":
            renamed[names[layer if layer == "lm_head" else f"model.{layer}"] + f".{suffix}"] = weight
    return renamed


def _describe_model(writer: gguf.GGUFWriter, folder: Path, quant: str) -> dict[str, Tensor]:
    # A config omits values that equal transformers' defaults, so sizes are read from the weights.
    config = read_json(folder / "config.json")
    config = config.get("text_config", config)
    weights = _renamed_weights(folder, vision=False)
    vocab_size, width = weights["token_embd.weight"].shape
    heads = config.get("num_attention_heads", 32)
    kv_heads = config.get("num_key_value_heads") or heads
    head_size = weights["blk.0.attn_q.weight"].shape[0] // heads

    writer.add_type("model")
    writer.add_block_count(sum(name.endswith(".attn_q.weight") for name in weights))
    writer.add_context_length(config.get("max_position_embeddings", 2048))
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(weights["blk.0.ffn_up.weight"].shape[0])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base((config.get("rope_parameters") or config).get("rope_theta", 10_000.0))
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    writer.add_vocab_size(vocab_size)
    _describe_vocabulary(writer, folder, vocab_size)

    rotary = {"attn_q": heads, "attn_k": kv_heads}
    return {
        name: _tensor(name, weight, quant, rotary.get(name.split(".")[-2], 0))
        for name, weight in weights.items()
    }


def _describe_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    tokenizer = read_json(folder / "tokenizer.json")
    tokens = [f"[PAD{index}]" for index in range(size)]
    kinds = [gguf.TokenType.UNUSED] * size
    for text, index in tokenizer["model"]["vocab"].items():
        tokens[index], kinds[index] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(str(pre_tokenizer_name(tokenizer)))
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_add_space_prefix(False)
    special = gguf.SpecialVocab(folder, load_merges=True)
    special.add_special_token.setdefault("bos", False)
    special.add_to_gguf(writer, quiet=True)


def _describe_projector(writer: gguf.GGUFWriter, folder: Path, quant: str) -> dict[str, Tensor]:
    config = read_json(folder / "config.json")
    vision = config["vision_config"]
    preprocessor = read_image_settings(folder)
    weights = _renamed_weights(folder, vision=True)
    width, _, _, patch_size = weights["v.patch_embd.weight"].shape
    image_size = patch_size * math.isqrt(weights["v.position_embd.weight"].shape[0])

    writer.add_type("mmproj")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    writer.add_string("clip.projector_type", "idefics3")
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", vision.get("layer_norm_eps", 1e-6))
    for key in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{key}", [float(value) for value in preprocessor[key]])
    sizes = {
        "image_size": vision.get("image_size", image_size),
        "patch_size": patch_size,
        "embedding_length": width,
        "feed_forward_length": weights["v.blk.0.ffn_up.weight"].shape[0],
        "block_count": sum(name.endswith(".attn_q.weight") for name in weights),
        "attention.head_count": vision.get("num_attention_heads", 16),
        "projection_dim": weights["mm.model.fc.weight"].shape[0],
        "projector.scale_factor": config.get("scale_factor", 2),
        "preproc_image_size": preprocessor.get("size", {}).get("longest_edge", image_size),
    }
    for key, size in sizes.items():
        writer.add_uint32(f"clip.vision.{key}", size)
    return {name: _tensor(name, weight, quant) for name, weight in weights.items()}
