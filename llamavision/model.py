"""The Model that `load` returns, and its async view. Each method names a task, and `_requests` runs it."""

from collections.abc import Callable, Generator, Iterable, Mapping
from functools import partial
from typing import Any, Literal, TypeAlias, overload

from typing_extensions import Unpack

from llamavision._constraints.tools import Tools
from llamavision._core import Floats
from llamavision._engine.engine import Stats
from llamavision._engine.job import Job, Result
from llamavision._families.family import PageFormat
from llamavision._families.processors import Detail
from llamavision._generation.options import Options, Schema
from llamavision._generation.reply import Reply, T
from llamavision._gguf.model_files import ModelFiles
from llamavision._media.documents.document import Document, Page
from llamavision._media.documents.page_numbers import PageNumbers
from llamavision._media.frame_sources import WatchSource
from llamavision._media.images import Channels, ImageSource
from llamavision._prompt.encoded_image import EncodedImage
from llamavision._prompt.messages import ImageLike
from llamavision._prompt.parsing import Images, PromptLike
from llamavision._prompt.prompt import Prompt
from llamavision._requests.conversation import Conversation, Overflow
from llamavision._requests.each import CONCURRENCY, BatchRequest, Results, read_pages, run_each
from llamavision._requests.handle import Closing, Handle, awaiting, in_thread, is_in_event_loop, start
from llamavision._requests.sequence import Items, Sequence, decode_batch, decode_batch_async, list_tokens
from llamavision._requests.stream import Stream
from llamavision._requests.watch import Watch, WatchSettings, observe
from llamavision._tasks.ask import Ask
from llamavision._tasks.boxes import Box, Region
from llamavision._tasks.choose import Choose, Score
from llamavision._tasks.encode import Encode, Prepare
from llamavision._tasks.extract.findings import Extraction
from llamavision._tasks.keywords import task_for
from llamavision._tasks.locate import Locate
from llamavision._tasks.parse.parsed_page import ParsedPage
from llamavision._tasks.task import Pipeline, Task
from llamavision.errors import Error, PromptError

_Begin: TypeAlias = Callable[[Job[Any]], Generator[Result, None, None]]


class _EachOptions(Options[T], total=False):
    concurrency: int


