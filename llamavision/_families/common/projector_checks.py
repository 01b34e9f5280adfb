"""Checks a vision projector's keys and shapes, which the core takes on trust, and that it fits its model."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from llamavision._store.gguf.header import GgufHeader, damaged
from llamavision.errors import ModelError

# The type that the core insists on, by a key's name without "clip." and its modality.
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

# Shapes are in ggml's order. A dimension is a product of numbers and names; a name that the keys do not give
# takes its value from the first tensor that has it. "?" after a tensor's name makes it optional.
Shapes = Mapping[str, str]


def _linear(name: str, inputs: str, outputs: str, optional: str = "") -> Shapes:
    return {f"{name}.weight{optional}": f"{inputs} {outputs}", f"{name}.bias?": outputs}


def _norm(name: str, size: str) -> Shapes:
    return {f"{name}.weight?": size, f"{name}.bias?": size}


def _merge(*parts: Shapes) -> Shapes:
    return {name: shape for part in parts for name, shape in part.items()}


_STEM = _merge(
    {"v.patch_embd.weight": "patch patch 3 width", "v.patch_embd.bias?": "width", "v.class_embd?": "width"},
    _norm("v.pre_ln", "width"),
    _norm("v.post_ln", "width"),
)
_SPLIT_ATTENTION = _merge(
    _linear("attn_q", "width", "heads*head"),
    _linear("attn_k", "width", "kv_heads*head"),
    _linear("attn_v", "width", "kv_heads*head"),
)
_FUSED_ATTENTION = {"attn_qkv.weight": "width 3*width", "attn_qkv.bias": "3*width"}
_REST_OF_LAYER = _merge(
    _linear("attn_out", "heads*head", "width"),
    _linear("ffn_up", "width", "hidden"),
    _linear("ffn_gate", "width", "hidden", "?"),
    _linear("ffn_down", "hidden", "width"),
    *(_norm(name, "width") for name in ("ln1", "ln2", "attn_post_norm", "ffn_post_norm")),
)
_POSITIONS = "v.position_embd.weight"
_CLIP = {_POSITIONS: "width positions"}
_QWEN = _merge(
    {"v.patch_embd.weight.1": "patch patch 3 width"},
    _linear("mm.0", "4*width", "middle"),
    _linear("mm.2", "middle", "output"),
)
_QWEN_BIASES = {f"attn_{part}.bias": "width" for part in "qkv"}


def _mobile_block(name: str) -> Shapes:
    return _merge(
        {f"{name}.0.0.weight": "3 3 output", f"{name}.2.0.weight": "output output"},
        _linear(f"{name}.1.fc1", "output", "squeezed"),
        _linear(f"{name}.1.fc2", "squeezed", "output"),
        _norm(f"{name}.0.1", "output"),
        _norm(f"{name}.2.1", "output"),
    )


@dataclass(frozen=True)
class _Layout:
    tensors: Shapes
    attention: Shapes | None = None
    """None for separate query, key and value matrices."""
    forbidden: tuple[str, ...] = ()
    token: str | None = None
    """One that every model made for this projector has."""
    needs_mrope: bool = False
    grid: int | None = None
    """The only number of patches along a side that the core's graph can take."""
    min_positions: int | None = None
    merge: int | None = None
    """How many patches along a side become one token, unless a key says."""


