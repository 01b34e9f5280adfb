"""What a request asks, in no protocol's terms."""

from dataclasses import dataclass, field
from typing import Any, Literal

import llamavision as lv

# For `max_tokens`: the library ends an answer with the context in any case.
NO_LIMIT = 2**31


@dataclass
class Attachment:
    """A part of a message that is still to be fetched and decoded."""

    param: str  # the request's field, for errors
    source: str | bytes  # a URL, and then what was fetched from it
    kind: Literal["image", "document", "video"] = "image"
    detail: lv.Detail | None = None
    keywords: dict[str, Any] = field(default_factory=dict)  # for `Document` or `Clip`


@dataclass
class Query:
    # As the library takes them. Each one's content is a list of text parts and Attachments.
    messages: list[dict[str, Any]]
    options: lv.Options = field(default_factory=lv.Options)
    tools: list[dict[str, Any]] = field(default_factory=list)
    thinking: bool | None = None  # None leaves it to the chat template
    template_variables: dict[str, Any] = field(default_factory=dict)
    n_answers: int = 1

    @property
    def parts(self) -> list[Any]:
        return [part for message in self.messages for part in message["content"]]


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def as_data_url(data: str) -> str:
    """From plain base64, or from a data URL."""
    return data if lv.is_data_url(data) else f"data:;base64,{data}"
