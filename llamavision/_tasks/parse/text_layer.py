"""The words of a PDF's text layer that a reader can see, and the lines and paragraphs that they make."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median

import numpy as np

from llamavision._media.documents.document import Character, Page
from llamavision._media.images import Pixels
from llamavision._media.pixels import Size
from llamavision._tasks.parse.layout import Rect, as_rects

# How many shades text must differ from its paper to be seen, and how much of that its thinnest stroke shows.
_MIN_CONTRAST, _MIN_SHOWN = 24, 0.33
# A page whose letters have fewer pixels is drawn larger, within these limits, to see which are visible.
_MIN_LETTER_PIXELS, _MAX_PIXELS, _MAX_SIDE = 6, 36_000_000, 32_000
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
# Control codes, private codes, the replacement character, and accents that are drawn apart from their letter.
_UNREADABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd-\uffff\xa8\xb4\xb8\u02c6\u02c7\u02d8-\u02dd]"
)
_SOFT_HYPHEN = "\xad"
_BULLET = re.compile(r"[\xb7\u2022\u2023\u25a0-\u25ff]|[0-9]{1,3}\.")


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
    def size(self) -> float:
        """About the height of its font, even if it has only low characters."""
        length, height = (
            (self.box.height, self.box.width) if self.turns % 2 else (self.box.width, self.box.height)
        )
        return max(height, 1.6 * length / max(1, len(self.text)))

    @property
    def is_level(self) -> bool:
        return abs((self.angle + 180) % 360 - 180) < 10

    def turned(self, turns: int, width: float, height: float) -> "Word":
        return replace(self, box=self.box.turned(turns, width, height), angle=self.angle - 90 * turns)


def visible_words(page: Page, gray: Pixels) -> list[Word]:
    """The words in the file's order. Text that is hidden, covered or the colour of its paper is left out.

    `gray` is the page as it is drawn. The boxes are for the page as a viewer shows it.
    """
    pages, index = page._pages, page.number - 1
    characters = pages.characters(index)
    if not any(one.opacity for one in characters):
        return []
    if (size := _legible_size(characters, gray.shape[1], gray.shape[0])) != gray.shape[::-1]:
        gray = pages.render_gray(index, size, has_text=True)
    is_visible = _find_visible(characters, gray, pages.render_gray(index, size, has_text=False))
    runs: list[list[Character]] = [[]]
    for character, is_shown in zip(characters, is_visible, strict=True):
        if runs[-1] and not (is_shown and _continues(runs[-1][-1], character)):
            runs.append([])
        if is_shown:
            runs[-1].append(character)
    return _uncovered([_to_word(run, *page.size) for run in runs if run])


def _legible_size(characters: Sequence[Character], width: int, height: int) -> Size:
    """The given size, unless the small print would be too faint in it to be told from hidden text."""
    sizes = [
        max((one.right - one.left) * width, (one.bottom - one.top) * height)
        for one in characters
        if one.text.isalnum()
    ]
    small = float(np.percentile(sizes or [math.inf], 10, method="lower"))
    if not 0 < small < _MIN_LETTER_PIXELS:
        return width, height
    scale = max(
        1,
        min(
            2 * _MIN_LETTER_PIXELS / small,
            math.sqrt(_MAX_PIXELS / width / height),
            _MAX_SIDE / max(width, height),
        ),
    )
    return round(width * scale), round(height * scale)


def _find_visible(characters: Sequence[Character], drawn: Pixels, paper: Pixels) -> list[bool]:
    """A character is visible if its shade differs from the paper's, and drawing it changes the page.

    A slight change is not enough, since a watermark that crosses a hidden character makes one too.
    """
    changes = np.maximum(drawn, paper) - np.minimum(drawn, paper)
    last_pixel = np.tile(drawn.shape[::-1], 2) - 1
    boxes = np.nan_to_num(as_rects(one[1:5] for one in characters)) * (last_pixel + 1)
    left, top, right, bottom = boxes.clip(0, last_pixel).astype(int).T
    is_on_page = (boxes[:, 2:] > 0).all(1) & (boxes[:, :2] < last_pixel[:2]).all(1)
    shades, opacities = np.array([(one.shade, one.opacity) for one in characters]).T
    under = paper[[top, (top + bottom) // 2, bottom], [left, (left + right) // 2, right]]
    contrasts = np.median(abs(under - shades), 0) * opacities * is_on_page
    places = zip(left.tolist(), top.tolist(), right.tolist(), bottom.tolist(), strict=True)

    def is_visible(character: Character, contrast: float, place: tuple[int, int, int, int]) -> bool:
        if contrast <= _MIN_CONTRAST or character.lacks_glyph:
            return contrast > _MIN_CONTRAST
        left, top, right, bottom = place
        return bool(changes[top : bottom + 1, left : right + 1].max(initial=0) > _MIN_SHOWN * contrast)

    return list(map(is_visible, characters, contrasts.tolist(), places))


def _continues(last: Character, character: Character) -> bool:
    """pdfium gives no space after a line's hyphen, or between the single digits of a column."""
    gap = max(character.left - last.right, last.left - character.right)
    rise = max(character.top - last.bottom, last.top - character.bottom)
    if round(character.angle / 90) % 2:
        gap, rise = rise, gap
    size = max(
        last.right - last.left,
        last.bottom - last.top,
        character.right - character.left,
        character.bottom - character.top,
    )
    is_below = rise > 0 > gap and last.text.isalnum() and character.text.isalnum()
    return last.text != _SOFT_HYPHEN and not is_below and max(gap, rise) < 2 * size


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
        if any(
            words[other].text == words[at].text and box.share_in(words[other].box) > 0.4 for other in near
        ):
            return True  # it is the other's shadow
        near = near[can_cover[near] & (heights[near] < 2.5 * box.height) & (heights[near] > box.height / 2)]
        shared = np.minimum(rights[near], box.right) - np.maximum(lefts[near], box.left)
        return bool(shared.sum() > 0.7 * box.width)

    return [word for at, word in enumerate(words) if not is_covered(at)]


