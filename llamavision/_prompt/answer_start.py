"""Ends a prompt where the model is to go on: at a new turn, in its reasoning, or in a started answer."""

from collections.abc import Mapping, Sequence
from typing import Any

from llamavision._prompt.chat_template import IMAGE_MARKER, ChatTemplate
from llamavision._prompt.messages import Message, Text
from llamavision._prompt.reasoning_formats import PendingReasoning

# Marks the end of a started answer in rendered text. A lone surrogate, so no valid text can hold it.
_ANSWER_END = "\udc02"


def render_prompt(
    template: ChatTemplate, messages: Sequence[Message], thinking: bool, variables: Mapping[str, Any]
) -> tuple[str, PendingReasoning | None]:
    """The prompt's text, and the reasoning that may come before the answer."""
    *history, started = messages if messages[-1].role == "assistant" else [*messages, Message("assistant")]
    reasoning = started.reasoning or ""
    if not started.parts:
        return _open_turn(template, history, reasoning, thinking, variables)
    text = _continue_answer(template, history, started, {**template.switches(thinking), **variables})
    if text is None:
        text = _open_turn(template, history, reasoning, False, variables)[0] + started.text(IMAGE_MARKER)
    return text, None


def _continue_answer(
    template: ChatTemplate, history: Sequence[Message], started: Message, variables: Mapping[str, Any]
) -> str | None:
    """As transformers' `continue_final_message`. None if the template drops it, or takes it for reasoning."""
    marked = started.with_parts([*started.parts, Text(f"{_ANSWER_END} ")])
    rendered = template.render([*history, marked], {**variables, "add_generation_prompt": False})
    text, found, rest = rendered.partition(_ANSWER_END)
    if not found or any(text.rfind(f.start) > text.rfind(f.end) for f in template.reasoning_formats):
        return None
    # A template that trimmed the space after the mark would have trimmed the answer's own too.
    return text if rest.startswith(" ") else text.rstrip()


def _open_turn(
    template: ChatTemplate,
    history: Sequence[Message],
    reasoning: str,
    thinking: bool,
    variables: Mapping[str, Any],
) -> tuple[str, PendingReasoning | None]:
    text = template.render(history, {**template.switches(thinking or bool(reasoning)), **variables})
    if not (formats := template.reasoning_formats):
        return text, None
    form = next((form for form in formats if form.is_opened_by(text)), formats[0])
    if form.is_closed_by(text):
        return text, None
    is_open = form.is_opened_by(text)
    if not is_open and not text.endswith(form.turn):
        text += form.turn
    if reasoning:
        text, is_open = text + ("" if is_open else form.opening) + reasoning, True
    if not thinking and (is_open or form.direct):
        return text + (form.closing if is_open else form.direct), None
    return text, PendingReasoning(form, is_open, thinking)
