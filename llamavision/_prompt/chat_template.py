"""Chat templates: messages in, the text that the model was trained on out."""

import json
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import groupby
from typing import Any, Literal, NoReturn, TypeAlias

from jinja2 import Undefined, UndefinedError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from typing_extensions import Self

from llamavision._cancellation import check_cancelled
from llamavision._prompt.messages import PART_FIELDS, Message, Picture, Role, Text
from llamavision._prompt.prompt import THINKING_SWITCHES
from llamavision._prompt.reasoning_formats import find_formats
from llamavision.errors import ModelError, PromptError


@dataclass(frozen=True)
class NamedFormat:
    source: str
    stop: tuple[str, ...] = ()


_VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)

ChatFormat: TypeAlias = Literal["vicuna", "mistral", "chatml"]
# The templates that go by a name, for models whose files have none.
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


# Stands for an image in rendered text. A lone surrogate, so no valid text can hold it.
IMAGE_MARKER = "\udc01"

_PIECES_PER_CHECK = 64
_FIRST, _SECOND = "⁅1⁆", "⁅2⁆"


class ChatTemplate:
    """Templates differ in the messages they understand, so each is probed once, when it is loaded."""

    def __init__(self, source: str, bos: str, eos: str, special_tokens: Container[str]) -> None:
        source = source.removeprefix("\ufeff")  # the byte-order mark, which `Path.read_text` keeps
        named = CHAT_FORMATS.get(source, NamedFormat(source))
        try:
            self._template = jinja_environment().from_string(named.source)
        except Exception as error:
            raise ModelError(
                f"The chat template is not valid Jinja ({error}). Pass chat_template=."
            ) from error
        self._variables = {"bos_token": bos, "eos_token": eos, "add_generation_prompt": True}
        self._part_fields = [name for name in PART_FIELDS if name in named.source]

        self._string_roles = self._probe_string_roles()
        # Some templates refuse an answer that has no field for reasoning.
        self._needs_reasoning = False
        if not self._probe(self._exchange("a")):
            self._needs_reasoning = True
        if not self._shows(["user"]):
            raise ModelError(
                "The chat template does not show the user's text. Pass chat_template= as Jinja source, "
                f"or as one of {', '.join(CHAT_FORMATS)}."
            )
        # What the template writes for an image. It is empty if the template drops or moves images, or prints
        # the list of parts as it is.
        self.placeholder = self._probe_placeholder()
        self._turn_order = TurnOrder.probe(self._shows, empty_answer=bool(self._probe(self._exchange(""))))
        # Llama 3.2 Vision's first template refuses a system message in a prompt that has a picture.
        shown = self._probe([self._turn("system", _FIRST), self._listed_turn("user", [None, "a"])])
        takes_system = self._turn_order.system and (_FIRST in shown or not self.placeholder)
        self._turn_order_with_pictures = replace(self._turn_order, system=takes_system)
        turns = self._probe(self._exchange("a"))
        # A config file is valid Jinja too, and would put its quotes and escapes in every prompt.
        if '"chat_template"' in turns:
            raise ModelError('The chat template is a whole JSON file. Pass only its "chat_template" string.')
        self.opens_with_bos = bool(bos) and turns.startswith(bos) and turns.count(bos) == 1

        # Some templates put their markers together from pieces, so the source alone may not show them.
        reasoned = self._probe([self._turn("user", "a"), self._turn("assistant", "a") | _reasoning("a")])
        self.reasoning_formats = find_formats(named.source + reasoned, special_tokens)
        self.thinks_by_default = self._probe_default_thinking()
        self._stripped_formats = [
            form
            for form in self.reasoning_formats
            if _FIRST not in self._probe(self._exchange(f"{form.opening}{_FIRST}{form.closing}a"))
        ]
        self.stop = (*named.stop, *(form.answer_end for form in self.reasoning_formats if form.answer_end))

    def switches(self, thinking: bool) -> dict[str, object]:
        """The variables that turn reasoning on or off."""
        variables: dict[str, object] = dict.fromkeys(THINKING_SWITCHES, thinking)
        for form in self.reasoning_formats:
            variables |= form.on if thinking else form.off
        return variables

    def split_reasoning(self, message: Message) -> Message:
        """Takes a leading block of reasoning out of an answer, as the template would."""
        if message.role == "assistant" and message.reasoning is None and not message.pictures:
            for form in self._stripped_formats:
                block, found, answer = message.text().lstrip().partition(form.end)
                if found and block.startswith(form.start):
                    reasoning = block.removeprefix(form.start).strip()
                    return replace(message, reasoning=reasoning).with_parts([Text(answer.lstrip("\n"))])
        return message

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The prompt, with IMAGE_MARKER for each picture."""
        n_pictures = sum(len(message.pictures) for message in messages)
        has_both = n_pictures and any(message.role == "system" for message in messages)
        messages = (self._turn_order_with_pictures if has_both else self._turn_order).arrange(messages)
        # Some templates drop image parts from some roles. Then try again with the markers inside the text.
        for typed in [True, False] if self.placeholder else [False]:
            turns = [self._as_turn(message, typed, variables) for message in messages]
            try:
                text = self._render(turns, variables)
            except Exception as error:
                raise _refusal(error) from error
            if typed:
                text = text.replace(self.placeholder, IMAGE_MARKER)
            if text.count(IMAGE_MARKER) == n_pictures:
                return text
        raise PromptError("The chat template would not show every image. Put images in user messages.")

    def _as_turn(self, message: Message, typed: bool, variables: Mapping[str, Any]) -> dict[str, Any]:
        fields = {name: message.part_fields.get(name, variables.get(name)) for name in self._part_fields}
        if message.role == "user" and None in fields.values():
            raise PromptError(
                f"This model needs {' and '.join(fields)}, in template_variables or in the message's part."
            )
        turn = self._turn(message.role, message.text(IMAGE_MARKER), fields)
        # Templates that place a user's images mostly take only text from a tool.
        if typed and message.pictures and message.role != "tool":
            parts = [None if isinstance(part, Picture) else part.text for part in message.parts]
            turn = self._listed_turn(message.role, parts, fields)
        return turn | (_reasoning(message.reasoning) if message.reasoning else {}) | message.tool_fields()

    def _turn(self, role: Role, text: str, fields: Mapping[str, Any] | None = None) -> dict[str, Any]:
        as_string = role in self._string_roles
        turn = {"role": role, "content": text} if as_string else self._listed_turn(role, [text], fields)
        return turn | (_reasoning("") if role == "assistant" and self._needs_reasoning else {})

    def _listed_turn(
        self, role: Role, parts: Sequence[str | None], fields: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """A message whose content is a list of parts, where None stands for an image.

        Probes pass no `fields`, so each field gets a language code that every template knows.
        """
        fields = fields or dict.fromkeys(self._part_fields, "en")
        typed = [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]
        return {"role": role, "content": [{**part, **fields} for part in typed]}

    def _render(self, turns: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        pieces = []
        # Some templates take quadratic time in the number of messages, so rendering can be cancelled.
        for piece in self._template.generate({**self._variables, **variables, "messages": turns}):
            pieces.append(piece)
            if len(pieces) % _PIECES_PER_CHECK == 0:
                check_cancelled()
        return "".join(pieces)

    def _probe(self, turns: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None) -> str:
        """The rendered turns, or "" if the template refuses them. Variables that it needs are set to ""."""
        variables = variables or {}
        try:
            return self._render(turns, variables)
        except Exception as error:
            name = _undefined_name(error)
            return self._probe(turns, {**variables, name: ""}) if name and name not in variables else ""

    def _exchange(self, answer: str) -> list[dict[str, Any]]:
        return [self._turn("user", "a"), self._turn("assistant", answer), self._turn("user", "a")]

    def _shows(self, roles: Sequence[Role]) -> bool:
        texts = [f"⁅{number}⁆" for number in range(len(roles))]
        rendered = self._probe(list(map(self._turn, roles, texts)))
        return all(text in rendered for text in texts)

    def _probe_string_roles(self) -> set[Role]:
        """The roles whose text the template takes as a string, and not as a list of parts."""
        if _FIRST in self._probe([{"role": "user", "content": _FIRST}]):
            return {"system", "user", "assistant", "tool"}
        question = self._listed_turn("user", ["a"])
        answered = self._probe([question, self._listed_turn("assistant", [_FIRST]), question])
        return set() if _FIRST in answered else {"assistant"}

    def _probe_placeholder(self) -> str:
        if listed := self._probe([self._listed_turn("user", [_FIRST, None, _SECOND])]):
            return "" if "'type'" in listed else listed.partition(_FIRST)[2].rpartition(_SECOND)[0].strip()
        # Some templates take only one part. The placeholder is then the tag that an image gets and text
        # lacks.
        image, text = (self._probe([self._listed_turn("user", [part])]) for part in (None, "a"))
        tags = [tag for tag in re.findall(r"<[^<>\s]+>", image) if tag not in text]
        return tags[0] if len(tags) == 1 and text else ""

    def _probe_default_thinking(self) -> bool:
        question = [self._turn("user", "a")]
        default, on, off = (self._probe(question, v) for v in ({}, self.switches(True), self.switches(False)))
        # With no switch, a template may open the block itself, or ask for one in its system prompt.
        return default == on and any(
            on != off or form.direct or (form.start in on and not form.is_closed_by(on))
            for form in self.reasoning_formats
        )


def _reasoning(text: str) -> dict[str, str]:
    """A message's reasoning, under both of the names that transformers gives it."""
    return {"reasoning_content": text, "thinking": text}


