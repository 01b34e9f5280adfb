"""The Model that `load` returns. Its methods hand their work to `_requests`."""

from collections.abc import Generator, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, TypeAlias, cast, overload

import numpy as np
from typing_extensions import Self, Unpack

from llamavision._constraints.tools import Tools
from llamavision._core import Floats
from llamavision._engine.engine import Stats
from llamavision._engine.preparer import Preparer
from llamavision._families.common.family import PageFormat
from llamavision._families.common.image_processor import Detail
from llamavision._generation.options import GenerationParams, Options
from llamavision._generation.reply import Reply
from llamavision._gguf.model_files import ModelFiles
from llamavision._media.documents.document import Document, Page, PageNumbers
from llamavision._media.frame_sources import WatchSource
from llamavision._media.images import Channels, ImageSource
from llamavision._prompt.encoded_image import EncodedImage
from llamavision._prompt.messages import ImageLike
from llamavision._prompt.parsing import Images, PromptLike
from llamavision._prompt.prompt import Prompt
from llamavision._requests.batch import CONCURRENCY, BatchRequest, answer_batch
from llamavision._requests.conversation import Conversation, Overflow
from llamavision._requests.pipeline import Pipeline
from llamavision._requests.sequence import Items, Sequence, decode_batch, list_tokens
from llamavision._requests.stream import Stream
from llamavision._requests.submitter import Answer, Submitter
from llamavision._requests.watch import Watch, observe
from llamavision._tasks.boxes import Region
from llamavision._tasks.extract.results import Extraction
from llamavision._tasks.locate import locate
from llamavision._tasks.parse.parser import parse_document
from llamavision._tasks.parse.results import Box, ParsedPage
from llamavision.errors import Error, PromptError

Schema: TypeAlias = Mapping[str, Any] | type


