"""Checks what a model read against the page's ink and text layer, and mends it from the layer."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np
from numpy.typing import NDArray

from llamavision._tasks.parse import matching
from llamavision._tasks.parse.correction import (
    corrected,
    corrected_listing,
    is_decoration,
    key_of,
    letters_of,
)
from llamavision._tasks.parse.evidence import Evidence
from llamavision._tasks.parse.ink import Ink
from llamavision._tasks.parse.layout import FURNITURE, Part, Rect, in_reading_order
from llamavision._tasks.parse.markdown import PICTURE
from llamavision._tasks.parse.matching import count_letters, count_read
from llamavision._tasks.parse.tables import corrected_table, table_of
from llamavision._tasks.parse.text_layer import Word, box_of, join_words, lines_of, paragraphs_of
from llamavision._tasks.parse.verdict import MIN_LETTERS, Verdict

# How far a count of letters in the ink may be from the truth: by this share, and by this many letters more.
_COUNT_ERROR, _COUNT_SLACK = 0.12, 4
# A formula's symbols are not letters, but look like them.
_FORMULA_COUNT_ERROR = 0.6
# Running headers and footers lie within this share of the page from its edge, or within the wider one in a
# book. What the model so labels elsewhere is the page's own text, which the Markdown must not leave out.
_MARGIN, _WIDE_MARGIN = 0.08, 0.2
# A picture is mainly print if the first share of its ink is in rows of letters, and only print at the second.
_PRINT, _ONLY_PRINT = 0.5, 0.85
# A picture with more ink than this is a photo, whose grain would be counted as letters.
_MAX_DRAWING_INK = 0.1
# Some models write tables in HTML, and a comment stands for each picture.
_MARKUP = re.compile(rf"</?(table|thead|tbody|t[rdh]|br)\b[^<>]*>|{PICTURE}")
_WORD = re.compile(r"[^\W_]+")


def check(parts: Sequence[Part], evidence: Evidence) -> Verdict:
    # The model sometimes returns to a box and writes the same again.
    distinct = {(part.box, part.all_text) if part.box else part: part for part in parts}
    in_furniture = sum(count_read(part) for part in parts if part.label in FURNITURE)
    is_suspect = 4 * in_furniture > sum(map(count_read, parts))
    body = evidence.page.inset(_MARGIN if is_suspect else _WIDE_MARGIN)

    def relabelled(part: Part) -> Part:
        is_in_body = part.label in FURNITURE and part.box and part.box.share_in(body) > 0.5
        return replace(part, label="text") if is_in_body else part

    return _Check(list(map(relabelled, distinct.values())), evidence).run()


def check_text(text: str, evidence: Evidence) -> Verdict:
    """An answer with no boxes can only be compared with the page as a whole."""
    text = _MARKUP.sub(" ", text)
    n_layer, n_printed = count_letters(evidence.words), evidence.ink.n_printed
    if n_layer > n_printed / 2:
        read, layer = (Counter(map(key_of, _WORD.findall(one))) for one in (text, join_words(evidence.words)))
        missing, invented = (float(len("".join(words.elements()))) for words in (layer - read, read - layer))
    else:
        n_read = len(letters_of(text))
        missing, invented = max(0, 0.7 * n_printed - n_read), max(0, n_read - 1.3 * evidence.ink.n_letters)
    return Verdict(n_letters=max(n_layer, n_printed), n_missing=missing, n_invented=invented)


class _Check:
    def __init__(self, parts: Sequence[Part], evidence: Evidence) -> None:
        self._parts, self._page, self._ink = parts, evidence.page, evidence.ink
        shares = matching.share_out(evidence.words, parts)
        self._agreed = matching.find_agreement(shares)
        self._shares = matching.believe(shares, self._agreed)
        believed = [word for words in self._shares.values() for word in words]
        self._n_layer_letters = count_letters(believed)
        # Only the ink that the layer does not explain is counted.
        bare = self._ink.without(word.box for word in believed)
        owners = _find_owners(bare, parts)
        self._inks = {part: bare.where(owners == at) for at, part in enumerate(parts)}
        self._uncovered = bare.where(owners < 0)
        # Letters fall apart in faint print and run together in heavy print, alike over the whole page.
        ratios = (count_read(part) / ink.n_letters for part, ink in self._inks.items() if ink.n_letters > 30)
        # The usual ratio counts twice, so that one half-read block does not pass for heavy print.
        self._letters_per_glyph = median([0.95, 0.95, *(ratio for ratio in ratios if 0.65 < ratio < 1.35)])
        self._verdict = Verdict(
            n_letters=self._n_layer_letters + bare.n_printed * self._letters_per_glyph,
            n_disbelieved=count_letters(evidence.words) - self._n_layer_letters,
            is_mostly_layer=self._n_layer_letters > bare.n_printed,
        )
        self._unplaced = [*self._shares[None]]  # the words that will make parts of their own

    def run(self) -> Verdict:
        mended = [one for part in self._parts if (one := self._mend(part))]
        if all(part.box for part in mended):
            self._miss(self._uncovered)
        self._take_from_layer(self._unplaced)
        failed = (one.box for one in self._parts if one.label == "table" and one not in self._verdict.sound)
        self._verdict.failed_table = max(filter(None, failed), key=lambda box: box.area, default=None)
        added = (
            part for part in map(self._to_part, paragraphs_of(self._unplaced)) if not is_decoration(part.text)
        )
        self._verdict.parts = in_reading_order(mended, added)
        # A scan whose layer is only a stamp is treated as one with no layer.
        if 3 * self._n_layer_letters > (n_written := sum(map(count_read, self._verdict.parts))):
            self._verdict.n_unconfirmed = n_written - self._n_layer_letters
        return self._verdict

    def _mend(self, part: Part) -> Part | None:
        words, ink = self._shares[part], self._inks[part]
        if part.label == "picture":
            return self._mend_picture(part, words, ink) if part.box else part
        if words:
            return self._mend_from_layer(part, words, ink)
        # Text with no box may be a reading of any of the ink that no other part covers.
        ink = ink if part.box else self._uncovered
        is_on_paper = not ink.n_letters if count_read(part) else ink.is_stray.all()
        if is_on_paper or not (part.all_text.strip() or part.label.startswith("checkbox")):
            self._miss(self._inks[part])
            return None
        if self._fits(count_read(part), ink, part):
            self._verdict.sound.append(part)
        return part

    def _mend_from_layer(self, part: Part, words: Sequence[Word], ink: Ink) -> Part | None:
        """`ink` is the print in the part's box that the layer lacks, such as a filled-in field's."""
        missed = [word for word in words if word not in self._agreed and not word.is_doubtful]
        is_read = 3 * count_letters(missed) <= count_letters(words)
        if not (mended := self._corrected(part, words, ink, is_read=is_read)):
            self._unplaced += words
            self._miss(ink)
            return None
        fits = not ink.n_printed or self._fits(max(0, count_read(mended) - count_letters(words)), ink, part)
        if not is_read:
            self._take_from_layer(missed)
        elif fits:
            self._verdict.sound.append(part)
        box = part.box if part.box and box_of(words).share_in(part.box) > 0.5 else box_of(words)
        is_same = mended.all_text.split() == part.all_text.split()
        return replace(mended, box=box, source="model" if is_same else "text layer")

    def _corrected(self, part: Part, words: Sequence[Word], ink: Ink, *, is_read: bool) -> Part | None:
        """None if the model's part is of no use, so that the words must be laid out without it."""
        if part.label == "formula":
            self._verdict.has_doubtful_formula |= is_read and not matching.has_same_digits(part.text, words)
            return part if is_read else None
        if part.label == "table":
            mend, build = (
                partial(corrected_table, part.rows, words, ink),
                partial(table_of, words, self._ink.rules),
            )
            rows = (mend() or build()) if is_read else (build() or mend())
            return replace(part, rows=rows) if rows else None
        if part.label == "code" and not ink.n_printed and not any(word.is_doubtful for word in words):
            return replace(part, text=corrected_listing(part.text, words))
        if not is_read and len(paragraphs_of(words)) > 2:
            return None
        return replace(part, text=corrected(part.text, words, ink.n_letters))

    def _mend_picture(self, part: Part, words: Sequence[Word], ink: Ink) -> Part | None:
        """A picture's labels are its text. Its paragraphs, if it has any, become parts of their own."""
        assert part.box
        whole = self._ink.within(part.box)
        is_print = whole.print_share > _PRINT and whole.n_printed >= MIN_LETTERS
        labels: list[Word] = []
        for paragraph in paragraphs_of(words):
            is_prose = len(paragraph) > 12 and len(lines_of(paragraph)) > 1
            (self._unplaced if is_prose or whole.print_share > _ONLY_PRINT else labels).extend(paragraph)
        # A page that the model takes for one picture, such as a newspaper's, has not been read either.
        is_print |= part.box.area > self._page.area / 2 and whole.print_share > _PRINT / 3
        # If the layer holds most of the page, such a picture is a real figure, such as a screenshot.
        if is_print and not self._verdict.is_mostly_layer:
            self._miss(ink)
            self._verdict.has_print_as_picture |= ink.n_printed >= MIN_LETTERS
        elif is_print or whole.areas.sum() < _MAX_DRAWING_INK * part.box.area:
            # Letters that stand alone count half, since many of a drawing's other marks look like them.
            self._verdict.n_in_pictures += (ink.n_printed + ink.n_letters) / 2
        if whole.print_share > _ONLY_PRINT and not ink.n_printed:
            return None
        self._verdict.sound.append(part)
        return replace(part, text=text, source="text layer") if (text := join_words(labels)) else part

    def _fits(self, n_read: int, ink: Ink, part: Part) -> bool:
        """Whether the model read about as many letters as the ink has. If not, the difference is counted."""
        n_seen = ink.n_letters * self._letters_per_glyph
        error = (_FORMULA_COUNT_ERROR if part.label == "formula" else _COUNT_ERROR) * n_seen + _COUNT_SLACK
        if n_read > n_seen + error:
            self._verdict.n_invented += n_read - n_seen
            self._verdict.unsound.append(part.box or self._page)
        elif n_read < ink.n_printed * self._letters_per_glyph - error:
            self._miss(ink, n_read)
        else:
            return True
        return False

    def _miss(self, ink: Ink, n_read: int = 0) -> None:
        if ink.n_printed:
            self._verdict.n_missing += ink.n_printed * self._letters_per_glyph - n_read
            self._verdict.unsound.append(Rect.around(ink.boxes[ink.is_print].tolist()))

    def _take_from_layer(self, words: Sequence[Word]) -> None:
        # No second reading would find a stamp up the margin, or text that is not drawn.
        if legible := [word for word in words if word.is_level and not word.is_undrawn]:
            self._verdict.n_from_layer += count_letters(legible)
            self._verdict.unsound.append(box_of(legible))

    def _to_part(self, words: Sequence[Word]) -> Part:
        box, label = box_of(words), "text"
        is_in_margin = not box.share_in(self._page.inset(_MARGIN)) and len(words) < 30
        is_watermark = abs((words[0].angle + 45) % 90 - 45) > 10
        if (is_in_margin or is_watermark) and count_letters(words) < self._n_layer_letters / 2:
            label = "page_header" if box.middle < self._page.middle else "page_footer"
        return Part(label, box, join_words(words), source="text layer")


def _find_owners(ink: Ink, parts: Sequence[Part]) -> NDArray[np.intp]:
    """For each mark, the index of the smallest part that holds it or nearly does, or else -1."""
    owners = np.full(len(ink.boxes), -1)
    text_height = np.median(ink.boxes[ink.is_print, 3] - ink.boxes[ink.is_print, 1]) if ink.n_printed else 0
    boxes = [(part.box, at) for at, part in enumerate(parts) if part.box]
    boxes.sort(key=lambda one: -one[0].area)
    for slack in float(text_height), 0:
        for box, at in boxes:
            owners[box.grown(1.5 * slack, slack / 2).holds(ink.boxes)] = at
    return owners
