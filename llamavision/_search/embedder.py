"""`load_embedder`, and the Embedder that it returns, with its async view."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from llamavision import _core
from llamavision._checks import check_number
from llamavision._core import Floats
from llamavision._engine.job import Job, Result
from llamavision._gguf.embedder import read_embedder
from llamavision._gguf.model_files import ModelFiles
from llamavision._loading.load import check_count, check_precision
from llamavision._loading.plan import Precision
from llamavision._media.documents.document import Document
from llamavision._media.images import ImageSource, Pixels, is_image_source, read_now, shared_snapshot
from llamavision._requests.handle import Closing, Handle, awaiting, in_thread
from llamavision._search.calls import batched, on_thread, on_threads
from llamavision._search.siglip import Siglip
from llamavision._store.paths import StrPath
from llamavision._store.progress import ProgressOption
from llamavision._store.resolve import download_embedder
from llamavision.errors import ImageError, PromptError

DEFAULT_EMBEDDER = "google/siglip2-base-patch16-224"
_MAX_LABELS = 100_000


def load_embedder(
    source: StrPath | ModelFiles | None = None,
    *,
    revision: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    accelerate: bool = True,
    precision: Precision = "auto",
    progress: ProgressOption = True,
) -> "Embedder":
    """Load SigLIP or SigLIP 2 from a hub repo, a folder or a converted file; with no source, the default one.

    The settings are those of `load`. `precision` applies to pictures, and "auto" is int8 for the base models.
    """
    check_count("threads", threads, 1, _core.MAX_THREADS)
    check_precision(precision)
    chosen_device = _core.choose_device(device)
    file = read_embedder(
        download_embedder(DEFAULT_EMBEDDER if source is None else source, revision, progress)
    )
    cpu = _core.CpuRuntime(threads or _core.default_threads(), accelerate=accelerate)
    return Embedder(Siglip(file, chosen_device, cpu, precision))


class Embedder(Closing):
    """Turns pictures and texts into vectors, whose dot products say how well they match.

    Any number of threads and tasks may use it at once.
    """

    def __init__(self, siglip: Siglip) -> None:
        """Use `llamavision.load_embedder`."""
        self._siglip = siglip
        self._classifier = _Classifier(siglip)
        # Also runs when the embedder is dropped, and at exit.
        self._close = weakref.finalize(self, siglip.close)

    @property
    def aio(self) -> "AsyncEmbedder":
        """The same methods for async code: `await embedder.aio.embed_images(...)`."""
        return AsyncEmbedder(self)

    @property
    def device(self) -> str:
        return self._siglip.device

    @property
    def width(self) -> int:
        """The length of a vector."""
        return self._siglip.width

    @property
    def fingerprint(self) -> str:
        """A short hash of the model. Vectors can be compared only if their embedders have the same one."""
        return self._siglip.settings.fingerprint

    def embed_images(
        self, images: ImageSource | Iterable[ImageSource], *, timeout: float | None = None
    ) -> Floats:
        """A row of length 1 for each picture, or for each page of a Document. An iterator is read lazily."""
        return self._run(partial(_embed_images, self._siglip, images), timeout)

    def embed_texts(self, texts: str | Iterable[str], *, timeout: float | None = None) -> Floats:
        """A row of length 1 for each text. The model reads only the first 63 tokens of a text."""
        return self._run(partial(_embed_texts, self._siglip, texts), timeout)

    def classify(
        self,
        image: ImageSource | Document,
        labels: Iterable[str],
        *,
        template: str = "this is a photo of {}.",
        timeout: float | None = None,
    ) -> dict[str, float]:
        """The probability of each label, best first. The probabilities sum to 1.

        template: the sentence that is compared with the picture, with {} in place of the label.
        """
        return self._run(partial(self._classifier.classify, image, labels, template), timeout)

    def close(self) -> None:
        """Free the embedder. Calls that are still running raise ModelError."""
        self._close()

    def __repr__(self) -> str:
        state = "" if self._close.alive else ", closed"
        return f"<Embedder {self._siglip.name} on {self.device}{state}>"

    def _run(self, work: Callable[[Job[Any]], Result], timeout: float | None = None) -> Result:
        call = Job[None](_check_timeout(timeout))
        with call.failing_on_error():
            self._siglip.begin(call)
            result = work(call)
        call.succeed(None)
        return result


class AsyncEmbedder:
    """An Embedder's methods for async code. None blocks the event loop, and cancelling a task stops its work."""

    def __init__(self, embedder: Embedder) -> None:
        """Use `Embedder.aio`."""
        self._embedder = embedder
        self._siglip, self._classifier = embedder._siglip, embedder._classifier

    embed_images = awaiting(Embedder.embed_images)
    embed_texts = awaiting(Embedder.embed_texts)
    classify = awaiting(Embedder.classify)

    async def close(self) -> None:
        await in_thread(lambda _: self._embedder.close())

    def _run(self, work: Callable[[Job[Any]], Result], timeout: float | None) -> Handle[Result]:
        def run(call: Job[Any]) -> Result:
            self._siglip.begin(call)
            return work(call)

        return in_thread(run, _check_timeout(timeout))


class _Classifier:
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
        (picture,) = _embed_images(self._siglip, [image], call)
        sentences, last = [template.replace("{}", label) for label in listed], self._last
        if last is None or last[0] != sentences:
            self._last = last = sentences, _embed_texts(self._siglip, sentences, call)
        logits = self._siglip.settings.logit_scale * np.einsum("ij,j", last[1], picture, dtype=np.float64)
        weights = np.exp(logits - logits.max())
        return {listed[i]: float(weights[i] / weights.sum()) for i in np.argsort(-logits, kind="stable")}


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


def _embed_images(siglip: Siglip, images: Any, call: Job[Any]) -> Floats:
    is_stack = isinstance(images, np.ndarray) and (images.ndim == 4 or images.dtype.kind in "OSU")
    is_one = isinstance(images, str | Mapping) or (is_image_source(images) and not is_stack)
    listed = [images] if is_one or not np.iterable(images) else images
    # An iterator may reuse one buffer or file for its next picture, and a list may hold one open file twice.
    ready = listed if isinstance(listed, list | tuple) else map(read_now, listed)
    held = (image if isinstance(image, Document) else shared_snapshot(image) for image in ready)
    return _join(embed_each(siglip, held, call), siglip.width)


def _embed_texts(siglip: Siglip, texts: object, call: Job[Any]) -> Floats:
    batches = batched(_each_text(texts, "texts"), siglip.batch_size("text"))
    passes = (on_thread(call, partial(siglip.embed_texts, batch, call)) for batch in batches)
    return _join(chain.from_iterable(passes), siglip.width)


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


def _check_timeout(timeout: object) -> float | None:
    return None if timeout is None else float(check_number("timeout", timeout, float, 0))
