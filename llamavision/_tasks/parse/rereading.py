"""Other ways to show a model what it got wrong, and how to combine its new reading with the old one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from llamavision._families.family import PageTask
from llamavision._tasks.parse.evidence import Evidence
from llamavision._tasks.parse.framing import Frame
from llamavision._tasks.parse.layout import Part, Rect, in_reading_order
from llamavision._tasks.parse.verdict import Verdict

# A close-up is at least this share of the page wide, and half as high, as models misread very large print.
_MIN_CLOSE_UP = 0.6


class View(NamedTuple):
    frame: Frame
    prompt: str

    def is_given_up(self, part: Part) -> bool:
        """Whether the part is a picture of most of the view, which is how the model gives up."""
        return bool(part.label == "picture" and part.box and part.box.area > self.frame.region.area / 2)


FindViews: TypeAlias = Callable[[PageTask, Frame, Evidence, Verdict], list[View]]


def without_margin(task: PageTask, first: Frame, evidence: Evidence, verdict: Verdict) -> list[View]:
    """The margin mends some pages and breaks others."""
    return [View(replace(first, margins=(0, 0), hidden=verdict.settled), task.prompt)]


def close_ups(task: PageTask, first: Frame, evidence: Evidence, verdict: Verdict) -> list[View]:
    """What went wrong, enlarged. If that is over half of the page, it is shown in two halves."""
    if not (verdict.unsound and verdict.is_in_doubt):
        return []
    page, wrong, prompt = evidence.page, Rect.around(verdict.unsound), task.prompt
    # The model gives up on a large table, unless it is asked for that alone.
    if (table := verdict.failed_table) and table.area > wrong.area / 2:
        wrong, prompt = table, task.table_prompt
    wrong, views = wrong.grown(*[0.01 * page.width] * 2), []
    for piece in _halves(wrong, evidence) if wrong.height > 0.55 * page.height else [wrong]:
        width = min(page.width, max(piece.width, _MIN_CLOSE_UP * page.width))
        region = piece.resized(Rect(0, 0, width, min(page.height, max(piece.height, width / 2))), page)
        outside = page._replace(bottom=piece.top), page._replace(top=piece.bottom)
        views.append(
            View(
                Frame(first.page_size, first.turns, region, (0.02, 0.02), [*verdict.settled, *outside]),
                prompt,
            )
        )
    return views


def _halves(box: Rect, evidence: Evidence) -> list[Rect]:
    """Cuts near the middle, at the height that crosses the fewest letters."""
    ink = evidence.ink.within(box)
    _, tops, _, bottoms = ink.boxes[ink.letters > 0].T
    heights = box.middle + box.height * np.array(sorted(np.linspace(-0.08, 0.08, 101), key=abs))
    cut = float(min(heights, key=lambda height: int(((tops < height) & (height < bottoms)).sum())))
    return [box._replace(bottom=cut), box._replace(top=cut)]


def combined(kept: Sequence[Part], readings: Sequence[list[Part]]) -> list[Part]:
    """Puts the parts of one reading, or of two halves, among those that are kept."""
    if not kept and len(readings) == 1:
        return readings[0]

    def is_new(part: Part) -> bool:
        # Text may lie in a picture, since one that has print is not painted out.
        others = (one for one in kept if one.label != "picture" or part.label == "picture")
        return not any(part.box and one.box and part.box.share_in(one.box) > 0.7 for one in others)

    parts = [part for reading in readings for part in reading]
    if len(parts) == len(readings) == 2 and (table := _joined_table(*parts)):
        parts = [table]
    return in_reading_order(kept, filter(is_new, parts))


def _joined_table(upper: Part, lower: Part) -> Part | None:
    if not (upper.box and lower.box and upper.rows and lower.rows) or len(upper.rows[0]) != len(
        lower.rows[0]
    ):
        return None
    return replace(upper, box=Rect.around([upper.box, lower.box]), rows=upper.rows + lower.rows)
