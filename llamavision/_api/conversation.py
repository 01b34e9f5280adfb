"""A conversation: the history that each new question is asked with."""

import threading
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from typing_extensions import Unpack

from llamavision._api.pipeline import Pipeline
from llamavision._api.stream import Stream
from llamavision._generation.generation import Generation
from llamavision._generation.options import GenerationParams, Options
from llamavision._generation.reply import Reply
from llamavision._media.images import is_image_source, read_image
from llamavision._prompt.messages import Images, Message, Part, Picture, PromptLike, parse_messages
from llamavision._prompt.prompt import Prompt
from llamavision.errors import BusyError, PromptError

Overflow: TypeAlias = Literal["raise", "drop"]


@dataclass
class _Turn:
    """A running turn. `history` includes its question, and replaces the conversation's if it succeeds."""

    history: list[Message]
    generation: Generation | None = None


class Conversation:
    """Earlier turns are not computed again. A turn that fails or is cancelled leaves no trace."""

    def __init__(self, pipeline: Pipeline, system: str | None, overflow: Overflow) -> None:
        """Use `Model.chat`."""
        if not isinstance(overflow, str) or overflow not in ("raise", "drop"):
            raise PromptError(f"overflow is 'raise' or 'drop', not {overflow!r:.60}.")
        if not isinstance(system, str | None):
            raise PromptError(f"The system message is a string, not {type(system).__name__}.")
        self._pipeline = pipeline
        self._overflow = overflow
        self._system = [Message.of("system", [system])] if system else []
        self._history: list[Message] = []
        self._turn: _Turn | None = None
        self._lock = threading.Lock()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the history, in a form that any method takes as a prompt."""
        with self._lock:
            self._commit_turn()
            return [_as_dict(message) for message in [*self._system, *self._history]]

    def ask(self, prompt: PromptLike, images: Images = (), **options: Unpack[Options]) -> Reply:
        """Like `Model.generate`, as the next turn."""
        return self._start(prompt, images, options, None).reply

    def stream(self, prompt: PromptLike, images: Images = (), **options: Unpack[Options]) -> Stream:
        """Like `Model.stream`, as the next turn."""
        return self._start(prompt, images, options, self._pipeline.stream_executor())

    def _start(
        self, prompt: PromptLike, images: Images, options: Options, executor: Executor | None
    ) -> Stream:
        params = GenerationParams.parse(options)
        self._pipeline.engine.check_usable()
        question, *others = parse_messages(prompt, images, params.detail)
        if others or question.role != "user":
            raise PromptError("A turn of a conversation is one user message.")
        question = question.snapshot() if executor else question
        with self._lock:
            self._commit_turn()
            if self._turn:
                raise BusyError("The conversation's last turn is still running. Finish or close it first.")
            turn = _Turn(list(self._history))
            turn.generation = self._pipeline.generate(
                lambda: self._prepare(turn, question, params.max_tokens), params, executor
            )
            self._turn = turn
        return Stream(turn.generation, self._pipeline)

    def _prepare(self, turn: _Turn, question: Message, max_tokens: int) -> Prompt:
        turn.history.append(Message(question.role, tuple(map(_with_pixels, question.parts))))
        size = self._pipeline.engine.context_size
        while True:
            prompt = self._pipeline.builder.build([*self._system, *turn.history], size)
            fits = prompt.n_tokens + min(max_tokens, size // 4) <= size
            if fits or self._overflow == "raise" or len(turn.history) == 1:
                return prompt
            del turn.history[:2]

    def _commit_turn(self) -> None:
        if self._turn and self._turn.generation and self._turn.generation.job.done:
            outcome = self._turn.generation.job.future
            if not outcome.exception() and (reply := outcome.result()).finish_reason != "cancelled":
                # Templates write the space before an answer themselves.
                self._history = [*self._turn.history, Message.of("assistant", [reply.text.removeprefix(" ")])]
            self._turn = None


def _with_pixels(part: Part) -> Part:
    """The history keeps the pixels, as the file may change or be deleted."""
    if isinstance(part, Picture) and (isinstance(part.image, str) or is_image_source(part.image)):
        pixels = read_image(part.image)
        pixels.flags.writeable = False
        return replace(part, image=pixels)
    return part


def _as_dict(message: Message) -> dict[str, Any]:
    if not message.pictures:
        return {"role": message.role, "content": "".join(map(str, message.parts))}
    parts = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part.image, "detail": part.detail}
        for part in message.parts
    ]
    return {"role": message.role, "content": parts}
