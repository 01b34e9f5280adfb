"""Converts SmolVLM, SmolLM and granite-docling with numpy alone, as llama.cpp's converter would."""

import math
import struct
from contextlib import closing
from pathlib import Path
from typing import Any, TypeAlias

import gguf
import numpy as np

from llamavision._store.convert.checkpoint import (
    Checkpoint,
    Weight,
    pair_rotary_rows,
    pre_tokenizer_name,
    read_json,
    read_weights,
)
from llamavision._store.progress import report
from llamavision.errors import ModelError

_ALWAYS_F32 = ("v.patch_embd.weight", "v.position_embd.weight")


# A weight, and the number of its rotary heads, if it has any.
_Tensors: TypeAlias = dict[str, tuple[Weight, int]]


def write(checkpoint: Checkpoint, quant: str, target: Path, *, projector: bool = False) -> None:
    """Writes the language model or the projector. `target` is in a scratch folder."""
    folder = checkpoint.fetch_as_utf8(target.with_suffix(".utf8"))
    architecture, describe = ("clip", _describe_projector) if projector else ("llama", _describe_model)
    with closing(gguf.GGUFWriter(target, architecture)) as writer:
        writer.add_name(checkpoint.name)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        try:
            _write_tensors(writer, describe(writer, folder), quant, target.name)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error) as error:
            raise ModelError(f"The checkpoint in {folder} is incomplete or malformed: {error!r}.") from error


def _write_tensors(writer: gguf.GGUFWriter, tensors: _Tensors, quant: str, file_name: str) -> None:
    """Declares every tensor, then converts them one by one, so that only one is in memory."""
    types = {name: _stored_type(name, weight.shape, quant) for name, (weight, _) in tensors.items()}
    for name, (weight, _) in tensors.items():
        n_bytes = math.prod(gguf.quant_shape_to_byte_shape(weight.shape, types[name]))
        writer.add_tensor_info(name, weight.shape, np.dtype(np.float32), n_bytes, types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    done, total = 0, sum(weight.n_bytes for weight, _ in tensors.values())
    report("convert", file_name, done, total)
    for name, (weight, heads) in tensors.items():
        values = pair_rotary_rows(weight.read(), heads) if heads else weight.read()
        writer.write_tensor_data(gguf.quantize(values, types[name]))
        done += weight.n_bytes
        report("convert", file_name, done, total)


def _stored_type(name: str, shape: tuple[int, ...], quant: str) -> gguf.GGMLQuantizationType:
    if len(shape) == 1 or name in _ALWAYS_F32:
        return gguf.GGMLQuantizationType.F32
    wanted = gguf.GGMLQuantizationType[quant]
    block_size, _ = gguf.GGML_QUANT_SIZES[wanted]
    return gguf.GGMLQuantizationType.F16 if shape[-1] % block_size else wanted


def _renamed_weights(folder: Path, *, vision: bool) -> dict[str, Weight]:
    weights, renamed = read_weights(folder), {}
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.MMPROJ if vision else gguf.MODEL_ARCH.LLAMA, len(weights))
    for name, weight in sorted(weights.items()):
        layer, _, suffix = name.removeprefix("model.").removeprefix("text_model.").rpartition(".")
        if layer.startswith(("vision_model.", "connector.")) == vision and suffix != "inv_freq":
            renamed[names[layer if layer == "lm_head" else f"model.{layer}"] + f".{suffix}"] = weight
    return renamed


def _describe_model(writer: gguf.GGUFWriter, folder: Path) -> _Tensors:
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
    return {name: (weight, rotary.get(name.split(".")[-2], 0)) for name, weight in weights.items()}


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


def _describe_projector(writer: gguf.GGUFWriter, folder: Path) -> _Tensors:
    config = read_json(folder / "config.json")
    vision = config["vision_config"]
    preprocessor = _preprocessor_config(folder)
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
    return {name: (weight, 0) for name, weight in weights.items()}


def _preprocessor_config(folder: Path) -> dict[str, Any]:
    """The image processor's settings, which transformers 5 saves inside processor_config.json."""
    if (folder / "preprocessor_config.json").exists() or not (folder / "processor_config.json").exists():
        return read_json(folder / "preprocessor_config.json")
    return dict(read_json(folder / "processor_config.json")["image_processor"])
