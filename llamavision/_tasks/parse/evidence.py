"""What a page itself shows about its text, with no model: its ink, and the words of its text layer."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from llamavision._media.documents.document import Page
from llamavision._media.images import Pixels
from llamavision._media.pixels import Size
from llamavision._tasks.parse.ink import MIN_SIDE, Ink, has_faint_print, measure_ink
from llamavision._tasks.parse.layout import Rect
from llamavision._tasks.parse.text_layer import Word, visible_words
from llamavision.errors import ImageError

# The share of a text layer that must run one way for the page to be turned that way.
_SIDEWAYS_SHARE = 0.6
# A longer picture is shrunk until a line of it has room for only a few letters.
_MAX_ASPECT = 10


@dataclass(frozen=True)
class Evidence:
    """The boxes of the ink and the words are for the page once it is turned."""

    size: Size
    turns: int  # anticlockwise quarter turns
    ink: Ink
    words: list[Word]
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, page: Page, pixels: Pixels) -> "Evidence":
        """`pixels` is the page as it is drawn. It is not turned yet."""
        gray, *hues = _channels(pixels)
        ink = measure_ink(gray, page.size, hues)
        words, warnings = [], []
        try:
            words = visible_words(page, gray)
        except ImageError as error:
            warnings.append(f"It could not be checked against its text layer. {error}")
        if not words and max(page.size) > max(_MAX_ASPECT * min(page.size), 2 * MIN_SIDE):
            warnings.append(
                "It is so long and narrow that its print is too small to read. Cut it into pages."
            )
        elif ink.is_blank and not words and has_faint_print(gray):
            warnings.append("It has only very faint print, which was taken for the back of another page.")
        return cls(page.size, 0, ink, words, tuple(warnings))

    @property
    def page(self) -> Rect:
        return Rect(0, 0, *self.size)

    @property
    def is_blank(self) -> bool:
        return self.ink.is_blank and not self.words

    def possible_turns(self) -> tuple[int, ...]:
        """The turns that may make the text level, the likeliest first. There is only one if that is sure."""
        by_turns = Counter[int]()
        for word in self.words:
            by_turns[word.turns] += len(word.text)
        # A scan's only text may be a stamp up its margin, so the layer must hold a fair share of the print.
        if by_turns.total() > self.ink.n_letters / 3:
            ((turns, n_letters),) = by_turns.most_common(1)
            return (turns if n_letters >= _SIDEWAYS_SHARE * by_turns.total() else 0,)
        return self.ink.turns

    def turned(self, turns: int, pixels: Pixels) -> "Evidence":
        size = self.size[::-1] if turns % 2 else self.size
        gray, *hues = (np.ascontiguousarray(np.rot90(channel, turns)) for channel in _channels(pixels))
        ink = measure_ink(gray, size, hues)
        words = [word.turned(turns, *self.size) for word in self.words]
        return replace(self, size=size, turns=turns, ink=ink, words=words)


def _channels(pixels: Pixels) -> list[Pixels]:
    """The picture in gray. If a fair part of it has strong colours, its two channels of colour follow."""
    image, is_colourful = Image.fromarray(pixels), (np.ptp(pixels[::16, ::16], axis=2) > 60).mean() > 0.01
    return list(map(np.asarray, image.convert("YCbCr").split() if is_colourful else [image.convert("L")]))
