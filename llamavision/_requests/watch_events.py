"""What a watch gives: an observation of each frame, and the events that those add up to."""

import math
import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeAlias

from llamavision._generation.reply import Reply, T
from llamavision._media.capture import Link, timestamp_of
from llamavision._media.images import Pixels
from llamavision._tasks.extract.findings import Extraction
from llamavision._tasks.task import BatchTask, States
from llamavision.errors import PromptError

OFFLINE = "offline"

# A state begins with one answer that gives it this chance. A small model may give a person over 70% in a
# frame that is all black, so a lower bar would report false events at night.
_SURE = 0.8
# It ends once the answers against it add up to this chance that it is over. More is asked of an end, because
# a small model misses a thing that is there far more often than it sees one that is not.
_SURELY_OVER = 0.85


@dataclass(frozen=True, eq=False, kw_only=True)
class Observation(Generic[T]):
    """The model's answer about one frame. It prints as the reply's text, the likeliest option, or JSON.

    To ask more about `frame` without encoding it again, pass the watch's `detail`, which is "low" by default.
    """

    frame: Pixels = field(repr=False)  # what the model was shown: upright RGB, and the caller's to keep
    whole_frame: Pixels = field(repr=False)  # the frame before region= cropped it
    time: float  # seconds since the source's first frame
    timestamp: float  # when the frame arrived, as `time.time()` gives it
    reply: Reply[T] | None = None  # None with options= or extract=
    scores: dict[str, float] | None = None  # None without options=
    extraction: Extraction[T] | None = None  # None without extract=
    reused: bool  # the scene had not changed, so this is the last answer again
    latency: float  # seconds from the frame's arrival to its answer

    def __str__(self) -> str:
        return next(iter(self.scores)) if self.scores else str(self.extraction or self.reply).strip()


@dataclass(frozen=True, eq=False)
class WatchEvent:
    """A state, when it begins and again when it ends. Its times are seconds, as in `Observation.time`."""

    name: str
    start: float
    end: float | None  # None when the state begins
    confidence: float  # the highest chance that an answer has given the state so far
    # The frame of that answer. For "offline" it is the last frame that was seen, or None if there was none.
    frame: Pixels | None = field(repr=False)
    whole_frame: Pixels | None = field(repr=False, kw_only=True)  # the same before region= cropped it
    timestamp: float = field(kw_only=True)  # when the state began or ended, as `time.time()` gives it


Sighting: TypeAlias = Observation[Any] | Link


class EventTracker:
    """Turns one source's sightings into events."""

    def __init__(self, task: BatchTask[Any]) -> None:
        """Raises PromptError if the task's answers hold no states."""
        self._result_name = task.result_name
        self._watched = list(map(_WatchedStates, _checked(task.states())))
        self._last_seen: Observation[Any] | None = None
        self._outage: WatchEvent | None = None

    def events(self, sightings: Iterable[Sighting]) -> Generator[WatchEvent, None, None]:
        """Open events end with the sightings, even if those end in an error."""
        try:
            for one in sightings:
                events = self._follow_link(one) if isinstance(one, Link) else self._follow(one)
                yield from map(_with_own_frames, events)
        except Exception:
            yield from map(_with_own_frames, self._finish())
            raise
        yield from map(_with_own_frames, self._finish())

    def _follow(self, seen: Observation[Any]) -> list[WatchEvent]:
        self._last_seen, result = seen, getattr(seen, self._result_name)
        events = [event for watched in self._watched for event in watched.update(seen, result)]
        return sorted(events, key=lambda event: event.end is None)

    def _follow_link(self, link: Link) -> Iterator[WatchEvent]:
        start, timestamp = round(link.time, 6), timestamp_of(link.arrived)
        yield from self._end_all(start, timestamp)
        if not link.is_up:
            seen = self._last_seen
            frame, whole = (seen.frame, seen.whole_frame) if seen else (None, None)
            self._outage = WatchEvent(
                OFFLINE, start, None, 1.0, frame, whole_frame=whole, timestamp=timestamp
            )
            yield self._outage

    def _finish(self) -> Iterator[WatchEvent]:
        """A state is known only up to the last frame, but an outage has lasted until now."""
        if outage := self._outage:
            now = time.time()
            yield from self._end_all(round(outage.start + max(0, now - outage.timestamp), 6), now)
        elif seen := self._last_seen:
            yield from self._end_all(seen.time, seen.timestamp)

    def _end_all(self, end: float, timestamp: float) -> Iterator[WatchEvent]:
        for watched in self._watched:
            yield from watched.end(end, timestamp)
        if outage := self._outage:
            self._outage = None
            yield replace(outage, end=end, timestamp=timestamp)


class _WatchedStates:
    """Follows states of which only one can hold at a time."""

    def __init__(self, states: States[Any]) -> None:
        self._states = states
        self._open: WatchEvent | None = None
        self._doubt = 0.0  # the log odds that the open state is over

    def update(self, seen: Observation[Any], result: object) -> Iterator[WatchEvent]:
        chances = {name: self._states.chance(result, name) for name in self._states.names}
        likeliest = max(chances, key=chances.__getitem__)
        is_sure = chances[likeliest] >= _SURE
        if event := self._open:
            chance = chances[event.name]
            if chance > event.confidence:
                self._open = replace(event, confidence=chance, frame=seen.frame, whole_frame=seen.whole_frame)
            # An unsure answer does not grow surer by being reused.
            if not seen.reused or max(chance, 1 - chance) >= _SURE:
                self._doubt = max(0, self._doubt - _log_odds(chance))
            if self._doubt >= _log_odds(_SURELY_OVER) or (is_sure and likeliest != event.name):
                yield from self.end(seen.time, seen.timestamp)
        if is_sure and not self._open:
            self._open = WatchEvent(
                likeliest,
                seen.time,
                None,
                chances[likeliest],
                seen.frame,
                whole_frame=seen.whole_frame,
                timestamp=seen.timestamp,
            )
            yield self._open

    def end(self, end: float, timestamp: float) -> Iterator[WatchEvent]:
        if event := self._open:
            self._open, self._doubt = None, 0
            yield replace(event, end=end, timestamp=timestamp)


def _checked(groups: Sequence[States[Any]]) -> Sequence[States[Any]]:
    if not groups:
        raise PromptError(
            "Events need options to choose among, or a schema with a boolean or a choice to extract."
        )
    names = Counter([OFFLINE, *(name for states in groups for name in states.names)])
    if names[OFFLINE] > 1:
        raise PromptError(f"The event {OFFLINE!r} says that the camera is lost. Rename your own {OFFLINE!r}.")
    if twice := [name for name, count in names.items() if count > 1]:
        raise PromptError(f"Two states would both be named {twice[0]!r:.60}. Rename one.")
    return groups


def _log_odds(chance: float) -> float:
    return math.log(max(chance, 1e-9) / max(1 - chance, 1e-9))


def _with_own_frames(event: WatchEvent) -> WatchEvent:
    """The caller may draw on an event's frame, and a later event may have the same one."""
    if event.frame is None or event.whole_frame is None:
        return event
    whole = event.whole_frame.copy()
    frame = whole if event.frame is event.whole_frame else event.frame.copy()
    return replace(event, frame=frame, whole_frame=whole)
