"""Helps a model that cannot follow a schema to answer a chat in JSON.

The fields are first asked for one by one. The chat is then answered as usual, under a schema in which each
value that was read is a constant. So streaming, limits and usage are as for any other answer.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llamavision._constraints.schemas.tightening import Schema
from llamavision._engine.job import Steps
from llamavision._engine.job_context import JobContext
from llamavision._prompt.messages import Message, Text
from llamavision._prompt.parsing import parse_messages
from llamavision._tasks.extract.extractor import Extract, Questionnaire
from llamavision._tasks.extract.findings import Finding, why_unread
from llamavision._tasks.extract.interview import OVER_MAX_TOKENS
from llamavision._tasks.extract.shapes import Shape
from llamavision._tasks.task import Pipeline, Request, Task
from llamavision.errors import IncompleteError, PromptError

# llguidance would round an integer beyond this.
_MAX_CONSTANT = 2**53

_CODE_FENCE = re.compile(r"```(?:json)?", re.IGNORECASE)
_WORD_JSON = re.compile(r"(?<![\w.])json\b", re.IGNORECASE)
_JSON_PUNCTUATION = str.maketrans("", "", '{}[]"')


@dataclass(frozen=True)
class Pin(Task[Schema | None]):
    """Gives the narrower schema, or None if this one has no fields to ask for. It takes no request."""

    extract: Extract
    read_messages: Callable[[], object]

    def plan(self, pipeline: Pipeline, request: Request, context: JobContext) -> Steps[Schema | None]:
        *history, asked = map(_as_context, parse_messages(self.read_messages(), (), self.params.prompt))
        messages = [*history, asked.with_parts([*asked.parts, Text("\n" * bool(asked.text()))])]
        try:
            return Questionnaire(pipeline, self.extract).plan(messages, context, _pinned_root)
        except PromptError:  # if the request is at fault, answering it will say so
            return context.finish(None)


def _as_context(message: Message) -> Message:
    return message.with_parts(
        Text(_without_json(part.text)) if isinstance(part, Text) else part for part in message.parts
    )


def _without_json(text: str) -> str:
    """A model that has seen JSON, or been told to write it, answers each question with a whole object.

    So a pasted schema is left out, and any other object keeps only its words.
    """
    kept: list[str] = []
    starts: list[int] = []
    for piece in re.split("([{}])", text):
        if piece == "{":
            starts.append(len(kept))
        kept.append(piece)
        if piece == "}" and starts:
            start = starts.pop()
            if not starts and '"' in (braced := "".join(kept[start:])):
                kept[start:] = [] if '"properties"' in braced else [braced.translate(_JSON_PUNCTUATION)]
    return _WORD_JSON.sub("text", _CODE_FENCE.sub("", "".join(kept)))


def _pinned_root(found: Finding) -> Schema:
    unread = {name: one for name, one, _ in found.walk() if one.problem}
    if doubts := {name: str(one.problem) for name, one in unread.items() if _would_be_made_up(one)}:
        raise IncompleteError(why_unread(doubts))
    assert found.shape
    return Shape(_pinned(found), found.shape.root).standalone()


def _would_be_made_up(unread: Finding) -> bool:
    """A model that is made to write a date or a number writes any. A text is only cut to fit its limit."""
    shape = unread.shape
    assert shape
    # If the request's max_tokens cut this answer short, it cuts the whole answer short too.
    if shape.is_nullable or not unread.is_required or OVER_MAX_TOKENS in str(unread.problem):
        return False
    return (shape.items or shape).is_printed_value


def _pinned(found: Finding) -> Schema:
    shape, value = found.shape, found.value
    assert shape
    if found.problem:
        return {"const": None} if shape.is_nullable else shape.keywords
    if isinstance(value, dict) and found.parts:
        parts = {key: _pinned(one) for key, one in found.parts.items() if one.is_required or not one.problem}
        return {"type": "object", "properties": parts, "required": list(parts), "additionalProperties": False}
    if isinstance(value, list) and found.parts and not shape.labels:
        items = list(map(_pinned, found.parts.values()))
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    return shape.keywords if _has_huge_integer(value) else {"const": value}


def _has_huge_integer(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return any(isinstance(one, int) and abs(one) > _MAX_CONSTANT for one in items)
