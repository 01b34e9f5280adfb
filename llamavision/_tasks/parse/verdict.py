"""What the checks found in a reading of a page, and what to tell the caller of it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from llamavision._tasks.parse.layout import Part, Rect

# Fewer letters than this are within the error of counting them.
MIN_LETTERS = 10
# The shares of a page's letters that must be in doubt for a second reading, and for a warning.
_TO_READ_AGAIN, _TO_WARN = 0.07, 0.1
# A letter that comes from the layer has lost only its layout, so it counts for this share of a missing one.
_LAYOUT_WORTH = 0.1
_MUCH = 0.2


@dataclass
class Verdict:
    """Each number counts letters and digits."""

    parts: list[Part] = field(default_factory=list)  # mended
    # The model's own parts that need no second reading, and the places that do.
    sound: list[Part] = field(default_factory=list)
    unsound: list[Rect] = field(default_factory=list)
    n_letters: float = 0
    n_missing: float = 0
    n_invented: float = 0
    n_in_pictures: float = 0  # of print inside drawings, which the model does not read
    n_from_layer: float = 0  # that the model did not read
    n_unconfirmed: float = 0  # that only the model read, on a page that has a layer
    n_disbelieved: float = 0  # of the layer's
    is_mostly_layer: bool = False  # whether the text layer holds most of the page's print
    has_doubtful_formula: bool = False
    has_print_as_picture: bool = False
    failed_table: Rect | None = None  # the largest

    @property
    def flaws(self) -> float:
        """How much of the page a better reading could mend."""
        return self._share(self.n_missing + self.n_invented) + _LAYOUT_WORTH * self._share(self.n_from_layer)

    @property
    def needs_another_reading(self) -> bool:
        return self.flaws > _TO_READ_AGAIN

    @property
    def is_in_doubt(self) -> bool:
        return self._share(self.n_missing + self.n_invented) > _TO_WARN

    @property
    def is_short(self) -> bool:
        return self.is_in_doubt and self.n_missing > _TO_WARN / 2 * self.n_letters

    @property
    def settled(self) -> list[Rect]:
        """What to paint out for a second reading. A picture stays if it has print that was not read."""

        def has_unread_print(picture: Rect) -> bool:
            return any(place.share_in(picture) > 0.5 for place in self.unsound)

        boxes = ((part.box, part.label) for part in self.sound if part.box)
        return [box.grown(3, 2) for box, label in boxes if label != "picture" or not has_unread_print(box)]

    def or_better(self, other: "Verdict") -> "Verdict":
        """The other verdict, if it is clearly better. Even a worse one may have found where a table is."""
        best = other if other.flaws < 0.9 * self.flaws else self
        return replace(best, failed_table=other.failed_table or best.failed_table)

    def warnings(self) -> Iterator[str]:
        if self.is_short:
            share = min(1, self.n_missing / max(1, self.n_letters))
            yield f"About {share:.0%} of its print seems not to have been read."
        if self.is_in_doubt and self.n_invented > _TO_WARN / 2 * self.n_letters:
            yield "The model wrote more than the page shows, so some of the text may be invented."
        if self._share(self.n_in_pictures) > 1 / 3:
            yield "Much of its print is inside pictures, and was not read."
        if self._share(self.n_from_layer) > _MUCH:
            yield "Much of it was taken from the text layer, so its order and its tables may be wrong."
        if self._share(self.n_disbelieved) > _MUCH:
            yield "Its text layer differs from its picture, so it was read from the picture."
        elif self._share(self.n_unconfirmed) > _MUCH / 2:
            yield "Some of what the model read is not in the text layer, so its spelling was not checked."
        if self.has_doubtful_formula:
            yield "A formula's digits differ from those of the text layer."

    def _share(self, n_letters: float) -> float:
        return n_letters / max(1, self.n_letters) if n_letters >= MIN_LETTERS else 0
