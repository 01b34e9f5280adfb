"""Converts a PEFT LoRA adapter with numpy alone.

llama.cpp's own script ignores rsLoRA and `alpha_pattern`, and silently drops changes to the vision encoder.
"""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from llamavision._core import Floats
from llamavision._store.adapters import PEFT_CONFIG, Deltas, write_adapter
from llamavision._store.convert.checkpoint import Checkpoint, pair_rotary_rows, read_safetensors, rotary_heads
from llamavision._store.hub.sources import Address
from llamavision._store.progress import report
from llamavision.errors import ModelError

_WEIGHTS = "adapter_model.safetensors"
# transformers' model_type, without any "_text", and llama.cpp's architecture.
_ARCHITECTURES = {
    "llama": "llama", "mistral": "llama", "llava": "llama", "llava_llama": "llama", "llava_mistral": "llama",
    "llava_next": "llama", "mobilevlm": "llama", "idefics3": "llama", "smolvlm": "llama", "qwen2": "qwen2",
    "qwen2_vl": "qwen2vl", "qwen2_5_vl": "qwen2vl", "qwen3": "qwen3", "qwen3_vl": "qwen3vl",
    "qwen3_5": "qwen35", "gemma3": "gemma3", "gemma4": "gemma4", "lfm2": "lfm2",
    "mllama": "mllama", "mllama_text_model": "mllama",
}  # fmt: skip
# The modules of a language model's layer, and their names in a GGUF file.
_MODULES = {
    "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output", "self_attn.out_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down",
    "feed_forward.w1": "ffn_gate", "feed_forward.w3": "ffn_up", "feed_forward.w2": "ffn_down",
    "conv.in_proj": "shortconv.in_proj", "conv.out_proj": "shortconv.out_proj",
    "linear_attn.in_proj_qkv": "attn_qkv", "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta", "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.out_proj": "ssm_out",
    **{f"cross_attn.{part}_proj": f"cross_attn_{part}_proj" for part in "qkvo"},
}  # fmt: skip
# Vision towers keep their layers under "encoder" or "transformer", or call them blocks.
_LANGUAGE_MODULE = re.compile(r".*model\.layers\.(\d+)\.(.+)")
# PEFT settings that llama.cpp cannot apply. The initialisations change the base model's weights, and the
# other settings use the adapter in a way that a plain LoRA cannot express.
_OTHER_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga")
_OTHER_USES = ("alora_invocation_tokens", "layer_replication", "target_parameters")


def is_peft_adapter(checkpoint: Checkpoint) -> bool:
    return PEFT_CONFIG in checkpoint.source.names and not checkpoint.weight_names


def write_peft_adapter(checkpoint: Checkpoint, quant: str, target: Path) -> None:
    label, settings = checkpoint.source.label, checkpoint.read(PEFT_CONFIG) or {}
    if settings.get("peft_type") != "LORA":
        raise _needs_merging(label, f"is of type {settings.get('peft_type')!r:.40}, not LORA")
    if str(settings.get("init_lora_weights")).startswith(_OTHER_STARTS):
        raise _needs_merging(
            label, f"was started with {settings['init_lora_weights']}, which changes the model"
        )
    if used := next(filter(settings.get, _OTHER_USES), None):
        raise _needs_merging(label, f"uses {used}")
    if _WEIGHTS not in checkpoint.source.names:
        raise ModelError(f"{label} has no {_WEIGHTS}. Load it with PEFT, and save it again.")
    try:
        architecture, config = _base_model(label, settings.get("base_model_name_or_path"))
        weights = read_safetensors(checkpoint.source.fetch([_WEIGHTS]) / _WEIGHTS)
        total = sum(weight.n_bytes for weight in weights.values())
        report("convert", target.name, 0, total)
        tensors = {name: weight.read() for name, weight in weights.items()}
        deltas = _deltas(label, tensors, settings, architecture, config)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, re.error) as error:
        raise ModelError(
            f"The adapter in {label} is malformed, or not for its base model: {error!r}."
        ) from error
    write_adapter(target, architecture, deltas, quant)
    report("convert", target.name, total, total)


def _needs_merging(label: str, reason: str) -> ModelError:
    return ModelError(
        f"The adapter in {label} {reason}, so llama.cpp cannot apply it. "
        "Merge it with PEFT's merge_and_unload(), save the model, and convert that."
    )


def _base_model(label: str, name: Any) -> tuple[str, dict[str, Any]]:
    """The base model's architecture, and its language model's settings. Only config.json is fetched."""
    try:
        config = Address.parse(name).with_source(lambda source: Checkpoint(source).config)
    except ModelError as error:
        raise ModelError(
            f"Could not read the base_model_name_or_path of {label}/{PEFT_CONFIG}. {error}"
        ) from error
    config = config | (config.get("text_config") or {})
    if (model_type := config["model_type"].removesuffix("_text")) not in _ARCHITECTURES:
        raise _needs_merging(label, f"is for a model of type {model_type!r}")
    return _ARCHITECTURES[model_type], config


def _deltas(
    label: str,
    tensors: Mapping[str, Floats],
    settings: Mapping[str, Any],
    architecture: str,
    config: Mapping[str, Any],
) -> Deltas:
    if other := next(
        (name for name in tensors if not name.endswith((".lora_A.weight", ".lora_B.weight"))), None
    ):
        raise _needs_merging(label, f"holds {other}, which is no LoRA matrix")
    deltas = {}
    for module in sorted({name.rpartition(".lora_")[0] for name in tensors}):
        a, b = tensors[f"{module}.lora_A.weight"], tensors[f"{module}.lora_B.weight"]
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise ModelError(f"The adapter in {label} has NaN or infinite weights in {module}.")
        match = _LANGUAGE_MODULE.fullmatch(module)
        if match and (name := _MODULES.get(match[2])):
            b = b * np.float32(_scale(module.removeprefix("base_model.model."), len(a), settings))
            deltas[f"blk.{match[1]}.{name}.weight"] = _reordered(name, a, b, architecture, config)
        elif b.any():  # B starts as zeros, and stays so in a module that was not trained.
            raise _needs_merging(label, f"changes {module}, outside the language model's usual layers")
    return deltas


def _scale(module: str, rank: int, settings: Mapping[str, Any]) -> float:
    patterns = (settings.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = next(own, settings["lora_alpha"])
    if not isinstance(alpha, int | float) or not math.isfinite(alpha):
        raise ValueError(f"lora_alpha is {alpha!r:.40}, not a finite number")
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _reordered(
    name: str, a: Floats, b: Floats, architecture: str, config: Mapping[str, Any]
) -> tuple[Floats, Floats]:
    """Reorders B's rows and A's columns, as llama.cpp's converter reorders those of the base weight."""
    if architecture in ("llama", "mllama") and (heads := rotary_heads(f"{name}.weight", config)):
        return a, pair_rotary_rows(b, heads)
    if architecture != "qwen35":
        return a, b

    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]

    def tiled(rows: Floats) -> Floats:
        """transformers groups the value heads by key head; llama.cpp takes one of each group in turn."""
        return rows.reshape(key_heads, value_heads // key_heads, -1).swapaxes(0, 1).reshape(rows.shape)

    if name == "attn_qkv":
        first_value = 2 * key_heads * config["linear_key_head_dim"]
        return a, np.vstack([b[:first_value], tiled(b[first_value:])])
    if name in ("attn_gate", "ssm_beta", "ssm_alpha"):
        return a, tiled(b)
    return (tiled(a.T).T.copy(), b) if name == "ssm_out" else (a, b)
