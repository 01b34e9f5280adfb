"""The words of a PDF's text layer that a reader can see, and the lines and paragraphs that they make."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median

import numpy as np

from llamavision._media.documents.document import Character, Page
from llamavision._media.images import Pixels
from llamavision._tasks.parse.layout import Mask, Rect, as_rects

# A character is visible if leaving it out changes a pixel by more than this many shades.
_MIN_CHANGE = 24
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
# Control codes, private codes, the replacement character, and accents that are drawn apart from their letter.
_UNREADABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd-\uffff\xa8\xb4\xb8\u02c6\u02c7\u02d8-\u02dd]"
)
_SOFT_HYPHEN = "\xad"


@dataclass(frozen=True, eq=False)
class Word:
    text: str
    box: Rect
    fonts: frozenset[int]
    angle: float  # clockwise, in degrees
    # Whether the line ends here, in a hyphen that `text` leaves out.
    is_broken: bool
    # Whether the layer may not give the characters that are drawn, so that the model's reading is better.
    is_doubtful: bool
    is_undrawn: bool  # its font is missing

    @property
    def turns(self) -> int:
        return round(self.angle / 90) % 4

    @property
    def is_level(self) -> bool:
        return abs((self.angle + 180) % 360 - 180) < 10

    def turned(self, turns: int, width: float, height: float) -> "Word":
        return replace(self, box=self.box.turned(turns, width, height), angle=self.angle - 90 * turns)


def visible_words(page: Page, gray: Pixels) -> list[Word]:
    """The words in the file's order. Text that is hidden, covered or the colour of its paper is left out.

    `gray` is the page as it is drawn. The boxes are for the page as a viewer shows it.
    """
    characters = page._pages.characters(page.number - 1)
    if not any(one.is_painted for one in characters):
        return []
    without_text = page._pages.render_without_text(page.number - 1, (gray.shape[1], gray.shape[0]))
    is_visible = _find_visible(characters, gray, without_text)
    runs: list[list[Character]] = [[]]
    for character, is_shown in zip(characters, is_visible.tolist(), strict=True):
        if runs[-1] and not (is_shown and _continues(runs[-1][-1], character)):
            runs.append([])
        if is_shown:
            runs[-1].append(character)
    return _uncovered([_to_word(run, *page.size) for run in runs if run])


def _find_visible(characters: Sequence[Character], drawn: Pixels, paper: Pixels) -> Mask:
    is_changed = np.maximum(drawn, paper) - np.minimum(drawn, paper) > _MIN_CHANGE
    height, width = drawn.shape
    boxes = np.nan_to_num(as_rects(one[1:5] for one in characters)).clip(0, 1) * [
        width,
        height,
        width,
        height,
    ]
    edges = np.hstack([np.floor(boxes[:, :2]), np.ceil(boxes[:, 2:])]).astype(int).tolist()

    def is_visible(character: Character, left: int, top: int, right: int, bottom: int) -> bool:
        if not character.is_painted or left >= right or top >= bottom:
            return False
        # A letter with no glyph changes nothing. It counts unless it is under a black bar.
        if character.lacks_glyph:
            return bool(paper[top:bottom, left:right].mean() > 128)
        return b"\1" in is_changed[top:bottom, left:right].tobytes()  # several times quicker than `any`

    return np.array([is_visible(one, *box) for one, box in zip(characters, edges, strict=True)])


def _continues(last: Character, character: Character) -> bool:
    """pdfium gives no space after a line's hyphen, or where the text jumps back to another place."""
    gap = max(character.left - last.right, last.left - character.right)
    rise = max(character.top - last.bottom, last.top - character.bottom)
    size = max(max(one.right - one.left, one.bottom - one.top) for one in (last, character))
    return last.text != _SOFT_HYPHEN and max(gap, rise) < 2 * size


def _to_word(run: Sequence[Character], width: int, height: int) -> Word:
    # A character beyond 16 bits may come as two halves.
    text = "".join(one.text for one in run).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    readable = _UNREADABLE.sub("", text)
    return Word(
        readable.replace(_SOFT_HYPHEN, "").translate(_LIGATURES),
        Rect.around(one[1:5] for one in run).scaled(width, height),
        frozenset(one.font for one in run),
        run[0].angle,
        is_broken=text.endswith(_SOFT_HYPHEN),
        is_doubtful=readable != text,
        is_undrawn=run[0].lacks_glyph,
    )


