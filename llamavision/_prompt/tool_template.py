"""Puts tools, calls and results in the form that a chat template takes."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from llamavision._constraints.tool_format import JSON_CALLS, Quoting, ToolFormat
from llamavision._constraints.tools import ToolCall
from llamavision._families import TOOL_FORMATS
from llamavision._prompt.chat_template import ChatTemplate
from llamavision._prompt.messages import Message, Text
from llamavision._prompt.prompt import map_strings
from llamavision.errors import PromptError

_HEADING = "You can call these tools:"
_INSTRUCTIONS = """
To call one, write this, with the tool's name and its arguments as JSON:
{example}
Its result comes in the next message. If no tool helps, answer in plain words."""

_PROBE_CALL = ToolCall("probe0001", "probe_call", {"a": 1})
_PROBE_TOOL: dict[str, Any] = {
    "name": "probe_tool",
    "description": "a",
    "parameters": {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}},
}
_PROBE_RESULT = "probe result"


class ToolTemplate:
    """Adapts tools to a template. If it has no known tool format, a general prompt and format are used."""

    def __init__(self, template: ChatTemplate, *, is_brief: bool) -> None:
        self._is_brief = is_brief
        self._template = template
        rendered = self._probe(_PROBE_CALL)
        known = TOOL_FORMATS if _PROBE_TOOL["name"] in rendered and _PROBE_RESULT in rendered else ()
        written = [form for form in known if _write(form, [_PROBE_CALL]) in rendered]
        # Some formats differ only in what goes between two calls.
        twice = self._probe(_PROBE_CALL, _PROBE_CALL) if len(written) > 1 else ""
        written.sort(key=lambda form: _write(form, [_PROBE_CALL] * 2) not in twice)
        listed = [form for form in known if form.tool_list_heading and form.tool_list_heading in rendered]
        self.format = [*written, *listed, JSON_CALLS][0]
        self._is_native = bool(written or listed)
        self._writes_calls = bool(written)
        # LFM2.5's template puts quotes around an argument, but escapes nothing inside them.
        unescaped = self._probe(replace(_PROBE_CALL, arguments={"a": "a\nb"}))
        quotings = (one for one in self.format.arguments.strings if one.escapes)
        self._lax_quoting = next((q for q in quotings if f"{q.opening}a\nb{q.closing}" in unescaped), None)

    def adapt(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]
    ) -> tuple[list[Message], dict[str, Any]]:
        """The messages to render, and the template's variables. Both arguments are escaped already."""
        adapted = list(map(self._adapt_message, messages))
        if tools and self._is_native:
            return adapted, _variables(tools)
        return self._with_instructions(adapted, tools) if tools else adapted, {}

    def reopen_turns(self, prompt: str) -> str:
        """If text came with calls, Gemma 4's template ends the turn after their results, and opens none."""
        if self.format.turn_break is None:
            return prompt
        end, start, role = self.format.turn_break
        return re.sub(f"{re.escape(end)}(?!{re.escape(start)})", lambda _: end + start + role, prompt)

    def _adapt_message(self, message: Message) -> Message:
        call = message.answers
        # Templates look for results only after their calls, and may drop others.
        if message.role == "tool" and not (self._is_native and call):
            heading = f"The result of {call.name if call else 'a tool'}:\n"
            return Message.of("user", [Text(heading), *message.parts])
        if not message.tool_calls:
            return message
        if not self._writes_calls:
            gap = "\n" if message.parts and not self._is_native else ""
            written = Text(gap + _write(self.format, message.tool_calls))
            return replace(message, tool_calls=()).with_parts([*message.parts, written])
        if quoting := self._lax_quoting:
            return replace(message, tool_calls=tuple(_escaped(quoting, one) for one in message.tool_calls))
        return message

    def _with_instructions(
        self, messages: list[Message], tools: Sequence[Mapping[str, Any]]
    ) -> list[Message]:
        if self._is_brief and len(tools) == 1:
            return messages
        if self._is_brief:
            lines = [f"{tool['name']}: {tool['description']}" for tool in tools]
        else:
            example = "...".join([self.format.before_name, self.format.after_name, self.format.after_call])
            lines = [json.dumps(tool, ensure_ascii=False) for tool in tools]
            lines.append(_INSTRUCTIONS.format(example=example))
        text = "\n".join([_HEADING, *lines])
        if messages[0].role != "system":
            return [Message.of("system", [Text(text)]), *messages]
        return [messages[0].with_parts([*messages[0].parts, Text(f"\n\n{text}")]), *messages[1:]]

    def _probe(self, *calls: ToolCall) -> str:
        messages = [
            Message("user", (Text("a"),)),
            Message("assistant", tool_calls=calls),
            *(Message("tool", (Text(_PROBE_RESULT),), answers=call) for call in calls),
        ]
        try:
            return self._template.render(messages, _variables([_PROBE_TOOL]))
        except PromptError:
            return ""


def _variables(tools: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {"tools": [{"type": "function", "function": tool} for tool in tools]}


def _write(form: ToolFormat, calls: Sequence[ToolCall]) -> str:
    return form.write((call.name, call.arguments) for call in calls)


def _escaped(quoting: Quoting, call: ToolCall) -> ToolCall:
    """Escapes a call's arguments for a template that writes strings raw, and lists with Python's `repr`."""
    arguments = {
        name: quoting.escape(value) if isinstance(value, str) else map_strings(_KeepsMarks, value)
        for name, value in call.arguments.items()
    }
    return replace(call, arguments=arguments)


class _KeepsMarks(str):
    """A string whose `repr` keeps the lone surrogates that escape special tokens, and does not spell them."""

    def __repr__(self) -> str:
        spelled = str.__repr__(self)
        return re.sub(
            r"\\(\\|udc0[0-9])", lambda m: m[0] if m[1] == "\\" else chr(int(m[1][1:], 16)), spelled
        )
