"""Converts SigLIP and SigLIP 2 into the file that `_gguf/embedder.py` describes."""

import hashlib
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from llamavision._gguf import embedder
from llamavision._gguf.embedder import Settings
from llamavision._store.convert.checkpoint import Checkpoint, Weight, read_image_settings, read_weights
from llamavision._store.convert.tensors import Tensor, converting, renamed, write_tensors
from llamavision.errors import ModelError

_ACTIVATION = "gelu_pytorch_tanh"
_TOKENIZERS: dict[str, Literal[1, 2]] = {"spiece.model": 1, "tokenizer.model": 2}
_N_SAMPLED_VALUES = 1024

# From transformers' names to ours, applied in order.
_RENAMINGS = {
    r"^text_model\.embeddings\.token_embedding": "token_embd",
    r"^text_model\.head": "text.output",
    r"^text_model": "text",
    r"^vision_model": "image",
    r"embeddings\.(patch|position)_embedding": r"\1_embd",
    r"encoder\.layers": "blk",
    r"(self_attn|attention)\.(q|k|v|out)_proj": r"attn_\2",
    r"post_layernorm|final_layer_norm": "output_norm",
    r"layer_norm1": "attn_norm",
    r"layer_norm2|layernorm": "ffn_norm",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
    r"\.head\.": ".pool.",
}


def write(checkpoint: Checkpoint, quant: str, target: Path) -> None:
    tokenizer_name = _check(checkpoint, quant)
    with converting(checkpoint, embedder.ARCHITECTURE, quant, target) as (writer, folder):
        original, tokenizer = read_weights(folder), (folder / tokenizer_name).read_bytes()
        weights, processor = _rename(original), read_image_settings(folder)
        described = {
            "fingerprint": _fingerprint(original),
            "generation": _TOKENIZERS[tokenizer_name],
            "image": _describe_tower(weights, "image", checkpoint.config.get("vision_config", {})),
            "text": _describe_tower(weights, "text", checkpoint.config.get("text_config", {})),
            "image_side": processor["size"]["height"],
            "patch_side": original["vision_model.embeddings.patch_embedding.weight"].shape[-1],
            "resample": processor["resample"],
            "mean": processor["image_mean"],
            "deviation": processor["image_std"],
            "logit_scale": math.exp(weights.pop("logit_scale").read().item()),
        }
        del weights["logit_bias"]
        writer.add_uint32(embedder.VERSION_KEY, embedder.VERSION)
        settings = msgspec.convert(described, Settings)
        writer.add_string(embedder.SETTINGS_KEY, msgspec.json.encode(settings).decode())
        tensors = {name: Tensor(one, _type_of(name, one, quant)) for name, one in weights.items()}
        write_tensors(writer, {**tensors, embedder.TOKENIZER: np.frombuffer(tokenizer, np.int8)}, target.name)
    embedder.read_embedder(target)


def _check(checkpoint: Checkpoint, quant: str) -> str:
    """Refuses what cannot be run before the weights are downloaded. Returns the tokenizer's file name."""
    label, config = checkpoint.source.label, checkpoint.config
    if quant not in embedder.MATRIX_TYPES:
        raise ModelError(f"An embedder's type is one of {', '.join(embedder.MATRIX_TYPES)}, not {quant}.")
    if config["model_type"] != "siglip":
        raise ModelError(f"{label} is a NaFlex model. Use one of a fixed size, whose name ends in a number.")
    for tower in map(config.get, ("vision_config", "text_config")):
        if isinstance(tower, dict) and tower.get("hidden_act", _ACTIVATION) != _ACTIVATION:
            raise ModelError(f"{label} uses {tower['hidden_act']!r:.40}, and SigLIP uses {_ACTIVATION}.")
    if not checkpoint.weight_names[0].endswith(".safetensors"):
        raise ModelError(f"{label} has only pickled weights. Save it again as safetensors.")
    for name in _TOKENIZERS:
        if name in checkpoint.source.names:
            return name
    raise ModelError(
        f"{label} lacks its tokenizer. Copy spiece.model or tokenizer.model from the original model."
    )


def _rename(original: dict[str, Weight]) -> dict[str, Weight]:
    """Also splits the pooling head's joined projections, and flattens each tensor to a matrix or a vector."""
    weights: dict[str, Weight] = {}
    for name, weight in original.items():
        name = renamed(name, _RENAMINGS)
        if joined := re.fullmatch(r"(.+)\.attention\.in_proj_(weight|bias)", name):
            parts = zip("qkv", weight.split(weight.shape[0] // 3), strict=True)
            weights |= {f"{joined[1]}.attn_{letter}.{joined[2]}": part for letter, part in parts}
        elif name.endswith(".probe"):
            weights[name] = replace(weight, shape=weight.shape[-1:])
        elif len(weight.shape) > 2:
            weights[name] = replace(weight, shape=(weight.shape[0], math.prod(weight.shape[1:])))
        else:
            weights[name] = weight
    return weights


def _describe_tower(weights: dict[str, Weight], name: str, config: dict[str, Any]) -> dict[str, Any]:
    # A config omits values that equal transformers' defaults, so sizes are read from the weights.
    n_positions, width = weights[f"{name}.position_embd.weight"].shape
    return {
        "width": width,
        "hidden_width": weights[f"{name}.blk.0.ffn_up.weight"].shape[0],
        "n_positions": n_positions,
        "n_layers": sum(one.startswith(name) and one.endswith(".attn_norm.weight") for one in weights),
        "n_heads": config.get("num_attention_heads", 12),
        "epsilon": config.get("layer_norm_eps", 1e-6),
    }


def _type_of(name: str, weight: Weight, quant: str) -> str:
    if embedder.is_added(name, weight.shape):
        return "F32"
    return "F16" if name == embedder.TOKEN_TABLE and quant != "F32" else quant


def _fingerprint(weights: dict[str, Weight]) -> str:
    """A hash of the end of every tensor. Indexes store this, so the way that it is made must never change."""
    digest = hashlib.sha256()
    for _, weight in sorted(weights.items()):
        n_values = math.prod(weight.shape)
        sample = replace(weight, shape=(n_values,)).rows(max(0, n_values - _N_SAMPLED_VALUES), n_values)
        digest.update(sample.read().tobytes())
    return digest.hexdigest()[:16]
