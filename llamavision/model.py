"""Model: the front door."""

import weakref
from collections.abc import Generator, Iterable, Mapping
from functools import partial
from typing import Any, Literal, TypeAlias, overload

import numpy as np
from typing_extensions import Self, Unpack

from llamavision._api.batch import Request, answer_all
from llamavision._api.conversation import Conversation, Overflow
from llamavision._api.pipeline import Requests, in_event_loop
from llamavision._api.question import Question
from llamavision._api.sequence import Sequence, extend
from llamavision._api.stream import Stream
from llamavision._api.watch import Observation, watch
from llamavision._core import Floats, Vocab
from llamavision._families.common.image_processor import Detail
from llamavision._generation.options import Options, Settings
from llamavision._generation.reply import Reply, Stats
from llamavision._media.frame_sources import Watchable
from llamavision._media.images import Channels
from llamavision._prompt.content import Content, Item, Prompt
from llamavision._prompt.encoded_image import EncodedImage
from llamavision._prompt.messages import ImageLike, Images, PromptLike, read_prompt
from llamavision._store import ModelFiles
from llamavision.errors import Error, PromptError

Items: TypeAlias = Prompt | Iterable[int | EncodedImage]


class Model:
    """A loaded model. Any number of threads and tasks may use it at once."""

    def __init__(
        self, requests: Requests, vocab: Vocab, files: ModelFiles, device: str, vision_device: str | None
    ) -> None:
        """Use `llamavision.load`."""
        self._requests = requests
        self._engine = requests.engine
        self._vocab = vocab
        self._files = files
        self._device = device
        self._vision_device = vision_device
        # Also runs when the model is dropped, and at exit.
        self._close = weakref.finalize(self, self._engine.close)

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
    def stats(self) -> Stats:
        return self._engine.stats()

    def generate(self, prompt: PromptLike, images: Images = (), **options: Unpack[Options]) -> Reply:
        """Answer a prompt: a string, a list of strings and images, a list of messages, or a Prompt."""
        return self._stream(prompt, images, Settings.read(options), in_background=False).reply

    def stream(self, prompt: PromptLike, images: Images = (), **options: Unpack[Options]) -> Stream:
        """Like `generate`, piece by piece.

        In an event loop the images are read on another thread, so their errors come when the stream is read.
        """
        return self._stream(prompt, images, Settings.read(options), in_background=in_event_loop())

    @overload
    def generate_batch(
        self,
        requests: Iterable[Request],
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[Options],
    ) -> list[Reply]: ...

    @overload
    def generate_batch(
        self, requests: Iterable[Request], *, return_exceptions: bool, **options: Unpack[Options]
    ) -> list[Reply | Error]: ...

    def generate_batch(
        self, requests: Iterable[Request], *, return_exceptions: bool = False, **options: Unpack[Options]
    ) -> Any:
        """Answer many requests together, in order. Each is a prompt, or a tuple `(prompt, images)`."""
        return answer_all(
            self._requests, requests, Settings.read(options), return_exceptions=return_exceptions
        )

    def choose(
        self,
        prompt: PromptLike,
        images: Images = (),
        *,
        options: Iterable[str],
        detail: Detail = "auto",
        timeout: float | None = None,
    ) -> dict[str, float]:
        """How likely each option is as the start of the answer: best first, summing to 1."""
        settings = Settings.read({"detail": detail, "timeout": timeout})
        return self._requests.choose(
            self._requests.reader(prompt, images, settings.detail), options, settings.timeout
        )

    def chat(self, system: str | None = None, *, overflow: Overflow = "raise") -> Conversation:
        """Start a conversation. With `overflow="drop"` it forgets its oldest turns to fit the context."""
        self._engine.check_usable()
        return Conversation(self._requests, self, system, overflow)

    def watch(
        self,
        source: Watchable,
        prompt: PromptLike,
        *,
        live: bool | None = None,
        channels: Channels = "rgb",
        every: float | None = None,
        reuse: bool = True,
        options: Iterable[str] | None = None,
        **settings: Unpack[Options],
    ) -> Generator[Observation, None, None]:
        """Ask about frame after frame of a camera (its number or device), a stream, a file or an iterable.

        live: drop frames to stay current. This is the default for all but files and lists.
        channels: the order of the colours in an iterable's arrays; "bgr" for OpenCV's.
        every: the seconds between frames. By default 1, or none at all on a live source.
        reuse: while the scene is unchanged, give the last answer again and spare the model.
        options: score these answers, as `choose` does. The other settings are those of `generate`.
        """
        settings["detail"] = "low" if settings.get("detail") is None else settings["detail"]
        question, check = Question(self, options, settings), self._engine.check_usable
        check()
        read_prompt(prompt, (), settings["detail"])
        ask = partial(question.ask, prompt)
        return watch(source, ask, check, live=live, channels=channels, every=every, reuse=reuse)

    def prepare(
        self, prompt: PromptLike, images: Images = (), *, detail: Detail = "auto", raw: bool = False
    ) -> Prompt:
        """The prompt as the model will see it, with its exact length. This runs no model.

        `raw` skips the chat template, and reads control tokens in the text.
        """
        return self._requests.reader(prompt, images, detail, raw=raw)()

    def encode_image(
        self, image: ImageLike, *, detail: Detail = "auto", timeout: float | None = None
    ) -> EncodedImage:
        """Run the vision encoder. The result is accepted wherever an image is."""
        settings = Settings.read({"detail": detail, "timeout": timeout})
        return self._requests.encode(image, settings.detail, settings.timeout)

    def sequence(self) -> Sequence:
        """An empty sequence, for `decode_batch`."""
        return Sequence(self._engine, self)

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
        self._engine.check_usable()
        if not isinstance(batch, Mapping) or not all(
            isinstance(s, Sequence) and s._owner is self for s in batch
        ):
            raise PromptError("decode_batch takes a dict whose keys are this model's sequences.")
        additions = {
            sequence: self._read_items(items, sequence.n_tokens == 0) for sequence, items in batch.items()
        }
        logits = extend(self._engine, additions, all_logits=all_logits)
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
        data = b"".join(self._vocab.piece(self._vocab.checked(token)) for token in _listed(tokens))
        return data if as_bytes else data.decode(errors="replace")

    def close(self) -> None:
        """Free the model. Requests still running raise ModelError."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model {self._files.model.name} on {self._device}{'' if self._close.alive else ', closed'}>"

    def _stream(
        self, prompt: PromptLike, images: Images, settings: Settings, *, in_background: bool
    ) -> Stream:
        read = self._requests.reader(prompt, images, settings.detail, later=in_background)
        generation = self._requests.generate(read, settings, in_background=in_background)
        return Stream(generation, self, self._engine.check_process)

    def _read_items(self, items: Items, at_start: bool) -> Content:
        preparer = self._requests.preparer
        content: list[Item] = []
        for item in [items] if isinstance(items, Prompt | EncodedImage) else _listed(items):
            if isinstance(item, Prompt):
                content += preparer.content(item, at_start=at_start and not content)
            elif isinstance(item, EncodedImage):
                content += preparer.vision.lay_out_encoded(item)
            else:
                content.append(self._vocab.checked(item))
        if not content:
            raise PromptError("Each sequence in a batch needs at least one token.")
        return content


def _listed(tokens: Iterable[Any]) -> list[Any]:
    try:
        if not isinstance(tokens, str | bytes):
            return list(tokens)
    except TypeError:
        pass
    raise PromptError(f"Expected a list of token ids, not {type(tokens).__name__}.")
