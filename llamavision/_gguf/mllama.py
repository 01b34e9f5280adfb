"""The vision encoder in Llama 3.2 Vision's files, which libmtmd cannot read.

It is either a projector of its own, or a part of the language model's file, as Ollama keeps it. The two
layouts name some tensors differently. `convert` writes a projector, with the names of Ollama's file.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, TypeAlias

import msgspec

from llamavision._gguf.header import (
    GgufHeader,
    TensorInfo,
    another_models,
    damaged,
    read_architecture,
    read_header,
)
from llamavision.errors import ModelError

ARCHITECTURE = "mllama"
VISION_KEYS = f"{ARCHITECTURE}.vision."
VISION_TENSORS = ("v.", "mm.")
IMAGE_TOKEN = "<|image|>"
# Each of these tables has a row for each grid of tiles, after a row that is not used.
GRID_TABLES = ("pre_tile_position_embd", "tile_position_embd", "post_tile_position_embd")

_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=1 << 16)]
_Layers: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=256)]
_Fraction: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1)]
_Deviation: TypeAlias = Annotated[float, msgspec.Meta(ge=1e-3, le=1)]
# The other names that a layer's tensors go by, and the names that native/towers knows.
_SYNONYMS = {"ln1": "attn_norm", "ln2": "ffn_norm", "attn_output": "attn_out"}
_SWAPPED = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}


class Settings(msgspec.Struct, frozen=True):
    """A field's key in the file is its encoded name, after `VISION_KEYS`."""

    width: _Count = msgspec.field(name="embedding_length")
    n_layers: _Layers = msgspec.field(name="block_count")
    n_global_layers: _Layers = msgspec.field(name="global.block_count")
    # The layers whose inputs are projected, along with the last layer's output.
    tapped_layers: tuple[int, ...] = msgspec.field(name="intermediate_layers_indices")
    n_heads: _Count = msgspec.field(name="attention.head_count")
    epsilon: _Fraction = msgspec.field(name="attention.layer_norm_epsilon")
    tile_side: Annotated[int, msgspec.Meta(ge=1, le=2048)] = msgspec.field(name="image_size")
    patch_side: _Count = msgspec.field(name="patch_size")
    max_tiles: Annotated[int, msgspec.Meta(ge=1, le=16)] = msgspec.field(name="max_num_tiles")
    # The public files leave these two out. The defaults are those of Meta's code.
    image_mean: tuple[_Fraction, _Fraction, _Fraction] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[_Deviation, _Deviation, _Deviation] = (0.26862954, 0.26130258, 0.27577711)

    @property
    def tile_tokens(self) -> int:
        """A class token, and one for each patch."""
        return 1 + (self.tile_side // self.patch_side) ** 2

    @property
    def grids(self) -> list[tuple[int, int]]:
        """The columns and rows of each grid of tiles, in the order of the tables' rows."""
        heights = range(1, self.max_tiles + 1)
        return [(columns, rows) for rows in heights for columns in range(1, self.max_tiles // rows + 1)]


@dataclass(frozen=True)
class VisionFile:
    header: GgufHeader
    settings: Settings
    # By the names that native/towers knows, which lack the file's "v.".
    tensors: dict[str, TensorInfo]


def has_encoder(header: GgufHeader) -> bool:
    return header.architecture == ARCHITECTURE and "v.patch_embd.weight" in header.tensors


def is_single_file(path: Path) -> bool:
    """Whether a language model's file holds its vision encoder too."""
    return read_architecture(path) == ARCHITECTURE and has_encoder(read_header(path))


def check_pair(model: GgufHeader, mmproj: GgufHeader) -> None:
    """Call this if either file is Llama 3.2 Vision's."""
    if model.architecture != ARCHITECTURE:
        raise another_models(mmproj, model, "it is for Llama 3.2 Vision")
    if mmproj.architecture != ARCHITECTURE:
        raise another_models(mmproj, model, "it is not for Llama 3.2 Vision")
    width = read_vision(mmproj).tensors["projection.weight"].shape[1]
    if width != (model_width := model.hyperparameter("embedding_length")):
        raise another_models(
            mmproj, model, f"it makes embeddings {width} wide, and the model takes {model_width}"
        )
    model.require(
        IMAGE_TOKEN in model.metadata["tokenizer.ggml.tokens"], f"its vocabulary lacks {IMAGE_TOKEN}"
    )


def read_vision(header: GgufHeader) -> VisionFile:
    """Checks every tensor's shape and type, since ggml's backends abort on one that they do not expect."""
    stated = {
        key.removeprefix(VISION_KEYS): value for key, value in header.metadata.items() if VISION_KEYS in key
    }
    try:
        settings = msgspec.convert(stated, Settings)
    except msgspec.ValidationError as error:
        raise damaged(header.path, f"its keys under {VISION_KEYS}* are not valid ({error})") from None
    header.require(settings.width % settings.n_heads == 0, "its vision heads do not divide their width")
    header.require(settings.tile_side % settings.patch_side == 0, "its tiles are not whole patches")
    tapped = settings.tapped_layers
    are_layers = len(set(tapped) & set(range(settings.n_layers))) == len(tapped)
    header.require(are_layers, f"its intermediate layers, {list(tapped)!r:.80}, are not among its layers")

    stored = {
        _tower_name(name, header, settings.width): name
        for name in header.tensors
        if name.startswith(VISION_TENSORS)
    }
    tensors = {name: header.tensors[stored_name] for name, stored_name in stored.items()}
    shapes = _shapes(settings, tensors)
    for name, shape in shapes.items():
        header.require(name in tensors, f"it lacks the tensor {_file_name(name)}")
        found = tensors[name]
        fits = _without_ones(found.shape) == _without_ones(shape) and all(shape)
        header.require(fits, f"tensor {stored[name]} has the shape {found.shape}, and not {shape}")
        header.require(found.holds_weights, f"tensor {stored[name]} cannot be {found.type}")
    if unknown := sorted(tensors.keys() - shapes.keys()):
        raise ModelError(
            f"{header.path} has the tensor {stored[unknown[0]]}, which is no part of Llama 3.2 Vision. "
            "Convert its checkpoint with `llamavision convert`."
        )
    return VisionFile(
        header, settings, {name: replace(tensors[name], shape=shape) for name, shape in shapes.items()}
    )


def _tower_name(name: str, header: GgufHeader, width: int) -> str:
    if name.startswith("mm.0."):
        return name.replace("mm.0", "projection")
    if not (layer := re.fullmatch(r"(v\.(?:global\.)?blk\.\d+)\.(\w+)(\.\w+)", name)):
        return name.removeprefix("v.")
    block, part, suffix = layer.groups()
    # One layout has the names of the two feed-forward matrices the wrong way round, so their shapes decide.
    up = header.tensors.get(f"{block}.ffn_up.weight")
    names = _SYNONYMS | (_SWAPPED if up and up.shape[0] != width else {})
    return f"{block.removeprefix('v.')}.{names.get(part, part)}{suffix}"


def _file_name(name: str) -> str:
    return name.replace("projection", "mm.0") if name.startswith("projection") else f"v.{name}"


def _shapes(settings: Settings, tensors: dict[str, TensorInfo]) -> dict[str, tuple[int, ...]]:
    """In ggml's order: the inputs of a matrix come first."""

    def outputs_of(layer: str) -> int:
        return tensors[name].shape[-1] if (name := f"{layer}.weight") in tensors else 0

    width, hidden, patch = settings.width, outputs_of("blk.0.ffn_up"), settings.patch_side
    shapes: dict[str, tuple[int, ...]] = {
        "patch_embd.weight": (patch, patch, 3, width),
        "class_embd": (width,),
        "position_embd.weight": (width, settings.tile_tokens),
        "position_embd.gate": (1,),
    }
    for table in GRID_TABLES:
        n_vectors = settings.max_tiles * (settings.tile_tokens if table == "tile_position_embd" else 1)
        shapes |= {f"{table}.weight": (n_vectors * width, 1 + len(settings.grids)), f"{table}.gate": (1,)}
    biased: dict[str, tuple[int, ...]] = {"pre_ln": (width,), "post_ln": (width,)}
    biased["projection"] = (1 + len(settings.tapped_layers)) * width, outputs_of("projection")
    global_blocks = [f"global.blk.{index}" for index in range(settings.n_global_layers)]
    for block in [*(f"blk.{index}" for index in range(settings.n_layers)), *global_blocks]:
        shapes |= {f"{block}.attn_{part}.weight": (width, width) for part in ("q", "k", "v", "out")}
        biased |= {f"{block}.attn_norm": (width,), f"{block}.ffn_norm": (width,)}
        biased |= {f"{block}.ffn_up": (width, hidden), f"{block}.ffn_down": (hidden, width)}
    for layer, shape in biased.items():
        shapes |= {f"{layer}.weight": shape, f"{layer}.bias": shape[-1:]}
    return shapes | {f"{block}.{part}_gate": (1,) for block in global_blocks for part in ("attn", "ffn")}


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    """Converters differ in whether they keep dimensions of length 1."""
    return [length for length in shape if length != 1]
