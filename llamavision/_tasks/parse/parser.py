"""Shows a model a page, and makes a ParsedPage of its answer."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from PIL import Image
from typing_extensions import Self

from llamavision._engine.job import Steps
from llamavision._engine.job_context import JobContext
from llamavision._extras import extra_advice
from llamavision._families.family import PageFormat, PageTask
from llamavision._generation.loops import without_repeats
from llamavision._generation.options import GenerationParams
from llamavision._generation.reply import Reply
from llamavision._media.documents.document import DecodedPage, Document, Page, select_pages
from llamavision._media.file_sources import FileSource
from llamavision._media.images import ImageSource, Pixels, read_image
from llamavision._media.pixels import Size
from llamavision._tasks.ask import Ask, why_cut
from llamavision._tasks.boxes import Block, Box
from llamavision._tasks.task import Pipeline, Request, Task, one_picture, picture_in
from llamavision._threads import cached_property
from llamavision.errors import Error, ImageError, ModelError

AnyBox = TypeVar("AnyBox", bound=Box)

# A page is padded at its ends to reach the task's `side_ratio`, unless it would grow longer by more than
# this.
_MAX_LENGTHENING = 1.08


@dataclass(frozen=True)
class ParsedPage:
    """One page as `Model.parse` read it. It prints as its Markdown."""

    number: int
    markdown: str
    blocks: tuple[Block, ...]
    # The width and height that the boxes refer to; (0, 0) if the page could not be measured.
    size: tuple[int, int]
    # None if the page was never answered.
    reply: Reply | None
    # Why the page is incomplete. The other fields hold what was read of it.
    error: str | None = None

    def __str__(self) -> str:
        return self.markdown


class FramedPage(Page):
    """A page as the model is shown it: with a white margin, and turned level if its text lies sideways.

    Without the margin, granite-docling invents text on Letter pages. Such a page also gets extra margin at
    its ends, so that it fits 3 x 4 tiles and is not stretched onto 4 x 4.
    """

    def __init__(self, page: Page, task: PageTask) -> None:
        super().__init__(page._pages, page.number)
        self.original = page
        self._task = task

    @cached_property
    def size(self) -> Size:
        (width, height), (across, down) = self.original.size, self._margins
        return self._turned(width * (1 + 2 * across), height * (1 + 2 * down))

    def on_page(self, box: AnyBox) -> AnyBox:
        """Converts a box from fractions of what the model saw to pixels of the original page."""
        left, top, right, bottom = box.left, box.top, box.right, box.bottom
        for _ in range(self._turns):
            left, top, right, bottom = 1 - bottom, left, 1 - top, right
        edges = zip((left, top, right, bottom), self._margins * 2, self.original.size * 2, strict=True)
        left, top, right, bottom = (
            round(min(max(edge * (1 + 2 * margin) - margin, 0.0), 1.0) * side, 1)
            for edge, margin, side in edges
        )
        return replace(box, left=left, top=top, right=right, bottom=bottom)

    def _render(self, at_least: Size | None = None) -> Pixels:
        across, down = self._margins
        if at_least:
            width, height = self._turned(*at_least)
            at_least = round(width / (1 + 2 * across)), round(height / (1 + 2 * down))
        pixels = self.original._render(at_least)
        rows, columns = round(pixels.shape[0] * down), round(pixels.shape[1] * across)
        framed = np.pad(pixels, [(rows, rows), (columns, columns), (0, 0)], constant_values=255)
        return np.ascontiguousarray(np.rot90(framed, self._turns))

    @cached_property
    def _margins(self) -> tuple[float, float]:
        """The side margin as a fraction of the page's width, and the top margin as one of its height."""
        (width, height), margin = self.original.size, self._task.margin
        lengthening = min(width, height) / max(width, height) / self._task.side_ratio
        if not 1 < lengthening <= _MAX_LENGTHENING:
            return margin, margin
        at_the_ends = ((1 + 2 * margin) * lengthening - 1) / 2
        return (margin, at_the_ends) if height > width else (at_the_ends, margin)

    @cached_property
    def _turns(self) -> int:
        """The anticlockwise quarter turns that make the text level."""
        return self._pages.text_turns(self.number - 1)

    def _turned(self, width: float, height: float) -> Size:
        return (round(height), round(width)) if self._turns % 2 else (round(width), round(height))


# Gives an answer's Markdown, and its blocks in fractions of the page.
_AnswerReader: TypeAlias = Callable[[str], tuple[str, list[Block]]]

_FENCED = re.compile(r"```(?:markdown|md)\n(.*?)(?:\n```)?", re.DOTALL)


@dataclass(frozen=True)
class ReadPage(Task[ParsedPage]):
    page_task: PageTask
    read_answer: _AnswerReader

    takes_prompt = False

    @classmethod
    def parse(cls, page_task: PageTask, settings: Mapping[str, Any]) -> Self:
        params = GenerationParams.parse(settings, detail=page_task.detail)
        params = replace(
            params.uncached(), stops_loops=True, skip_special_tokens=page_task.format != "doctags"
        )
        return cls(params, page_task, answer_reader(page_task.format))

    def read(self, pipeline: Pipeline, prompt: object, images: Any) -> Request:
        return one_picture(images)

    def plan(self, pipeline: Pipeline, request: Request, context: JobContext) -> Steps[ParsedPage]:
        page, ask = FramedPage(picture_in(request), self.page_task), Ask(self.params)
        steps = ask.plan(pipeline, ask.read(pipeline, self.page_task.prompt, page), context)
        return context.then(steps, partial(self._to_parsed_page, page))

    def _to_parsed_page(self, page: FramedPage, reply: Reply) -> ParsedPage:
        answer = without_repeats(reply.text) if reply.finish_reason == "repetition" else reply.text
        error = why_cut(reply, self.params.max_tokens)
        markdown, blocks = self.read_answer(answer)
        placed = tuple(map(page.on_page, blocks))
        return ParsedPage(page.number, markdown, placed, page.original.size, reply, error)


def unread_page(page: Page, error: Error) -> ParsedPage:
    size = 0, 0
    with suppress(ImageError):
        size = page.size
    return ParsedPage(page.number, "", (), size, None, str(error))


def list_pages(source: Sequence[Page] | ImageSource, wanted: object) -> Sequence[Page]:
    listed: Sequence[Page]
    if isinstance(source, np.ndarray | Image.Image):
        listed = [Page(DecodedPage(read_image(source)), 1)]
    elif isinstance(source, Page):
        listed = [source]
    elif isinstance(source, Sequence) and source and all(isinstance(one, Page) for one in source):
        listed = cast(Sequence[Page], source)
    else:
        listed = Document(cast(FileSource, source))
    if wanted is not None:
        by_number = {page.number: page for page in listed}
        listed = [
            by_number[number] for number in select_pages(wanted, list(by_number), listed[0]._pages.name)
        ]
    return listed


def answer_reader(page_format: PageFormat) -> _AnswerReader:
    if page_format == "markdown":
        return _read_markdown
    try:
        from llamavision._tasks.parse.doctags import read_doctags  # docling-core is slow to import
    except ImportError as error:
        remedy = extra_advice("documents")
        raise ModelError(f"This model's pages need docling-core ({error}). {remedy}") from error
    return read_doctags


def _read_markdown(answer: str) -> tuple[str, list[Block]]:
    """Chat models often put a fence around the whole answer."""
    fenced = _FENCED.fullmatch(answer.strip())
    return (fenced[1] if fenced else answer).strip(), []