def _uncovered(words: list[Word]) -> list[Word]:
    """Leaves out each word that later ones lie over, as where a PDF was painted over and retyped."""
    boxes = as_rects(word.box for word in words)
    heights, middles = boxes[:, 3] - boxes[:, 1], (boxes[:, 1] + boxes[:, 3]) / 2
    order = np.argsort(middles)
    starts, ends = (
        np.searchsorted(middles[order], middles + side * heights / 2).tolist() for side in (-1, 1)
    )
    # A word covers the spaces beside it too. One character, such as an accent, covers nothing.
    lefts, rights = boxes[:, 0] - heights / 4, boxes[:, 2] + heights / 4
    can_cover = np.array([word.is_level and len(word.text) > 1 for word in words])

    def is_covered(at: int) -> bool:
        box, near = words[at].box, order[starts[at] : ends[at]]
        near = near[(near > at) & (lefts[near] < box.right) & (rights[near] > box.left)]
        if not near.size:
            return False
        near = near[can_cover[near] & (heights[near] < 2.5 * box.height) & (heights[near] > box.height / 2)]
        shared = np.minimum(rights[near], box.right) - np.maximum(lefts[near], box.left)
        return bool(shared.sum() > 0.7 * box.width)

    return [word for at, word in enumerate(words) if not is_covered(at)]


def join_words(words: Iterable[Word], line_break: str = " ") -> str:
    """The words as running text, in which a word that was broken at the end of a line is whole again."""
    pieces: list[str] = []
    last = None
    for word in (one for one in words if one.text):
        if last and not last.is_broken:
            is_new_line = last.box.shared_height(word.box) < 0 and word.box.left < last.box.left
            # Chinese and Japanese have no space where a line ends.
            is_unspaced = is_new_line and all(map(_is_ideographic, (last.text[-1], word.text[0])))
            pieces.append("" if is_unspaced else line_break if is_new_line else " ")
        elif last and not (last.text[-1].isalpha() and word.text[0].islower()):
            pieces.append("-")
        pieces.append(word.text)
        last = word
    return "".join(pieces) + ("-" if last and last.is_broken else "")


def _is_ideographic(character: str) -> bool:
    return "\u3000" <= character <= "\u9fff" or "\uff00" <= character <= "\uffef"


def box_of(words: Iterable[Word]) -> Rect:
    return Rect.around(word.box for word in words)


def usual_height(words: Iterable[Word]) -> float:
    return median(word.box.height for word in words)


def lines_of(words: Iterable[Word]) -> list[list[Word]]:
    """Groups the words by their places alone: from the top down, and each line from left to right."""
    lines: list[list[Word]] = []
    bottom = 0.0
    for word in sorted(words, key=lambda one: one.box.middle):
        if not lines or word.box.top + word.box.height / 3 > bottom:
            lines.append([])
            bottom = word.box.bottom
        lines[-1].append(word)
        bottom = max(bottom, word.box.bottom - word.box.height / 4)
    return [sorted(line, key=lambda one: one.box.left) for line in lines]


def phrases_of(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """Splits the words, in their order, at the end of each line and at each gap as wide as a column's."""
    start = 0
    for at, (last, word) in enumerate(pairwise(words), 1):
        along, across = last.box.shared_width(word.box), last.box.shared_height(word.box)
        size = max(last.box.height, word.box.height)
        if word.turns % 2:
            along, across, size = across, along, max(last.box.width, word.box.width)
        if last.turns != word.turns or along < -1.2 * size or across < -size / 8 or along > 2 * size:
            yield words[start:at]
            start = at
    if words:
        yield words[start:]


def paragraphs_of(words: Sequence[Word]) -> list[list[Word]]:
    """A paragraph goes on while the next phrase is on its line, or close below it and of the same size."""
    paragraphs: list[list[Word]] = []
    line = Rect(0, 0, 0, 0)
    for phrase in phrases_of(words):
        box, size = box_of(phrase), min(line.height, box_of(phrase).height)
        is_beside = line.shared_height(box) > size / 2 and 0 < box.left - line.right < 2.5 * size
        is_below = line.shared_width(box) > 0 and -size / 2 < box.top - line.bottom < 0.9 * size
        is_alike = max(line.height, box.height) < 1.6 * size and not _BULLET.fullmatch(phrase[0].text)
        if not (is_beside or (is_below and is_alike)):
            paragraphs.append([])
        paragraphs[-1] += phrase
        line = Rect.around([line, box]) if is_beside else box
    return paragraphs


_BULLET = re.compile(r"[\xb7\u2022\u2023\u25a0\u25aa\u25cb\u25cf\u25e6]|[0-9]{1,3}\.")
