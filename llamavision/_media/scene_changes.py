"""Decides whether a frame shows anything that the last answered frame did not.

Frames are compared at the size at which the model sees them, so what it could read is noticed. Noise, a drift
of exposure and a ticking clock are not changes.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from llamavision._media.clock_overlay import ClockFinder, Mask
from llamavision._media.images import Pixels
from llamavision._media.pixels import Size
from llamavision._media.video_reader import TIME_SLACK

# Average levels of squares of a frame, from 0 to 255.
_Levels: TypeAlias = NDArray[np.float32]

_MAX_ANSWER_AGE = 60.0  # seconds
# Frames are not shrunk below this, as a smaller one has too few squares to tell noise from change.
_MIN_SIDE = 128


class _Scale(NamedTuple):
    """Frames are compared as averages over squares. In a larger square, more of the noise cancels out."""

    side: int  # in pixels
    is_colour: bool
    min_change: float  # in levels
    max_noise: float  # in levels, if the frame was not shrunk; any more is a change of the whole scene

    def average(self, picture: Image.Image) -> _Levels:
        """Squares of brightness overlap, so that no stroke falls between two of them."""
        if self.is_colour:
            return np.asarray(picture.convert("RGB").reduce(self.side), np.float32)
        return _sliding(np.asarray(picture.convert("L")) / np.float32(self.side**2), self.side, np.add)


# Brightness shows the strokes of print. Colour is compared in larger squares, as compression smears it.
_STROKES = _Scale(2, is_colour=False, min_change=8, max_noise=24)
_FAINT_STROKES = _Scale(4, is_colour=False, min_change=8, max_noise=12)
_SPOTS = _Scale(4, is_colour=True, min_change=24, max_noise=16)
_AREAS = _Scale(16, is_colour=True, min_change=10, max_noise=4)
_SCALES = _STROKES, _FAINT_STROKES, _SPOTS, _AREAS
# Compression disturbs the brightness at an edge by up to this share of the edge's contrast.
_CONTRAST_SHARE = 0.1
# A change is this many times the noise. That is about seven standard deviations, which chance never reaches.
_NOISE_MARGIN = 3.5
_N_NOISE_SAMPLES = 10_000

# A greater change of brightness is a change of scene, as when a light goes off.
_MAX_GAIN, _MAX_OFFSET = 1.25, 25
# A square that is darker or brighter than these does not follow the exposure.
_BLACK, _WHITE = 16, 240
_LIGHT_SIDE = 32


class _Frame(NamedTuple):
    picture: Image.Image
    light: _Levels  # a thumbnail of the camera's whole view
    time: float


class ChangeDetector:
    """Compares with the last frame that was answered, not the previous frame, so that slow change adds up."""

    def __init__(self, size_seen: Callable[[Size], Size], ignored: Iterable[Sequence[int]]) -> None:
        """`size_seen` gives the size to which the model resizes a frame. `ignored` are boxes in a frame."""
        self._size_seen, self._ignored = size_seen, list(ignored)
        self._view: _View | None = None

    def needs_answer(self, pixels: Pixels, time: float, whole: Pixels | None = None) -> bool:
        """If it returns True, later frames are compared with this one.

        `whole` is the frame that `pixels` were cut from. It tells a change of exposure from a lamp that
        fills the cut.
        """
        frame = _Frame(Image.fromarray(pixels), _light(pixels if whole is None else whole), time)
        if self._view and self._view.frame_size == frame.picture.size:
            return self._view.needs_answer(frame)
        self._view = _View(frame, self._size_seen(frame.picture.size), self._ignored)
        return True


class _View:
    """What is known of a camera's view, for as long as its frames keep their size."""

    def __init__(self, frame: _Frame, seen: Size, ignored: list[Sequence[int]]) -> None:
        self.frame_size = frame.picture.size
        self._size = width, height = _compared_size(self.frame_size, seen)
        self._answered = self._looked_at = _Scene(frame, self._size)
        self._clocks = ClockFinder(frame.time, self._answered.brightness)
        self._ignored = np.zeros((height, width), bool)
        across, down = width / frame.picture.width, height / frame.picture.height
        for left, top, right, bottom in ignored:
            self._ignored[_span(top, bottom, down), _span(left, right, across)] = True
        self._counted = self._counted_without_clocks = _squares_outside(self._ignored)

    def needs_answer(self, frame: _Frame) -> bool:
        scene = _Scene(frame, self._size)
        if self._clocks.is_due(scene.time):
            strokes = next(scene.changes_since(self._looked_at, self._counted))
            self._clocks.look(scene.time, scene.brightness, strokes)
            self._looked_at = scene
            self._counted_without_clocks = _squares_outside(self._ignored | self._clocks.mask)
        is_fresh = scene.time - self._answered.time + TIME_SLACK < _MAX_ANSWER_AGE
        changes = scene.changes_since(self._answered, self._counted_without_clocks)
        if is_fresh and not any(changed.any() for changed in changes):
            return False
        self._answered = scene
        return True