def join_words(words: Iterable[Word]) -> str:
    """The words as running text, in which a word that was broken at the end of a line is whole again."""
    pieces: list[str] = []
    last = None
    for word in (one for one in words if one.text):
        if last and not last.is_broken:
            # Chinese and Japanese have no space where a line ends.
            is_new_line = last.box.shared_height(word.box) < 0
            is_unspaced = is_new_line and all(map(_is_ideographic, (last.text[-1], word.text[0])))
            pieces.append("" if is_unspaced else " ")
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
        along, across = (across, along) if word.turns % 2 else (along, across)
        size = max(last.size, word.size)
        if last.turns != word.turns or along < -1.2 * size or across < -size / 8 or along > 2 * size:
            yield words[start:at]
            start = at
    if words:
        yield words[start:]


def paragraphs_of(words: Sequence[Word]) -> list[list[Word]]:
    """A paragraph goes on while the next phrase is on its line, or close below it and of the same size."""
    paragraphs: list[list[Word]] = []
    line, line_size = Rect(0, 0, 0, 0), 0.0
    for phrase in phrases_of(words):
        box, own_size = box_of(phrase), max(word.size for word in phrase)
        size = min(line_size, own_size)
        is_beside = line.shared_height(box) > 0 and 0 < box.left - line.right < 2.5 * size
        is_below = line.shared_width(box) > 0 and -size / 2 < box.top - line.bottom < 0.9 * size
        is_alike = max(line_size, own_size) < 1.6 * size and not _BULLET.fullmatch(phrase[0].text)
        if not (is_beside or (is_below and is_alike)):
            paragraphs.append([])
        paragraphs[-1] += phrase
        line, line_size = Rect.around([line, box]) if is_beside else box, own_size
    return paragraphs
