"""Asks a model where something is, and maps its boxes back to the caller's picture.

Each family's prompt and format (its `LocateTask`) follow its makers' cookbooks, papers and model cards, with
two exceptions. Qwen2-VL's prompt is a common one that is not known to be theirs. Qwen3.5's makers give no
format, so it is asked as Qwen3-VL is.
"""

import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

from typing_extensions import Self

from llamavision._engine.job import Steps
from llamavision._engine.job_context import JobContext
from llamavision._families import POINTING_MODELS
from llamavision._families.family import LocateTask, PageTask
from llamavision._generation.options import GenerationParams
from llamavision._generation.reply import Reply
from llamavision._media.documents.document import DecodedPage, Document, Page
from llamavision._media.images import is_image_source, read_image
from llamavision._media.pixels import Size
from llamavision._tasks.ask import Ask, why_cut
from llamavision._tasks.boxes import Box
from llamavision._tasks.parse.doctags import read_doctags
from llamavision._tasks.parse.framing import Frame, FramedPage
from llamavision._tasks.task import Pipeline, Request, Task, one_picture, picture_in
from llamavision.errors import ImageError, IncompleteError, ModelError, PromptError

# Takes an answer and the size at which the model saw the picture. Gives boxes in fractions of the picture.
_BoxReader: TypeAlias = Callable[[str, Size], Iterable[Box]]


@dataclass(frozen=True)
class Locate(Task[list[Box]]):
    what: str

    @classmethod
    def parse(cls, what: object, settings: Mapping[str, Any]) -> Self:
        if not isinstance(what, str) or not what.strip():
            raise PromptError(f'locate takes what to find first, such as "the red car", not {what!r:.60}.')
        params = GenerationParams.parse(settings)
        return cls(replace(params, stops_loops=True, allows_control_tokens=True), " ".join(what.split()))

    def read(self, pipeline: Pipeline, prompt: object, images: Any) -> Request:
        if not isinstance(images, str | Document) and not is_image_source(images):
            raise ImageError(
                f"locate takes one picture or page, whose pixels it can measure, not {type(images).__name__}."
            )
        return one_picture(images)

    def plan(self, pipeline: Pipeline, request: Request, context: JobContext) -> Steps[list[Box]]:
        encoder, image = pipeline.builder.encoder, picture_in(request)
        task, page_task = encoder.family.locate_task, encoder.family.page_task
        if not task and not page_task.parts:
            raise ModelError(
                f"This model was not trained to point, and would invent boxes. Use {POINTING_MODELS}."
            )
        read = partial(read_boxes, task, self.what) if task else _part_reader(page_task, self.what)
        page = image if isinstance(image, Page) else Page(DecodedPage(read_image(image)), 1)
        frame = Frame.of(page, page_task, page._pages.text_turns(page.number - 1))
        # A page model such as granite-docling invents boxes if it is asked for one kind of part, or held to
        # boxes with no text. So it reads the whole page with no grammar, and its blocks are filtered.
        prompt = task.prompt.format(self.what) if task else page_task.prompt

        def ask(*, allows_remark: bool) -> Steps[Reply]:
            grammar = grammar_for(task, allows_remark=allows_remark) if task else None
            asking = Ask(replace(self.params, grammar=grammar))
            return asking.plan(pipeline, asking.read(pipeline, prompt, FramedPage(page, frame)), context)

        def answer(first: Steps[Reply]) -> Steps[Reply]:
            reply = yield from first
            if task and reply.finish_reason == "stop" and is_only_talk(reply.text):
                reply = yield from (yield from context.call(partial(ask, allows_remark=False)))
            return reply

        def to_boxes(reply: Reply) -> list[Box]:
            _check_whole(reply, self.params.max_tokens)
            seen_size = encoder.target_size(frame.size, self.params.prompt.detail)
            boxes = dict.fromkeys(map(frame.on_page, read(reply.text, seen_size)))
            return [box for box in boxes if box.left < box.right and box.top < box.bottom]

        return context.then(answer(ask(allows_remark=True)), to_boxes)


