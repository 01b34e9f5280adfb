"""Converts Llama 3.2 Vision with numpy alone, into the files that `_gguf/mllama.py` describes."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import msgspec
import numpy as np

from llamavision._core import Floats
from llamavision._gguf import mllama
from llamavision._store.convert import llama
from llamavision._store.convert.checkpoint import (
    Checkpoint,
    Weight,
    head_counts,
    read_image_settings,
    read_json,
    read_weights,
)
from llamavision._store.convert.tensors import Tensor, converting, renamed, write_tensors
from llamavision.errors import ModelError

# transformers' defaults, which a config leaves out.
_TEXT = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
}
_VISION = {
    "attention_heads": 16,
    "norm_eps": 1e-5,
    "max_num_tiles": 4,
    "intermediate_layers_indices": [3, 7, 15, 23, 30],
}

# From transformers' names to those of a GGUF file, applied in order.
_RENAMINGS = {
    r"^model\.": "",
    r"^language_model\.(model\.)?": "",
    r"^embed_tokens": "token_embd",
    r"^norm": "output_norm",
    r"^lm_head": "output",
    r"^multi_modal_projector": "mm.0",
    r"^vision_model": "v",
    r"global_transformer": "global",
    r"(transformer\.)?\blayers": "blk",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.(.)_proj": r"attn_\1",
    r"cross_attn\.": "cross_attn_",
    r"mlp\.(gate|up|down)_proj": r"ffn_\1",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
    r"gate_(attn|ffn)": r"\1_gate",
    r"layernorm_(pre|post)": r"\1_ln",
    r"(class|patch)_embedding": r"\1_embd",
    r"gated_positional_embedding\.tile_embedding": "tile_position_embd",
    r"gated_positional_embedding\.embedding": "position_embd.weight",
    r"gated_positional_embedding": "position_embd",
    r"tile_positional_embedding(\.embedding)?": "tile_position_embd",
}


def write(checkpoint: Checkpoint, quant: str, target: Path, *, projector: bool = False) -> None:
    """Writes the language model or the projector. `target` is in a scratch folder."""
    if not checkpoint.weight_names[0].endswith(".safetensors"):
        raise ModelError(f"{checkpoint.source.label} has only pickled weights. Save it again as safetensors.")
    describe = _describe_projector if projector else _describe_model
    with converting(checkpoint, mllama.ARCHITECTURE, quant, target) as (writer, folder):
        weights = {renamed(name, _RENAMINGS): weight for name, weight in read_weights(folder).items()}
        part = {
            name: one for name, one in weights.items() if name.startswith(mllama.VISION_TENSORS) == projector
        }
        write_tensors(writer, describe(writer, folder, part, quant), target.name)


def _describe_model(
    writer: gguf.GGUFWriter, folder: Path, weights: dict[str, Weight], quant: str
) -> dict[str, Tensor | Floats]:
    config = _TEXT | read_json(folder / "config.json").get("text_config", {})
    rope = {"rope_theta": config["rope_theta"]} | (
        config.get("rope_parameters") or config.get("rope_scaling") or {}
    )
    tensors: dict[str, Tensor | Floats] = {
        **llama.describe_model(writer, config | {"rope_parameters": rope}, weights, quant)
    }
    _check_count(folder, config, "num_hidden_layers", sum(name.endswith("ffn_up.weight") for name in weights))
    layers = sorted(int(name.split(".")[1]) for name in weights if name.endswith("cross_attn_attn_gate"))
    writer.add_array(f"{mllama.ARCHITECTURE}.attention.cross_attention_layers", layers)

    # The output has no row for <|image|>, and the embeddings have some for no token.
    tokenizer = read_json(folder / "tokenizer.json")
    size = max(weights["output.weight"].shape[0], *(added["id"] + 1 for added in tokenizer["added_tokens"]))
    llama.describe_vocabulary(writer, folder, tokenizer, size, "llama-bpe", adds_bos=True)
    if (kind := rope.get("rope_type", rope.get("type", "default"))) == "llama3":
        head_size = weights["token_embd.weight"].shape[1] // head_counts(config)[0]
        tensors["rope_freqs.weight"] = _rope_divisors(rope, head_size)
    elif kind != "default":
        raise ModelError(f"The checkpoint in {folder} has the rope type {kind!r:.40}, and not Llama 3's.")
    return tensors


def _check_count(folder: Path, config: Mapping[str, Any], key: str, found: int) -> None:
    if config.get(key, found) != found:
        raise ModelError(f"The checkpoint in {folder} has {found} layers where {key} is {config[key]!r:.20}.")


def _rope_divisors(rope: Mapping[str, Any], head_size: int) -> Floats:
    """Llama 3 stretches its context by dividing RoPE's low frequencies. The high ones stay as they are."""
    frequencies = rope["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] * frequencies / math.tau
    speeds = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    return np.asarray(1 / speeds, np.float32)


def _describe_projector(
    writer: gguf.GGUFWriter, folder: Path, weights: dict[str, Weight], quant: str
) -> dict[str, Tensor | Floats]:
    config, processor = (
        _VISION | read_json(folder / "config.json")["vision_config"],
        read_image_settings(folder),
    )
    width, _, _, patch_side = weights["v.patch_embd.weight"].shape
    settings = mllama.Settings(
        width=width,
        n_layers=sum(name.startswith("v.blk.") and name.endswith("attn_q.weight") for name in weights),
        n_global_layers=sum(name.endswith("attn_gate") for name in weights),
        tapped_layers=config["intermediate_layers_indices"],
        n_heads=config["attention_heads"],
        epsilon=config["norm_eps"],
        tile_side=patch_side * math.isqrt(weights["v.position_embd.weight"].shape[0] - 1),
        patch_side=patch_side,
        max_tiles=config["max_num_tiles"],
        image_mean=processor["image_mean"],
        image_std=processor["image_std"],
    )
    _check_count(folder, config, "num_hidden_layers", settings.n_layers)
    _check_count(folder, config, "num_global_layers", settings.n_global_layers)
    writer.add_type("mmproj")
    for key, value in msgspec.to_builtins(settings).items():
        writer.add_key_value(mllama.VISION_KEYS + key, value, gguf.GGUFValueType.get_type(value))

    # The file holds each gate's tanh. The checkpoint has one gate g for two tables of positions, which get
    # g and 1 - g.
    gates = {name: np.tanh(weight.read()) for name, weight in weights.items() if name.endswith("gate")}
    gates["v.tile_position_embd.gate"] = gates["v.position_embd.gate"]
    gates["v.position_embd.gate"] = 1 - gates["v.position_embd.gate"]
    return {
        name: Tensor(one, "F32" if len(one.shape) == 1 else quant) for name, one in weights.items()
    } | gates
