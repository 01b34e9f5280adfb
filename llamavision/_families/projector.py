"""Checks a projector's tensors against its family's spec, and that it belongs to its language model.

llama.cpp does not check shapes. A wrong one crashes it, or fails only when the first picture is encoded.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from llamavision._gguf.header import GgufHeader, another_models

# Tensor names and their shapes, in ggml's order. A dimension is a product of numbers and named sizes. A size
# that the metadata does not state is taken from the first tensor that has it. "?" marks an optional tensor.
Shapes: TypeAlias = dict[str, str]
Sizes: TypeAlias = dict[str, int]


def linear(names: str, inputs: str, outputs: str, optional: str = "") -> Shapes:
    """For one layer, or several whose names are separated by spaces."""
    parts = {f"weight{optional}": f"{inputs} {outputs}", "bias?": outputs}
    return {f"{name}.{part}": shape for name in names.split() for part, shape in parts.items()}


def norm(names: str, size: str) -> Shapes:
    return {f"{name}.{part}?": size for name in names.split() for part in ("weight", "bias")}


def required(shapes: Shapes) -> Shapes:
    return {name.removesuffix("?"): shape for name, shape in shapes.items()}


POSITIONS = "v.position_embd.weight"
SEPARATE_QKV = linear("attn_q", "width", "heads*head") | linear("attn_k attn_v", "width", "kv_heads*head")
_PATCHES = {"v.patch_embd.weight": "patch patch 3 width", "v.patch_embd.bias?": "width"}
_AROUND_LAYERS = {"v.class_embd?": "width"} | norm("v.pre_ln v.post_ln", "width")
_ATTENTION_OUTPUT = linear("attn_out", "heads*head", "width")
_REST_OF_LAYER = (
    linear("ffn_up", "width", "hidden")
    | linear("ffn_gate", "width", "hidden", "?")
    | linear("ffn_down", "hidden", "width")
    | norm("ln1 ln2 attn_post_norm ffn_post_norm", "width")
)


@dataclass(frozen=True)
class ProjectorSpec:
    # The projector's tensors beyond a plain vision transformer's. "{}" stands for each layer's number.
    tensors: Shapes
    attention: Shapes = field(default_factory=lambda: SEPARATE_QKV)
    # What some layers have in place of attention, if any do.
    convolution: Shapes = field(default_factory=dict)
    # The names and shapes of the tensors that turn pixels into the first layer's input.
    stem: Callable[[GgufHeader], Iterable[tuple[str, str]]] = lambda mmproj: _PATCHES.items()
    forbidden: tuple[str, ...] = ()
    # The matrices that must be F32, as every vector must.
    f32_tensors: tuple[str, ...] = ()
    # The default for `projector.scale_factor`, the patches along one token's side. None skips its check.
    merge: int | None = None
    square_positions: bool = False  # whether its position embeddings must make a square grid
    # Any further checks, given the named sizes.
    check: Callable[[GgufHeader, Sizes], None] = lambda mmproj, sizes: None
    # What its language model must have.
    required_token: str | None = None
    needs_mrope: bool = False


def check_projector(mmproj: GgufHeader, spec: ProjectorSpec, model: GgufHeader) -> None:
    width = _check_tensors(mmproj, spec).get("output")
    model_width = model.metadata.get(f"{model.architecture}.embedding_length", width)
    if width is not None and width != model_width:
        reason = f"it makes embeddings {width} wide, and the model takes {model_width!r:.20}"
    elif spec.required_token and spec.required_token not in model.metadata["tokenizer.ggml.tokens"]:
        reason = f"the model's vocabulary lacks {spec.required_token}"
    elif spec.needs_mrope and f"{model.architecture}.rope.dimension_sections" not in model.metadata:
        reason = "the model has no positions for images (M-RoPE)"
    else:
        return
    raise another_models(mmproj, model, reason)


def _check_tensors(mmproj: GgufHeader, spec: ProjectorSpec) -> Sizes:
    require, sizes = mmproj.require, _stated_sizes(mmproj, spec)
    for name, shape in _expected_shapes(mmproj, spec, sizes):
        tensor = mmproj.tensors.get(name.removesuffix("?"))
        if tensor is None:
            require(name.endswith("?"), f"it lacks the tensor {name}")
            continue
        name = name.removesuffix("?")
        require(_fits(tensor.shape, shape, sizes), f"tensor {name} has the wrong shape, {tensor.shape}")
        needs_f32 = " " not in shape or name in spec.f32_tensors
        is_convolution = shape.startswith(("patch patch", "16 16", "3 3"))
        allowed = ("F32",) if needs_f32 else ("F32", "F16", "BF16") if is_convolution else (tensor.type,)
        require(tensor.holds_weights and tensor.type in allowed, f"tensor {name} cannot be {tensor.type}")
    for name in spec.forbidden:
        require(name not in mmproj.tensors, f"its kind of projector has no tensor {name}")
    spec.check(mmproj, sizes)
    if spec.square_positions:
        require(math.sqrt(sizes["positions"]).is_integer(), "its position embeddings are not a square grid")
    if spec.merge is not None:
        require(1 < sizes["merge"] <= sizes["grid"], "its scale factor does not fit its patches")
    return sizes


def _stated_sizes(mmproj: GgufHeader, spec: ProjectorSpec) -> Sizes:
    def size(key: str, default: int = 0) -> int:
        value: int = mmproj.metadata.get(f"clip.vision.{key}", default)
        mmproj.require(value > 0, f"clip.vision.{key} is missing or zero")
        return value

    width, heads, patch = size("embedding_length"), size("attention.head_count"), size("patch_size")
    features = {layer for layer in mmproj.metadata.get("clip.vision.feature_layer", []) if layer >= 0}
    return {
        "layers": size("block_count"),
        "width": width,
        "heads": heads,
        "kv_heads": size("attention.head_count_kv", heads),
        "head": mmproj.metadata.get("clip.vision.attention.head_dim") or width // heads,
        "patch": patch,
        "image": size("image_size"),
        "grid": max(size("image_size") // patch, 1),
        "merge": size("projector.scale_factor", spec.merge or 1),
        "features": len(features) or 1,
    }


def _expected_shapes(mmproj: GgufHeader, spec: ProjectorSpec, sizes: Sizes) -> Iterator[tuple[str, str]]:
    yield from spec.stem(mmproj)
    for name, shape in (_AROUND_LAYERS | spec.tensors).items():
        yield from ((name.format(layer), shape) for layer in range(sizes["layers"] if "{}" in name else 1))
    for layer in range(sizes["layers"]):
        # Older converters swapped the names of the two feed-forward matrices. llama.cpp swaps them back.
        down = mmproj.tensors.get(f"v.blk.{layer}.ffn_down.weight")
        is_swapped = down and down.shape[0] == sizes["width"]
        swaps = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"} if is_swapped else {}
        attends = not spec.convolution or f"v.blk.{layer}.attn_out.weight" in mmproj.tensors
        mixing = spec.attention | _ATTENTION_OUTPUT if attends else spec.convolution
        for name, shape in (mixing | _REST_OF_LAYER).items():
            part, _, suffix = name.partition(".")
            yield f"v.blk.{layer}.{swaps.get(part, part)}.{suffix}", shape


def _fits(shape: tuple[int, ...], expected: str, sizes: Sizes) -> bool:
    """Whether `shape` matches `expected`. A named size that is not in `sizes` yet is added to it."""
    if shape[2:3] == (1,) and len(shape) == 4:  # A depthwise kernel may come with or without this axis.
        shape = (*shape[:2], shape[3])
    dimensions = expected.split()
    padded = zip([*shape, 1, 1, 1][:4], [*dimensions, "1", "1", "1"][:4], strict=True)
    for size, dimension in padded:
        factors = (int(one) if one.isdigit() else sizes.setdefault(one, size) for one in dimension.split("*"))
        if size == 0 or size != math.prod(factors):
            return False
    return True
