"""Describes a Llama language model and its byte-pair vocabulary, as llama.cpp's converter would."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gguf

from llamavision._store.convert.checkpoint import Weight, head_counts, pair_rotary_rows, rotary_heads
from llamavision._store.convert.tensors import Tensor


def describe_model(
    writer: gguf.GGUFWriter, config: Mapping[str, Any], weights: Mapping[str, Weight], quant: str
) -> dict[str, Tensor]:
    """`config` is the language model's own, and `weights` has the names of a GGUF file."""
    # A config omits values that equal transformers' defaults, so sizes are read from the weights.
    heads, kv_heads = head_counts(config)
    head_size = (
        next(one for name, one in weights.items() if name.endswith(".attn_q.weight")).shape[0] // heads
    )

    writer.add_type("model")
    writer.add_block_count(sum(name.endswith(".attn_norm.weight") for name in weights))
    writer.add_context_length(config.get("max_position_embeddings", 2048))
    writer.add_embedding_length(weights["token_embd.weight"].shape[1])
    writer.add_feed_forward_length(weights["blk.0.ffn_up.weight"].shape[0])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base((config.get("rope_parameters") or config).get("rope_theta", 10_000.0))
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))

    def tensor(name: str, weight: Weight) -> Tensor:
        change = partial(pair_rotary_rows, heads=count) if (count := rotary_heads(name, config)) else None
        return Tensor(weight, "F32" if len(weight.shape) == 1 else quant, change)

    return {name: tensor(name, weight) for name, weight in weights.items()}


def describe_vocabulary(
    writer: gguf.GGUFWriter,
    folder: Path,
    tokenizer: Mapping[str, Any],
    size: int,
    pre_tokenizer: str,
    *,
    adds_bos: bool = False,
) -> None:
    """`tokenizer` is the content of tokenizer.json. `adds_bos` counts if the checkpoint does not say."""
    tokens = [f"[PAD{index}]" for index in range(size)]
    kinds = [gguf.TokenType.UNUSED] * size
    for text, index in tokenizer["model"]["vocab"].items():
        tokens[index], kinds[index] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED

    writer.add_vocab_size(size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_add_space_prefix(False)
    special = gguf.SpecialVocab(folder, load_merges=True)
    special.add_special_token.setdefault("bos", adds_bos)
    special.add_to_gguf(writer, quiet=True)
