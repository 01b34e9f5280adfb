"""Embeds whatever a caller gives as pictures or texts, a batch at a time, and classifies with the vectors."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from llamavision import _core
from llamavision._core import Floats
from llamavision._engine.job import Job
from llamavision._media.documents.document import Document
from llamavision._media.images import ImageSource, Pixels, is_image_source, read_now, shared_snapshot
from llamavision._search.calls import batched, on_thread, on_threads
from llamavision._search.siglip import Siglip
from llamavision.errors import ImageError, PromptError

_MAX_LABELS = 100_000


def embed_each(siglip: Siglip, images: Iterable[Any], call: Job[Any]) -> Iterator[Floats | ImageError]:
    """Yields each picture's vector, or the error that reading it gave.

    Decoding and computing take turns, each on every thread. Overlapping them would stall the tower's threads.
    """

    def fit(image: ImageSource) -> Pixels | ImageError:
        try:
            return siglip.fit(image)
        except ImageError as error:
            return error

    for batch in batched(images, siglip.batch_size("image")):
        fitted = on_threads(call, fit, batch, siglip.threads)
        squares = [one for one in fitted if not isinstance(one, ImageError)]
        vectors = iter(on_thread(call, partial(siglip.embed_squares, squares, call)) if squares else ())
        yield from (one if isinstance(one, ImageError) else next(vectors) for one in fitted)


def embed_images(siglip: Siglip, images: Any, call: Job[Any]) -> Floats:
    is_stack = isinstance(images, np.ndarray) and (images.ndim == 4 or images.dtype.kind in "OSU")
    is_one = isinstance(images, str | Mapping) or (is_image_source(images) and not is_stack)
    listed = [images] if is_one or not np.iterable(images) else images
    # An iterator may reuse one buffer or file for its next picture, and a list may hold one open file twice.
    ready = listed if isinstance(listed, list | tuple) else map(read_now, listed)
    held = (image if isinstance(image, Document) else shared_snapshot(image) for image in ready)
    return _join(embed_each(siglip, held, call), siglip.width)


def embed_texts(siglip: Siglip, texts: object, call: Job[Any]) -> Floats:
    batches = batched(_each_text(texts, "texts"), siglip.batch_size("text"))
    passes = (on_thread(call, partial(siglip.embed_texts, batch, call)) for batch in batches)
    return _join(chain.from_iterable(passes), siglip.width)


def count_tokens(siglip: Siglip, texts: object, call: Job[Any]) -> list[int]:
    return on_thread(call, partial(siglip.count_tokens, list(_each_text(texts, "texts")), call))


def _each_text(texts: Any, name: str) -> Iterator[str]:
    for text in texts if np.iterable(texts) and not isinstance(texts, str | bytes | Mapping) else [texts]:
        if not isinstance(text, str):
            raise PromptError(f"{name} are strings, not {type(text).__name__}.")
        _core.encode_text(text)
        yield text


def _join(rows: Iterable[Floats | ImageError], width: int) -> Floats:
    def check(row: Floats | ImageError) -> Floats:
        if isinstance(row, ImageError):
            raise row
        return row

    return np.fromiter(map(check, rows), np.dtype((np.float32, width)))


class Classifier:
    """Keeps the vectors of the last labels, as a caller usually asks the same of picture after picture."""

    def __init__(self, siglip: Siglip) -> None:
        self._siglip = siglip
        self._last: tuple[list[str], Floats] | None = None

    def classify(self, image: Any, labels: object, template: object, call: Job[Any]) -> dict[str, float]:
        if not isinstance(template, str) or "{}" not in template:
            raise PromptError(
                f"template is a sentence with {{}} in place of the label, not {template!r:.60}."
            )
        listed = (
            [] if isinstance(labels, str) else list(islice(_each_text(labels, "labels"), _MAX_LABELS + 1))
        )
        if not 0 < len(listed) <= _MAX_LABELS or not all(map(str.strip, listed)):
            raise PromptError(f"labels is a list of 1 to {_MAX_LABELS:,} strings, none of them blank.")
        if len(set(listed)) < len(listed):
            raise PromptError("The labels must all differ.")
        (picture,) = embed_images(self._siglip, [image], call)
        sentences, last = [template.replace("{}", label) for label in listed], self._last
        if last is None or last[0] != sentences:
            self._last = last = sentences, embed_texts(self._siglip, sentences, call)
        logits = self._siglip.settings.logit_scale * np.einsum("ij,j", last[1], picture, dtype=np.float64)
        weights = np.exp(logits - logits.max())
        return {listed[i]: float(weights[i] / weights.sum()) for i in np.argsort(-logits, kind="stable")}