_QWEN2 = _Layout(
    _QWEN,
    attention=_merge(_SPLIT_ATTENTION, _QWEN_BIASES),
    forbidden=("v.class_embd", "v.patch_embd.bias"),
    token="<|vision_start|>",
    needs_mrope=True,
)
_LAYOUTS = {
    "mlp": _Layout(
        _merge(
            _CLIP,
            _linear("mm.0", "features*width", "middle"),
            _linear("mm.2", "middle", "output", "?"),
            _linear("mm.3", "middle", "output", "?"),
        )
    ),
    "ldp": _Layout(
        _merge(
            _CLIP,
            _linear("mm.model.mlp.1", "features*width", "middle"),
            _linear("mm.model.mlp.3", "middle", "output"),
            _mobile_block("mm.model.mb_block.1.block"),
            _mobile_block("mm.model.mb_block.2.block"),
        ),
        grid=24,
    ),
    "ldpv2": _Layout(
        _merge(
            _CLIP,
            _linear("mm.model.mlp.0", "features*width", "middle"),
            _linear("mm.model.mlp.2", "middle", "output"),
            {"mm.model.peg.0.weight": "3 3 output", "mm.model.peg.0.bias": "output"},
        ),
        grid=24,
    ),
    "resampler": _Layout(
        _merge(
            _CLIP,
            {"resampler.query": "output queries", "resampler.kv.weight": "width output"},
            {"resampler.proj.weight": "output output"},
            *(_linear(f"resampler.attn.{part}", "output", "output") for part in ("q", "k", "v", "out")),
            *(_norm(f"resampler.ln_{part}", "output") for part in ("q", "kv", "post")),
        ),
        forbidden=("v.class_embd",),
        token="<image>",
        min_positions=70 * 70,
    ),
    "idefics3": _Layout(
        {_POSITIONS: "width grid*grid", "mm.model.fc.weight": "merge*merge*width output"},
        token="<fake_token_around_image>",
        merge=1,
    ),
    "gemma3": _Layout(
        {
            _POSITIONS: "width grid*grid",
            "mm.soft_emb_norm.weight": "width",
            "mm.input_projection.weight": "output width",
        },
        token="<start_of_image>",
        merge=4,
    ),
    "gemma4v": _Layout(
        {
            _POSITIONS: "width positions 2",
            "mm.input_projection.weight": "width output",
            "v.std_bias?": "width",
            "v.std_scale?": "width",
        },
        attention=_merge(_SPLIT_ATTENTION, _norm("attn_q_norm", "head"), _norm("attn_k_norm", "head")),
        token="<|image>",
    ),
    "internvl": _Layout(
        _merge(
            _CLIP,
            {"v.class_embd": "width"},
            _norm("mm.model.mlp.0", "merge*merge*width"),
            _linear("mm.model.mlp.1", "merge*merge*width", "middle"),
            _linear("mm.model.mlp.3", "middle", "output"),
        ),
        merge=1,
    ),
    "lfm2": _Layout(
        _merge(
            _CLIP,
            _norm("mm.input_norm", "merge*merge*width"),
            _linear("mm.1", "merge*merge*width", "middle"),
            _linear("mm.2", "middle", "output"),
        ),
        merge=1,
    ),
    "qwen2vl_merger": _QWEN2,
    "qwen2.5vl_merger": _QWEN2,
    "qwen3vl_merger": _Layout(
        _merge(_QWEN, {_POSITIONS: "width positions", "v.patch_embd.bias": "width"}),
        attention=_FUSED_ATTENTION,
        forbidden=("v.class_embd",),
        token="<|vision_start|>",
        needs_mrope=True,
    ),
}
_DEEPSTACK = _merge(
    _norm("norm", "4*width"), _linear("fc1", "4*width", "deep", "?"), _linear("fc2", "deep", "output", "?")
)
# The graph adds these to F32 values as they are.
_ADDED_POSITIONS = ("idefics3", "gemma3", "qwen3vl_merger", "internvl", "lfm2")


def check_projector(mmproj: GgufHeader) -> int | None:
    """Returns the width of its embeddings, if its layout is one that is known here."""
    for key, kind in mmproj.types.items():
        wanted = _KEY_TYPES.get(_MODALITY.sub("", key), kind)
        if kind != wanted and key.startswith(("clip.", "general.")):
            raise damaged(mmproj.path, f"{key} is stored as {kind}, not {wanted}")
    if not mmproj.metadata.get("clip.has_vision_encoder"):
        raise ModelError(f"{mmproj.path} has no vision encoder. Pass mmproj=False to use the model for text.")
    _check_values(mmproj)
    layout = _LAYOUTS.get(_projector_type(mmproj))
    return None if layout is None else _check_layout(mmproj, layout)


