"""A conversation: the history that each new question is asked with."""

import threading
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from typing_extensions import Unpack

from llamavision._api.pipeline import Requests, in_event_loop
from llamavision._api.stream import Stream
from llamavision._generation.generation import Generation
from llamavision._generation.options import Options, Settings
from llamavision._generation.reply import Reply
from llamavision._media.images import is_image_source, read_image
from llamavision._prompt.content import Prompt
from llamavision._prompt.messages import Images, Message, Part, Picture, PromptLike, detach, read_prompt
from llamavision.errors import BusyError, PromptError

Overflow: TypeAlias = Literal["raise", "drop"]


@dataclass
class _Turn:
    """A question under way, and what the history becomes if it is answered."""

    history: list[Message]
    generation: Generation | None = None


class Conversation:
    """Earlier turns are not computed again. A turn that fails or is cancelled leaves no trace."""

    def __init__(self, requests: Requests, owner: object, system: str | None, overflow: Overflow) -> None:
        """Use `Model.chat`."""
        if not isinstance(overflow, str) or overflow not in ("raise", "drop"):
            raise PromptError(f"overflow is 'raise' or 'drop', not {overflow!r:.60}.")
        if not isinstance(system, str | None):
            raise PromptError(f"The system message is a string, not {type(system).__name__}.")
        self._requests = requests
        self._owner = owner  # keeps the model open
        self._overflow = overflow
        self._system = [Message.of("system", [system])] if system else []
        self._history: list[Message] = []
        self._turn: _Turn | None = None
        self._lock = threading.Lock()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the history, in a form that any method takes as a prompt."""
        with self._lock:
            self._settle()
            return [_as_dict(message) for message in [*self._system, *self._history]]

    def ask(self, prompt: PromptLike, images: Images = (), **options: Unpack[Options]) -> Reply:
        """Like `Model.generate`, as the next turn."""
        return self._start(prompt, images, Settings.read(options), in_background=False).reply

    def stream(self, prompt: PromptLike, images: Images = (), **options: Unpack[Options]) -> Stream:
        """Like `Model.stream`, as the next turn."""
        return self._start(prompt, images, Settings.read(options), in_background=in_event_loop())

    def _start(
        self, prompt: PromptLike, images: Images, settings: Settings, *, in_background: bool
    ) -> Stream:
        engine = self._requests.engine
        engine.check_usable()
        question, *others = read_prompt(prompt, images, settings.detail)
        if others or question.role != "user":
            raise PromptError("A turn of a conversation is one user message.")
        question = detach(question) if in_background else question
        with self._lock:
            self._settle()
            if self._turn:
                raise BusyError("The conversation's last turn is still running. Finish or close it first.")
            turn = _Turn(list(self._history))
            turn.generation = self._requests.generate(
                lambda: self._prepare(turn, question, settings.max_tokens),
                settings,
                in_background=in_background,
            )
            self._turn = turn
        return Stream(turn.generation, self._owner, engine.check_process)

    def _prepare(self, turn: _Turn, question: Message, max_tokens: int) -> Prompt:
        turn.history.append(Message(question.role, tuple(map(_with_pixels, question.parts))))
        size = self._requests.engine.context_size
        while True:
            prompt = self._requests.preparer.prepare([*self._system, *turn.history], size)
            fits = prompt.n_tokens + min(max_tokens, size // 4) <= size
            if fits or self._overflow == "raise" or len(turn.history) == 1:
                return prompt
            del turn.history[:2]

    def _settle(self) -> None:
        if self._turn and self._turn.generation and self._turn.generation.job.done:
            outcome = self._turn.generation.job.future
            if not outcome.exception() and (reply := outcome.result()).finish_reason != "cancelled":
                # Templates write the space before an answer themselves.
                self._history = [*self._turn.history, Message.of("assistant", [reply.text.removeprefix(" ")])]
            self._turn = None


def _with_pixels(part: Part) -> Part:
    """The history keeps what the model saw, whatever becomes of the file."""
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
