"""The checks that apply to every model's files. Each family adds its own.

They refuse what llama.cpp would abort on, load as garbage, or report without naming the cause. They catch
accidents, and are no sandbox for a file that was crafted to do harm.
"""

import math
import re
from dataclasses import replace
from pathlib import Path

from llamavision._core import Floats
from llamavision._gguf import embedder, mllama
from llamavision._gguf.header import GgufHeader, TensorInfo, read_header
from llamavision._gguf.model_files import shard_paths
from llamavision.errors import ModelError

# The allowed range of each of a language model's keys. In a file, the architecture's name comes first.
_RANGES = {
    "embedding_length": (1, 1 << 20),
    "context_length": (1, (1 << 31) - 1),
    "full_attention_interval": (1, 512),
    "n_deepstack_layers": (0, 512),
    "rope.freq_base": (0, math.inf),
    "rope.scaling.factor": (0, math.inf),
    "attention.layer_norm_epsilon": (0, 1),
    "attention.layer_norm_rms_epsilon": (0, 1),
}
_ROPE_SCALINGS = ("none", "linear", "yarn", "longrope")

_VECTOR = re.compile(
    r"(blk\.\d+\.)?((attn|attn_[qk]|ffn|output|post_attention|post_ffw|ssm|token_embd)_norm\.weight"
    r"|attn_[qkv]\.bias|ssm_a|ssm_dt\.bias|(ssm_conv1d|shortconv\.conv|rope_freqs)\.weight"
    r"|cross_attn_([qk]_norm\.weight|(attn|mlp)_gate))"
)
_MATRIX = re.compile(
    r"(blk\.\d+\.)?(token_embd|output|attn_([qkv]|qkv|output)|cross_attn_._proj|ffn_(up|down|gate))\.weight"
)

# The type that llama.cpp requires, by a key's name without "clip." and its modality.
_KEYS_BY_TYPE = {
    "string": "general.name general.description projector_type image_resize_algo mm_patch_merge_type "
    "model_variant default_voice",
    "bool": "has_vision_encoder has_audio_encoder has_gen_audio_encoder use_gelu use_silu",
    "int32": "minicpmv_version sampling.top_k sampling.penalty_last_n",
    "float32": "attention.layer_norm_epsilon preproc_max_pixels_tolerance swiglu_clamp sampling.temp "
    "sampling.penalty_repeat",
    "int32[]": "feature_layer image_grid_pinpoints projector.spatial_offsets wa_layer_indexes "
    "wa_pattern_mode",
    "float32[]": "image_mean image_std",
    "uint32": "embedding_length feed_forward_length block_count projection_dim attention.head_count "
    "attention.head_count_kv attention.head_dim minicpmv_query_num expert_used_count image_size patch_size "
    "image_min_pixels image_max_pixels max_slice_nums n_wa_pattern window_size spatial_merge_size "
    "preproc_image_size preproc_min_tiles preproc_max_tiles preproc_tile_size projector.scale_factor "
    "projector.query_side projector.window_side sam.block_count sam.embedding_length sam.head_count "
    "num_mel_bins projector.stack_factor chunk_size conv_kernel_size max_pos_emb projector.window_size "
    "projector.downsample_rate projector.head_count rvq.num_quantizers local_block_count local_group_size "
    "subsampling_factor rope_dims spk.block_count spk.head_count",
}
_KEY_TYPES = {key: kind for kind, keys in _KEYS_BY_TYPE.items() for key in keys.split()}
_MODALITY = re.compile(r"^clip\.(vision\.|audio\.|gen\.audio\.)?")


def check_gguf_pair(model_path: Path, mmproj_path: Path | None) -> tuple[GgufHeader, GgufHeader | None]:
    """Returns the headers of the model (of its first shard) and of the projector."""
    model = _read(model_path)
    mmproj = None if mmproj_path is None else model if mmproj_path == model_path else _read(mmproj_path)
    if model.architecture == embedder.ARCHITECTURE:
        raise ModelError(
            f"{model.path} is an embedder, which writes no text. Use load_embedder, or `llamavision search`."
        )
    if model.is_projector:
        if mmproj is not None and not mmproj.is_projector:
            raise ModelError(
                f"The files are swapped: {mmproj.path} is the model, and {model.path} its mmproj."
            )
        raise ModelError(f"{model.path} is a projector. Load its language model, and pass this as mmproj=.")
    _check_model(model)
    if mmproj is None:
        return model, None
    if not (mmproj.is_projector or mllama.has_encoder(mmproj)):
        raise ModelError(f"{mmproj.path} is not a projector. Its name usually holds 'mmproj'.")
    if mllama.ARCHITECTURE in (model.architecture, mmproj.architecture):
        mllama.check_pair(model, mmproj)
    else:
        _check_numbers(mmproj, "clip.")
        _check_projector_metadata(mmproj)
    return model, mmproj


