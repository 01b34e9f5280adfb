"""Finds the marks of ink that stand in rows, and which way up those rows are."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llamavision._tasks.parse.layout import Mask

Indices: TypeAlias = NDArray[np.intp]

# A mark whose height and width are both fewer pixels is a dot or dust.
MIN_GLYPH = 5
_STRIDE = 1 << 16  # more than any picture's width


class Lean(NamedTuple):
    """How many signs speak for one way, and how many for the other."""

    in_favour: int
    against: int

    @property
    def strength(self) -> float:
        """In standard deviations from chance. It is negative if the signs are against."""
        return (self.in_favour - self.against) / math.sqrt(self.in_favour + self.against + 1)


@dataclass(frozen=True)
class Rows:
    """Each mark's neighbours to its left and right. With the axes swapped, they are those above and below."""

    boxes: Indices
    is_glyph: Mask
    previous: Indices
    following: Indices
    gaps_before: Indices
    gaps_after: Indices

    @classmethod
    def find(cls, boxes: Indices, is_glyph: Mask, y: Indices, x: Indices, marks: Indices) -> "Rows":
        """The last three arguments give each pixel of ink, and the mark that it belongs to."""
        order = np.argsort(y.astype(np.uint16), kind="stable")
        places, marks = (y * _STRIDE + x)[order], marks[order]
        middles = (boxes[:, 1] + boxes[:, 3]) // 2 * _STRIDE
        starts, ends = middles + boxes[:, 0], middles + boxes[:, 2]
        before, after = (
            np.searchsorted(places, starts) - 1,
            np.searchsorted(places, ends) % max(1, len(places)),
        )
        # If a row of pixels has no more ink, its gap is huge or negative. The remainder makes it huge.
        gaps = (starts - places[before] - 1) % (1 << 40), (places[after] - ends) % (1 << 40)
        return cls(boxes, is_glyph, marks[before], marks[after], *gaps)

    def letter_gaps(self) -> NDArray[Any]:
        """The gap from each glyph to the next one of about its own height, or infinity if none is near."""
        heights = self.boxes[:, 3] - self.boxes[:, 1]
        shorter, taller = np.sort([heights, heights[self.following]], 0)
        are_alike = (
            self.is_glyph & self.is_glyph[self.following] & (shorter >= MIN_GLYPH) & (taller < 2.2 * shorter)
        )
        return np.where(are_alike & (self.gaps_after < taller), self.gaps_after, np.inf)

    def in_pairs(self) -> Mask:
        found: Mask = np.isfinite(self.letter_gaps())
        found[self.following[found]] = True
        return found

    def in_rows(self) -> Mask:
        """Which glyphs are in a row of three or more."""
        is_linked = np.isfinite(self.letter_gaps())
        firsts = np.flatnonzero(is_linked & is_linked[self.following])
        found = np.zeros(len(is_linked), bool)
        found[np.concatenate([firsts, self.following[firsts], self.following[self.following[firsts]]])] = True
        return found

    def ascenders(self, among: Mask) -> Lean:
        """Pairs of letters that are level only at their feet, against those level only at their heads.

        In Latin print the first is far more common, since more letters rise above the others than hang below.
        """
        own, other = self.boxes[among], self.boxes[self.following[among]]
        heights = np.maximum(own[:, 3] - own[:, 1], other[:, 3] - other[:, 1])
        heads, feet = abs(own - other)[:, [1, 3]].T / heights
        return Lean(int((heads > feet + 0.15).sum()), int((feet > heads + 0.15).sum()))

    def stops(self, crossing: "Rows", *, is_mirrored: bool) -> Lean:
        """Full stops and commas at a word's foot, against those that an inverted page has at a word's head.

        This sign also holds for capitals, digits, Cyrillic and Greek. `crossing` has the other axis.
        """
        widths, heights = (self.boxes[:, 2:] - self.boxes[:, :2]).T
        middles = (self.boxes[:, 1] + self.boxes[:, 3]) / 2
        # The dot of an i, or of a colon, has more ink just above or below it. A serif that broke off is flat.
        is_alone = np.minimum(crossing.gaps_before, crossing.gaps_after) > 2 * heights
        is_dot, is_in_row = is_alone & (widths >= 2) & (heights >= 0.7 * widths), self.in_rows()

        def count(letters: Indices, gaps: Indices, spaces: Indices, edge: int) -> int:
            size = heights[letters]
            is_small = (heights > size / 8) & (heights < 0.6 * size)
            is_at_edge = abs(middles - self.boxes[letters, edge]) < size / 4
            ends_word = is_in_row[letters] & (gaps < 0.7 * size) & (spaces > gaps)
            return int((is_dot & is_small & is_at_edge & ends_word).sum())

        left = self.previous, self.gaps_before, self.gaps_after
        right = self.following, self.gaps_after, self.gaps_before
        upright, inverted = (right, left) if is_mirrored else (left, right)
        return Lean(count(*upright, edge=3), count(*inverted, edge=1))


def possible_turns(across: Rows, down: Rows) -> tuple[int, ...]:
    """The anticlockwise quarter turns that may make the print upright. There is only one if that is sure."""
    level_gaps, upended_gaps = across.letter_gaps(), down.letter_gaps()
    is_level, is_upended = level_gaps < upended_gaps, upended_gaps < level_gaps
    level = across.stops(down, is_mirrored=False), across.ascenders(is_level)
    upended = down.stops(across, is_mirrored=True), down.ascenders(is_upended)
    sideways = Lean(int(is_upended.sum()), int(is_level.sum()))
    # Dotted rules and a photo's grain make rows too, but only print has many more ascenders than descenders.
    weaker, stronger = sorted(abs(signs[1].strength) for signs in (level, upended))
    if is_print := stronger > max(5, 2 * weaker):
        is_sideways = abs(upended[1].strength) == stronger
    elif abs(sideways.strength) > 2 and max(sideways) > 1.5 * min(sideways):
        is_print, is_sideways = max(sideways) > 3 * min(sideways), sideways.strength > 0
    else:
        return (0,)
    turns, signs = ((3, 1), upended) if is_sideways else ((0, 2), level)
    # Full stops are far fewer than letters, but they point the right way in more scripts.
    strength = 4 * signs[0].strength + signs[1].strength
    if not is_sideways and strength > -4:
        return (0,) if strength > 4 else (0, 2)
    likeliest = turns if strength > 0 else turns[::-1]
    if not is_print:
        return tuple(dict.fromkeys((0, *likeliest)))
    is_sure = abs(strength) > 4 and all(sign.strength * strength > 0 for sign in signs)
    return likeliest[:1] if is_sure else likeliest
