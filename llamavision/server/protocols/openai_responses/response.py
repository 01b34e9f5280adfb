"""A reply as a response: a list of items, and the events that build it."""

import secrets
import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import count

import msgspec

import llamavision as lv
from llamavision.server.answers import Piece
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

_ITEMS = {lv.ReasoningEvent: ReasoningItem, lv.TextEvent: MessageItem, lv.ToolArgumentsEvent: CallItem}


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
        events: list[lv.StreamEvent] = [lv.ReasoningEvent(reply.reasoning), lv.TextEvent(reply.text)]
        for call in reply.tool_calls:
            events += [
                lv.ToolArgumentsEvent(call.id, call.name, arguments_text(call)),
                lv.ToolCallEvent(call),
            ]
        self._logprobs = list(map(logprob_json, reply.logprobs or ()))
        *_, (_, last) = (built for event in [*events, reply] for built in self._events(event))
        return dict(last["response"])

    def piece(self, piece: Piece) -> bytes:
        self._logprobs += map(logprob_json, piece.logprobs)
        return b"".join(
            self._encode(f"response.{kind}", fields) for kind, fields in self._events(piece.event)
        )

    def failure(self, error: APIError) -> bytes:
        """The reference has the error's fields at the top, and OpenAI's client raises on "error"."""
        body = error_body(error)
        return self._encode("error", body["error"] | body)

    def _events(self, event: lv.StreamEvent | lv.Reply) -> Iterator[Event]:
        if not self._has_begun:
            self._has_begun = True
            begun = {"response": self._head | {"status": "in_progress", "output": []}}
            yield from [("created", begun), ("in_progress", begun)]
        if isinstance(event, lv.Reply):
            yield from self._finish(event)
        elif isinstance(event, lv.ToolCallEvent):
            yield from self._close("completed")
        elif event.text:
            if not isinstance(self._item, _ITEMS[type(event)]):
                yield from self._open(event)
            assert self._item
            yield self._item.add(event.text)

    def _open(self, first: lv.ReasoningEvent | lv.TextEvent | lv.ToolArgumentsEvent) -> Iterator[Event]:
        yield from self._close("completed")
        index = len(self._output)
        if isinstance(first, lv.ToolArgumentsEvent):
            self._item = CallItem(index, first.id, first.name)
        else:
            is_text = isinstance(first, lv.TextEvent)
            self._item = MessageItem(index, self._logprobs) if is_text else ReasoningItem(index)
        yield from self._item.opening()

    def _close(self, status: str) -> Iterator[Event]:
        item, self._item = self._item, None
        if item:
            yield from item.closing(status)
            # Clients run every call in the output, whatever its status.
            if status == "completed" or not isinstance(item, CallItem):
                self._output.append(item.json(status))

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
