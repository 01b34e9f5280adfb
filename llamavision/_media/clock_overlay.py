"""Finds the seconds of a clock that a camera draws along the top or the bottom of its frames.

A reading that often changes must not be taken for a clock. So a ticking digit counts as one only if it ends a
time such as 21:15:07, or if it has kept coming back every ten seconds.
"""

from collections import deque
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llamavision._media.images import Pixels

Mask: TypeAlias = NDArray[np.bool_]

_EDGE_SHARE = 1 / 6  # of the frame's height
_SECONDS_BETWEEN_LOOKS = 0.9
_MAX_ASPECT = 3  # a tick is at most this many times as wide as it is high
# Each edge remembers where its last 9 ticks were, and how it looked at its last 24 looks.
_N_TICKS, _N_LOOKS = 9, 24

_PERIOD, _SLACK = 10, 1.5  # seconds
# A digit has returned if it looks as it did a multiple of ten seconds ago. It counts as a clock's once it has
# returned at 11 of the last 12 looks, and until it has returned at fewer than 8.
_N_RETURNS, _RETURNS_TO_BELIEVE, _RETURNS_TO_KEEP = 12, 11, 8
# A digit has ink in at least this share of its rows, and a colon has not.
_DIGIT_ROWS = 0.65


class _Box(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


class ClockFinder:
    """`mask` covers the seconds of each clock, for as long as that clock ticks."""

    def __init__(self, time: float, brightness: Pixels) -> None:
        height = len(brightness)
        n_rows = int(height * _EDGE_SHARE)
        edges = slice(0, n_rows), slice(height - n_rows, height)
        self._edges = [(rows, _Edge(time, brightness[rows])) for rows in edges]
        self._looked = time
        self.mask = np.zeros(brightness.shape, bool)

    def is_due(self, time: float) -> bool:
        return time - self._looked >= _SECONDS_BETWEEN_LOOKS

    def look(self, time: float, brightness: Pixels, changed: Mask) -> None:
        """`changed` marks what differs from the frame of the last look."""
        self._looked, self.mask[:] = time, False
        for rows, edge in self._edges:
            if digit := edge.find_digit(time, brightness[rows], changed[rows]):
                left, top, right, bottom = digit
                margin, tens = 2 + (bottom - top) // 6, min(3 * (right - left) // 2, bottom - top)
                self.mask[rows][
                    max(0, top - margin) : bottom + margin, max(0, left - tens - margin) : right + margin
                ] = True


class _Edge:
    """The strip along one edge of the frames."""

    def __init__(self, time: float, strip: Pixels) -> None:
        self._looks = deque([(time, strip.copy())], _N_LOOKS)
        self._ticks = deque[_Box](maxlen=_N_TICKS)
        self._ticked = deque[bool](maxlen=3)
        self._returned = deque[bool](maxlen=_N_RETURNS)
        self._is_periodic = False

    def find_digit(self, time: float, strip: Pixels, changed: Mask) -> _Box | None:
        """The last digit of a clock, if one is ticking here."""
        if (tick := _bounds(changed)) and tick.right - tick.left <= _MAX_ASPECT * (tick.bottom - tick.top):
            self._ticks.append(tick)
        digit = _Box(*map(int, np.median(self._ticks, axis=0))) if self._ticks else None
        if digit:
            self._ticked.append(bool(_cut(changed, digit).any()))
            self._returned.append(self._has_returned(time, strip, digit))
            self._is_periodic = sum(self._returned) >= (
                _RETURNS_TO_KEEP if self._is_periodic else _RETURNS_TO_BELIEVE
            )
        self._looks.appendleft((time, strip.copy()))
        if not digit or sum(self._ticked) < 2:
            return None
        return digit if self._is_periodic or _ends_a_time(strip, digit) else None

    def _has_returned(self, time: float, strip: Pixels, digit: _Box) -> bool:
        """Whether the earlier look that best matches the digit was a multiple of ten seconds ago."""
        now = _cut(strip, digit).astype(np.float32)
        earlier = [(time - then, old) for then, old in self._looks if time - then > _SLACK]
        on_time = [abs(age - _PERIOD * round(age / _PERIOD)) <= _SLACK for age, _ in earlier]
        # If frames come every ten seconds, any reading is on time.
        if on_time.count(False) <= len(on_time) // 3:
            return False
        return on_time[int(np.argmin([np.var(now - _cut(old, digit)) for _, old in earlier]))]


def _ends_a_time(strip: Pixels, digit: _Box) -> bool:
    """Whether the marks on the line, up to `digit`, have the shapes of 0:00:00."""
    height = digit.bottom - digit.top
    line = strip[digit.top : digit.bottom, max(0, digit.right - 8 * height) : digit.right].astype(np.float32)
    line -= np.median(line)
    own = line[:, digit.left - digit.right :]
    ink = own.flat[np.abs(own).argmax()]
    is_ink = line * ink > ink**2 / 2
    marks = (list(columns) for has_ink, columns in groupby(is_ink.T, np.any) if has_ink)
    shapes = "".join("0" if np.any(mark, axis=0).mean() >= _DIGIT_ROWS else ":" for mark in marks)
    return shapes.endswith("0:00:00")


def _bounds(mask: Mask) -> _Box | None:
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    return _Box(columns[0], rows[0], columns[-1] + 1, rows[-1] + 1) if rows.size else None


def _cut(strip: NDArray[Any], box: _Box) -> NDArray[Any]:
    return strip[box.top : box.bottom, box.left : box.right]
