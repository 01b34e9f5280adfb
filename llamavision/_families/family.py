"""The record that holds everything that differs between model families."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from llamavision._constraints.tool_format import ToolFormat
from llamavision._families.processors import Detail, ImageProcessor, MtmdProcessor
from llamavision._families.projector import ProjectorSpec
from llamavision._gguf.header import GgufHeader
from llamavision._media.images import Pixels
from llamavision._media.video_clip import Clip

# Text, or the frames of one image: a single frame, or two that the encoder merges.
VideoParts: TypeAlias = Iterator[str | tuple[Pixels, ...]]
VideoFormat: TypeAlias = Callable[[Clip], VideoParts]


def timestamped_frames(clip: Clip) -> VideoParts:
    """Gemma 4's format, which is plain enough for models that have none."""
    for index, (time, frame) in enumerate(zip(clip.times, clip.frames, strict=True)):
        yield from (" " if index else "", f"{minutes_and_seconds(time)} ", (frame,))


def minutes_and_seconds(seconds: float) -> str:
    return "{:02}:{:02}".format(*divmod(int(seconds), 60))


@dataclass(frozen=True)
class QuestionStyle:
    """The defaults are the wording of the question sets that most models are trained on."""

    # Without these instructions a model begins a sentence, whose first word says nothing of the answer.
    yes_or_no: str = "Answer yes or no."
    short_answer: str = "Answer the question using a single word or phrase."
    # Whether the prompt for a choice lists the options.
    names_options: bool = True


PageFormat: TypeAlias = Literal["markdown", "doctags", "grounded"]


@dataclass(frozen=True)
class PageTask:
    """How to ask a model to convert a page. The defaults suit a model that is not made for documents."""

    prompt: str = (
        "Convert this page to Markdown. Keep all of its text, in reading order, with its headings, lists, "
        "tables, code and formulas. Write only the Markdown."
    )
    # A special token that goes before the prompt.
    prompt_token: str = ""
    # Asks for a table alone, in DocTags.
    table_prompt: str = "Convert this table to OTSL."
    detail: Detail = "high"
    format: PageFormat = "markdown"
    # White paper to add on each side, as a fraction of the page.
    margin: float = 0
    # A page that is a little squarer than this ratio is padded at its ends until it has the ratio.
    side_ratio: float = 1
    # What `locate` can find on a page, and the labels that blocks of each kind have.
    parts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class LocateTask:
    """How to ask a model where things are, and how it writes the boxes in its answer.

    The answer is boxes, with `separator` between them, inside one pair of `brackets`. In these patterns, the
    model fills in `$left`, `$top`, `$right`, `$bottom` and `$label`, and it may change or omit whitespace.
    """

    prompt: str  # "{}" is what to find
    # The ways to write one box.
    boxes: tuple[str, ...]
    # The coordinate of the picture's far edges. With None, coordinates are pixels of the resized picture.
    scale: int | None
    separator: str = " "
    brackets: tuple[tuple[str, str], ...] = (("", ""),)


def json_boxes(prompt: str, key: str, edges: str, scale: int | None) -> LocateTask:
    """A JSON list of objects, each with its edges under `key`, and a label. It is usually fenced."""
    box, label = f'"{key}": [ {edges} ]', '"label": "$label"'
    boxes = tuple(f"{{ {members} }}" for members in (f"{box}, {label}", f"{label}, {box}", box))
    brackets = ("```json [ ", " ] ```"), ("[ ", " ]"), ("```json ", " ```"), ("", "")
    return LocateTask(prompt, boxes, scale, ", ", brackets)


@dataclass(frozen=True)
class Family:
    """The defaults are the general path, which leaves everything to libmtmd."""

    # The projector's `clip.projector_type`, or else its architecture, by which a model's family is found.
    projector_type: str
    # Tells apart families that share a projector type, by the projector's metadata. The first match counts.
    matches: Callable[[Mapping[str, Any]], bool] = lambda metadata: True
    # A token that the language model must have, which tells apart families whose projectors are alike.
    vocabulary_token: str | None = None
    # Why the family is refused, if it is.
    unsupported: str | None = None

    image_processor: type[ImageProcessor] = MtmdProcessor
    # The most image tokens at detail "low" and "auto". A cap below the model's minimum means that minimum.
    low_tokens: int = 256
    auto_tokens: int | None = 1024
    # Text that the model's own processor puts around an image. "{index}" counts a prompt's images from 0.
    before_image: str = ""
    after_image: str = ""
    # What goes between an image and the parts beside it, if the chat template does not place images.
    part_separator: str = ""
    # Whether libmtmd numbers a prompt's images. We tokenize each on its own, so only one is allowed.
    numbers_images: bool = False
    # The chat format for a file with no template, given its BOS token's text and its trained context size.
    default_chat_format: Callable[[str, int], str | None] = lambda bos, context_size: None

    video_format: VideoFormat = timestamped_frames
    # Whether detail="high" tiles a video's frames.
    tiles_video_frames: bool = True

    page_task: PageTask = field(default_factory=PageTask)
    question_style: QuestionStyle = field(default_factory=QuestionStyle)
    # None if its models were not trained to point.
    locate_task: LocateTask | None = None
    # How the family's models write tool calls. Other families use the same language models, so the chat
    # template decides which format applies.
    tool_formats: tuple[ToolFormat, ...] = ()
    # Whether the fallback prompt for tools gives only their names and descriptions, and no schemas.
    lists_tools_briefly: bool = False
    # Whether its models answer better for being shown the schema of the JSON that they must write.
    follows_schemas: bool = True

    # Encoders of these widths run in int8 by default, as their real weights are known to do well in it.
    int8_widths: tuple[int, ...] = ()

    # The tensors that its projector must have. With None, only llama.cpp checks them.
    projector: ProjectorSpec | None = None
    # Checks of its language models, by a regex for `general.architecture`. Text-only loads get them too.
    architectures: Mapping[str, Callable[[GgufHeader], None]] = field(default_factory=dict)
