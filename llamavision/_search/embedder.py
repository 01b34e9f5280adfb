"""`load_embedder`, and the Embedder that it returns, with its async view."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from llamavision import _core
from llamavision._checks import check_number
from llamavision._core import Floats
from llamavision._engine.job import Job, Result
from llamavision._gguf.embedder import read_embedder
from llamavision._gguf.model_files import ModelFiles
from llamavision._loading.load import check_count, check_precision
from llamavision._loading.plan import Precision
from llamavision._media.documents.document import Document
from llamavision._media.images import ImageSource
from llamavision._requests.handle import Closing, Handle, awaiting, in_thread
from llamavision._search.embedding import Classifier, embed_images, embed_texts
from llamavision._search.siglip import Siglip
from llamavision._store.paths import StrPath
from llamavision._store.progress import ProgressOption
from llamavision._store.resolve import download_embedder

DEFAULT_EMBEDDER = "google/siglip2-base-patch16-224"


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
        self._classifier = Classifier(siglip)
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
        """A unit vector for each picture, or for each page of a Document. An iterator is read lazily."""
        return self._run(partial(embed_images, self._siglip, images), timeout)

    def embed_texts(self, texts: str | Iterable[str], *, timeout: float | None = None) -> Floats:
        """A unit vector for each text. The model reads only the first 63 tokens of a text."""
        return self._run(partial(embed_texts, self._siglip, texts), timeout)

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
    """An Embedder's methods for async code. Cancelling a task stops its work."""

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


def _check_timeout(timeout: object) -> float | None:
    return None if timeout is None else float(check_number("timeout", timeout, float, 0))
