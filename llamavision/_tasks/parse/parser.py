"""Asks a model about a document's pages, a few at a time, and makes a ParsedPage of each answer."""

import re
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, TypeAlias, cast

import numpy as np
from PIL import Image

from llamavision._extras import extra_advice
from llamavision._families.common.family import PageFormat
from llamavision._generation.loops import is_looping, without_repeats
from llamavision._generation.reply import Reply
from llamavision._media.documents.document import Document, Page, select_pages
from llamavision._media.documents.pages import DecodedPage
from llamavision._media.file_sources import FileSource
from llamavision._media.images import ImageSource, read_image
from llamavision._requests.batch import answer_batch
from llamavision._requests.pipeline import Pipeline
from llamavision._requests.submitter import Submitter
from llamavision._tasks.parse.framing import FramedPage
from llamavision._tasks.parse.results import Block, ParsedPage
from llamavision.errors import ContextOverflowError, DeadlineError, Error, ImageError, ModelError

# Gives an answer's Markdown, and its blocks in fractions of the page.
_AnswerReader: TypeAlias = Callable[[str], tuple[str, list[Block]]]

MAX_PAGE_TOKENS = 8192
# A usual page's prompt and answer. More pages than fit would push each other out of the context.
_CONTEXT_PER_PAGE = 2048
_MAX_PAGES_AT_ONCE = 16
_PAGE_ERRORS = (ImageError, ContextOverflowError, DeadlineError)
_FENCED = re.compile(r"```(?:markdown|md)\n(.*?)(?:\n```)?", re.DOTALL)


def parse_document(
    pipeline: Pipeline,
    source: Sequence[Page] | ImageSource,
    wanted: object,
    ordered: bool,
    given: Mapping[str, Any],
) -> Generator[ParsedPage, None, None]:
    """Checks its arguments at once, and reads no page until it is iterated."""
    task = pipeline.builder.encoder.family.page_task
    defaults = {"detail": task.detail, "max_tokens": MAX_PAGE_TOKENS}
    options = {**given} | {name: value for name, value in defaults.items() if given.get(name) is None}
    submitter = Submitter(pipeline, options)
    params = submitter.params
    params.prompt, params.stops_loops = replace(params.prompt, cacheable=False), True
    params.skip_special_tokens = task.format != "doctags"
    pages = [FramedPage(page, task) for page in _list_pages(source, wanted)]
    has_other_pages = pages[0]._pages.count > 1
    read_answer = answer_reader(task.format)
    concurrency = min(max(pipeline.engine.context_size // _CONTEXT_PER_PAGE, 1), _MAX_PAGES_AT_ONCE)

    def run() -> Generator[ParsedPage, None, None]:
        requests = ((task.prompt, page) for page in pages)
        waiting: dict[int, ParsedPage] = {}
        n_given = 0
        with closing(answer_batch(submitter, requests, concurrency, True, threaded=True)) as outcomes:
            for index, outcome in outcomes:
                if isinstance(outcome, Error) and not (has_other_pages and isinstance(outcome, _PAGE_ERRORS)):
                    raise outcome
                parsed = _to_parsed_page(pages[index], outcome, read_answer, params.max_tokens)
                if parsed.error:
                    warnings.warn(f"Page {parsed.number} is incomplete. {parsed.error}", stacklevel=2)
                waiting[index if ordered else n_given] = parsed
                while n_given in waiting:
                    yield waiting.pop(n_given)
                    n_given += 1

    return run()


def _list_pages(source: Sequence[Page] | ImageSource, wanted: object) -> Sequence[Page]:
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


def _to_parsed_page(
    page: FramedPage, outcome: Reply | Error, read_answer: _AnswerReader, max_tokens: int
) -> ParsedPage:
    size = 0, 0
    with suppress(ImageError):
        size = page.original.size
    if isinstance(outcome, Error):
        return ParsedPage(page.number, "", (), size, None, str(outcome))
    answer, error = outcome.text, None
    if outcome.finish_reason == "length":
        if is_looping(outcome.tokens):
            answer, error = without_repeats(answer), "The model began to repeat itself, and was stopped."
        elif len(outcome.tokens) >= max_tokens:
            error = f"Its answer reached max_tokens, {max_tokens:,}."
        else:
            error = f"The context ran out after {len(outcome.tokens):,} tokens of answer. Raise context_size."
    markdown, blocks = read_answer(answer)
    return ParsedPage(page.number, markdown, tuple(map(page.on_page, blocks)), size, outcome, error)
