"""Reads the calls in an assistant's message, and finds the call that each result answers."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from llamavision._prompt.messages import Message
from llamavision._prompt.prompt_options import map_strings
from llamavision._prompt.tools import ToolCall
from llamavision.errors import PromptError


def parse_calls(given: object) -> tuple[ToolCall, ...]:
    if not isinstance(given, list | tuple):
        raise PromptError(f"A message's tool_calls are a list, not {type(given).__name__}.")
    return tuple(map(_parse_call, given))


def parse_reference(message: Mapping[Any, Any]) -> ToolCall:
    """What a tool's message says of its call. Either the id or the name may be empty."""
    call_id, name = (message.get(key) for key in ("tool_call_id", "name"))
    if not isinstance(call_id, str | None) or not isinstance(name, str | None):
        raise PromptError("The tool_call_id and name of a tool's message are strings.")
    return ToolCall(call_id or "", name or "", {})


def link_results(messages: Sequence[Message]) -> list[Message]:
    """Sets each result's `answers` to a call just before it: by its id, or else by its name and its order."""
    if messages[-1].tool_calls:
        raise PromptError("The last message holds tool calls. Add a message with the role tool for each.")
    linked: list[Message] = []
    waiting: dict[int, ToolCall] = {}
    for number, message in enumerate(messages):
        if message.role == "tool":
            assert message.answers
            place = next((n for n, call in waiting.items() if _refers_to(message.answers, call)), -1)
            message = replace(message, answers=waiting.pop(place, None))
        elif message.tool_calls:
            # Ollama's calls have no ids, and templates match results by them. Mistral's wants 9 characters.
            calls = [replace(c, id=c.id or f"{number:05}{n:04}") for n, c in enumerate(message.tool_calls)]
            waiting = dict(enumerate(calls))
            message = replace(message, tool_calls=tuple(calls))
        else:
            waiting = {}
        linked.append(message)
    return linked


def _refers_to(reference: ToolCall, call: ToolCall) -> bool:
    return reference.id == call.id if reference.id else reference.name in ("", call.name)


def _parse_call(call: object) -> ToolCall:
    if isinstance(call, ToolCall):
        call = vars(call)
    # OpenAI's API has the name and the arguments inside "function".
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
        raise PromptError(f"A tool call is a ToolCall, or a dict as OpenAI's API has it; not {call!r:.60}.")
    call_id, name = call.get("id"), function.get("name")
    if not isinstance(call_id, str | None) or not isinstance(name, str):
        raise PromptError("A tool call has a name, and may have an id. Both are strings.")
    return ToolCall(call_id or "", name, _parse_arguments(name, function.get("arguments")))


def _parse_arguments(name: str, arguments: object) -> dict[str, Any]:
    subject = f"The call of {name!r:.60}"
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError) as error:
            raise PromptError(f"{subject} has arguments that are not whole JSON: {error}.") from None
    if not isinstance(arguments, Mapping | None):
        raise PromptError(f"{subject} needs its arguments as an object, not {type(arguments).__name__}.")
    return dict(map_strings(str, arguments or {}, subject))
