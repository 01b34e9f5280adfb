"""Messages and their parts: the one form that every prompt is parsed into."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal, TypeAlias

from llamavision._constraints.tools import ToolCall
from llamavision._families.processors import Detail
from llamavision._media.documents.document import Document
from llamavision._media.images import ImageSource, Pixels, is_image_source
from llamavision._media.video_clip import Clip
from llamavision._prompt.encoded_image import EncodedImage

ImageLike: TypeAlias = ImageSource | EncodedImage | Clip | Document
Role: TypeAlias = Literal["system", "user", "assistant", "tool"]

# What a template may read from a part, beside its text or image. These are TranslateGemma's.
PART_FIELDS = ("source_lang_code", "target_lang_code")


@dataclass(frozen=True)
class Text:
    """Plain text. It stays text even if it spells a special token."""

    text: str


@dataclass(frozen=True)
class SpecialToken:
    """A special token that the model wrote, or that a task needs. A caller's input never becomes one."""

    text: str


@dataclass(frozen=True, eq=False)
class Picture:
    image: ImageSource | EncodedImage | Clip
    detail: Detail
    next_frame: Pixels | None = None  # in a video, a second frame that the encoder merges with this one
    cacheable: bool = True  # false for a watched frame or a parsed page, which would only fill the cache


Part: TypeAlias = Text | SpecialToken | Picture


@dataclass(frozen=True)
class Message:
    role: Role
    parts: tuple[Part, ...] = ()
    # An assistant's reasoning. If this is None, the text may still hold reasoning between its markers.
    reasoning: str | None = None
    part_fields: Mapping[str, str] = field(default_factory=dict)
    tool_calls: tuple[ToolCall, ...] = ()
    answers: ToolCall | None = None  # for a tool's message, the call that it answers

    @classmethod
    def of(cls, role: Role, parts: Iterable[Part]) -> "Message":
        return cls(role).with_parts(parts)

    def with_parts(self, parts: Iterable[Part]) -> "Message":
        """Joins adjacent texts, so that a special token that is split between them is still escaped."""
        merged: list[Part] = []
        for is_text, run in groupby(parts, key=lambda part: isinstance(part, Text)):
            neighbours = list(run)
            merged += [Text(_join(neighbours, ""))] if is_text else neighbours
        return replace(self, parts=tuple(part for part in merged if part != Text("")))

    @property
    def pictures(self) -> list[Picture]:
        return [part for part in self.parts if isinstance(part, Picture)]

    def text(self, picture: str = "") -> str:
        """All the parts as one string, with `picture` for each picture."""
        return _join(self.parts, picture)

    def tool_fields(self) -> dict[str, Any]:
        """The message's tool calls, or the call that it answers, in the fields that transformers uses."""
        if self.answers:
            return {"tool_call_id": self.answers.id, "name": self.answers.name}
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        return {"tool_calls": calls} if calls else {}

    def map_images(self, change: Callable[[ImageSource], ImageSource]) -> "Message":
        """Applies `change` to each image, except clips and encoded images, which are immutable."""
        return self.with_parts(
            replace(part, image=change(part.image))
            if isinstance(part, Picture) and (isinstance(part.image, str) or is_image_source(part.image))
            else part
            for part in self.parts
        )


def _join(parts: Iterable[Part], picture: str) -> str:
    return "".join(picture if isinstance(part, Picture) else part.text for part in parts)
