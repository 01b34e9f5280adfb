"""LLaVA-1.5 and 1.6, and MobileVLM 1 and 2, which all have a CLIP encoder."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image

from llamavision._core import Floats, Geometry, Integers
from llamavision._families.family import Family
from llamavision._families.processors import (
    Detail,
    Layout,
    MergeStep,
    Setup,
    TiledProcessor,
    scaled,
    within_limits,
)
from llamavision._families.projector import POSITIONS, ProjectorSpec, Shapes, Sizes, linear, norm
from llamavision._gguf.header import GgufHeader
from llamavision._media.pixels import Size

GRIDS = "clip.vision.image_grid_pinpoints"
# The row break's embedding. llama.cpp's converter gives it the first name, and its loader expects the second.
ROW_BREAKS = ("model.image_newline", "v.image_newline")
# The target size that stands for the overview alone. Every real size has a grid too.
_OVERVIEW_ONLY = (1, 1)
# Limits the memory that a long picture's square takes.
_MAX_PADDED_SIDE = 4096


class PaddingProcessor(TiledProcessor):
    """Pads a picture to a square with the mean colour, and then resizes it. libmtmd does the reverse."""

    def input_size(self, size: Size) -> Size:
        return scaled(size, min(max(size), _MAX_PADDED_SIDE))

    def layout(self, size: Size) -> Layout:
        return [self.tile_geometry]

    def tiles(self, image: Image.Image, size: Size) -> list[Image.Image]:
        colour = tuple(int(mean * 255) for mean in self.metadata["clip.vision.image_mean"][:3])
        return [self.overview(_centred(image, (max(image.size), max(image.size)), colour))]


class AnyResolutionProcessor(TiledProcessor):
    """LLaVA-1.6: an overview, and then a grid of tiles, joined into rows of tokens without their padding."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        mmproj = setup.mmproj
        sides = self.metadata[GRIDS]
        self._canvases: list[Size] = list(zip(sides[1::2], sides[::2], strict=True))
        self._side_tokens = math.isqrt(self.tile_geometry.n_tokens)
        # If the file has no row break, whole tiles follow each other, as in LLaVA's "flat" merge.
        name = next(filter(mmproj.tensors.__contains__, ROW_BREAKS), None)
        self._row_break = np.frombuffer(mmproj.read_tensor(name), np.float32) if name else None

    def target_size(self, size: Size, detail: Detail) -> Size:
        size = (2, 2) if size == _OVERVIEW_ONLY else within_limits(size)
        # For each grid, the longest side with which the picture fits inside it.
        fitting = {int(max(size) * _scale_to_fit(size, canvas)) for canvas in self._canvases}
        smaller = [scaled(size, side) for side in sorted(fitting, reverse=True) if side < max(size)]
        return self.first_that_fits([size, *smaller, _OVERVIEW_ONLY], detail)

    def input_size(self, size: Size) -> Size:
        return (self.tile_side, self.tile_side) if size == _OVERVIEW_ONLY else size

    def layout(self, size: Size) -> Layout:
        n_tokens = self.tile_geometry.n_tokens
        return [Geometry.sequential(n_tokens + (0 if size == _OVERVIEW_ONLY else self._order(size).size))]

    def merge_step(self, size: Size) -> MergeStep | None:
        if size == _OVERVIEW_ONLY:
            return None
        n_tiles = math.prod(self._canvas(size)) // self.tile_side**2
        return MergeStep([self.tile_geometry] * (1 + n_tiles), partial(self._merge, size))

    def tiles(self, image: Image.Image, size: Size) -> list[Image.Image]:
        if size == _OVERVIEW_ONLY:
            return [image]
        canvas = self._canvas(size)
        scale = _scale_to_fit(size, canvas)
        width, height = (
            min(math.ceil(side * scale), limit) for side, limit in zip(size, canvas, strict=True)
        )
        fitted = image.resize((width, height), self.resample)
        return [self.overview(image), *self.cut(_centred(fitted, canvas, (0, 0, 0)))]

    def _canvas(self, size: Size) -> Size:
        """The grid size that keeps the most of the picture's pixels. A tie goes to the smallest grid."""

        def rank(canvas: Size) -> tuple[int, int]:
            kept = math.prod(int(side * _scale_to_fit(size, canvas)) for side in size)
            return -min(kept, math.prod(size)), math.prod(canvas)

        return min(self._canvases, key=rank)

    def _order(self, size: Size) -> Integers:
        """For each token after the overview, its index among the tiles' tokens, or -1 for a row break."""
        side, (width, height) = self._side_tokens, size
        columns, rows = (length // self.tile_side for length in self._canvas(size))
        order = np.arange(rows * columns * side * side, dtype=np.int32)
        if self._row_break is None:
            return order
        grid = order.reshape(rows, columns, side, side).swapaxes(1, 2).reshape(rows * side, columns * side)
        if width * rows > height * columns:
            padding = (rows * side - height * columns * side // width) // 2
            grid = grid[padding : rows * side - padding]
        else:
            padding = (columns * side - width * rows * side // height) // 2
            grid = grid[:, padding : columns * side - padding]
        return np.pad(grid, [(0, 0), (0, 1)], constant_values=-1).ravel()

    def _merge(self, size: Size, passes: Sequence[Floats]) -> Floats:
        overview, *tiles = passes
        tokens = np.vstack(tiles if self._row_break is None else [*tiles, self._row_break])
        return np.vstack([overview, tokens[self._order(size)]])


def _scale_to_fit(size: Size, canvas: Size) -> float:
    return min(canvas[0] / size[0], canvas[1] / size[1])


def _centred(image: Image.Image, size: Size, colour: tuple[int, ...]) -> Image.Image:
    canvas = Image.new("RGB", size, colour)
    canvas.paste(image, ((size[0] - image.width) // 2, (size[1] - image.height) // 2))
    return canvas


def _default_chat_format(bos: str, context_size: int) -> str | None:
    """Vicuna, for Llama 2 models only. These projectors also come with Mistral, Yi and Phi."""
    return "vicuna" if bos == "<s>" and context_size <= 4096 else None


def _check_clip(mmproj: GgufHeader, sizes: Sizes) -> None:
    needed = sizes["grid"] ** 2 + ("v.class_embd" in mmproj.tensors)
    mmproj.require(sizes["positions"] >= needed, "it has too few position embeddings for its image size")


def _check_llava(mmproj: GgufHeader, sizes: Sizes) -> None:
    _check_clip(mmproj, sizes)
    mmproj.require(sizes["image"] >= sizes["patch"], "its image size is below its patch size")
    grids = mmproj.metadata.get(GRIDS, [])
    mmproj.require(all(length % sizes["image"] == 0 for length in grids), "its grids are not whole tiles")


def _check_mobilevlm(mmproj: GgufHeader, sizes: Sizes) -> None:
    mmproj.require(sizes["grid"] == 24, "its kind of projector needs 24 patches a side")
    _check_clip(mmproj, sizes)


def _mobile_block(name: str) -> Shapes:
    return (
        {f"{name}.0.0.weight": "3 3 output", f"{name}.2.0.weight": "output output"}
        | linear(f"{name}.1.fc1", "output", "squeezed")
        | linear(f"{name}.1.fc2", "squeezed", "output")
        | norm(f"{name}.0.1 {name}.2.1", "output")
    )


def _family(projector_type: str, tensors: Shapes, check: Callable[[GgufHeader, Sizes], None]) -> Family:
    return Family(
        projector_type,
        image_processor=PaddingProcessor,
        low_tokens=1,
        auto_tokens=None,
        part_separator="\n",
        default_chat_format=_default_chat_format,
        projector=ProjectorSpec({POSITIONS: "width positions"} | tensors, check=check),
    )


_MLP = linear("mm.0", "features*width", "middle") | linear("mm.2 mm.3", "middle", "output", "?")
_MLP |= {f"{name}?": "output" for name in ROW_BREAKS}
_LDP = linear("mm.model.mlp.1", "features*width", "middle") | linear("mm.model.mlp.3", "middle", "output")
_LDP |= _mobile_block("mm.model.mb_block.1.block") | _mobile_block("mm.model.mb_block.2.block")
_LDP_2 = linear("mm.model.mlp.0", "features*width", "middle") | linear("mm.model.mlp.2", "middle", "output")
_LDP_2 |= {"mm.model.peg.0.weight": "3 3 output", "mm.model.peg.0.bias": "output"}

_LLAVA = _family("mlp", _MLP, _check_llava)
FAMILIES = [
    replace(
        _LLAVA, matches=lambda metadata: bool(metadata.get(GRIDS)), image_processor=AnyResolutionProcessor
    ),
    _LLAVA,
    _family("ldp", _LDP, _check_mobilevlm),
    _family("ldpv2", _LDP_2, _check_mobilevlm),
]
