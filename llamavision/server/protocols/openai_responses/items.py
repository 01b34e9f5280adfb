"""The items of a response, each with the events that open, extend and close it."""

import secrets
from collections.abc import Iterator
from typing import TypeAlias

from llamavision.server.http.json_body import Json

# An event's type, after "response.", and its fields.
Event: TypeAlias = tuple[str, Json]


class Item:
    """`kind` is what the events of its text are named after."""

    def __init__(self, index: int, id_prefix: str, kind: str) -> None:
        self._id = f"{id_prefix}_{secrets.token_hex(12)}"
        self._index = index
        self._kind = kind
        self._place: Json = {"item_id": self._id, "output_index": index}
        self._text = ""

    def json(self, status: str) -> Json:
        return {"id": self._id, "status": status}

    def opening(self) -> Iterator[Event]:
        yield "output_item.added", {"output_index": self._index, "item": self.json("in_progress")}

    def add(self, text: str) -> Event:
        self._text += text
        return f"{self._kind}.delta", self._place | {"delta": text}

    def closing(self, status: str) -> Iterator[Event]:
        yield "output_item.done", {"output_index": self._index, "item": self.json(status)}


class CallItem(Item):
    def __init__(self, index: int, call_id: str, name: str) -> None:
        super().__init__(index, "fc", "function_call_arguments")
        self._call = {"type": "function_call", "call_id": call_id, "name": name}

    def json(self, status: str) -> Json:
        return super().json(status) | self._call | {"arguments": self._text}

    def closing(self, status: str) -> Iterator[Event]:
        yield f"{self._kind}.done", self._place | {"name": self._call["name"], "arguments": self._text}
        yield from super().closing(status)


class _ContentItem(Item):
    """Its text is the one part of its content."""

    def __init__(self, index: int, id_prefix: str, kind: str, fields: Json) -> None:
        super().__init__(index, id_prefix, kind)
        self._fields = fields
        self._place["content_index"] = 0

    def json(self, status: str) -> Json:
        return (
            super().json(status)
            | self._fields
            | {"content": [] if status == "in_progress" else [self._part()]}
        )

    def opening(self) -> Iterator[Event]:
        yield from super().opening()
        yield "content_part.added", self._place | {"part": self._part()}

    def closing(self, status: str) -> Iterator[Event]:
        yield f"{self._kind}.done", self._place | self._content()
        yield "content_part.done", self._place | {"part": self._part()}
        yield from super().closing(status)

    def _content(self) -> Json:
        return {"text": self._text}

    def _part(self) -> Json:
        return {"type": self._kind, **self._content()}


class ReasoningItem(_ContentItem):
    def __init__(self, index: int) -> None:
        super().__init__(index, "rs", "reasoning_text", {"type": "reasoning", "summary": []})


class MessageItem(_ContentItem):
    def __init__(self, index: int, logprobs: list[Json]) -> None:
        """The caller adds to `logprobs` as they come."""
        super().__init__(index, "msg", "output_text", {"type": "message", "role": "assistant"})
        self._logprobs = logprobs
        self._n_sent = 0

    def add(self, text: str) -> Event:
        kind, fields = super().add(text)
        fresh, self._n_sent = self._logprobs[self._n_sent :], len(self._logprobs)
        return kind, fields | {"logprobs": fresh}

    def _content(self) -> Json:
        return super()._content() | {"logprobs": list(self._logprobs) if self._text else []}

    def _part(self) -> Json:
        return super()._part() | {"annotations": []}