def all_tensors(header: GgufHeader) -> dict[str, TensorInfo]:
    """The tensors of every shard. The first, whose header this is, may hold only metadata."""
    return {name: tensor for shard in _shards(header) for name, tensor in shard.tensors.items()}


def token_embedding(model: GgufHeader, token: int) -> Floats:
    shard = next(one for one in _shards(model) if "token_embd.weight" in one.tensors)
    table = shard.tensors["token_embd.weight"]
    row_bytes = table.n_bytes // table.shape[1]
    return table.floats(
        shard.read_bytes(replace(table, offset=table.offset + token * row_bytes, n_bytes=row_bytes))
    )


def is_all_f32(header: GgufHeader) -> bool:
    # Converters store a convolution's kernel as F16 whatever they are asked for.
    return all(tensor.type == "F32" for tensor in all_tensors(header).values() if len(tensor.shape) == 2)


def check_rotary_size(model: GgufHeader) -> None:
    """For architectures whose rotary embedding covers a key, or a part of one."""
    if model.hyperparameter("attention.head_count", -1) != -1:
        key_size, _, rotary_size = head_sizes(model)
        model.require(0 < rotary_size <= key_size and rotary_size % 2 == 0, "its head sizes disagree")


def check_equal_head_sizes(model: GgufHeader) -> None:
    """For architectures whose keys, values and rotary embeddings have one size."""
    if model.hyperparameter("attention.head_count", -1) != -1:
        key_size, value_size, rotary_size = head_sizes(model)
        model.require(model.hyperparameter("attention.head_count_kv", 1) > 0, "it has no attention heads")
        model.require(model.hyperparameter("rope.freq_base", 1) >= 1, "its rope base is below 1")
        model.require(key_size == value_size == rotary_size > 0, "its head sizes disagree")


def head_sizes(model: GgufHeader) -> tuple[float, float, float]:
    """The sizes of a key, a value and the rotary embedding."""
    number = model.hyperparameter
    model.require(number("attention.head_count", 1) > 0, "it has no attention heads")
    default = number("embedding_length") // number("attention.head_count", 1)
    key_size = number("attention.key_length", default)
    return key_size, number("attention.value_length", default), number("rope.dimension_count", key_size)


def _read(path: Path) -> GgufHeader:
    shards = shard_paths(path)
    missing = [shard.name for shard in shards if not shard.exists()]
    if missing and len(missing) < len(shards):
        raise ModelError(
            f"A shard is missing from {path.parent}: {', '.join(missing[:5])}. Download it there."
        )
    return read_header(path)


def _check_model(model: GgufHeader) -> None:
    architecture = model.metadata.get("general.architecture")
    if model.metadata.get("split.no", 0) != 0:
        raise ModelError(f"{model.path} is a later shard. Name the first, and keep the shards' own names.")
    if model.metadata.get("general.type") == "adapter":
        raise ModelError(
            f"{model.path} is an adapter, not a language model. Pass it as lora=, with its model."
        )
    if not isinstance(architecture, str) or model.metadata.get("general.type") == "imatrix":
        raise ModelError(f"{model.path} is a GGUF file, but not a language model.")
    _check_numbers(model, f"{architecture}.")
    _check_hyperparameters(model)
    _check_vocabulary(model)
    template_type = model.types.get("tokenizer.chat_template", "string")
    model.require(template_type == "string", "its chat template is not text")
    for shard in _shards(model):
        for name, tensor in shard.tensors.items():
            problem = f"tensor {name} cannot be of type {tensor.type}"
            shard.require(tensor.type == "F32" or not _VECTOR.fullmatch(name), problem)
            shard.require(tensor.holds_weights or not _MATRIX.fullmatch(name), problem)


