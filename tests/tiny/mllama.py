"""A tiny Llama 3.2 Vision: as transformers' checkpoint, and with the same weights in the public GGUF files.

No gate is zero, as that would hide whatever it multiplies. The GGUF files are made as Ollama's converters
make them, with none of llamavision's code.
"""

import json
import re

import numpy as np
from safetensors.numpy import save_file

from tests.tiny import templates, vocabulary
from tests.tiny.files import Gguf
from tests.tiny.language import HEAD, WIDTH
from tests.tiny.vision import WIDTH as VISION_WIDTH

PATCH, MAX_TILES = 14, 4
GRIDS = [(1, 1), (1, 2), (1, 3), (1, 4), (2, 1), (2, 2), (3, 1), (4, 1)]  # rows and columns
TEXT = {
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 5,
    "cross_attention_layers": [1, 3],
    "num_attention_heads": WIDTH // HEAD,
    "num_key_value_heads": 1,
    "rope_theta": 1e4,
    # The first context is so short that the scaling changes short prompts too.
    "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    | {"original_max_position_embeddings": 64},
}
VISION = {
    "hidden_size": VISION_WIDTH,
    "intermediate_size": 2 * VISION_WIDTH,
    "num_hidden_layers": 4,
    "num_global_layers": 2,
    "intermediate_layers_indices": [1, 3],
    "attention_heads": 2,
    "image_size": 56,
    "patch_size": PATCH,
}
_COLOURS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_TEXT_NAMES = {
    "language_model.": "", "model.embed_tokens": "token_embd", "model.norm": "output_norm",
    "lm_head": "output", "model.layers": "blk", "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm", "self_attn.o_proj": "attn_output", "cross_attn.": "cross_attn_",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}  # fmt: skip
_VISION_NAMES = {
    "vision_model": "v", "multi_modal_projector": "mm.0", "global_transformer.layers": "global.blk",
    "transformer.layers": "blk", "class_embedding": "class_embd", "patch_embedding": "patch_embd",
    "gated_positional_embedding.tile_embedding": "tile_position_embd",
    "gated_positional_embedding.embedding": "position_embd.weight",
    "gated_positional_embedding": "position_embd", "positional_embedding.embedding": "position_embd",
    "positional_embedding": "position_embd", "layernorm_pre": "pre_ln", "layernorm_post": "post_ln",
    "gate_attn": "attn_gate", "gate_ffn": "ffn_gate",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
}  # fmt: skip
_LAYER_PARTS = ("input_layernorm", "post_attention_layernorm", "self_attn.o_proj", "mlp.fc1", "mlp.fc2")
_PAIR_PARTS = ("ln1", "ln2", "attn_out", "ffn_down", "ffn_up")
_SINGLE_FILE_PARTS = ("attn_norm", "ffn_norm", "attn_output", "ffn_up", "ffn_down")


def _gate(file, name):
    file.noise(name, 1, scale=0.15, mean=0.8)


def _text_weights(file, config):
    width, hidden = config["hidden_size"], config["intermediate_size"]
    head = width // config["num_attention_heads"]
    n_tokens = len(file.metadata["tokenizer.ggml.tokens"])
    file.noise("language_model.model.embed_tokens.weight", n_tokens + 7, width)
    for index in range(config["num_hidden_layers"]):
        layer, is_cross = f"language_model.model.layers.{index}", index in config["cross_attention_layers"]
        attention = f"{layer}.cross_attn" if is_cross else f"{layer}.self_attn"
        file.linear(f"{attention}.q_proj", width, width, gain=1.5)
        for part in "kv":
            file.linear(f"{attention}.{part}_proj", head * config["num_key_value_heads"], width)
        file.linear(f"{attention}.o_proj", width, width, gain=2)
        for part, shape in {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}.items():
            file.linear(f"{layer}.mlp.{part}_proj", *shape)
        file.norm(f"{layer}.input_layernorm", width)
        file.norm(f"{layer}.post_attention_layernorm", width)
        if is_cross:
            for part in "qk":
                file.noise(f"{attention}.{part}_norm.weight", head, scale=0.4, mean=1.3)
            _gate(file, f"{layer}.cross_attn_attn_gate")
            _gate(file, f"{layer}.cross_attn_mlp_gate")
    file.norm("language_model.model.norm", width)
    # The last token is <|image|>, which has no row here. The other control tokens score 0.
    file.linear("language_model.lm_head", n_tokens - 1, width, gain=3)
    file.tensors["language_model.lm_head.weight"][1 - len(vocabulary.MLLAMA_TAGS) :] = 0


