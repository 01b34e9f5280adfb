"""A conversation: the history that each new question is asked with."""

import threading
from bisect import bisect_left
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal, TypeAlias

from typing_extensions import Unpack

from llamavision._engine.job import Job
from llamavision._generation.generation import Generation
from llamavision._generation.options import GenerationParams, Options
from llamavision._generation.reply import Reply, T
from llamavision._media.documents.document import KeptPage, Page
from llamavision._media.images import ImageSource, read_image, shared_snapshot
from llamavision._prompt.messages import Message, Part, Picture, Text
from llamavision._prompt.parsing import Images, PromptLike, parse_messages
from llamavision._prompt.prompt import Prompt
from llamavision._requests.handle import is_in_event_loop
from llamavision._requests.stream import Stream
from llamavision._tasks.ask import Ask
from llamavision._tasks.task import Pipeline
from llamavision.errors import BusyError, PromptError

Overflow: TypeAlias = Literal["raise", "drop"]


@dataclass
class _Turn:
    """A running turn. `history` includes its question, and replaces the conversation's if it succeeds."""

    history: list[Message]
    answer: tuple[Job[Reply], Generation] | None = None


class Conversation:
    """A chat that remembers its turns, and does not compute them again for each new question.

    A turn that fails or is cancelled is left out of the history.
    """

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

    def ask(self, prompt: PromptLike, images: Images = (), **options: Unpack[Options[T]]) -> Reply[T]:
        """Like `Model.generate`, as the next turn."""
        return self._start(prompt, images, options, blocking=True).reply

    def stream(self, prompt: PromptLike, images: Images = (), **options: Unpack[Options[T]]) -> Stream[T]:
        """Like `Model.stream`, as the next turn."""
        return self._start(prompt, images, options, blocking=not is_in_event_loop())

    def _start(self, prompt: PromptLike, images: Images, options: Options[T], *, blocking: bool) -> Stream[T]:
        params = GenerationParams.parse(options)
        self._pipeline.engine.check_usable()
        given = parse_messages(prompt, images, replace(params.prompt, system=None))
        roles = [message.role for message in given]
        if set(roles[:-1]) - {"tool"} or roles[-1] not in ("user", "tool"):
            raise PromptError("A turn of a conversation is one user message, or the results of tools.")
        question = [message.map_images(shared_snapshot) for message in given]
        with self._lock:
            self._commit_turn()
            if self._turn:
                raise BusyError("The conversation's last turn is still running. Finish or close it first.")
            turn = _Turn(list(self._history))
            build = partial(self._prepare, turn, question, params)
            stream = Stream[T](self._pipeline, Ask(params), build, blocking=blocking)
            # The turn must not hold the stream, so that dropping the stream cancels the turn.
            turn.answer, self._turn = (stream._handle.job, stream._generation), turn
        return stream

    def _prepare(self, turn: _Turn, question: list[Message], params: GenerationParams) -> Prompt:
        history = [*turn.history, *(message.map_images(_kept) for message in question)]
        system = self._system if params.prompt.system is None else params.prompt.system
        size = self._pipeline.engine.context_size
        room = size - min(params.max_tokens or size, size // 4)

        def build(first: int) -> Prompt:
            return self._pipeline.builder.build(_with_system(system, history[first:]), params.prompt, size)

        first, prompt = 0, build(0)
        if prompt.n_tokens > room and self._overflow == "drop":
            # A question is forgotten with all that it led to: calls, results and answers.
            starts = [n for n, message in enumerate(history) if not n or message.role == "user"]
            first = _first_to_keep(starts, cache(lambda start: build(start).n_tokens), room)
            prompt = build(first)
        turn.history = history[first:]
        return prompt

    def _commit_turn(self) -> None:
        if self._turn and self._turn.answer and self._turn.answer[0].done:
            job, generation = self._turn.answer
            if not job.future.exception() and (reply := job.future.result()).finish_reason != "cancelled":
                self._history = [*self._turn.history, _answer_message(generation.answer(), reply.reasoning)]
            self._turn = None


def _first_to_keep(starts: list[int], count_from: Callable[[int], int], room: int) -> int:
    """The index of the oldest message to keep, when the history must be cut to fit `room`.

    After a cut, all that is kept must be computed again. So this frees up to half of the room for later
    turns, rather than cutting at every turn.
    """
    half_full = (count_from(starts[-1]) + room) / 2
    n_to_fit = bisect_left(starts, True, key=lambda start: count_from(start) <= room)
    n_to_half = bisect_left(starts, True, key=lambda start: count_from(start) < half_full) - 1
    return starts[min(max(n_to_fit, n_to_half), len(starts) - 1)]


def _with_system(system: str | None, history: list[Message]) -> list[Message]:
    return [Message.of("system", [Text(system)]), *history] if system else history


def _answer_message(answer: Message, reasoning: str) -> Message:
    parts = list(answer.parts)
    # Templates write the space before an answer themselves.
    if parts and isinstance(parts[0], Text):
        parts[0] = Text(parts[0].text.removeprefix(" "))
    return replace(answer, reasoning=reasoning).with_parts(parts)


def _kept(image: ImageSource) -> ImageSource:
    """The history keeps the pixels, as the file may change or be deleted."""
    if isinstance(image, Page):
        return image if isinstance(image, KeptPage) else KeptPage(image)
    pixels = read_image(image)
    pixels.flags.writeable = False
    return pixels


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