def _part_reader(task: PageTask, what: str) -> _BoxReader:
    name = re.sub(r"^(the|an?|all|every) ", "", what.lower().replace("_", " "))
    if not (labels := task.parts.get(name) or task.parts.get(name.removesuffix("s"))):
        raise PromptError(
            f"This model finds only the parts of a page: {', '.join(task.parts)}. Not {what!r:.60}."
        )

    def read(answer: str, seen_size: Size) -> list[Box]:
        return [Box(one.label, *one.box) for one in read_doctags(answer) if one.box and one.label in labels]

    return read


def _check_whole(reply: Reply, max_tokens: int | None) -> None:
    if cause := why_cut(reply, max_tokens):
        if reply.finish_reason == "length":
            raise IncompleteError(f"The answer was cut short, so boxes may be missing. {cause}")
        warnings.warn(f"{cause} Boxes may be missing.", stacklevel=1)


_EDGES = ("left", "top", "right", "bottom")
_PIECE = re.compile(r"(\$[a-z]+|\s+)")
_DENIAL = re.compile(r"\b(no|none|not|nothing|cannot|unable|without)\b|n['\u2019]t\b", re.IGNORECASE)

# Each rule, in GBNF and as a regex. Free text has no "<", so that it cannot hold a control token.
_SPACE, _NUMBER, _LABEL = r"[ \t\n]{0,12}", r"[0-9]{1,5}", r'[^"\\<\x00-\x1f]{1,120}'
_REMARK = r"[^\[{`<]{0,200}"
_GBNF_RULES = {" ": _SPACE, "$label": _LABEL} | {f"${edge}": _NUMBER for edge in _EDGES}
_REGEX_RULES = {
    name: rule if name == " " else f"(?P<{name[1:]}>{rule})" for name, rule in _GBNF_RULES.items()
}


def grammar_for(task: LocateTask, *, allows_remark: bool) -> str:
    """A grammar for the task's boxes.

    No maker says how its model answers when it finds nothing, so `allows_remark` lets it use its own words.
    """

    def rule(template: str) -> str:
        return _translate(template, _GBNF_RULES, lambda text: f" {json.dumps(text)} ") or '""'

    # Only brackets can say that a list is empty.
    lists = (f"{rule(start)} boxes{'?' if '[' in start else ''} {rule(end)}" for start, end in task.brackets)
    return (
        f"root ::= {f'{_REMARK} list?' if allows_remark else 'list'}\n"
        f"list ::= {' | '.join(lists)}\n"
        f"boxes ::= box ({rule(task.separator)} box)*\n"
        f"box ::= {' | '.join(map(rule, task.boxes))}\n"
    )


def is_only_talk(answer: str) -> bool:
    """Whether the answer has no boxes and yet does not deny a match, as in "It is on the left"."""
    return bool(answer.strip() and re.fullmatch(_REMARK, answer)) and not _DENIAL.search(answer)


def read_boxes(task: LocateTask, what: str, answer: str, seen_size: Size) -> Iterator[Box]:
    """Yields the answer's boxes in fractions of the picture. A box with no label takes the previous one."""
    patterns = [_translate(template, _REGEX_RULES, re.escape) for template in task.boxes]
    matches = sorted(
        (one for pattern in patterns for one in re.finditer(pattern, answer)), key=re.Match.start
    )
    width, height = (task.scale, task.scale) if task.scale else seen_size
    label = what
    for match in matches:
        label = match.groupdict().get("label", "").strip() or label
        left, right = sorted(int(match[edge]) / width for edge in ("left", "right"))
        top, bottom = sorted(int(match[edge]) / height for edge in ("top", "bottom"))
        yield Box(label, left, top, right, bottom)


def _translate(template: str, rules: Mapping[str, str], quote: Callable[[str], str]) -> str:
    pieces = (" " if piece.isspace() else piece for piece in _PIECE.split(template) if piece)
    return "".join(rules.get(piece) or quote(piece) for piece in pieces)
