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
# A leap is a stray if one of this many later frames leaps back.
_N_AHEAD = 8
# A leap of over 20 minutes is a stray too, if it leads to the last frame or dwarfs all the video before it.
_LONG_SECONDS, _DWARFING_RATIO = 1200, 3000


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
                elif self._n_ahead and _is_too_long(gap, now, usual, [stamp, *later]):
                    gap, self.has_strays = self._frame_duration, True
            now, last, highest, usual = now + gap, stamp, max(highest, stamp), gap
            yield now, item


def may_have_strays(stamps: Sequence[float]) -> bool:
    """Whether `Timeline` may leave out some of these timestamps, which are in the order of decoding."""
    ordered = sorted(stamps)
    leap_back = float((np.maximum.accumulate(stamps) - stamps).max())
    longest = float(np.diff(ordered).max(initial=0))
    return _is_leap(leap_back, _usual_gap(ordered)) or longest > _LONG_SECONDS


def _is_too_long(gap: float, seconds_before: float, usual: float, later: Sequence[float]) -> bool:
    """`later` are the timestamps from the leap on. In a time lapse, they are as far apart as the leap."""
    if gap <= _LONG_SECONDS or not _is_leap(gap, _usual_gap(later) or usual):
        return False
    return len(later) == 1 or gap > _DWARFING_RATIO * seconds_before


def _is_leap(gap: float, usual: float) -> bool:
    return gap > max(_LEAP_SECONDS, _LEAP_RATIO * usual)


def _usual_gap(stamps: Sequence[float]) -> float:
    return float(np.median([later - earlier for earlier, later in pairwise(stamps)] or [0]))
