"""The GGUF file of an embedder, whose layout is our own: SigLIP's two towers, and its tokenizer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

import msgspec

from llamavision._gguf.header import GgufHeader, TensorInfo, damaged, read_header
from llamavision.errors import ModelError

ARCHITECTURE = "llamavision-siglip"
VERSION = 1
VERSION_KEY, SETTINGS_KEY = f"{ARCHITECTURE}.version", f"{ARCHITECTURE}.settings"
MATRIX_TYPES = ("F16", "BF16", "F32", "Q8_0")
# These two tensors belong to neither tower. The first holds the bytes of a SentencePiece model.
TOKENIZER, TOKEN_TABLE = "tokenizer", "token_embd.weight"

TowerName: TypeAlias = Literal["image", "text"]
_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=1 << 16)]
_Positive: TypeAlias = Annotated[float, msgspec.Meta(gt=0, le=1e6)]


class TowerSettings(msgspec.Struct, frozen=True):
    width: _Count
    hidden_width: _Count
    n_positions: _Count
    n_layers: Annotated[int, msgspec.Meta(ge=1, le=256)]
    n_heads: _Count
    epsilon: _Positive


class Settings(msgspec.Struct, frozen=True):
    """Stored as JSON. `fingerprint` is a hash of the checkpoint, so converting it again changes nothing."""

    fingerprint: str
    generation: Literal[1, 2]
    image: TowerSettings
    text: TowerSettings
    image_side: _Count
    patch_side: _Count
    resample: Literal[0, 1, 2, 3, 4, 5]  # as Pillow numbers its filters
    mean: tuple[float, float, float]
    deviation: tuple[_Positive, _Positive, _Positive]
    logit_scale: _Positive  # turns a difference of cosines into one of log-odds


@dataclass(frozen=True)
class EmbedderFile:
    header: GgufHeader
    settings: Settings

    def tower(self, name: TowerName) -> dict[str, TensorInfo]:
        """A tower's tensors, by the names that native/towers knows."""
        return {part: self.header.tensors[f"{name}.{part}"] for part in _shapes(self.settings, name)}


def read_embedder(path: Path) -> EmbedderFile:
    """Checks every tensor's shape and type, since ggml's backends abort on one that they do not expect."""
    header = read_header(path)
    if header.architecture != ARCHITECTURE:
        raise ModelError(f"{path} is not an embedder. Name a checkpoint of SigLIP, or a file made from one.")
    if (version := header.metadata.get(VERSION_KEY)) != VERSION:
        raise ModelError(f"{path} is in format {version!r:.20}, from a newer llamavision. Convert it again.")
    try:
        settings = msgspec.json.decode(str(header.metadata.get(SETTINGS_KEY)), type=Settings)
    except msgspec.DecodeError as error:
        raise damaged(path, f"its settings are not valid ({error})") from None

    def require(name: str, shape: tuple[int, ...], types: tuple[str, ...]) -> None:
        tensor = header.tensors.get(name)
        is_right = tensor is not None and tensor.shape[: len(shape)] == shape and tensor.type in types
        header.require(is_right, f"its tensor {name} is missing, or has the wrong shape or type")

    towers: dict[TowerName, TowerSettings] = {"image": settings.image, "text": settings.text}
    for tower_name, tower in towers.items():
        header.require(tower.width % tower.n_heads == 0, "its heads do not divide its width")
        for part, shape in _shapes(settings, tower_name).items():
            require(f"{tower_name}.{part}", shape, ("F32",) if is_added(part, shape) else MATRIX_TYPES)
    n_patches = (settings.image_side // settings.patch_side) ** 2
    header.require(n_patches == settings.image.n_positions, "its picture size does not fit its positions")
    require(TOKENIZER, (), ("I8",))
    require(TOKEN_TABLE, (settings.text.width,), ("F16", "F32"))
    return EmbedderFile(header, settings)


def is_added(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a tensor is added to the activations or scales them. Those stay in F32."""
    return len(shape) == 1 or name.endswith("position_embd.weight")


def _shapes(settings: Settings, name: TowerName) -> dict[str, tuple[int, ...]]:
    """In ggml's order: the inputs of a matrix come first."""
    tower = settings.image if name == "image" else settings.text
    width, hidden = tower.width, tower.hidden_width
    block: dict[str, tuple[int, ...]] = {f"attn_{part}": (width, width) for part in ("q", "k", "v", "out")}
    block |= {"ffn_norm": (width,), "ffn_up": (width, hidden), "ffn_down": (hidden, width)}
    layers = {
        f"blk.{index}.{part}": shape
        for index in range(tower.n_layers)
        for part, shape in (block | {"attn_norm": (width,)}).items()
    }
    layers["output_norm"] = (width,)
    shapes: dict[str, tuple[int, ...]] = {"position_embd.weight": (width, tower.n_positions)}
    if name == "image":
        layers["patch_embd"] = 3 * settings.patch_side**2, width
        layers |= {f"pool.{part}": shape for part, shape in block.items()}
        shapes["pool.probe"] = (width,)
    else:
        layers["output"] = width, settings.image.width
    for layer, shape in layers.items():
        shapes |= {f"{layer}.weight": shape, f"{layer}.bias": shape[-1:]}
    return shapes
