"""One question, put to picture after picture: a camera's, a folder's or a dataset's."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from llamavision._generation.options import Settings
from llamavision._generation.reply import Reply
from llamavision._prompt.messages import Images, PromptLike
from llamavision.errors import DeadlineError, Error, ImageError, PromptError

if TYPE_CHECKING:
    from llamavision.model import Model

Answer: TypeAlias = Reply | dict[str, float]
Key = TypeVar("Key")

_SCORING_SETTINGS = {"detail", "timeout"}


class Question:
    """Asks for a Reply or, given `options`, for their scores."""

    def __init__(self, model: Model, options: Iterable[str] | None, settings: Mapping[str, Any]) -> None:
        self._model = model
        self._settings = {name: value for name, value in settings.items() if value is not None}
        Settings.read(self._settings)
        self.options = list(options) if isinstance(options, Iterator) else options
        if options is not None and (unused := sorted(self._settings.keys() - _SCORING_SETTINGS)):
            raise PromptError(f"Options are scored, not written, so {unused[0]} cannot go with them.")
        if model.vision_device is None:
            raise ImageError(
                "This model reads only text: it was loaded with no projector. Give it its mmproj."
            )

    def ask(self, prompt: PromptLike, images: Images) -> Answer:
        if self.options is None:
            return self._model.generate(prompt, images, **self._settings)
        return self._model.choose(prompt, images, options=self.options, **self._settings)


def answer_each(
    ask: Callable[[Key], Answer],
    keys: Iterable[Key],
    at_once: int,
    tolerated: tuple[type[Error], ...] = (ImageError, DeadlineError),
) -> Generator[tuple[Key, Answer | Error], None, None]:
    """Answers and tolerated errors as they come. Pictures are decoded while others are with the model."""
    waiting = iter(keys)
    running: dict[Future[Answer], Key] = {}
    pool = ThreadPoolExecutor(at_once, thread_name_prefix="llamavision-ask")
    try:
        while True:
            running |= {pool.submit(ask, key): key for key in islice(waiting, at_once - len(running))}
            if not running:
                return
            # With no timeout, Ctrl-C would not get through on Windows.
            for future in wait(running, 0.25, FIRST_COMPLETED).done:
                try:
                    outcome: Answer | Error = future.result()
                except tolerated as error:
                    outcome = error
                yield running.pop(future), outcome
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
