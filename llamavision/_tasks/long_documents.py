"""Chooses the pages to show for a question, when whole documents do not fit the context."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from llamavision._media.documents.document import Document, Page
from llamavision._media.documents.word_search import rank_texts
from llamavision._prompt.messages import ImageLike
from llamavision._tasks.task import Pipeline, Task

# A page that does not hold the answer costs time and misleads a small model, so only close rivals are shown.
_MAX_PAGES, _MIN_SHARE_OF_BEST = 3, 0.7
_ANSWER_TOKENS = 256
_NAMED_PAGE = re.compile(r"\bpage (\d{1,6})\b", re.IGNORECASE)


def find_documents(images: Sequence[ImageLike]) -> dict[int, Document]:
    """The documents that have several pages, by their index in `images`."""
    return {index: one for index, one in enumerate(images) if isinstance(one, Document) and len(one) > 1}


def choose_pages(
    pipeline: Pipeline, task: Task[Any], question: str, images: Sequence[ImageLike]
) -> dict[int, list[Page]] | None:
    """Cuts documents down to their best pages, longest first, until the prompt fits.

    Returns the pages by their document's index in `images`. It returns None if there is no way to choose: a
    scan would have to be cut, or no page has any of the question's words.
    """
    documents = find_documents(images)
    chosen: dict[int, list[Page]] = {}
    size = pipeline.engine.context_size

    def fits() -> bool:
        prompt = task.build(pipeline, task.read(pipeline, question, with_pages(images, chosen)))
        return prompt.n_tokens + (task.params.max_tokens or _ANSWER_TOKENS) <= size

    for index in sorted(documents, key=lambda index: -len(documents[index])):
        chosen[index] = _best_pages(documents[index], question)
        if not chosen[index] and not documents[index]._has_text:
            return None
        while not (has_room := fits()) and len(chosen[index]) > 1:
            chosen[index].pop()
        if has_room:
            break
    if all(index in chosen and not chosen[index] for index in documents):
        return None
    return {index: sorted(chosen[index], key=lambda page: page.number) for index in sorted(chosen)}


def with_pages(images: Sequence[ImageLike], chosen: Mapping[int, Sequence[Page]]) -> list[ImageLike]:
    return [one for index, image in enumerate(images) for one in chosen.get(index, [image])]


def _best_pages(document: Document, question: str) -> list[Page]:
    numbers = set(map(int, _NAMED_PAGE.findall(question)))
    if named := [page for page in document if page.number in numbers]:
        return named
    scores = rank_texts(document._texts, question)
    lowest = _MIN_SHARE_OF_BEST * max(scores.values(), default=0)
    return [document[index] for index, score in scores.items() if score >= lowest][:_MAX_PAGES]
