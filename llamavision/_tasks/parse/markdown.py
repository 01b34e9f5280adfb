"""Writes a page's parts as Markdown. The page's text never becomes a link, a picture or HTML."""

import re
from collections.abc import Iterable

from llamavision._tasks.parse.layout import FURNITURE, Part, Table

PICTURE = "<!-- image -->"

_LIST_MARKER = re.compile(
    r"(?:[-\xb7\u2022\u2023\u25a0\u25aa\u25cb\u25cf\u25e6\ue000-\uf8ff]|(?P<number>[0-9]{1,3}\.))\s+"
)
# The model writes LaTeX in a line of text between dollar signs, with no space just inside them.
_INLINE_MATH = re.compile(r"(\$[^$\s](?:[^$\n]{0,200}[^$\s])?\$(?!\d))")
_EMPHASIS = re.compile(r"[_*`]|\\(?=[^\w\s])")
_BLOCK_MARK = re.compile(r"^(?=#+\s|[-+]\s|[-=~]{3}|\$\$|\[.*\]:)")
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;", "](": r"]\("}
_HTML_OR_LINK = re.compile("|".join(map(re.escape, _ENTITIES)))
_FENCED = re.compile(r"```(?:markdown|md)\n(.*?)(?:\n```)?", re.DOTALL)
_CHECKBOXES = {"checkbox_selected": "- [x] ", "checkbox_unselected": "- [ ] "}


def to_markdown(parts: Iterable[Part]) -> str:
    pieces: list[str] = []
    was_item = False
    for part in parts:
        if part.label not in FURNITURE and (text := _written(part)):
            is_item = part.label == "list_item"
            pieces += ["\n" if is_item and was_item else "\n\n", text]
            was_item = is_item
    return "".join(pieces[1:])


def unfenced(answer: str) -> str:
    """Chat models often put a fence around the whole answer."""
    fenced = _FENCED.fullmatch(answer.strip())
    return (fenced[1] if fenced else answer).strip()


def _written(part: Part) -> str:
    text = _escaped(part.text)
    if part.label in ("picture", "table"):
        picture = PICTURE if part.label == "picture" and part.box else ""
        return "\n\n".join(filter(None, [picture, _table(part.rows), text]))
    if part.label in _CHECKBOXES:
        return _CHECKBOXES[part.label] + text
    if not text:
        return ""
    match part.label:
        case "title":
            return f"# {text}"
        case "section_header":
            return f"{'#' * min(part.level + 1, 6)} {text}"
        case "formula":
            return f"$${part.text}$$"
        case "code":
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", part.text))])
            return f"{fence}\n{part.text}\n{fence}"
        case "list_item":
            # The model often copies an item's bullet or number, and Markdown would then show two.
            copied = _LIST_MARKER.match(part.text)
            marker = (copied and copied["number"]) or part.marker
            return f"{marker} {_escaped(part.text[copied.end() :]) if copied else text}"
    return text


def _table(rows: Table) -> str:
    cells = [[_escaped_inline(cell).replace("|", r"\|") for cell in row] for row in rows]
    if not any(map(any, cells)):
        return ""
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells]
    return "\n".join([lines[0], "|" + "".join("-" * (width + 2) + "|" for width in widths), *lines[1:]])


def _escaped(text: str) -> str:
    return _BLOCK_MARK.sub(r"\\", _escaped_inline(text))


def _escaped_inline(text: str) -> str:
    pieces = _INLINE_MATH.split(" ".join(text.split()))
    pieces[::2] = [_EMPHASIS.sub(r"\\\g<0>", piece) for piece in pieces[::2]]
    return _HTML_OR_LINK.sub(lambda found: _ENTITIES[found[0]], "".join(pieces))