def _shards(model: GgufHeader) -> list[GgufHeader]:
    paths = shard_paths(model.path)
    count = model.metadata.get("split.count") or 1
    if count != len(paths):
        raise ModelError(
            f"{model.path} is one of {count!r:.20} shard(s), but is not named so. "
            "Shards must keep names like model-00001-of-00002.gguf."
        )
    shards = [model, *map(read_header, paths[1:])]
    for number, shard in enumerate(shards):
        stated = shard.metadata.get("split.no"), shard.metadata.get("split.count")
        shard.require(count == 1 or stated == (number, count), f"it is not shard {number + 1} of {count}")
    return shards


def _check_numbers(header: GgufHeader, prefix: str) -> None:
    for key, value in header.metadata.items():
        if key.startswith(prefix) and header.types[key].startswith("float"):
            values = value if isinstance(value, list) else [value]
            header.require(not any(map(math.isnan, values)), f"{key} is not a number")


def _check_hyperparameters(model: GgufHeader) -> None:
    number = model.hyperparameter
    for key, (low, high) in _RANGES.items():
        model.require(low <= number(key, low) <= high, f"{model.architecture}.{key} is {number(key)}")
    scaling = model.metadata.get(f"{model.architecture}.rope.scaling.type", "none")
    if scaling not in _ROPE_SCALINGS:
        raise ModelError(
            f"{model.path} asks for the rope scaling {scaling!r:.40}, and llama.cpp knows only "
            f"{', '.join(_ROPE_SCALINGS)}. Convert the model again, and set its scaling with rope=."
        )
    heads, kv_heads = number("attention.head_count"), number("attention.head_count_kv")
    if heads > 0 and kv_heads > 0:
        model.require(heads % kv_heads == 0, f"{heads} attention heads cannot share {kv_heads} key heads")


def _check_vocabulary(model: GgufHeader) -> None:
    kind = model.metadata.get("tokenizer.ggml.model")
    if kind in (None, "none", "no_vocab") or model.types.get("tokenizer.ggml.tokens") != "string[]":
        raise ModelError(f"{model.path} has no vocabulary, so it cannot read or write text.")
    # llama.cpp reads tokens as C strings, and gives the empty ones names of their own.
    tokens = [text for token in model.metadata["tokenizer.ggml.tokens"] if (text := token.partition("\0")[0])]
    model.require(0 < len(tokens) == len(set(tokens)), "its vocabulary is empty or repeats a token")


def _check_projector_metadata(mmproj: GgufHeader) -> None:
    """Checks the types and ranges of the keys that any family's projector may have."""
    for key, kind in mmproj.types.items():
        if key.startswith(("clip.", "general.")):
            wanted = _KEY_TYPES.get(_MODALITY.sub("", key), kind)
            mmproj.require(kind == wanted, f"{key} is stored as {kind}, not {wanted}")
    if not mmproj.metadata.get("clip.has_vision_encoder"):
        raise ModelError(f"{mmproj.path} has no vision encoder. Pass mmproj=False to use the model for text.")
    if not (mmproj.metadata.get("clip.projector_type") or mmproj.metadata.get("clip.vision.projector_type")):
        raise ModelError(
            f"{mmproj.path} lacks clip.projector_type, as projectors from 2023 do, and llama.cpp no longer "
            "reads those. Pass a newer conversion of it as mmproj=, or make one with `llamavision convert`."
        )

    def value(key: str, default: object) -> list[float]:
        found = mmproj.metadata.get(f"clip.vision.{key}", default)
        return found if isinstance(found, list) else [found]

    faults = {
        "image_std": not all(0 < deviation < math.inf for deviation in value("image_std", [])),
        "image_mean": not all(map(math.isfinite, value("image_mean", []))),
        "attention.layer_norm_epsilon": not 0 <= value("attention.layer_norm_epsilon", 0)[0] <= 1,
        "image_grid_pinpoints": not all(0 < side <= 16384 for side in value("image_grid_pinpoints", [])),
        "preproc_image_size": value("preproc_image_size", 0)[0] > 16384,
        "block_count": value("block_count", 0)[0] > len(mmproj.tensors),
    }
    for key, is_faulty in faults.items():
        mmproj.require(not is_faulty, f"clip.vision.{key} is out of range")
