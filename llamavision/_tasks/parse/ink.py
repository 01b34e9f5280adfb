"""Measures a page's ink: whether there is any, which way up it is, and how many letters it has."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from scipy import ndimage

from llamavision._media.images import Pixels
from llamavision._media.pixels import Size
from llamavision._tasks.parse.layout import Mask, Rect, Rects, as_rects
from llamavision._tasks.parse.rows import MIN_GLYPH, Indices, Rows, possible_turns

# The longer side of the picture that is measured. In a smaller one, letters run together.
MIN_SIDE, _MAX_SIDE = 1400, 2400
# The shade of the paper is found for each square of this many pixels a side.
_SQUARE = 32
# Ink differs from its paper by this share of the lighter one's shade, and by this many shades at least.
_MIN_CONTRAST, _MIN_SHADES = 0.17, 24
# The width of a letter that runs into the next, as a share of their height.
_LETTER_WIDTH = 0.8
# Hole punches and a scanner's shadows lie within this share of the page from its edge.
_RIM = 0.1


@dataclass(frozen=True)
class Ink:
    """The page's marks, each of which is a patch of ink that touches no other."""

    boxes: Rects
    areas: NDArray[Any]  # of each mark's own ink
    letters: NDArray[Any]  # about how many letters each mark is, which is 0 for a dot, a rule or a drawing
    is_print: Mask  # whether it stands in a row of letters
    is_stray: Mask  # whether it is dust, a punched hole, a fold or a shadow
    turns: tuple[int, ...]  # the anticlockwise quarter turns that may make it upright, the likeliest first
    has_shading: bool  # whether the paper itself varies, as a photo does
    rules: Rects  # the long level lines, such as those between a table's rows

    @property
    def is_blank(self) -> bool:
        return bool(self.is_stray.all()) and not self.has_shading

    def where(self, mask: Mask) -> "Ink":
        names = "boxes", "areas", "letters", "is_print", "is_stray"
        return replace(self, **{name: getattr(self, name)[mask] for name in names})

    def within(self, box: Rect) -> "Ink":
        return self.where(box.holds(self.boxes))

    def without(self, boxes: Iterable[Rect]) -> "Ink":
        """Leaves out the marks whose centres are in any of the boxes."""
        centres = (self.boxes[:, :2] + self.boxes[:, 2:]) / 2
        by_height = np.argsort(centres[:, 1])
        (x, y), is_kept = centres[by_height].T, np.ones(len(centres), bool)
        edges = as_rects(boxes)
        starts, ends = np.searchsorted(y, edges[:, 1] - 1), np.searchsorted(y, edges[:, 3] + 1)
        for left, right, start, end in zip(edges[:, 0] - 1, edges[:, 2] + 1, starts, ends, strict=True):
            is_kept[start:end] &= (x[start:end] < left) | (x[start:end] > right)
        return self.where(is_kept[np.argsort(by_height)])

    @property
    def n_letters(self) -> float:
        return float(self.letters.sum())

    @property
    def n_printed(self) -> float:
        """The letters that are surely text, since they stand in rows."""
        return float(self.letters[self.is_print].sum())

    @property
    def print_share(self) -> float:
        """How much of the ink is in rows of letters."""
        return float(self.areas[self.is_print].sum() / (self.areas.sum() or 1))