def _vision_weights(file, output, config, *, is_tuned=False):
    """Meta's tables have zeros for the tiles that a grid lacks. After fine-tuning they need not."""
    width, hidden = config["hidden_size"], config["intermediate_size"]
    n_tokens = 1 + (config["image_size"] // PATCH) ** 2
    file.linear("vision_model.patch_embedding", width, 3, PATCH, PATCH)
    file.noise("vision_model.class_embedding", width)
    file.noise("vision_model.gated_positional_embedding.embedding", n_tokens, width)
    tables = {"gated_positional_embedding.tile_embedding": n_tokens}
    tables |= {f"{when}_tile_positional_embedding.embedding": 1 for when in ("pre", "post")}
    for table, n_vectors in tables.items():
        file.noise(name := f"vision_model.{table}.weight", 1 + len(GRIDS), MAX_TILES * n_vectors * width)
        for row, (rows, columns) in zip(file.tensors[name][1:], GRIDS, strict=True):
            row[rows * columns * n_vectors * width :] *= is_tuned
        _gate(file, f"vision_model.{table.partition('.')[0]}.gate")
    for when in ("pre", "post"):
        file.norm(f"vision_model.layernorm_{when}", width, bias=True)
    for stack, key in {"transformer": "num_hidden_layers", "global_transformer": "num_global_layers"}.items():
        for layer in (f"vision_model.{stack}.layers.{index}" for index in range(config[key])):
            for part in "qkvo":
                file.linear(f"{layer}.self_attn.{part}_proj", width, width, gain=2 if part == "q" else 1)
            file.linear(f"{layer}.mlp.fc1", hidden, width, bias=True)
            file.linear(f"{layer}.mlp.fc2", width, hidden, bias=True)
            file.norm(f"{layer}.input_layernorm", width, bias=True)
            file.norm(f"{layer}.post_attention_layernorm", width, bias=True)
            for part in ("attn", "ffn") if stack == "global_transformer" else ():
                _gate(file, f"{layer}.gate_{part}")
    n_states = 1 + len(config["intermediate_layers_indices"])
    file.linear("multi_modal_projector", output, n_states * width, bias=True, gain=0.5)


def checkpoint_weights(*, side=56, is_tuned=False):
    """The weights of `build_family("mllama")`, by transformers' names."""
    model, projector = Gguf([0, 0]), Gguf([0, 1])
    vocabulary.mllama(model)
    _text_weights(model, TEXT)
    _vision_weights(projector, WIDTH, VISION | {"image_size": side}, is_tuned=is_tuned)
    return {name: values.astype(np.float32) for name, values in (model.tensors | projector.tensors).items()}


def write_checkpoint(folder, weights):
    vocabulary.mllama(model := Gguf(0))
    tokens, merges = (model.metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "merges"))
    n_plain = len(tokens) - len(vocabulary.MLLAMA_TAGS)
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": _SPLIT}, "behavior": "Isolated", "invert": False}
    plain = {token: index for index, token in enumerate(tokens[:n_plain])}
    side = PATCH * int(np.sqrt(len(weights["vision_model.gated_positional_embedding.embedding"])))
    ids = {"vocab_size": len(tokens) - 1, "bos_token_id": n_plain, "eos_token_id": n_plain + 1}
    sizes = {"image_size": side, "vision_output_dim": weights["multi_modal_projector.weight"].shape[1]}
    files = {
        "config": {
            "architectures": ["MllamaForConditionalGeneration"],
            "model_type": "mllama",
            "image_token_index": len(tokens) - 1,
            "text_config": TEXT | ids | {"pad_token_id": None},
            "vision_config": VISION | sizes,
        },
        "preprocessor_config": _COLOURS
        | {"size": {"height": side, "width": side}, "max_image_tiles": MAX_TILES},
        "tokenizer": {
            "version": "1.0",
            "added_tokens": [{"id": tokens.index(tag), "content": tag, **flags} for tag in tokens[n_plain:]],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, as_bytes]},
            "decoder": as_bytes,
            "model": {"type": "BPE", "vocab": plain, "merges": merges, "ignore_merges": True},
        },
        "tokenizer_config": {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}
        | {"chat_template": templates.MLLAMA},
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def _rename(file, names, head):
    """Ollama's converters reorder the rows of every query and key as for RoPE, even where none is applied."""
    original, file.tensors = file.tensors, {}
    for name, values in original.items():
        if re.search(r"[qk]_proj\.weight", name):
            values = values.reshape(-1, 2, head // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        for old, new in names.items():
            name = name.replace(old, new)
        file.tensors[name] = values.astype(np.float32, copy=False)


def add_language(model, config=TEXT):
    head = config["hidden_size"] // config["num_attention_heads"]
    _text_weights(model, config)
    _rename(model, _TEXT_NAMES, head)
    model.metadata["general.architecture"] = "mllama"
    sizes = {
        "block_count": config["num_hidden_layers"],
        "context_length": 131072,
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "vocab_size": len(model.tensors["output.weight"]),
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.cross_attention_layers": config["cross_attention_layers"],
        "rope.dimension_count": head,
        "rope.freq_base": config["rope_theta"],
    }
    model.set("mllama", sizes)
    _, factor, low, high, context = config["rope_scaling"].values()
    wavelengths = 2 * np.pi * config["rope_theta"] ** (np.arange(0, head, 2) / head)
    share = np.clip((context / wavelengths - low) / (high - low), 0, 1)
    model.tensors["rope_freqs.weight"] = np.float32(1 / ((1 - share) / factor + share))


def add_vision(file, output, config=VISION, *, parts=_PAIR_PARTS):
    _vision_weights(file, output, config)
    names = _VISION_NAMES | dict(zip(_LAYER_PARTS, parts, strict=True))
    _rename(file, names, config["hidden_size"] // config["attention_heads"])
    file.tensors |= {name: np.tanh(values) for name, values in file.tensors.items() if name.endswith("gate")}
    file.tensors["v.tile_position_embd.gate"] = file.tensors["v.position_embd.gate"]
    file.tensors["v.position_embd.gate"] = 1 - file.tensors["v.position_embd.gate"]
    file.metadata |= {"general.architecture": "mllama", "general.type": "projector"}
    sizes = {
        "block_count": config["num_hidden_layers"],
        "global.block_count": config["num_global_layers"],
        "intermediate_layers_indices": config["intermediate_layers_indices"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "projection_dim": output,
        "attention.head_count": config["attention_heads"],
        "attention.layer_norm_epsilon": 1e-5,
        "image_size": config["image_size"],
        "patch_size": PATCH,
        "max_num_tiles": MAX_TILES,
    }
    file.set("mllama.vision", sizes)


def single_file(model):
    """Adds the vision encoder to a language model, as Ollama's later converter does."""
    add_vision(vision := Gguf([0, 1]), WIDTH, parts=_SINGLE_FILE_PARTS)
    del vision.metadata["general.type"], vision.metadata["mllama.vision.projection_dim"]
    model.metadata |= vision.metadata
    model.tensors = dict(sorted((model.tensors | vision.tensors).items()))
    return model