def check_pair(model: GgufHeader, mmproj: GgufHeader, width: int | None) -> None:
    layout = _LAYOUTS.get(_projector_type(mmproj))
    if layout is None:
        return
    architecture = model.metadata["general.architecture"]
    model_width = model.metadata.get(f"{architecture}.embedding_length", width)
    if width is not None and width != model_width:
        reason = f"it makes embeddings {width} wide, and the model takes {model_width!r:.20}"
    elif layout.token is not None and layout.token not in model.metadata["tokenizer.ggml.tokens"]:
        reason = f"the model's vocabulary lacks {layout.token}"
    elif layout.needs_mrope and f"{architecture}.rope.dimension_sections" not in model.metadata:
        reason = "the model has no positions for images (M-RoPE)"
    else:
        return
    raise ModelError(
        f"{mmproj.path} is another model's projector: {reason}. "
        f"Pass the one made for {model.path.name} as mmproj=, or False for none."
    )


def _projector_type(mmproj: GgufHeader) -> str:
    return str(
        mmproj.metadata.get("clip.projector_type") or mmproj.metadata.get("clip.vision.projector_type")
    )


def _check_values(mmproj: GgufHeader) -> None:
    def value(key: str, default: object) -> list[float]:
        found = mmproj.metadata.get(f"clip.vision.{key}", default)
        return found if isinstance(found, list) else [found]

    faults = {
        "image_std": not all(0 < deviation < math.inf for deviation in value("image_std", [])),
        "image_mean": not all(map(math.isfinite, value("image_mean", []))),
        "attention.layer_norm_epsilon": not 0 <= value("attention.layer_norm_epsilon", 0)[0] <= 1,
        "image_grid_pinpoints": not all(0 < side <= 16384 for side in value("image_grid_pinpoints", [])),
        "preproc_image_size": value("preproc_image_size", 0)[0] > 16384,
        "preproc_min_tiles": value("preproc_min_tiles", 0) > value("preproc_max_tiles", math.inf),
        "block_count": value("block_count", 0)[0] > len(mmproj.tensors),
    }
    for key, is_faulty in faults.items():
        if is_faulty:
            raise damaged(mmproj.path, f"clip.vision.{key} is out of range")


def _check_layout(mmproj: GgufHeader, layout: _Layout) -> int | None:
    def require(condition: bool, reason: str) -> None:
        if not condition:
            raise damaged(mmproj.path, reason)

    sizes = _stated_sizes(mmproj, layout)
    for name, shape in _expected_shapes(mmproj, layout, sizes["width"]):
        tensor = mmproj.tensors.get(name.removesuffix("?"))
        if tensor is None:
            require(name.endswith("?"), f"it lacks the tensor {name}")
            continue
        name = name.removesuffix("?")
        require(_fits(tensor.shape, shape, sizes), f"tensor {name} has the wrong shape, {tensor.shape}")
        is_added = " " not in shape or (name == _POSITIONS and _projector_type(mmproj) in _ADDED_POSITIONS)
        is_added |= name == "resampler.query"  # it is normalised, which also takes only F32
        is_kernel = shape.startswith(("patch patch", "3 3"))
        allowed = ("F32",) if is_added else ("F32", "F16", "BF16") if is_kernel else (tensor.type,)
        require(tensor.holds_weights and tensor.type in allowed, f"tensor {name} cannot be {tensor.type}")
    for name in layout.forbidden:
        require(name not in mmproj.tensors, f"its kind of projector has no tensor {name}")

    grid, kind = sizes["grid"], _projector_type(mmproj)
    require(layout.grid in (None, grid), f"its kind of projector needs {layout.grid} patches a side")
    if kind in ("mlp", "ldp", "ldpv2", "resampler"):
        needed = layout.min_positions or grid * grid + ("v.class_embd" in mmproj.tensors)
        require(sizes["positions"] >= needed, "it has too few position embeddings for its image size")
    side, patch = (mmproj.metadata[f"clip.vision.{key}"] for key in ("image_size", "patch_size"))
    if kind in ("mlp", "resampler"):
        require(side >= patch, "its image size is below its patch size")
    if kind == "mlp":
        grids = mmproj.metadata.get("clip.vision.image_grid_pinpoints", [])
        require(all(length % side == 0 for length in grids), "its grids are not whole tiles")
    if pattern := kind.startswith("qwen2") and mmproj.metadata.get("clip.vision.n_wa_pattern"):
        require(pattern > 1, "none of its layers attends in windows")
        require(mmproj.metadata.get("clip.vision.projection_dim") == sizes["output"], "its widths disagree")
    if kind == "internvl":
        require(sizes["positions"] == grid * grid + 1, "its position embeddings do not fit its image size")
    if kind in ("lfm2", "qwen3vl_merger"):
        require(math.sqrt(sizes["positions"]).is_integer(), "its position embeddings are not a square grid")
    if kind == "resampler":
        require(sizes["output"] % 128 == 0, "its resampler's width is not a multiple of 128")
    if layout.merge is not None:
        require(sizes["merge"] > 1 and grid >= sizes["merge"], "its scale factor does not fit its patches")
    return sizes.get("output")


