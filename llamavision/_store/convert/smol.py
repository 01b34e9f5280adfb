"""Converts SmolVLM, SmolLM and granite-docling with numpy alone, as llama.cpp's converter would."""

import math
from pathlib import Path

import gguf

from llamavision._store.convert import llama
from llamavision._store.convert.checkpoint import (
    Checkpoint,
    Weight,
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


def _renamed_weights(folder: Path, *, vision: bool) -> dict[str, Weight]:
    weights, renamed = read_weights(folder), {}
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.MMPROJ if vision else gguf.MODEL_ARCH.LLAMA, len(weights))
    for name, weight in sorted(weights.items()):
        layer, _, suffix = name.removeprefix("model.").removeprefix("text_model.").rpartition(".")
        if layer.startswith(("vision_model.", "connector.")) == vision and suffix != "inv_freq":
            renamed[names[layer if layer == "lm_head" else f"model.{layer}"] + f".{suffix}"] = weight
    return renamed


def _describe_model(writer: gguf.GGUFWriter, folder: Path, quant: str) -> dict[str, Tensor]:
    config, tokenizer = read_json(folder / "config.json"), read_json(folder / "tokenizer.json")
    weights = _renamed_weights(folder, vision=False)
    tensors = llama.describe_model(writer, config.get("text_config", config), weights, quant)
    vocab_size = weights["token_embd.weight"].shape[0]
    llama.describe_vocabulary(writer, folder, tokenizer, vocab_size, str(pre_tokenizer_name(tokenizer)))
    return tensors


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
    return {
        name: Tensor(weight, "F32" if len(weight.shape) == 1 or name in _ALWAYS_F32 else quant)
        for name, weight in weights.items()
    }