def measure_ink(gray: Pixels, page_size: Size, hues: Iterable[Pixels] = (), sensitivity: float = 1) -> Ink:
    """The marks' boxes are given for a page of `page_size`. `hues` are any channels of colour."""
    gray = _resized(gray)
    paper = _paper_shades(gray)
    is_ink = _find_ink(gray, paper, sensitivity)
    for hue in map(_resized, hues):
        # Red print on green has no contrast in gray. Near other ink, a colour is only a highlight.
        is_far = ~ndimage.binary_dilation(_by_square(is_ink))
        is_ink |= _find_ink(hue, _paper_shades(hue), sensitivity) & _spread(is_far, gray)
    labels, n_marks = ndimage.label(is_ink, np.ones((3, 3)))
    slices = ndimage.find_objects(labels)
    boxes = np.array([(x.start, y.start, x.stop, y.stop) for y, x in slices], np.intp).reshape(-1, 4)
    rows, columns = np.divmod(np.flatnonzero(is_ink), gray.shape[1])
    marks = labels[rows, columns] - 1
    areas = np.bincount(marks, minlength=n_marks)
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
    longer, shorter = np.maximum(widths, heights), np.minimum(widths, heights)
    is_glyph = (longer >= MIN_GLYPH) & (longer < max(gray.shape) / 4) & (areas > widths * heights / 8)
    is_glyph &= longer < 14 * np.maximum(shorter, 2)

    across = Rows.find(boxes, is_glyph, rows, columns, marks)
    down = Rows.find(boxes[:, [1, 0, 3, 2]], is_glyph, columns, rows, marks)
    is_print = across.in_rows()
    usual_height = np.median(heights[is_print]) if is_print.any() else 0
    is_letter = is_glyph & (heights >= MIN_GLYPH) & (is_print | (heights > usual_height / 2))
    letters = np.where(is_letter, np.maximum(1, np.floor(widths / heights / _LETTER_WIDTH + 0.3)), 0)

    height, width = gray.shape
    is_at_rim = ~Rect(0, 0, width, height).inset(_RIM).holds(boxes)
    is_in_row = is_print | down.in_rows()
    # A few specks may fall in a row by chance.
    is_dust = (longer < max(gray.shape) / 200) & ~(is_in_row & (is_in_row.sum() > 10))
    is_stray = is_dust | (is_at_rim & ~is_in_row & ~across.in_pairs()) | (longer > 30 * shorter)
    scale = page_size[0] / width, page_size[1] / height
    darkest, lightest = np.percentile(paper, [15, 85])
    return Ink(
        boxes * np.tile(scale, 2),
        areas * math.prod(scale),
        letters,
        is_print,
        is_stray,
        possible_turns(across, down),
        has_shading=lightest - darkest > 80,
        rules=_find_rules(rows, columns, width // 8) * np.tile(scale, 2),
    )


def has_faint_print(gray: Pixels) -> bool:
    """Whether there are rows of letters that are too faint to count as ink."""
    smooth = Image.fromarray(gray).filter(ImageFilter.BoxBlur(1))
    return measure_ink(np.asarray(smooth), smooth.size, sensitivity=3).n_printed > 20


def _resized(gray: Pixels) -> Pixels:
    scale = min(max(*gray.shape, MIN_SIDE), _MAX_SIDE) / max(gray.shape)
    height, width = (max(1, round(side * scale)) for side in gray.shape)
    return gray if scale == 1 else np.asarray(Image.fromarray(gray).resize((width, height)))


def _find_rules(rows: Indices, columns: Indices, min_length: int) -> Indices:
    """The arguments give each pixel of ink, row by row."""
    starts = np.flatnonzero(np.diff(columns, prepend=-2) != 1)
    lengths = np.diff(starts, append=len(columns))
    starts, lengths = starts[lengths > min_length], lengths[lengths > min_length]
    return np.column_stack([columns[starts], rows[starts], columns[starts] + lengths, rows[starts] + 1])


def _paper_shades(gray: Pixels) -> NDArray[Any]:
    """The median shade of each square is its paper's, since print covers less than half of the paper."""
    step, samples = 4, _SQUARE // 4
    sampled = gray[::step, ::step]
    rows, columns = (math.ceil(side / samples) for side in sampled.shape)
    padding = [(0, rows * samples - sampled.shape[0]), (0, columns * samples - sampled.shape[1])]
    squares = np.pad(sampled, padding, "edge").reshape(rows, samples, columns, samples).swapaxes(1, 2)
    medians = np.sort(squares.reshape(rows, columns, -1), kind="stable")[..., samples * samples // 2]
    return np.asarray(ndimage.median_filter(medians, 3))


def _find_ink(gray: Pixels, paper: NDArray[Any], sensitivity: float) -> Mask:
    """Ink may be lighter than its paper, as on a slide."""
    shades = _spread(paper, gray)
    contrast = np.maximum(gray, shades) - np.minimum(gray, shades)
    least = np.maximum(_MIN_CONTRAST * paper, _MIN_SHADES) / sensitivity
    # Letters stay apart without their blurred edges, so the limit rises with the strongest ink nearby.
    return np.asarray(contrast > _spread(np.maximum(least, _by_square(contrast) / 3).astype(np.uint8), gray))


def _by_square(values: NDArray[Any]) -> NDArray[Any]:
    """The largest value in each square."""
    strips = np.array([values[top : top + _SQUARE].max(0) for top in range(0, len(values), _SQUARE)])
    return np.maximum.reduceat(strips, range(0, values.shape[1], _SQUARE), 1)


def _spread(squares: NDArray[Any], like: Pixels) -> NDArray[Any]:
    """Gives each pixel the value of its square."""
    return squares.repeat(_SQUARE, 1).repeat(_SQUARE, 0)[: like.shape[0], : like.shape[1]]
