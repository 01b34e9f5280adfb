"""What a page's ink shows with no model: whether it is blank, and which way up it is."""

import itertools
import textwrap

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont, ImageOps

import llamavision as lv
from llamavision._tasks.parse.ink import has_faint_print, measure_ink
from tests.documents.samples import PROSE, back_of, grainy, report, scan_of
from tests.pictures import CAT, COFFEE, ROCKET

SIZE = 1240, 1750


def ink_of(image):
    return measure_ink(np.asarray(image.convert("L")), image.size)


def printed(text, size=24, place=(150, 200), ink=20, paper=240):
    image = Image.new("L", SIZE, paper)
    ImageDraw.Draw(image).multiline_text(
        place, textwrap.fill(text, 70), ink, ImageFont.load_default(size), spacing=12
    )
    return grainy(np.asarray(image))


@pytest.fixture(scope="module")
def front():
    return lv.Document(report(), dpi=200)[0]


@pytest.mark.parametrize("turns", range(4))
def test_the_turn_is_found(front, turns):
    for image in scan_of(front), printed(PROSE * 4).convert("L"), ImageOps.invert(printed(PROSE * 4)):
        assert ink_of(image.rotate(-90 * turns, expand=True)).turns[0] == turns


@pytest.mark.parametrize("turns", range(4))
def test_capitals_are_turned_by_their_full_stops(turns):
    assert ink_of(printed((PROSE + " ").upper() * 4).rotate(-90 * turns, expand=True)).turns[0] == turns


@pytest.mark.parametrize("turns", range(4))
def test_dashed_rules_are_not_taken_for_rows_of_print(turns):
    pen = ImageDraw.Draw(image := printed(PROSE * 4))
    for left, top in itertools.product(range(1000, 1200, 40), range(100, 1600, 9)):
        pen.rectangle((left, top, left + 5, top + 6), 0)
    assert ink_of(image.rotate(-90 * turns, expand=True)).turns[0] == turns


@pytest.mark.parametrize("path", [CAT, COFFEE, ROCKET])
def test_a_photo_is_neither_turned_nor_blank(path):
    ink = ink_of(Image.open(path))
    assert (ink.turns[0], ink.is_blank) == (0, False)


@pytest.mark.parametrize("seed", range(10))
def test_a_sheets_back_is_blank(front, seed):
    assert ink_of(back_of(front, seed)).is_blank


@pytest.mark.parametrize(
    "options",
    [
        {"text": "7"},
        {"text": "12", "place": (600, 1650)},
        {"text": "Left blank", "place": (20, 20)},
        {"text": "A", "size": 900},
        {"text": PROSE, "ink": 185},
        {"text": PROSE, "ink": 20, "paper": 70},
        {"text": PROSE, "ink": 250, "paper": 10},
    ],
    ids=str,
)
def test_little_or_faint_print_is_not_blank(options):
    assert not ink_of(printed(**options)).is_blank


def test_print_that_is_too_faint_to_read_is_noticed():
    assert has_faint_print(np.asarray(printed(PROSE, ink=212)))
    assert not has_faint_print(np.asarray(printed("")))


@pytest.mark.parametrize("size", [16, 24, 30])
def test_letters_are_counted(size):
    assert ink_of(printed(PROSE * 3, size)).n_letters == pytest.approx(
        3 * sum(map(str.isalnum, PROSE)), rel=0.15
    )