class _Exposure(NamedTuple):
    """How much brighter a frame has become, read once as a factor and once as an added level."""

    gain: float
    offset: float


class _Scene:
    """A frame at the size at which it is compared."""

    def __init__(self, frame: _Frame, size: Size) -> None:
        picture = frame.picture.resize(size, Image.Resampling.BOX)
        self.time, self._light = frame.time, frame.light
        self.brightness: Pixels = np.asarray(picture.convert("L"))
        # Shrinking averages part of the noise away.
        self._noise_left = math.sqrt(math.prod(size) / math.prod(frame.picture.size))
        self._levels = {scale: scale.average(picture) for scale in _SCALES}

    def changes_since(self, old: "_Scene", counted: Mapping[_Scale, Mask]) -> Iterator[Mask]:
        """Yields the squares that have changed at each scale, starting with the finest."""
        exposure = _exposure(old._light, self._light)
        for scale in _SCALES:
            shrunk = scale._replace(max_noise=scale.max_noise * self._noise_left)
            yield _changed(old._levels[scale], self._levels[scale], counted[scale], shrunk, exposure)


def _compared_size(frame: Size, seen: Size) -> Size:
    width, height = (min(own, max(side, _MIN_SIDE)) for own, side in zip(frame, seen, strict=True))
    return width, height


def _squares_outside(mask: Mask) -> dict[_Scale, Mask]:
    return {scale: scale.average(Image.fromarray(mask)) == 0 for scale in _SCALES}


def _light(pixels: Pixels) -> _Levels:
    step = max(1, min(pixels.shape[:2]) // (8 * _LIGHT_SIDE))  # a sample of the pixels is enough
    thumbnail = Image.fromarray(pixels[::step, ::step]).resize((_LIGHT_SIDE,) * 2, Image.Resampling.BOX)
    return np.asarray(thumbnail, np.float32)


def _exposure(before: _Levels, after: _Levels) -> _Exposure:
    if not (lit := (before > _BLACK) & (before < _WHITE)).any():
        return _Exposure(1, 0)
    gain, offset = np.median(after[lit] / before[lit]), np.median(after[lit] - before[lit])
    return _Exposure(
        float(np.clip(gain, 1 / _MAX_GAIN, _MAX_GAIN)), float(np.clip(offset, -_MAX_OFFSET, _MAX_OFFSET))
    )


def _changed(before: _Levels, after: _Levels, counted: Mask, scale: _Scale, exposure: _Exposure) -> Mask:
    change, gained, offset = after - before, before * (exposure.gain - 1), exposure.offset
    # A square may follow the exposure only in part, as an overlay or a highlight does.
    unexplained = np.maximum(
        change - np.maximum(gained, max(offset, 0)), np.minimum(gained, min(offset, 0)) - change
    )
    step = max(1, round(math.sqrt(counted.size / _N_NOISE_SAMPLES)))
    some = np.s_[::step, ::step]
    noise = min(_noise((change[some] - drift)[counted[some]]) for drift in (gained[some], offset))
    changed: Mask = counted & (
        unexplained > max(scale.min_change, _NOISE_MARGIN * min(noise, scale.max_noise))
    )
    if not scale.is_colour and changed.any():
        changed &= unexplained > scale.min_change + _CONTRAST_SHARE * _contrast(before)
        # A stroke changes neighbouring squares, so a lone one is a speck.
        changed &= _sliding(np.pad(changed, 1).astype(np.float32), 3, np.add) > 1
    return changed


def _noise(changes: _Levels) -> float:
    """The size that 95% of the changes stay under. The median bounds it when much has really changed."""
    median, most = np.quantile(np.abs(changes), [0.5, 0.95]) if changes.size else (0, 0)
    return float(min(most, 4 * median + 1))


def _contrast(levels: _Levels) -> _Levels:
    """The range of the levels around each square."""
    padded = np.pad(levels, 2, "edge")
    return _sliding(padded, 5, np.maximum) - _sliding(padded, 5, np.minimum)


def _sliding(values: _Levels, side: int, combine: np.ufunc) -> _Levels:
    """Combines the values in a square of `side`, at each place where the square fits."""
    height, width = (max(0, length - side + 1) for length in values.shape)
    rows = reduce(combine, (values[n : n + height] for n in range(side)))
    return np.asarray(reduce(combine, (rows[:, n : n + width] for n in range(side))))


def _span(start: int, end: int, factor: float) -> slice:
    return slice(max(0, math.floor(start * factor)), max(0, math.ceil(end * factor)))