class Model:
    """A loaded model. Any number of threads and tasks may use it at once."""

    def __init__(self, pipeline: Pipeline, files: ModelFiles, device: str, vision_device: str | None) -> None:
        """Use `llamavision.load`."""
        self._pipeline = pipeline
        self._engine = pipeline.engine
        self._vocab = pipeline.vocab
        self._files = files
        self._device = device
        self._vision_device = vision_device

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
        """What the model writes for `parse`: "doctags", which has blocks and their boxes, or "markdown"."""
        return self._pipeline.builder.family.page_task.format

    @property
    def stats(self) -> Stats:
        return self._engine.stats()

    def generate(self, prompt: PromptLike, images: Images = (), **options: Unpack[Options]) -> Reply:
        """Answer a prompt: a string, a list of strings and images, a list of messages, or a Prompt."""
        return self._stream(prompt, images, options, None).reply

    def stream(self, prompt: PromptLike, images: Images = (), **options: Unpack[Options]) -> Stream:
        """Like `generate`, piece by piece.

        In an event loop the images are read on another thread, so their errors come when the stream is read.
        """
        return self._stream(prompt, images, options, self._pipeline.stream_preparer())

    @overload
    def generate_batch(
        self,
        requests: Iterable[BatchRequest],
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[Options],
    ) -> list[Reply]: ...

    @overload
    def generate_batch(
        self, requests: Iterable[BatchRequest], *, return_exceptions: bool, **options: Unpack[Options]
    ) -> list[Reply | Error]: ...

    def generate_batch(
        self, requests: Iterable[BatchRequest], *, return_exceptions: bool = False, **options: Unpack[Options]
    ) -> Any:
        """Answer many requests together, in order. Each is a prompt, or a tuple `(prompt, images)`."""
        submitter = Submitter(self._pipeline, options)
        # Not threaded, because an iterator may overwrite a file between requests.
        results = dict(answer_batch(submitter, requests, CONCURRENCY, return_exceptions, threaded=False))
        return [results[index] for index in range(len(results))]

    @overload
    def generate_each(
        self,
        requests: Iterable[BatchRequest],
        *,
        concurrency: int = CONCURRENCY,
        return_exceptions: bool = False,
        options: Iterable[str] | None = None,
        extract: None = None,
        **settings: Unpack[Options],
    ) -> Generator[tuple[int, Reply | dict[str, float] | Error], None, None]: ...

    @overload
    def generate_each(
        self,
        requests: Iterable[Images],
        *,
        concurrency: int = CONCURRENCY,
        return_exceptions: bool = False,
        extract: Schema,
        **settings: Unpack[Options],
    ) -> Generator[tuple[int, Extraction | Error], None, None]: ...

    def generate_each(
        self,
        requests: Iterable[BatchRequest] | Iterable[Images],
        *,
        concurrency: int = CONCURRENCY,
        return_exceptions: bool = False,
        options: Iterable[str] | None = None,
        extract: Schema | None = None,
        **settings: Unpack[Options],
    ) -> Generator[tuple[int, Answer | Error], None, None]:
        """A lazy `generate_batch`: yields `(index, result)` as requests finish. Closing it cancels the rest.

        concurrency: how many requests run at once. Their paths and URLs are read on other threads.
        options: score these answers, as `choose` does, and yield the scores in place of a reply.
        extract: yield this schema's fields, as `extract` does. A request is then only its images.
        """
        submitter = Submitter(self._pipeline, settings, options=options, extract=extract)
        return answer_batch(submitter, requests, concurrency, return_exceptions, threaded=True)

    def choose(
        self,
        prompt: PromptLike,
        images: Images = (),
        *,
        options: Iterable[str],
        detail: Detail = "auto",
        system: str | None = None,
        template_variables: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> dict[str, float]:
        """How likely each option is as the start of the answer: best first, summing to 1. Nothing reasons."""
        shaping = {"detail": detail, "system": system, "template_variables": template_variables}
        params = GenerationParams.parse({**shaping, "thinking": False, "timeout": timeout})
        build = self._pipeline.lazy_prompt(prompt, images, params.prompt, params.timeout)
        return self._pipeline.choose(build, options, params.timeout, None).result()

    def extract(
        self,
        images: Images,
        *,
        schema: Schema,
        detail: Detail = "auto",
        system: str | None = None,
        template_variables: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
        timeout: float | None = None,
    ) -> Extraction:
        """Ask for each field of a class or a JSON Schema on its own, by its description or else its name.

        max_tokens: the longest answer for one field; 256 by default.
        """
        if schema is None:
            raise PromptError("extract needs a schema: a dataclass, a pydantic model or a JSON Schema.")
        shaping = {"detail": detail, "system": system, "template_variables": template_variables}
        given = {**shaping, "max_tokens": max_tokens, "timeout": timeout}
        start = Submitter(self._pipeline, given, extract=schema, grouped=False).prepare(None, images)
        return cast(Extraction, start().result())

    def locate(
        self,
        what: str,
        image: ImageSource | Document,
        *,
        detail: Detail = "auto",
        max_tokens: int | None = None,
        timeout: float | None = None,
    ) -> list[Box]:
        """A box around each match for `what`, in the pixels of the upright picture. There may be none.

        It raises ModelError for a model that was not trained to point.
        """
        return locate(
            self._pipeline, what, image, {"detail": detail, "max_tokens": max_tokens, "timeout": timeout}
        )

    def chat(self, system: str | None = None, *, overflow: Overflow = "raise") -> Conversation:
        """Start a conversation. With `overflow="drop"` it forgets its oldest turns to fit the context."""
        self._engine.check_usable()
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
        options: Iterable[str] | None = None,
        extract: Schema | None = None,
        **settings: Unpack[Options],
    ) -> Watch:
        """Ask about frame after frame of a camera (its number or device), a stream, a file or an iterable.

        live: drop frames to stay current. This is the default for all but files and lists.
        channels: the order of the colours in an iterable's arrays; "bgr" for OpenCV's.
        every: the seconds between frames. By default 1, or none at all on a live source.
        reuse: while the scene is unchanged, give the last answer again without running the model.
        region: look only at this part of each frame: a Box, or `(left, top, right, bottom)` in pixels.
        options: score these answers, as `choose` does. The other settings are those of `generate`.
        extract: in place of a prompt, ask for this schema's fields, as `extract` does.
        """
        settings["detail"] = "low" if settings.get("detail") is None else settings["detail"]
        submitter = Submitter(self._pipeline, settings, options=options, extract=extract)
        return Watch(observe(submitter, source, prompt, live, channels, every, reuse, region))

    def parse(
        self,
        source: Document | list[Page] | ImageSource,
        *,
        pages: PageNumbers | None = None,
        ordered: bool = True,
        **options: Unpack[Options],
    ) -> Generator[ParsedPage, None, None]:
        """Read a document or a picture into Markdown, page by page. Closing the generator cancels the rest.

        pages: which to read, counted from 1, as for `Document`.
        ordered: with False, a page comes as soon as it is finished, even before an earlier one.
        A page that cannot be finished gives a warning and has an `error`, and the others go on.
        """
        return parse_document(self._pipeline, source, pages, ordered, options)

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

        `raw` skips the chat template, and reads control tokens in the text.
        """
        shaping = {"detail": detail, "system": system, "template_variables": template_variables}
        params = GenerationParams.parse({**shaping, "thinking": thinking, "tools": tools})
        return self._pipeline.lazy_prompt(prompt, images, replace(params.prompt, raw=bool(raw) or None))()

    def encode_image(
        self, image: ImageLike, *, detail: Detail = "auto", timeout: float | None = None
    ) -> EncodedImage:
        """Run the vision encoder. The result is accepted wherever an image is."""
        params = GenerationParams.parse({"detail": detail, "timeout": timeout})
        return self._pipeline.encode(image, params.detail, params.timeout)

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
        """Append to each sequence a Prompt, or token ids and EncodedImages. If it fails, none has changed.

        Returns each one's last logits, as sequences by vocabulary; with `all_logits`, an array for each
        sequence, with a row for every token added.
        """
        logits = decode_batch(self._pipeline, batch, all_logits=all_logits)
        return logits if all_logits else np.concatenate([np.empty((0, self.vocab_size), np.float32), *logits])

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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "" if self._pipeline.close.alive else ", closed"
        return f"<Model {self._files.model.name} on {self._device}{state}>"

    def _stream(
        self, prompt: PromptLike, images: Images, options: Options, preparer: Preparer | None
    ) -> Stream:
        params = GenerationParams.parse(options)
        build = self._pipeline.lazy_prompt(prompt, images, params.prompt, params.timeout, preparer)
        return Stream(self._pipeline.generate(build, params, preparer), self._pipeline)
