"""Chat templates: messages in, the text that the model was trained on out."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NoReturn, TypeAlias

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llamavision._prompt.messages import Message, Picture
from llamavision.errors import ModelError, PromptError

# Stands for an image in rendered text. A lone surrogate, so no valid text can hold it.
IMAGE_MARKER = "\udc01"


@dataclass(frozen=True)
class NamedFormat:
    source: str
    stop: tuple[str, ...] = ()


_VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)

ChatFormat: TypeAlias = Literal["vicuna", "mistral", "chatml"]
CHAT_FORMATS = {
    "vicuna": NamedFormat(
        "{% if messages[0].role != 'system' %}" + _VICUNA_SYSTEM + " {% endif %}"
        "{% for m in messages %}{% if m.role == 'system' %}{{ m.content + ' ' }}"
        "{% elif m.role == 'user' %}{{ 'USER: ' + m.content + ' ' }}"
        "{% else %}{{ 'ASSISTANT: ' + m.content + eos_token }}{% endif %}{% endfor %}ASSISTANT:",
        stop=("USER:", "ASSISTANT:"),
    ),
    "mistral": NamedFormat(
        "{% for m in messages %}{% if m.role == 'user' %}{{ '[INST] ' + m.content + ' [/INST]' }}"
        "{% elif m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}{% endif %}{% endfor %}"
    ),
    "chatml": NamedFormat(
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
        "{{ '<|im_start|>assistant\n' }}",
        stop=("<|im_end|>",),
    ),
}


class ChatTemplate:
    """Templates differ in the messages they understand, so each is probed once, when it is loaded."""

    def __init__(self, source: str, bos: str, eos: str) -> None:
        named = CHAT_FORMATS.get(source, NamedFormat(source))
        self.stop = named.stop
        self._variables = {"bos_token": bos, "eos_token": eos, "add_generation_prompt": True}
        try:
            self._template = _environment().from_string(named.source)
        except Exception as error:
            raise ModelError(
                f"The chat template is not valid Jinja ({error}). Pass chat_template=."
            ) from error

        first, second = {"type": "text", "text": "⁅1⁆"}, {"type": "text", "text": "⁅2⁆"}
        self._takes_strings = "⁅1⁆" in self._probe(("user", "⁅1⁆"))
        listed = self._probe(("user", [first, {"type": "image"}, second]))
        if not self._takes_strings and "⁅1⁆" not in listed:
            raise ModelError(
                "The chat template does not show the user's text. Pass chat_template= as Jinja source, "
                f"or as one of {', '.join(CHAT_FORMATS)}."
            )
        # What the template writes for an image; empty if it drops or moves one, or just prints the list.
        between = listed.partition("⁅1⁆")[2].rpartition("⁅2⁆")[0].strip()
        self.placeholder = "" if "'type'" in listed else between

        self._takes_system = "⁅1⁆" in self._probe(("system", self._text("⁅1⁆")), ("user", self._text("a")))
        turns = self._probe(*((role, self._text("a")) for role in ("user", "assistant", "user")))
        self.opens_with_bos = bool(bos) and turns.startswith(bos) and turns.count(bos) == 1

    def render(self, messages: Sequence[Message]) -> str:
        """The prompt, with IMAGE_MARKER for each picture."""
        if not self._takes_system:
            messages = _fold_system(messages)
        n_pictures = sum(len(message.pictures) for message in messages)
        # Some templates drop image parts from some roles. Then try again with the markers inside the text.
        for typed in [True, False] if self.placeholder else [False]:
            try:
                text = self._render([(message.role, self._content(message, typed)) for message in messages])
            except Exception as error:
                raise PromptError(f"The model's chat template refused these messages: {error}") from error
            if typed:
                text = text.replace(self.placeholder, IMAGE_MARKER)
            if text.count(IMAGE_MARKER) == n_pictures:
                return text
        raise PromptError("The chat template would not show every image. Put images in user messages.")

    def _content(self, message: Message, typed: bool) -> object:
        if typed and message.pictures:
            return [
                {"type": "image"} if isinstance(part, Picture) else {"type": "text", "text": part}
                for part in message.parts
            ]
        return self._text("".join(part if isinstance(part, str) else IMAGE_MARKER for part in message.parts))

    def _text(self, text: str) -> object:
        return text if self._takes_strings else [{"type": "text", "text": text}]

    def _render(self, turns: Sequence[tuple[str, object]]) -> str:
        messages = [{"role": role, "content": content} for role, content in turns]
        return self._template.render(messages=messages, **self._variables)

    def _probe(self, *turns: tuple[str, object]) -> str:
        try:
            return self._render(turns)
        except Exception:
            return ""


def _fold_system(messages: Sequence[Message]) -> list[Message]:
    """For a model with no system role: its text opens the next user message."""
    folded: list[Message] = []
    for message in messages:
        if message.role == "system":
            message = Message("user", message.parts)
        if folded and folded[-1].role == message.role == "user":
            message = Message.of("user", [*folded.pop().parts, "\n\n", *message.parts])
        folded.append(message)
    return folded


class _GenerationTag(Extension):
    """transformers' `{% generation %}` block, which only matters in training."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> ImmutableSandboxedEnvironment:
    """Templates come with downloaded files, so they run sandboxed. They get transformers' helpers."""

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    def to_json(value: object, **options: Any) -> str:
        # `ensure_ascii` would turn the marker that escapes special tokens into plain text.
        options["ensure_ascii"] = False
        return json.dumps(value, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(
        raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form)
    )
    return environment
