"""The task of reading a page, and the pages that a caller asks for."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from PIL import Image
from typing_extensions import Self

from llamavision._engine.job import Steps
from llamavision._engine.job_context import JobContext
from llamavision._extras import extra_advice
from llamavision._families.family import PageTask
from llamavision._generation.options import GenerationParams
from llamavision._media.documents.document import DecodedPage, Document, Page
from llamavision._media.documents.page_numbers import select_pages
from llamavision._media.file_sources import FileSource
from llamavision._media.images import ImageSource, read_image
from llamavision._tasks.parse.parsed_page import ParsedPage
from llamavision._tasks.task import Pipeline, Request, Task, one_picture, picture_in
from llamavision.errors import Error, ImageError, ModelError


@dataclass(frozen=True)
class ReadPage(Task[ParsedPage]):
    page_task: PageTask
    read_page: Callable[[Pipeline, JobContext, GenerationParams, PageTask, Page], Steps[ParsedPage]]

    takes_prompt = False

    @classmethod
    def parse(cls, page_task: PageTask, settings: Mapping[str, Any]) -> Self:
        params = GenerationParams.parse(settings, detail=page_task.detail)
        params = replace(
            params.uncached(), stops_loops=True, skip_special_tokens=page_task.format == "markdown"
        )
        try:
            from llamavision._tasks.parse.reading import read_page
        except ImportError as error:
            raise ModelError(f"parse lacks a library ({error}). {extra_advice('documents')}") from error
        return cls(params, page_task, read_page)

    def read(self, pipeline: Pipeline, prompt: object, images: Any) -> Request:
        return one_picture(images)

    def plan(self, pipeline: Pipeline, request: Request, context: JobContext) -> Steps[ParsedPage]:
        return self.read_page(pipeline, context, self.params, self.page_task, picture_in(request))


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
