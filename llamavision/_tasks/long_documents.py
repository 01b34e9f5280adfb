"""Chooses the pages to show for a question, when whole documents do not fit the context."""

from collections.abc import Sequence
from typing import Any, TypeGuard

from llamavision._media.documents.document import Document, Page
from llamavision._media.documents.word_search import rank_texts
from llamavision._prompt.messages import ImageLike
from llamavision._tasks.task import Pipeline, Task

# A page that does not hold the answer costs time and misleads a small model, so only close rivals are shown.
_MAX_PAGES, _MIN_SHARE_OF_BEST = 3, 0.7
_ANSWER_TOKENS = 256


def is_long_document(image: object) -> TypeGuard[Document]:
    return isinstance(image, Document) and len(image) > 1


def with_best_pages(
    pipeline: Pipeline, task: Task[Any], question: str, images: Sequence[ImageLike]
) -> list[ImageLike] | None:
    """The images, with each long document replaced by those of its pages that fit the question best.

    It returns None if no page has any of the question's words.
    """
    long = list(filter(is_long_document, images))
    pages = [page for document in long for page in document]
    scores = rank_texts((text for document in long for text in document._texts), question)
    if not scores:
        return None
    lowest = _MIN_SHARE_OF_BEST * max(scores.values())
    best = [pages[index] for index, score in scores.items() if score >= lowest][:_MAX_PAGES]

    def showing(chosen: list[Page]) -> list[ImageLike]:
        shown: list[ImageLike] = []
        for image in images:
            shown += [page for page in image if page in chosen] if is_long_document(image) else [image]
        return shown

    room = pipeline.engine.context_size - (task.params.max_tokens or _ANSWER_TOKENS)
    while (
        len(best) > 1 and task.build(pipeline, task.read(pipeline, question, showing(best))).n_tokens > room
    ):
        best.pop()
    return showing(best)