class _Iterating:
    """The methods that return at once, with an object that serves both blocking and async code."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def stream(self, prompt: PromptLike, images: Images = (), **options: Unpack[Options[T]]) -> Stream[T]:
        """Like `generate`, but gives the answer piece by piece as it is written.

        In an event loop the images are read on another thread, so their errors come when the stream is read.
        """
        task = Ask.parse(options)
        request = task.read(self._pipeline, prompt, images)
        return Stream(self._pipeline, task, request, blocking=not is_in_event_loop())

    @overload
    def generate_each(
        self,
        requests: Iterable[BatchRequest],
        *,
        return_exceptions: Literal[False] = False,
        **settings: Unpack[_EachOptions[T]],
    ) -> Results[tuple[int, Reply[T]]]: ...

    @overload
    def generate_each(
        self,
        requests: Iterable[BatchRequest],
        *,
        options: Iterable[str],
        return_exceptions: Literal[False] = False,
        **settings: Unpack[_EachOptions],
    ) -> Results[tuple[int, dict[str, float]]]: ...

    @overload
    def generate_each(
        self,
        requests: Iterable[Images],
        *,
        extract: Schema[T],
        locale: str | None = None,
        return_exceptions: Literal[False] = False,
        **settings: Unpack[_EachOptions],
    ) -> Results[tuple[int, Extraction[T]]]: ...

    @overload
    def generate_each(
        self,
        requests: Iterable[BatchRequest],
        *,
        return_exceptions: bool,
        **settings: Unpack[_EachOptions[T]],
    ) -> Results[tuple[int, Reply[T] | Error]]: ...

    @overload
    def generate_each(
        self,
        requests: Iterable[BatchRequest],
        *,
        options: Iterable[str],
        return_exceptions: bool,
        **settings: Unpack[_EachOptions],
    ) -> Results[tuple[int, dict[str, float] | Error]]: ...

    @overload
    def generate_each(
        self,
        requests: Iterable[Images],
        *,
        extract: Schema[T],
        locale: str | None = None,
        return_exceptions: bool,
        **settings: Unpack[_EachOptions],
    ) -> Results[tuple[int, Extraction[T] | Error]]: ...

    def generate_each(
        self,
        requests: Iterable[Any],
        *,
        concurrency: int = CONCURRENCY,
        return_exceptions: bool = False,
        options: Iterable[str] | None = None,
        extract: Schema[Any] | None = None,
        locale: str | None = None,
        **settings: Unpack[Options],
    ) -> Results[Any]:
        """Like `generate_batch`, but reads `requests` lazily and gives `(index, result)` as each finishes.

        Closing the returned iterator cancels the unfinished requests.

        concurrency: how many requests run at once.
        options: score these answers, as `choose` does, and give the scores in place of a reply.
        extract, locale: give this schema's fields, as `extract` does. A request is then only its images.
        """
        pipeline, task = self._pipeline, task_for(settings, options, extract, locale)

        def begin(group: Job[Any]) -> Generator[Any, None, None]:
            return run_each(
                pipeline, task.for_model(pipeline), requests, group, concurrency, return_exceptions
            )

        return Results(self._checked(begin))

    def chat(self, system: str | None = None, *, overflow: Overflow = "raise") -> Conversation:
        """Start a conversation. With `overflow="drop"` it forgets its oldest turns to fit the context."""
        self._pipeline.engine.check_usable()
        return Conversation(self._pipeline, system, overflow)

    def watch(
        self,
        source: WatchSource,
        prompt: PromptLike | None = None,
        *,
        live: bool | None = None,
        channels: Channels = "rgb",
        every: float | None = None,
        reuse: bool = True,
        region: Region | None = None,
        ignore: Region | Iterable[Region] | None = None,
        wait_for_camera: bool = False,
        options: Iterable[str] | None = None,
        extract: Schema[T] | None = None,
        locale: str | None = None,
        **settings: Unpack[Options[T]],
    ) -> Watch[T]:
        """Ask about frame after frame of a camera (its number or device), a stream, a file or an iterable.

        live: drop frames to stay current. This is the default for a camera or a stream, but not an iterable.
        channels: the order of the colours in an iterable's arrays; "bgr" for OpenCV's.
        every: the seconds between frames. The default is 1, or 0 on a live source that is not a snapshot URL.
        reuse: while the scene is unchanged, give the last answer again, for up to a minute.
        region: look only at this part of each frame: a Box, or `(left, top, right, bottom)` in pixels.
        ignore: boxes of the frame, given as for `region`, in which a change does not make the model run.
        wait_for_camera: if the camera cannot be opened at first, keep trying, and do not raise.
        options: score these answers, as `choose` does. The other settings are those of `generate`.
        extract, locale: in place of a prompt, ask for this schema's fields, as `extract` does.
        """
        settings["detail"] = "low" if settings.get("detail") is None else settings["detail"]
        task = task_for(settings, options, extract, locale)
        how = WatchSettings(live, channels, every, reuse, region, ignore, wait_for_camera)
        return Watch(self._checked(partial(observe, self._pipeline, task, source, prompt, how)), task)

    def parse(
        self,
        source: Document | list[Page] | ImageSource,
        *,
        pages: PageNumbers | None = None,
        ordered: bool = True,
        **options: Unpack[Options],
    ) -> Results[ParsedPage]:
        """Read a document or a picture into Markdown, page by page. Closing the result stops the reading.

        pages: the pages to read, counted from 1, as for `Document`.
        ordered: with False, a page comes as soon as it is finished, even before an earlier one.
        A page that cannot be finished gives a warning and has an `error`, and the others go on.
        """
        return Results(self._checked(partial(read_pages, self._pipeline, source, pages, ordered, options)))

    def _checked(self, begin: _Begin[Result]) -> _Begin[Result]:
        """An iterator's arguments are checked at the call. `AsyncModel` overrides this to check later."""
        return begin


