"""Checks the types and ranges of a projector's keys, whatever its family."""

import math
import re

from llamavision._store.gguf.header import GgufHeader
from llamavision.errors import ModelError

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


def check_projector_metadata(mmproj: GgufHeader) -> None:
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
