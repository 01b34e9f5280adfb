"""MiniCPM-V and MiniCPM-OCR."""

from dataclasses import replace

import numpy as np

from llamavision._core import Geometry, Integers
from llamavision._families.family import Family, PageTask
from llamavision._families.processors import AbsorbingGeometry, Layout, MergeStep, MtmdProcessor, Setup
from llamavision._families.projector import POSITIONS, ProjectorSpec, Sizes, linear, norm
from llamavision._gguf.checks import check_equal_head_sizes, token_embedding
from llamavision._gguf.header import GgufHeader
from llamavision._media.pixels import Size

_NUMBER = "<image_id>{index}</image_id>"


class UnnumberedProcessor(MtmdProcessor):
    """libmtmd sees each picture alone, so it numbers them all 0. This leaves that number out."""

    def layout(self, size: Size) -> Layout:
        return super().layout(size)[len(self.vocab.tokenize(_NUMBER.format(index=0), special=True)) :]


class CanvasProcessor(UnnumberedProcessor):
    """Version 4.7 places a picture's slices, and the tokens around them, on one canvas.

    libmtmd gives those tokens the positions of text. llama.cpp takes a row and a column only for an
    embedding, and not for a token. So the token that opens the picture is passed as an embedding, and so is a
    line break that follows the picture.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        opening, self._line_break = (
            setup.vocab.tokenize(text, special=True)[-1] for text in ("<image>", "\n")
        )
        self._opening_row, self._line_break_row = (
            token_embedding(setup.model, token) for token in (opening, self._line_break)
        )

    def layout(self, size: Size) -> Layout:
        offsets = _canvas_offsets(self._pass(size))
        n_positions = int(offsets[-1, 0]) + 1

        def geometry(rows: Integers, longer: AbsorbingGeometry | None = None) -> AbsorbingGeometry:
            fields = len(rows), n_positions, True, rows, np.ones_like(rows)
            return AbsorbingGeometry(*fields, self._line_break, self._line_break_row, longer)

        return [geometry(offsets[:-1], geometry(offsets))]

    def merge_step(self, size: Size) -> MergeStep:
        return MergeStep([self._pass(size)], lambda passes: np.vstack([self._opening_row, *passes]))

    def _pass(self, size: Size) -> Geometry:
        return next(item for item in super().layout(size) if isinstance(item, Geometry))


def _canvas_offsets(geometry: Geometry) -> Integers:
    """Each token's place in the cache, row, column and time, from the opening token to a final line break."""
    # libmtmd's offsets start one token later than ours. A patch has the time -1 there, and no separator has.
    cells, is_patch = geometry.offsets[:, 1:3] + 1, geometry.offsets[:, 3] == -1
    corner = cells[is_patch].max(axis=0) + 1
    overview_end, *separators = np.flatnonzero(~is_patch)
    cells[overview_end] = corner
    for index in separators:
        if is_patch[index - 1]:  # the end of a slice
            cells[index] = cells[index - 1]
        elif is_patch[index + 1]:  # the start of a slice
            cells[index] = cells[index + 1]
        else:  # the end of a row of slices
            cells[index] = cells[index - 1, 0], corner[1]
    cells = np.vstack([(-1, -1), cells, (0, 0)])

    # llama.cpp tells which of two tokens comes first by their place in the cache, and then by row and column.
    # So a token whose cell comes before the last token's needs a new place. A token in the same cell gets
    # a new place too, as long as there are places left before the text that follows.
    moves = np.diff(cells[:, 0] * (corner[1] + 1) + cells[:, 1])
    n_positions = int(max(corner.max(), np.sum(moves < 0))) + 1
    stays = (moves == 0) & (np.cumsum(moves == 0) < n_positions - np.sum(moves < 0))
    places = np.cumsum([0, *(moves < 0) | stays])
    places[-1] = n_positions - 1
    return np.column_stack([places, cells, np.zeros_like(places)]).astype(np.int32)


def _check_slices(mmproj: GgufHeader, sizes: Sizes) -> None:
    mmproj.require(sizes["positions"] >= 70 * 70, "it has too few position embeddings for its image size")
    mmproj.require(sizes["image"] >= sizes["patch"], "its image size is below its patch size")


def _check_merger(mmproj: GgufHeader, sizes: Sizes) -> None:
    _check_slices(mmproj, sizes)
    mmproj.require(sizes["merge"] in (2, 4), "its scale factor is neither 2 nor 4")


def _check_resampler(mmproj: GgufHeader, sizes: Sizes) -> None:
    default_queries = 64 if mmproj.metadata.get("clip.minicpmv_version", 2) > 2 else 96
    queries = mmproj.metadata.get("clip.minicpmv_query_num") or default_queries
    mmproj.require(sizes["queries"] == queries, f"resampler.query has the wrong shape for {queries} queries")
    _check_slices(mmproj, sizes)
    mmproj.require(sizes["output"] % 128 == 0, "its resampler's width is not a multiple of 128")


_RESAMPLER = (
    {POSITIONS: "width positions", "resampler.query": "output queries"}
    | {"resampler.kv.weight": "width output", "resampler.proj.weight": "output output"}
    | linear("resampler.attn.q resampler.attn.k resampler.attn.v resampler.attn.out", "output", "output")
    | norm("resampler.ln_q resampler.ln_kv resampler.ln_post", "output")
)
_VERSION_2_5 = Family(
    "resampler",
    low_tokens=1,
    auto_tokens=None,
    part_separator="\n",
    projector=ProjectorSpec(
        _RESAMPLER,
        forbidden=("v.class_embd",),
        f32_tensors=("resampler.query",),
        check=_check_resampler,
        required_token="<image>",
    ),
    architectures={"minicpm": check_equal_head_sizes},
)
_VERSIONS_2_6_TO_4_5 = replace(
    _VERSION_2_5,
    matches=lambda metadata: metadata.get("clip.minicpmv_version", 2) > 2,
    before_image=_NUMBER,
)

# Only an encoder with a scale factor of 4 has the merger that is between its layers.
_MERGERS = (
    {POSITIONS: "width positions", "v.tok_embd_sep?": "output 4"}
    | norm("v.vit_merger.ln1", "width")
    | linear(" ".join(f"v.vit_merger.attn_{part}" for part in ("q", "k", "v", "out")), "width", "width", "?")
    | norm("v.vit_merger.ds_ln mm.input_norm", "4*width")
    | linear("v.vit_merger.ds_ffn_up", "4*width", "merged", "?")
    | linear("v.vit_merger.ds_ffn_down", "merged", "width", "?")
    | linear("mm.up", "4*width", "middle")
    | linear("mm.down", "middle", "output")
)
_VERSION_4_6 = Family(
    "minicpmv4_6",
    image_processor=UnnumberedProcessor,
    low_tokens=1,
    auto_tokens=None,
    before_image=_NUMBER,
    part_separator="\n",
    projector=ProjectorSpec(
        _MERGERS, forbidden=("v.class_embd",), merge=4, check=_check_merger, required_token="<image>"
    ),
)
_VERSION_4_7 = replace(_VERSION_4_6, projector_type="minicpmv4_7", image_processor=CanvasProcessor)
_OCR = replace(_VERSION_4_6, projector_type="minicpm_ocr_1_0", page_task=PageTask("Text Recognition:"))
FAMILIES = [_VERSIONS_2_6_TO_4_5, _VERSION_2_5, _VERSION_4_6, _VERSION_4_7, _OCR]