def _stated_sizes(mmproj: GgufHeader, layout: _Layout) -> dict[str, int]:
    def size(key: str, default: int = 0) -> int:
        value: int = mmproj.metadata.get(f"clip.vision.{key}", default)
        if value <= 0:
            raise damaged(mmproj.path, f"clip.vision.{key} is missing or zero")
        return value

    width, heads, patch = size("embedding_length"), size("attention.head_count"), size("patch_size")
    size("block_count")
    features = {layer for layer in mmproj.metadata.get("clip.vision.feature_layer", []) if layer >= 0}
    usual_queries = 64 if mmproj.metadata.get("clip.minicpmv_version", 2) > 2 else 96
    return {
        "width": width,
        "heads": heads,
        "kv_heads": size("attention.head_count_kv", heads),
        "head": mmproj.metadata.get("clip.vision.attention.head_dim") or width // heads,
        "patch": patch,
        "grid": max(size("image_size") // patch, 1),
        "merge": size("projector.scale_factor", layout.merge or 1),
        "features": len(features) or 1,
        "queries": mmproj.metadata.get("clip.minicpmv_query_num") or usual_queries,
    }


def _expected_shapes(mmproj: GgufHeader, layout: _Layout, width: int) -> Iterator[tuple[str, str]]:
    yield from _merge(_STEM, layout.tensors).items()
    for layer in range(mmproj.metadata["clip.vision.block_count"]):
        # Older converters swapped the names of the two feed-forward matrices. The core swaps them back.
        down = mmproj.tensors.get(f"v.blk.{layer}.ffn_down.weight")
        swaps = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"} if down and down.shape[0] == width else {}
        for name, shape in _merge(layout.attention or _SPLIT_ATTENTION, _REST_OF_LAYER).items():
            part, _, suffix = name.partition(".")
            yield f"v.blk.{layer}.{swaps.get(part, part)}.{suffix}", shape
        yield from ((f"v.deepstack.{layer}.{name}", shape) for name, shape in _DEEPSTACK.items())


def _fits(shape: tuple[int, ...], expected: str, sizes: dict[str, int]) -> bool:
    """Adds to `sizes` the names that it meets for the first time."""
    if shape[2:3] == (1,) and len(shape) == 4:  # A depthwise kernel may come with or without this axis.
        shape = (*shape[:2], shape[3])
    dimensions = expected.split()
    padded = zip([*shape, 1, 1, 1][:4], [*dimensions, "1", "1", "1"][:4], strict=True)
    for size, dimension in padded:
        factors = (
            int(name) if name.isdigit() else sizes.setdefault(name, size) for name in dimension.split("*")
        )
        if size == 0 or size != math.prod(factors):
            return False
    return True