class Model(_Iterating, Closing):
    """A loaded model. Any number of threads and tasks may use it at once."""

    def __init__(self, pipeline: Pipeline, files: ModelFiles, device: str, vision_device: str | None) -> None:
        """Use `llamavision.load`."""
        super().__init__(pipeline)
        self._engine = pipeline.engine
        self._vocab = pipeline.vocab
        self._files = files
        self._device = device
        self._vision_device = vision_device

    @property
    def aio(self) -> "AsyncModel":
        """The same methods for async code: `await model.aio.generate(...)`."""
        return AsyncModel(self)

    @property
    def files(self) -> ModelFiles:
        return self._files

    @property
    def device(self) -> str:
        """Where the language model runs, as named by `llamavision.devices`."""
        return self._device

    @property
    def vision_device(self) -> str | None:
        """Where the vision encoder runs; None for a text-only model."""
        return self._vision_device

    @property
    def context_size(self) -> int:
        """The tokens that all requests and sequences share."""
        return self._engine.context_size

    @property
    def vocab_size(self) -> int:
        return self._vocab.size

    @property
    def end_tokens(self) -> frozenset[int]:
        """The tokens with which the model ends an answer."""
        return self._vocab.end_tokens

    @property
    def thinks_by_default(self) -> bool:
        """Whether the model's makers have it reason unless it is told not to, as its chat template shows."""
        return self._pipeline.builder.thinks_by_default

    @property
    def page_format(self) -> PageFormat:
        """What the model writes for `parse`. Every format but "markdown" has blocks and their boxes."""
        return self._pipeline.builder.family.page_task.format

    @property
    def stats(self) -> Stats:
        return self._engine.stats()

    def generate(self, prompt: PromptLike, images: Images = (), **options: Unpack[Options[T]]) -> Reply[T]:
        """Answer a prompt: a string, a list of strings and images, a list of messages, or a Prompt."""
        return self._run(Ask.parse(options), prompt, images)

    @overload
    def generate_batch(
        self,
        requests: Iterable[BatchRequest],
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[Options[T]],
    ) -> list[Reply[T]]: ...

    @overload
    def generate_batch(
        self, requests: Iterable[BatchRequest], *, return_exceptions: bool, **options: Unpack[Options[T]]
    ) -> list[Reply[T] | Error]: ...

    def generate_batch(
        self, requests: Iterable[BatchRequest], *, return_exceptions: bool = False, **options: Unpack[Options]
    ) -> list[Any]:
        """Answer many requests together, in order. Each is a prompt, or a tuple `(prompt, images)`."""
        return _in_order(self._pipeline, requests, return_exceptions, options, Job())

    def choose(
        self,
        prompt: PromptLike,
        images: Images = (),
        *,
        options: Iterable[str],
        detail: Detail = "auto",
        system: str | None = None,
        template_variables: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        timeout: float | None = None,
    ) -> dict[str, float]:
        """The probability that the answer starts with each option, best first. The probabilities sum to 1.

        The model does not reason before it chooses.
        """
        shaping = {"detail": detail, "system": system, "template_variables": template_variables}
        task = Choose.parse(options, {**shaping, "cache_salt": cache_salt, "timeout": timeout})
        return self._run(task, prompt, images)

    def score(
        self,
        prompt: PromptLike,
        images: Images = (),
        *,
        answers: Iterable[str],
        detail: Detail = "auto",
        system: str | None = None,
        template_variables: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        timeout: float | None = None,
    ) -> list[float]:
        """For each answer, the log-probability that the model writes just that and ends its turn."""
        shaping = {"detail": detail, "system": system, "template_variables": template_variables}
        task = Score.parse(answers, {**shaping, "cache_salt": cache_salt, "timeout": timeout})
        return self._run(task, prompt, images)

    def extract(
        self,
        images: Images,
        *,
        schema: Schema[T],
        locale: str | None = None,
        detail: Detail = "auto",
        system: str | None = None,
        template_variables: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
        cache_salt: str | None = None,
        timeout: float | None = None,
    ) -> Extraction[T]:
        """Fill in a class or a JSON Schema, by asking the model about each field separately.

        A field's question is made from its description, or from its name if it has none.

        locale: how dates and numbers are printed, such as "en-GB". It decides what 03/04/2025 and 1.200 mean.
        max_tokens: the longest answer for one field. A field whose answer is cut short is unread.
        """
        from llamavision._tasks.extract.extractor import Extract  # slow to import

        shaping = {"detail": detail, "system": system, "template_variables": template_variables}
        running = {"max_tokens": max_tokens, "cache_salt": cache_salt, "timeout": timeout}
        return self._run(Extract.parse(schema, {**shaping, **running}, locale), None, images)

    def locate(
        self,
        what: str,
        image: ImageSource | Document,
        *,
        detail: Detail = "auto",
        max_tokens: int | None = None,
        cache_salt: str | None = None,
        timeout: float | None = None,
    ) -> list[Box]:
        """Find `what` in the image, and return a box for each match, in pixels of the upright picture.

        The list is empty if nothing matches. A model that was not trained to point raises ModelError.
        """
        settings = {"detail": detail, "max_tokens": max_tokens, "cache_salt": cache_salt, "timeout": timeout}
        return self._run(Locate.parse(what, settings), None, image)

    def prepare(
        self,
        prompt: PromptLike,
        images: Images = (),
        *,
        detail: Detail = "auto",
        system: str | None = None,
        thinking: bool | None = None,
        template_variables: Mapping[str, Any] | None = None,
        tools: Tools | None = None,
        raw: bool = False,
    ) -> Prompt:
        """The prompt as the model will see it, with its exact length. This runs no model.

        With `raw`, no chat template is applied, and control tokens in the text are read as such.
        """
        shaping = {"detail": detail, "system": system, "template_variables": template_variables}
        task = Prepare.parse({**shaping, "thinking": thinking, "tools": tools}, raw=raw)
        return self._run(task, prompt, images)

    def encode_image(
        self,
        image: ImageLike,
        *,
        detail: Detail = "auto",
        cache_salt: str | None = None,
        timeout: float | None = None,
    ) -> EncodedImage:
        """Run the vision encoder. The result is accepted wherever an image is."""
        task = Encode.parse({"detail": detail, "cache_salt": cache_salt, "timeout": timeout})
        return self._run(task, None, image)

    def sequence(self) -> Sequence:
        """An empty sequence, for `decode_batch`."""
        return Sequence(self._pipeline)

    @overload
    def decode_batch(
        self, batch: Mapping[Sequence, Items], *, all_logits: Literal[False] = False
    ) -> Floats: ...

    @overload
    def decode_batch(self, batch: Mapping[Sequence, Items], *, all_logits: Literal[True]) -> list[Floats]: ...

    def decode_batch(
        self, batch: Mapping[Sequence, Items], *, all_logits: bool = False
    ) -> Floats | list[Floats]:
        """Append a Prompt, or token ids and EncodedImages, to each sequence, and return the logits.

        The result has a row for each sequence, with the logits after its last token. With `all_logits` it is
        a list of arrays, one for each sequence, with a row for every token added. If the call fails, no
        sequence is changed.
        """
        return decode_batch(self._pipeline, batch, all_logits)

    def tokenize(self, text: str, *, special: bool = False) -> list[int]:
        """The text's token ids, with no BOS. `special` reads control tokens, such as "<|im_start|>"."""
        self._engine.check_usable()
        if not isinstance(text, str):
            raise PromptError(f"tokenize takes a string, not {type(text).__name__}.")
        return self._vocab.tokenize(text, special=special)

    @overload
    def detokenize(self, tokens: Iterable[int], *, as_bytes: Literal[False] = False) -> str: ...

    @overload
    def detokenize(self, tokens: Iterable[int], *, as_bytes: Literal[True]) -> bytes: ...

    def detokenize(self, tokens: Iterable[int], *, as_bytes: bool = False) -> str | bytes:
        """The tokens' text. One token may hold only part of a character, which `as_bytes` keeps."""
        self._engine.check_usable()
        data = b"".join(self._vocab.piece(self._vocab.check_token(token)) for token in list_tokens(tokens))
        return data if as_bytes else data.decode(errors="replace")

    def close(self) -> None:
        """Free the model. Requests still running raise ModelError."""
        self._pipeline.close()

    def __repr__(self) -> str:
        state = "" if self._pipeline.close.alive else ", closed"
        return f"<Model {self._files.model.name} on {self._device}{state}>"

    def _run(self, task: Task[Result], prompt: object, images: Images) -> Result:
        return start(self._pipeline, task, task.read(self._pipeline, prompt, images), blocking=True).result()


