"""Notices, while a model reads a page, that it has stopped reading what is there."""

from collections.abc import Sequence
from dataclasses import replace

from llamavision._generation.loops import without_repeats
from llamavision._tasks.parse.evidence import Evidence
from llamavision._tasks.parse.layout import Part, Rect, as_rects

# One or two blocks in the wrong place are dropped afterwards, and the rest of the page may still be right.
_MAX_STRAY_PARTS = 3
# A row of a table is at least this share of the page high, and a cell as wide.
_MIN_CELL = 1 / 150
_LOOP_CHARACTERS = 40


class Watchdog:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._words = as_rects(word.box for word in evidence.words)
        self._capacities: dict[Rect, float] = {}

    def is_astray(self, parts: Sequence[Part]) -> bool:
        """`parts` are what the model has written so far."""
        if parts and self._overflows(parts[-1]):
            return True
        if sum(map(_count_characters, parts)) > 2 * self._capacity(self._evidence.page) + 200:
            return True
        last = range(len(parts))[-_MAX_STRAY_PARTS - 1 : -1]
        return len(last) == _MAX_STRAY_PARTS and all(self._is_stray(parts[at], parts[:at]) for at in last)

    def without_loop(self, parts: list[Part]) -> list[Part]:
        """The parts of an answer that was stopped, without the repeats at its end."""
        while len(parts) > 1 and self._is_stray(parts[-1], parts[:-1]):
            parts = parts[:-1]
        if not parts:
            return parts
        last = parts[-1]
        rows = [tuple(without_repeats(cell, _LOOP_CHARACTERS) for cell in row) for row in last.rows]
        # The last row may be cut short, so the one before it shows whether the table is still repeating.
        while len(rows) > 2 and rows[-2] in rows[:-2]:
            rows.pop()
        return [
            *parts[:-1],
            replace(last, text=without_repeats(last.text, _LOOP_CHARACTERS), rows=tuple(rows)),
        ]

    def _overflows(self, part: Part) -> bool:
        box, cell = part.box or self._evidence.page, _MIN_CELL * max(self._evidence.size)
        if part.rows and (len(part.rows) > box.height / cell + 2 or len(part.rows[0]) > box.width / cell + 2):
            return True
        characters_per_letter = 8 if part.label in ("formula", "picture") else 1.6
        return _count_characters(part) > characters_per_letter * self._capacity(box) + 100

    def _is_stray(self, part: Part, earlier: Sequence[Part]) -> bool:
        """Whether it lies on bare paper, or where the model has read already."""
        if not part.box:
            return False
        boxes = (one.box for one in earlier if one.box and one.label == part.label)
        return not self._capacity(part.box) or any(part.box.share_in(box) > 0.9 for box in boxes)

    def _capacity(self, box: Rect) -> float:
        """The most characters that the box may hold. Each dot of the ink may be one."""
        if box not in self._capacities:
            near = box.grown(*[_MIN_CELL * max(self._evidence.size) / 2] * 2)
            ink, is_held = self._evidence.ink.within(near), near.holds(self._words)
            in_layer = sum(len(self._evidence.words[at].text) for at in is_held.nonzero()[0])
            self._capacities[box] = max(in_layer, float(ink.letters.clip(1).sum()))
        return self._capacities[box]


def _count_characters(part: Part) -> int:
    return len("".join(part.all_text.split()))
