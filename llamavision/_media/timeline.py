"""Turns a video's timestamps, which may be missing, restart or stray, into times that rise from 0."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")

# A gap is a leap if it is over a second, and this many times the usual one. It may be a pause in a recording,
# or the work of a stray timestamp.
_LEAP_SECONDS, _LEAP_RATIO = 1.0, 20
# A leap is a stray if one of this many later frames leaps back, or if it is longer than any likely pause.
_N_AHEAD = 8
_MAX_PAUSE_SECONDS = 3600


class Timeline:
    def __init__(self, frame_duration: float, *, looks_ahead: bool) -> None:
        self._frame_duration = frame_duration
        self._n_ahead = _N_AHEAD if looks_ahead else 0
        self.has_strays = False

    def place(self, stamped: Iterator[tuple[float, Item]]) -> Iterator[tuple[float, Item]]:
        """Replaces each timestamp with a time. A missing timestamp is NaN."""
        ahead = deque[tuple[float, Item]]()
        now, last, highest, usual = -self._frame_duration, math.nan, -math.inf, 0.0
        while pair := ahead.popleft() if ahead else next(stamped, None):
            stamp, item = pair
            # After damage, a stray old frame may come late. The gap that it leaves has been counted already.
            since = highest if last < highest < stamp else last
            gap = stamp - since if stamp > since else self._frame_duration
            if _is_leap(gap, usual):
                ahead.extend(islice(stamped, self._n_ahead - len(ahead)))
                later = [one for one, _ in ahead]
                if any(since < one < stamp - gap / 2 for one in later):
                    stamp, gap, self.has_strays = since + self._frame_duration, self._frame_duration, True
                elif gap > _MAX_PAUSE_SECONDS and _is_leap(gap, _usual_gap([stamp, *later]) or usual):
                    gap, self.has_strays = self._frame_duration, True
            now, last, highest, usual = now + gap, stamp, max(highest, stamp), gap
            yield now, item


def has_strays(stamps: Sequence[float]) -> bool:
    """Whether `Timeline` may leave out some of these timestamps, which are in the order of decoding."""
    ordered = sorted(stamps)
    leap_back = float((np.maximum.accumulate(stamps) - stamps).max())
    longest = float(np.diff(ordered).max(initial=0))
    return _is_leap(leap_back, _usual_gap(ordered)) or longest > _MAX_PAUSE_SECONDS


def _is_leap(gap: float, usual: float) -> bool:
    return gap > max(_LEAP_SECONDS, _LEAP_RATIO * usual)


def _usual_gap(stamps: Sequence[float]) -> float:
    return float(np.median([later - earlier for earlier, later in pairwise(stamps)] or [0]))