class AsyncModel(_Iterating):
    """A Model's methods for async code. None blocks the event loop, and cancelling a task stops its work."""

    def __init__(self, model: Model) -> None:
        """Use `Model.aio`."""
        super().__init__(model._pipeline)
        self._model = model

    generate = awaiting(Model.generate)
    choose = awaiting(Model.choose)
    score = awaiting(Model.score)
    extract = awaiting(Model.extract)
    locate = awaiting(Model.locate)
    prepare = awaiting(Model.prepare)
    encode_image = awaiting(Model.encode_image)

    @overload
    async def generate_batch(
        self,
        requests: Iterable[BatchRequest],
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[Options[T]],
    ) -> list[Reply[T]]: ...

    @overload
    async def generate_batch(
        self, requests: Iterable[BatchRequest], *, return_exceptions: bool, **options: Unpack[Options[T]]
    ) -> list[Reply[T] | Error]: ...

    async def generate_batch(
        self, requests: Iterable[BatchRequest], *, return_exceptions: bool = False, **options: Unpack[Options]
    ) -> list[Any]:
        return await in_thread(partial(_in_order, self._pipeline, requests, return_exceptions, options))

    async def sequence(self) -> Sequence:
        return await in_thread(partial(Sequence, self._pipeline, None))

    @overload
    async def decode_batch(
        self, batch: Mapping[Sequence, Items], *, all_logits: Literal[False] = False
    ) -> Floats: ...

    @overload
    async def decode_batch(
        self, batch: Mapping[Sequence, Items], *, all_logits: Literal[True]
    ) -> list[Floats]: ...

    async def decode_batch(
        self, batch: Mapping[Sequence, Items], *, all_logits: bool = False
    ) -> Floats | list[Floats]:
        return await decode_batch_async(self._pipeline, batch, all_logits)

    async def tokenize(self, text: str, *, special: bool = False) -> list[int]:
        return await in_thread(lambda _: self._model.tokenize(text, special=special))

    @overload
    async def detokenize(self, tokens: Iterable[int], *, as_bytes: Literal[False] = False) -> str: ...

    @overload
    async def detokenize(self, tokens: Iterable[int], *, as_bytes: Literal[True]) -> bytes: ...

    async def detokenize(self, tokens: Iterable[int], *, as_bytes: bool = False) -> str | bytes:
        data = await in_thread(lambda _: self._model.detokenize(tokens, as_bytes=True))
        return data if as_bytes else data.decode(errors="replace")

    async def close(self) -> None:
        await in_thread(lambda _: self._model.close())

    def _run(self, task: Task[Result], prompt: object, images: Images) -> Handle[Result]:
        return start(self._pipeline, task, task.read(self._pipeline, prompt, images))

    def _checked(self, begin: _Begin[Result]) -> _Begin[Result]:
        """Checking may open a file, so here it is left to the thread that makes the first result."""

        def later(group: Job[Any]) -> Generator[Result, None, None]:
            yield from begin(group)

        return later


def _in_order(
    pipeline: Pipeline, requests: Iterable[BatchRequest], keep_errors: bool, options: Options, group: Job[Any]
) -> list[Any]:
    task = task_for(options)
    results = dict(run_each(pipeline, task, requests, group, keep_errors=keep_errors, blocking=True))
    return [results[index] for index in range(len(results))]
