"""Refuses model files that would abort the core, or load as garbage.

What the core itself refuses cleanly is left to it. These checks catch accidents: they are no sandbox for a
file that was crafted to do harm.
"""

import math
import re
from pathlib import Path

from llamavision._families.common.projector_checks import check_pair, check_projector
from llamavision._store.files import ModelFiles, shard_paths
from llamavision._store.gguf.header import GgufHeader, damaged, read_header
from llamavision.errors import ModelError

_LLAMA_VISION = re.compile(r"^mllama$|llama[-_ ]?3[._]2[-_ ]((11|90)b[-_ ])?vision", re.IGNORECASE)

# Keys of a language model, after its architecture's name.
_RANGES = {
    "block_count": (1, 512),
    "embedding_length": (1, 1 << 20),
    "context_length": (1, (1 << 31) - 1),
    "expert_count": (0, 1024),
    "full_attention_interval": (1, 512),
    "n_deepstack_layers": (0, 512),
    "rope.freq_base": (0, math.inf),
    "rope.scaling.factor": (0, math.inf),
    "attention.layer_norm_epsilon": (0, 1),
    "attention.layer_norm_rms_epsilon": (0, 1),
}
_ROPE_SCALINGS = ("none", "linear", "yarn", "longrope")
_SECTIONS = "rope.dimension_sections"
# These architectures assert that keys, values and rotary embeddings have one size.
_ONE_HEAD_SIZE = ("llama", "minicpm", "qwen2", "qwen2vl", "qwen3", "qwen3vl")
# In these the rotary embedding is no longer than a key.
_ROTARY_WITHIN_HEAD = ("gemma3", "gemma4", "lfm2", "qwen35")

_VECTOR = re.compile(
    r"(blk\.\d+\.)?((attn|attn_[qk]|ffn|output|post_attention|post_ffw|ssm|token_embd)_norm\.weight"
    r"|attn_[qkv]\.bias|ssm_a|ssm_dt\.bias|(ssm_conv1d|shortconv\.conv|rope_freqs)\.weight)"
)
_MATRIX = re.compile(r"(blk\.\d+\.)?(token_embd|output|attn_([qkv]|qkv|output)|ffn_(up|down|gate))\.weight")


def check_files(files: ModelFiles) -> tuple[GgufHeader, GgufHeader | None]:
    """Returns the headers of the model (of its first shard) and of the projector."""
    model = _read(files.model)
    mmproj = None if files.mmproj is None else _read(files.mmproj)
    if is_projector(model):
        if mmproj is not None and not is_projector(mmproj):
            raise ModelError(
                f"The files are swapped: {mmproj.path} is the model, and {model.path} its mmproj."
            )
        raise ModelError(f"{model.path} is a projector. Load its language model, and pass this as mmproj=.")
    _check_model(model)
    if mmproj is not None:
        if not is_projector(mmproj):
            raise ModelError(f"{mmproj.path} is not a projector. Its name usually holds 'mmproj'.")
        _check_numbers(mmproj, "clip.")
        check_pair(model, mmproj, check_projector(mmproj))
    return model, mmproj


def is_projector(header: GgufHeader) -> bool:
    return header.metadata.get("general.architecture") == "clip"


def refuse_llama_vision(name: str) -> None:
    """`name` is an architecture, or the name of a repository."""
    if _LLAMA_VISION.search(name):
        raise ModelError(
            "llama.cpp cannot run Llama 3.2 Vision (mllama). "
            "Try 'qwen2.5-vl-7b', 'gemma-3-4b' or 'minicpm-v-2.6' instead."
        )


def _read(path: Path) -> GgufHeader:
    shards = shard_paths(path)
    missing = [shard.name for shard in shards if not shard.exists()]
    if missing and len(missing) < len(shards):
        raise ModelError(
            f"A shard is missing from {path.parent}: {', '.join(missing[:5])}. Download it there."
        )
    header = read_header(path)
    refuse_llama_vision(str(header.metadata.get("general.architecture")))
    return header


def _check_model(model: GgufHeader) -> None:
    architecture = model.metadata.get("general.architecture")
    if model.metadata.get("split.no", 0) != 0:
        raise ModelError(f"{model.path} is a later shard. Name the first, and keep the shards' own names.")
    if not isinstance(architecture, str) or model.metadata.get("general.type") in ("adapter", "imatrix"):
        raise ModelError(f"{model.path} is a GGUF file, but not a language model.")
    _check_numbers(model, f"{architecture}.")
    _check_hyperparameters(model, architecture)
    _check_vocabulary(model)
    if model.types.get("tokenizer.chat_template", "string") != "string":
        raise damaged(model.path, "its chat template is not text")
    for shard in _shards(model):
        for name, tensor in shard.tensors.items():
            if (_VECTOR.fullmatch(name) and tensor.type != "F32") or (
                _MATRIX.fullmatch(name) and not tensor.holds_weights
            ):
                raise damaged(shard.path, f"tensor {name} cannot be of type {tensor.type}")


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
        if count > 1 and (shard.metadata.get("split.no"), shard.metadata.get("split.count")) != (
            number,
            count,
        ):
            raise damaged(shard.path, f"it is not shard {number + 1} of {count}")
    return shards


