"""Reads the calls in an assistant's message, and finds the call that each result answers."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from llamavision._constraints.tools import ToolCall
from llamavision._prompt.messages import Message
from llamavision._prompt.prompt_options import map_strings
from llamavision.errors import PromptError

_MAX_CALLS = 512


def parse_calls(given: object) -> tuple[ToolCall, ...]:
    if not isinstance(given, list | tuple):
        raise PromptError(f"A message's tool_calls are a list, not {type(given).__name__}.")
    if len(given) > _MAX_CALLS:
        raise PromptError(f"A message has {len(given):,} tool calls; the limit is {_MAX_CALLS}.")
    return tuple(map(_parse_call, given))


def parse_reference(message: Mapping[Any, Any]) -> ToolCall:
    """What a tool's message says of its call. Either the id or the name may be empty."""
    call_id, name = (message.get(key) for key in ("tool_call_id", "name"))
    if not isinstance(call_id, str | None) or not isinstance(name, str | None):
        raise PromptError("The tool_call_id and name of a tool's message are strings.")
    return ToolCall(call_id or "", name or "", {})


def link_results(messages: Sequence[Message]) -> list[Message]:
    """Sets each result's `answers` to its call. Most formats pair them only by order, so it sorts them."""
    if messages[-1].tool_calls:
        raise PromptError("The last message holds tool calls. Add a message with the role tool for each.")
    linked: list[Message] = []
    for are_results, run in groupby(messages, key=lambda message: message.role == "tool"):
        if not are_results:
            linked += run
        elif linked and (given := linked[-1].tool_calls):
            calls = _with_distinct_ids(given, len(linked))
            linked[-1] = replace(linked[-1], tool_calls=calls)
            linked += _in_order_of_calls(run, given, calls)
        else:
            linked += [replace(result, answers=None) for result in run]
    return linked


def _in_order_of_calls(
    results: Iterable[Message], given: Sequence[ToolCall], calls: Sequence[ToolCall]
) -> list[Message]:
    """A result finds its call among those `given` by its id, or else by its name and its order."""
    waiting = dict(enumerate(given))
    matched: dict[int, Message] = {}
    others: list[Message] = []
    for result in results:
        assert result.answers
        place = next((n for n, call in waiting.items() if _refers_to(result.answers, call)), None)
        if place is None:
            others.append(replace(result, answers=None))
        else:
            del waiting[place]
            matched[place] = replace(result, answers=calls[place])
    return [matched[place] for place in sorted(matched)] + others


def _with_distinct_ids(calls: tuple[ToolCall, ...], turn: int) -> tuple[ToolCall, ...]:
    """Templates pair results with calls by their ids, and Ollama's calls have none."""
    if len({call.id for call in calls} - {""}) == len(calls):
        return calls
    return tuple(replace(call, id=f"call_{turn}_{number}") for number, call in enumerate(calls))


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
