"""A conversation: the history that each new question is asked with."""

import threading
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from typing_extensions import Unpack

from llamavision._engine.preparer import Preparer
from llamavision._generation.generation import Generation
from llamavision._generation.options import GenerationParams, Options
from llamavision._generation.reply import Reply
from llamavision._media.documents.document import KeptPage, Page
from llamavision._media.images import is_image_source, read_image
from llamavision._prompt.messages import Message, Part, Picture, Text
from llamavision._prompt.parsing import Images, PromptLike, parse_messages
from llamavision._prompt.prompt import Prompt
from llamavision._requests.pipeline import Pipeline, detach
from llamavision._requests.stream import Stream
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
        self._system = system
        self._history: list[Message] = []
        self._turn: _Turn | None = None
        self._lock = threading.Lock()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the history, in a form that any method takes as a prompt."""
        with self._lock:
            self._commit_turn()
            return [_as_dict(message) for message in _with_system(self._system, self._history)]

    def ask(self, prompt: PromptLike, images: Images = (), **options: Unpack[Options]) -> Reply:
        """Like `Model.generate`, as the next turn."""
        return self._start(prompt, images, options, None).reply

    def stream(self, prompt: PromptLike, images: Images = (), **options: Unpack[Options]) -> Stream:
        """Like `Model.stream`, as the next turn."""
        return self._start(prompt, images, options, self._pipeline.stream_preparer())

    def _start(
        self, prompt: PromptLike, images: Images, options: Options, preparer: Preparer | None
    ) -> Stream:
        params = GenerationParams.parse(options)
        self._pipeline.engine.check_usable()
        given = parse_messages(prompt, images, replace(params.prompt, system=None))
        roles = [message.role for message in given]
        if set(roles[:-1]) - {"tool"} or roles[-1] not in ("user", "tool"):
            raise PromptError("A turn of a conversation is one user message, or the results of tools.")
        question = [detach(message, params.timeout, preparer) for message in given]
        with self._lock:
            self._commit_turn()
            if self._turn:
                raise BusyError("The conversation's last turn is still running. Finish or close it first.")
            turn = _Turn(list(self._history))
            turn.generation = self._pipeline.generate(
                lambda: self._prepare(turn, question, params), params, preparer
            )
            self._turn = turn
        return Stream(turn.generation, self._pipeline)

    def _prepare(self, turn: _Turn, question: list[Message], params: GenerationParams) -> Prompt:
        turn.history += [message.with_parts(map(_with_pixels, message.parts)) for message in question]
        system = self._system if params.system is None else params.system
        size = self._pipeline.engine.context_size
        while True:
            prompt = self._pipeline.builder.build(_with_system(system, turn.history), params.prompt, size)
            fits = prompt.n_tokens + min(params.max_tokens, size // 4) <= size
            # A question is forgotten with all that it led to: calls, results and answers.
            second = next((n for n, one in enumerate(turn.history) if n and one.role == "user"), None)
            if fits or self._overflow == "raise" or second is None:
                return prompt
            del turn.history[:second]

    def _commit_turn(self) -> None:
        if self._turn and self._turn.generation and self._turn.generation.job.done:
            outcome = self._turn.generation.job.future
            if not outcome.exception() and (reply := outcome.result()).finish_reason != "cancelled":
                answer = _answer_message(self._turn.generation.answer(), reply.reasoning)
                self._history = [*self._turn.history, answer]
            self._turn = None


def _with_system(system: str | None, history: list[Message]) -> list[Message]:
    return [Message.of("system", [Text(system)]), *history] if system else history


def _answer_message(answer: Message, reasoning: str) -> Message:
    parts = list(answer.parts)
    # Templates write the space before an answer themselves.
    if parts and isinstance(parts[0], Text):
        parts[0] = Text(parts[0].text.removeprefix(" "))
    return replace(answer, reasoning=reasoning).with_parts(parts)


def _with_pixels(part: Part) -> Part:
    """The history keeps the pixels, as the file may change or be deleted."""
    if isinstance(part, Picture) and isinstance(part.image, Page):
        return part if isinstance(part.image, KeptPage) else replace(part, image=KeptPage(part.image))
    if isinstance(part, Picture) and (isinstance(part.image, str) or is_image_source(part.image)):
        pixels = read_image(part.image)
        pixels.flags.writeable = False
        return replace(part, image=pixels)
    return part


def _as_dict(message: Message) -> dict[str, Any]:
    content: str | list[dict[str, Any]] = message.text()
    if message.pictures or message.part_fields:
        content = [_part_as_dict(part) | dict(message.part_fields) for part in message.parts]
    reasoning = {"reasoning_content": message.reasoning} if message.reasoning else {}
    return {"role": message.role, "content": content, **reasoning, **deepcopy(message.tool_fields())}


def _part_as_dict(part: Part) -> dict[str, Any]:
    if isinstance(part, Picture):
        return {"type": "image", "image": part.image, "detail": part.detail}
    return {"type": "text", "text": part.text}