def _check_numbers(header: GgufHeader, prefix: str) -> None:
    for key, value in header.metadata.items():
        if key.startswith(prefix) and header.types[key].startswith("float"):
            values = value if isinstance(value, list) else [value]
            if any(map(math.isnan, values)):
                raise damaged(header.path, f"{key} is not a number")


def _check_hyperparameters(model: GgufHeader, architecture: str) -> None:
    def number(key: str, default: float = 0) -> float:
        """The core refuses a key of the wrong type by itself. Some keys may list a value for each layer."""
        value = model.metadata.get(f"{architecture}.{key}")
        return value if isinstance(value, int | float) else default

    def require(condition: bool, reason: str) -> None:
        if not condition:
            raise damaged(model.path, reason)

    for key, (low, high) in _RANGES.items():
        require(low <= number(key, low) <= high, f"{architecture}.{key} is {number(key)}")
    scaling = model.metadata.get(f"{architecture}.rope.scaling.type", "none")
    if scaling not in _ROPE_SCALINGS:
        raise ModelError(
            f"{model.path} asks for the rope scaling {scaling!r:.40}, and llama.cpp knows only "
            f"{', '.join(_ROPE_SCALINGS)}. Convert the model again, and set its scaling with rope=."
        )

    experts = number("expert_count")
    used = number("expert_used_count", min(experts, f"{architecture}.expert_used_count" in model.metadata))
    is_hunyuan = architecture.startswith("hunyuan")  # Its dense models count one expert, or none.
    require(is_hunyuan or min(experts, 1) <= used <= experts, f"it uses {used} of {experts} experts")
    require(number("nextn_predict_layers") <= number("block_count", 512), "it predicts with too many layers")

    heads = number("attention.head_count", -1)
    kv_heads = number("attention.head_count_kv", heads)
    if heads > 0 and kv_heads > 0:
        require(heads % kv_heads == 0, f"{heads} attention heads cannot share {kv_heads} key heads")
    if architecture == "qwen35":
        state_size = number("ssm.state_size") * number("ssm.time_step_rank")
        require(number("ssm.inner_size") == state_size, "the sizes of its recurrent state disagree")
    if architecture == "gemma4":
        require(number("block_count") - number("attention.shared_kv_layers") >= 2, "too few layers have keys")
    if architecture.startswith("gemma") and number("attention.sliding_window"):
        pattern = model.metadata.get(f"{architecture}.attention.sliding_window_pattern")
        require(
            any(pattern) if isinstance(pattern, list) else pattern != 1, "no layer has its sliding window"
        )
    if architecture.startswith("qwen") and model.types.get(f"{architecture}.{_SECTIONS}") == "int32[]":
        sections = model.metadata[f"{architecture}.{_SECTIONS}"]
        head_size = number("attention.key_length", number("embedding_length") // max(heads, 1))
        fits = any(sections[:3]) and min(sections) >= 0 and sum(sections) <= head_size
        require(fits, "its M-RoPE sections do not fit its heads")
    if architecture in _ROTARY_WITHIN_HEAD and heads != -1:
        require(heads > 0, "it has no attention heads")
        key_size = number("attention.key_length", number("embedding_length") // heads)
        rotary_size = number("rope.dimension_count", key_size)
        require(0 < rotary_size <= key_size and rotary_size % 2 == 0, "its head sizes disagree")
    if architecture in _ONE_HEAD_SIZE and heads != -1:
        require(heads > 0 and kv_heads > 0, "it has no attention heads")
        require(number("rope.freq_base", 1) >= 1, "its rope base is below 1")
        usual = number("embedding_length") // heads
        key_size, value_size = number("attention.key_length", usual), number("attention.value_length", usual)
        rotary_size = number("rope.dimension_count", key_size)
        require(key_size == value_size == rotary_size > 0, "its head sizes disagree")


def _check_vocabulary(model: GgufHeader) -> None:
    kind = model.metadata.get("tokenizer.ggml.model")
    if kind in (None, "none", "no_vocab") or model.types.get("tokenizer.ggml.tokens") != "string[]":
        raise ModelError(f"{model.path} has no vocabulary, so it cannot read or write text.")
    # The core reads tokens as C strings, and gives the empty ones names of their own.
    tokens = [text for token in model.metadata["tokenizer.ggml.tokens"] if (text := token.partition("\0")[0])]
    if not tokens or len(set(tokens)) != len(tokens):
        raise damaged(model.path, "its vocabulary is empty or repeats a token")
