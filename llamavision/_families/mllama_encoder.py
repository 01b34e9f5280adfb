"""Llama 3.2 Vision's encoder: it loads the tower, and makes the tower's inputs from a canvas of tiles."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from llamavision._core import FLOAT_BYTES, Floats, MemoryUse, MllamaPicture, MllamaTower, Placement
from llamavision._gguf.checks import is_all_f32
from llamavision._gguf.header import TensorInfo
from llamavision._gguf.mllama import GRID_TABLES, Settings, VisionFile
from llamavision.errors import ModelError

# The model pads each tile's rows to a multiple of this.
_ROW_STEP = 8
# These are summed here, for each picture, so the tower does not hold them.
_TABLES = (*GRID_TABLES, "position_embd", "class_embd")


class MllamaEncoder:
    def __init__(self, file: VisionFile, placement: Placement) -> None:
        self._settings = settings = file.settings
        self.width = file.tensors["projection.weight"].shape[1]
        # One table has 74 million values, so each keeps its stored type until a row of it is used.
        self._tables = {name: (one, file.header.read_bytes(one)) for name, one in _tables_of(file).items()}
        for name, tensor in file.tensors.items():
            if name.endswith("gate") and name != "position_embd.gate":
                is_squashed = abs(tensor.floats(file.header.read_bytes(tensor)).item()) <= 1
                file.header.require(is_squashed, f"its gate v.{name} is stored without its tanh")

        remade = _remade_weights(file)
        stored = {name: one for name, one in file.tensors.items() if name not in self._tables}
        self._tower = MllamaTower(
            stored | {name: _layout_of(values) for name, values in remade.items()},
            lambda name: remade[name].tobytes() if name in remade else file.header.read_bytes(stored[name]),
            placement,
            n_layers=settings.n_layers,
            n_heads=settings.n_heads,
            epsilon=settings.epsilon,
        )

    def normalize(self, canvas: Image.Image) -> MllamaPicture:
        """`canvas` is a whole grid of tiles. The tiles that the grid lacks count as empty ones."""
        settings, n_tokens = self._settings, self._settings.tile_tokens
        grid = canvas.width // settings.tile_side, canvas.height // settings.tile_side
        n_real, row = math.prod(grid), 1 + settings.grids.index(grid)
        before, positions, after = (self._gated(table, row, settings.max_tiles) for table in GRID_TABLES)
        positions += self._gated("position_embd")
        positions[:, 0] += self._table("class_embd")
        positions[:, 1:] += before

        # Meta's tables treat all empty tiles alike, so one can stand for them all. A fine-tune's may not.
        are_alike = all((table[n_real + 1 :] == table[n_real:-1]).all() for table in (positions, after))
        n_tiles = min(n_real + 1, settings.max_tiles) if are_alike else settings.max_tiles
        patches = np.zeros((n_tiles, n_tokens, 3 * settings.patch_side**2), np.float32)
        patches[:n_real, 1:] = _patches(canvas, settings)
        n_padding = -n_tokens % _ROW_STEP
        n_uses = [n_tokens] * n_tiles + [n_padding] * settings.max_tiles
        return MllamaPicture(
            patches,
            positions[:n_tiles],
            np.repeat(np.concatenate([after[:n_tiles, 0], after[:, 0]]), n_uses, axis=0),
            n_picture_rows=n_real * n_tokens,
            n_empty_rows=(n_tiles - n_real) * n_tokens,
            n_padding_rows=settings.max_tiles * n_padding,
            n_empty_copies=settings.max_tiles - n_real if are_alike else 1,
        )

    def can_batch(self) -> bool:
        return False

    def encode(self, pictures: Sequence[MllamaPicture]) -> list[Floats]:
        return [self._tower.run(pictures[0], self.width)]

    def close(self) -> None:
        self._tower.close()
        self._tables = {}

    def _gated(self, table: str, row: int | None = None, n_tiles: int = 1) -> Floats:
        """A table, or one row of it, times its gate. It is shaped tiles x vectors x width."""
        values = self._table(f"{table}.weight", row) * self._table(f"{table}.gate")
        return values.reshape(n_tiles, -1, self._settings.width)

    def _table(self, name: str, row: int | None = None) -> Floats:
        if not (found := self._tables.get(name)):
            raise ModelError("The model is closed.")
        tensor, data = found
        rows = np.frombuffer(data, np.uint8).reshape(tensor.shape[-1] if row else 1, -1)
        return tensor.floats(rows[row or 0].data)


def estimate_memory(file: VisionFile) -> tuple[MemoryUse, MemoryUse]:
    """What the tower's device holds for a picture of the most tiles, and what the host holds besides."""
    settings, tables = file.settings, sum(tensor.n_bytes for tensor in _tables_of(file).values())
    hidden, output = (file.tensors[f"{layer}.weight"].shape[1] for layer in ("blk.0.ffn_up", "projection"))
    row_bytes = settings.max_tiles * settings.tile_tokens * FLOAT_BYTES
    inputs = 3 * settings.patch_side**2 + 2 * settings.width
    weights = sum(tensor.n_bytes for tensor in file.tensors.values()) - tables
    # F32 weights run with no flash attention, so each head holds a score for every pair of rows.
    scores = settings.n_heads * settings.max_tiles * settings.tile_tokens * is_all_f32(file.header)
    floats_per_row = inputs + 2 * settings.width + hidden + 2 * output + scores
    on_device = MemoryUse(weights, compute=row_bytes * floats_per_row)
    return on_device, MemoryUse(tables, compute=row_bytes * (inputs + output))


def _tables_of(file: VisionFile) -> dict[str, TensorInfo]:
    return {name: tensor for name, tensor in file.tensors.items() if name.startswith(_TABLES)}


def _remade_weights(file: VisionFile) -> dict[str, NDArray[np.floating]]:
    """The weights that the tower takes in another shape or type than the file's."""

    def read(name: str) -> NDArray[np.floating]:
        tensor = file.tensors[name]
        values = tensor.floats(file.header.read_bytes(tensor))
        is_whole = len(tensor.shape) == 1 or tensor.type == "F32"
        return (values if is_whole else values.astype(np.float16)).reshape(-1, tensor.shape[0])

    vectors = [
        name for name, one in file.tensors.items() if len(one.shape) == 1 and not name.startswith(_TABLES)
    ]
    weights = {name: read(name) for name in vectors}
    width, tapped = file.settings.width, file.settings.tapped_layers
    weights["patch_embd.weight"] = read("patch_embd.weight").reshape(width, -1)
    # The projection takes the last output first. Then it takes each channel of all the tapped layers in turn.
    projection = read("projection.weight")
    weights["projection.weight"] = projection[:, :width]
    for index, layer in enumerate(tapped):
        weights[f"blk.{layer}.projection.weight"] = projection[:, width + index :: len(tapped)]
    return weights


def _layout_of(values: NDArray[np.floating]) -> TensorInfo:
    return TensorInfo(values.shape[::-1], f"F{8 * values.itemsize}", 0, values.nbytes)


def _patches(canvas: Image.Image, settings: Settings) -> Floats:
    """Shaped tiles x patches x values. A patch holds its red plane, then its green one and its blue one."""
    side, patch = settings.tile_side, settings.patch_side
    mean, deviation = (255 * np.array(one, np.float32) for one in (settings.image_mean, settings.image_std))
    pixels: Floats = (np.asarray(canvas) - mean) / deviation
    grid = side // patch
    cut = pixels.reshape(canvas.height // side, grid, patch, canvas.width // side, grid, patch, 3)
    return cut.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, grid**2, 3 * patch**2)
