"""Rearranges messages for a chat template that would refuse or drop some of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from typing_extensions import Self

from llamavision._prompt.messages import Message, Role, Text


@dataclass(frozen=True)
class TurnOrder:
    """Which orders of roles a template takes. Messages in such an order are left as they are."""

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
