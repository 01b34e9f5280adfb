"""What `parse` gives for a page."""

import warnings
from dataclasses import InitVar, dataclass

from PIL import Image

from llamavision._generation.reply import Reply
from llamavision._media.documents.document import Page
from llamavision._media.images import read_image
from llamavision._tasks.boxes import Block
from llamavision._threads import cached_property


@dataclass(frozen=True)
class ParsedPage:
    """One page as `Model.parse` read it. It prints as its Markdown."""

    number: int
    markdown: str
    blocks: tuple[Block, ...]
    # The width and height that the boxes refer to; (0, 0) if the page could not be measured.
    size: tuple[int, int]
    # None if the page is blank, or was never answered.
    reply: Reply | None
    # Why the page is incomplete. The other fields hold what was read of it.
    error: str | None = None
    # What is still in doubt after the page was checked against its ink and its text layer.
    warnings: tuple[str, ...] = ()
    # The degrees by which the page was turned anticlockwise to be read. The boxes are not turned.
    rotation: int = 0
    # The source of `figures`. A page with none does not keep it, since it may hold a file's contents.
    _page: InitVar[Page | None] = None

    def __post_init__(self, _page: Page | None) -> None:
        self.__dict__["_page"] = _page if any(block.label == "picture" for block in self.blocks) else None

    @cached_property
    def figures(self) -> tuple[Image.Image, ...]:
        """A picture for each block labelled "picture", upright. They are cut from the file on first use."""
        if not (page := self.__dict__["_page"]):
            return ()
        image = Image.fromarray(read_image(page))
        return tuple(self._cut(image, block) for block in self.blocks if block.label == "picture")

    def _cut(self, image: Image.Image, block: Block) -> Image.Image:
        left, top = int(block.left), int(block.top)
        box = left, top, max(round(block.right), left + 1), max(round(block.bottom), top + 1)
        return image.crop(box).rotate(self.rotation, expand=True)

    def __getstate__(self) -> dict[str, object]:
        """A pickle has the figures, and not the document with its password."""
        return self.__dict__ | {"figures": self.figures, "_page": None}

    def __str__(self) -> str:
        return self.markdown


def warn_about(page: ParsedPage) -> None:
    """The warnings point at the loop that takes the pages."""
    if page.error:
        warnings.warn(f"Page {page.number} is incomplete. {page.error}", stacklevel=4)
    for doubt in page.warnings:
        warnings.warn(f"Page {page.number} is in doubt. {doubt}", stacklevel=4)
