"""A reply as a response: a list of items, and the events that build it."""

import secrets
import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import count

import msgspec

import llamavision as lv
from llamavision.server import answers
from llamavision.server.endpoint import Responder
from llamavision.server.errors import APIError
from llamavision.server.http.json_body import Json
from llamavision.server.protocols import openai_common
from llamavision.server.protocols.fields import logprob_json
from llamavision.server.protocols.openai_common import arguments_text, server_sent_event
from llamavision.server.protocols.openai_responses.items import (
    CallItem,
    Event,
    Item,
    MessageItem,
    ReasoningItem,
)
from llamavision.server.protocols.openai_responses.request import Request


class Response(Responder):
    def __init__(self, model_name: str, request: Request) -> None:
        self.is_streamed = request.stream
        self._head = _head(model_name, request)
        self._numbers = count()
        self._output: list[Json] = []
        self._item: Item | None = None
        self._logprobs: list[Json] = []
        self._has_begun = False

    def whole(self, replies: list[lv.Reply]) -> Json:
        """It is what the last event of its stream would hold."""
        (reply,) = replies
        self._logprobs += map(logprob_json, reply.logprobs or ())
        given: list[answers.Event] = [lv.ReasoningEvent(reply.reasoning), lv.TextEvent(reply.text)]
        given += [*map(lv.ToolCallEvent, reply.tool_calls), reply]
        events = [fields for event in given for _, fields in self._events(event)]
        return dict(events[-1]["response"])

    def piece(self, piece: answers.Piece) -> bytes:
        self._logprobs += map(logprob_json, piece.logprobs)
        return b"".join(
            self._encode(f"response.{kind}", fields) for kind, fields in self._events(piece.event)
        )

    def failure(self, error: APIError) -> bytes:
        """The reference has the error's fields at the top, and OpenAI's client raises on "error"."""
        body = error_body(error)
        return self._encode("error", body["error"] | body)

    def _events(self, event: answers.Event) -> Iterator[Event]:
        if not self._has_begun:
            self._has_begun = True
            begun = {"response": self._head | {"status": "in_progress", "output": []}}
            yield from [("created", begun), ("in_progress", begun)]
        if isinstance(event, lv.Reply):
            yield from self._finish(event)
        elif isinstance(event, lv.ToolCallEvent):
            yield from self._close("completed")
            item = CallItem(len(self._output), event.call.id, event.call.name)
            yield from [*item.opening(), item.add(arguments_text(event.call)), *item.closing("completed")]
            self._output.append(item.json("completed"))
        elif event.text:
            if not isinstance(self._item, MessageItem if isinstance(event, lv.TextEvent) else ReasoningItem):
                yield from self._open(event)
            assert self._item
            yield self._item.add(event.text)

    def _open(self, first: lv.ReasoningEvent | lv.TextEvent) -> Iterator[Event]:
        yield from self._close("completed")
        index = len(self._output)
        self._item = (
            MessageItem(index, self._logprobs) if isinstance(first, lv.TextEvent) else ReasoningItem(index)
        )
        yield from self._item.opening()

    def _close(self, status: str) -> Iterator[Event]:
        if self._item:
            yield from self._item.closing(status)
            self._output.append(self._item.json(status))
        self._item = None

    def _finish(self, reply: lv.Reply) -> Iterator[Event]:
        is_cut = reply.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        if not (reply.text or reply.tool_calls or is_cut):
            yield from self._open(lv.TextEvent(""))
        yield from self._close(status)
        ending = {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._output,
            "usage": _usage(reply.usage),
            "timings": asdict(reply.timings),
        }
        yield status, {"response": self._head | ending}

    def _encode(self, kind: str, fields: Json) -> bytes:
        return server_sent_event(fields | {"type": kind, "sequence_number": next(self._numbers)}, kind)


def error_body(error: APIError) -> Json:
    body = openai_common.error_body(error)
    return {"error": body["error"] | {"param": "input"}} if error.param == "messages" else body


def _head(model_name: str, request: Request) -> Json:
    """A response repeats its request's settings."""
    names = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "tool_choice", "tools")
    settings = {name: msgspec.to_builtins(getattr(request, name)) for name in names}
    sampling = {name: getattr(request, name) for name in ("temperature", "top_p")}
    return {
        "id": f"resp_{secrets.token_hex(12)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model_name,
        "error": None,
        "incomplete_details": None,
        "store": False,
        "reasoning": {"effort": request.reasoning.effort, "summary": None},
        "text": {"format": msgspec.to_builtins(request.text.format) or {"type": "text"}},
        **{name: lv.OPTIONS[name].default if value is None else value for name, value in sampling.items()},
        **settings,
    }


def _usage(usage: lv.Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": 0,  # a kind of billing, which OpenAI's client requires
            "image_tokens": usage.image_tokens,
        },
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
