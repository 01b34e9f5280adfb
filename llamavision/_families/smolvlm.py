"""SmolVLM, SmolVLM2, Idefics3, and the document models built like them: granite-docling and SmolDocling."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from PIL import Image

from llamavision._core import TokenLimits
from llamavision._families.family import Family, PageTask, QuestionStyle, VideoParts, minutes_and_seconds
from llamavision._families.processors import MAX_SIDE, Detail, Layout, Setup, TiledProcessor
from llamavision._families.projector import POSITIONS, ProjectorSpec
from llamavision._gguf.checks import check_equal_head_sizes
from llamavision._media.pixels import Size
from llamavision._media.video_clip import Clip
from llamavision.errors import ModelError

_ONES = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
).split()
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_PAGE_PARTS = {
    **{name: (name,) for name in ("table", "text", "caption", "footnote", "formula", "code")},
    **{name: (name.replace(" ", "_"),) for name in ("list item", "page header", "page footer")},
    **dict.fromkeys(("picture", "image", "figure"), ("picture", "chart")),
    **dict.fromkeys(("heading", "title", "section header"), ("title", "section_header")),
    "checkbox": ("checkbox_selected", "checkbox_unselected"),
}


class GridProcessor(TiledProcessor):
    """Makes the grid of tiles as transformers does. libmtmd's grid always takes two passes or more."""

    resample = Image.Resampling.LANCZOS

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._longest: int = self.metadata.get("clip.vision.preproc_image_size") or 4 * self.tile_side
        if not self.tile_side <= self._longest <= MAX_SIDE:
            raise ModelError(f"The projector's {self.tile_side} px tiles cannot fill {self._longest} px.")

    @staticmethod
    def mtmd_limits(metadata: Mapping[str, Any]) -> TokenLimits:
        """Caps libmtmd at the tokens of one tile, so that it does not resize the tiles that we cut."""
        patches = metadata["clip.vision.image_size"] // metadata["clip.vision.patch_size"]
        return TokenLimits(maximum=(patches // metadata.get("clip.vision.projector.scale_factor", 1)) ** 2)

    def target_size(self, size: Size, detail: Detail) -> Size:
        sides = [*range(self.tile_side, self._longest, self.tile_side), self._longest]
        sizes = [self._with_longest(size, side) for side in sides]
        if isinstance(detail, int):
            return self.first_that_fits(reversed(sizes), detail)
        # These models read small print far worse on any smaller grid, even one that keeps every pixel.
        is_one_tile = detail == "low" or (detail == "auto" and max(size) <= self.tile_side)
        return sizes[0 if is_one_tile else -1]

    def layout(self, size: Size) -> Layout:
        columns, rows = self._grid(size)
        layout: Layout = []
        text = ""
        for row in range(rows):
            for column in range(columns):
                text += f"<fake_token_around_image><row_{row + 1}_col_{column + 1}>"
                layout += [*self.vocab.tokenize(text, special=True), self.tile_geometry]
                text = ""
            text += "\n\n" if row == rows - 1 else "\n"
        layout += self.vocab.tokenize(text + "<fake_token_around_image><global-img>", special=True)
        return [*layout, self.tile_geometry, *self.vocab.tokenize("<fake_token_around_image>", special=True)]

    def tiles(self, image: Image.Image, size: Size) -> list[Image.Image]:
        if not all(grid := self._grid(size)):
            return [self.overview(image)]
        canvas = image.resize(self.canvas_size(grid), self.resample)
        return [*self.cut(canvas), self.overview(canvas)]

    def _with_longest(self, size: Size, side: int) -> Size:
        if side == self.tile_side:
            return side, side
        width, height = size
        shorter = int(side / (width / height)) if width >= height else int(side * (width / height))
        shorter = max(1, shorter + shorter % 2)
        return (side, shorter) if width >= height else (shorter, side)

    def _grid(self, size: Size) -> tuple[int, int]:
        """Columns and rows. A picture that fits one tile has no grid, only the overview."""
        if max(size) <= self.tile_side:
            return 0, 0
        return math.ceil(size[0] / self.tile_side), math.ceil(size[1] / self.tile_side)


class PageGridProcessor(GridProcessor):
    """For document models, where even a small picture is print to be read."""

    def target_size(self, size: Size, detail: Detail) -> Size:
        return super().target_size(size, "high" if detail == "auto" else detail)


def _video_format(clip: Clip) -> VideoParts:
    hours, seconds = divmod(int(clip.duration), 3600)
    yield (
        f"You are provided the following series of {_in_words(len(clip.frames))} frames "
        f"from a {hours}:{minutes_and_seconds(seconds)} [H:MM:SS] video.\n"
    )
    for time, frame in zip(clip.times, clip.frames, strict=True):
        yield from (f"\nFrame from {minutes_and_seconds(time)}:", (frame,))
    yield "\n\n"


def _in_words(number: int) -> str:
    """Up to 999, in British English, as transformers writes it."""
    if number < 20:
        return _ONES[number]
    if number < 100:
        return _TENS[number // 10 - 2] + (f"-{_ONES[number % 10]}" if number % 10 else "")
    return f"{_ONES[number // 100]} hundred" + (f" and {_in_words(number % 100)}" if number % 100 else "")


_SMOLVLM = Family(
    "idefics3",
    image_processor=GridProcessor,
    video_format=_video_format,
    tiles_video_frames=False,
    # These models copy words from a schema or an example into a call's arguments or a JSON answer.
    lists_tools_briefly=True,
    follows_schemas=False,
    # Given a list of options, these models pick by position in the list.
    question_style=QuestionStyle(short_answer="Answer briefly.", names_options=False),
    int8_widths=(768,),
    projector=ProjectorSpec(
        {POSITIONS: "width grid*grid", "mm.model.fc.weight": "merge*merge*width output"},
        f32_tensors=(POSITIONS,),
        merge=1,
        required_token="<fake_token_around_image>",
    ),
    architectures={"llama": check_equal_head_sizes},  # which also covers LLaVA and MiniCPM-V 2.5
)
_DOCLING = replace(
    _SMOLVLM,
    vocabulary_token="<doctag>",
    image_processor=PageGridProcessor,
    # granite-docling often invents text on a Letter page, which is just too wide for 3 x 4 tiles, and is
    # stretched onto 4 x 4. It does so less with a margin, and on the narrower grid.
    page_task=PageTask(
        "Convert this page to docling.", format="doctags", margin=0.05, side_ratio=0.745, parts=_PAGE_PARTS
    ),
    architectures={},
)
FAMILIES = [_DOCLING, _SMOLVLM]