def _refusal(error: Exception) -> PromptError:
    # The template may quote a caller's text, with the lone surrogates that escape it.
    reason = str(error).encode(errors="ignore").decode()
    hint = ". Give it in template_variables." if _undefined_name(error) else ""
    return PromptError(f"The model's chat template refused these messages: {reason:.500}{hint}")


def _undefined_name(error: Exception) -> str | None:
    found = isinstance(error, UndefinedError) and re.fullmatch(r"'(\w+)' is undefined", str(error))
    return found[1] if found else None


@dataclass(frozen=True)
class TurnOrder:
    """Which orders of roles a template takes. Messages that it would refuse or drop are rearranged."""

    system: bool
    several_systems: bool
    late_system: bool
    repeats: bool
    greeting: bool
    empty_answer: bool

    @classmethod
    def probe(cls, shows: Callable[[Sequence[Role]], bool], *, empty_answer: bool) -> Self:
        """`shows` says whether the template shows every message of a conversation with these roles."""
        system = shows(["system", "user"])
        return cls(
            system=system,
            several_systems=shows(["system", "system", "user"]),
            late_system=shows(["system", "user", "assistant", "system", "user"]),
            repeats=shows(["user", "user", "assistant", "assistant", "user"]),
            greeting=shows(["assistant", "user"]) and (not system or shows(["system", "assistant", "user"])),
            empty_answer=empty_answer,
        )

    def arrange(self, messages: Sequence[Message]) -> list[Message]:
        if not self.empty_answer:
            messages = [one for one in messages if one.parts or one.tool_calls or one.role != "assistant"]
        n_leading = next((n for n, one in enumerate(messages) if one.role != "system"), len(messages))
        n_leading = n_leading if self.system else 0
        leading, turns = list(messages[:n_leading]), list(messages[n_leading:])
        if not self.several_systems:
            leading = _merge_neighbours(leading, ["system"])
        if not self.system or (not self.late_system and any(turn.role == "system" for turn in turns)):
            # The system's text opens the next user message.
            turns = [replace(turn, role="user") if turn.role == "system" else turn for turn in turns]
            turns = _merge_neighbours(turns, ["user"])
        if not self.repeats:
            turns = _merge_neighbours(turns, ["user", "assistant"])
        if not self.greeting and turns and turns[0].role == "assistant":
            turns.insert(0, Message("user"))
        return leading + turns


def _merge_neighbours(messages: Sequence[Message], roles: Sequence[Role]) -> list[Message]:
    merged: list[Message] = []
    for role, run in groupby(messages, key=lambda message: message.role):
        neighbours = list(run)
        merged += [_merge(neighbours)] if role in roles else neighbours
    return merged


def _merge(run: Sequence[Message]) -> Message:
    parts = [part for message in run for part in (Text("\n\n"), *message.parts)]
    reasoning = "\n\n".join(message.reasoning for message in run if message.reasoning)
    calls = tuple(call for message in run for call in message.tool_calls)
    return replace(run[-1], reasoning=reasoning, tool_calls=calls).with_parts(parts[1:])


class _GenerationTag(Extension):
    """transformers' `{% generation %}` block, which only matters in training."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def jinja_environment() -> ImmutableSandboxedEnvironment:
    """Templates come with downloaded files, so they run sandboxed. They get transformers' helpers."""

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    def to_json(value: object, **options: Any) -> str:
        if isinstance(value, Undefined):
            value._fail_with_undefined_error()  # this names the variable, and json's error would not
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
