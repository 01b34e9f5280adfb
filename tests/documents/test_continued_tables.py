"""A table that goes on over a page."""

import json
from dataclasses import replace

import pytest

import llamavision as lv
from llamavision._runs import pages
from llamavision._tasks.parse.layout import Part
from llamavision._tasks.parse.markdown import to_markdown
from tests.documents.samples import drawn
from tests.scripted import END

HEADER = "Fruit Crates Price"
FIRST = [HEADER, "Apples 40 2.60", "Dates 6 9.80"]
REST = ["Pears 14 3.20", "Plums 27 4.10"]


def page(number, lines, top=50, bottom=950, right=700):
    part = Part("table", None, rows=tuple(tuple(line.split()) for line in lines))
    footer = lv.Block("page_footer", 0, 980, 9, 990, str(number))
    blocks = lv.Block("table", 100, top, right, bottom, part.all_text), footer
    return lv.ParsedPage(number, to_markdown([part]), blocks, (800, 1000), None)


def written(tmp_path, *parsed, form=pages.MARKDOWN):
    writer = pages.Writer(path := tmp_path / "out", form, [one.number for one in parsed])
    for one in reversed(parsed):
        writer.add(pages.to_record(one))
    writer.close()
    return path.read_text()


def tables(markdown):
    """Each table's lines, without its bars and without the line under its header."""
    lines = (one.splitlines() for one in markdown.split("\n\n"))
    return [[" ".join(line.replace("|", "").split()) for line in [one[0], *one[2:]]] for one in lines]


@pytest.mark.parametrize("repeated", [[], [HEADER]])
def test_it_stays_one_table_over_three_pages(tmp_path, repeated):
    parsed = page(1, FIRST), page(2, repeated + REST), page(3, [*repeated, "Figs 9 7.45"])
    assert tables(written(tmp_path, *parsed)) == [[*FIRST, *REST, "Figs 9 7.45"]]
    found = json.loads(written(tmp_path, *parsed, form=pages.JSON))
    assert [tables(one["markdown"]) for one in found] == [
        [FIRST],
        [[HEADER, *REST]],
        [[HEADER, "Figs 9 7.45"]],
    ]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (page(1, FIRST), page(2, ["Town Miles Fare", *REST])),
        (page(1, FIRST), page(2, ["Pears 14", "Plums 27"])),
        (page(1, ["Name Role", "Ann cook"], bottom=650), page(2, ["Option Meaning", "quiet silent"])),
        (page(1, FIRST), page(3, REST)),
        (page(1, FIRST), page(2, REST, right=300)),
        (page(1, FIRST), page(2, REST, top=600)),
        (page(1, FIRST, bottom=200), page(2, REST)),
    ],
)
def test_another_table_stays_apart(tmp_path, first, second):
    assert written(tmp_path, first, second) == f"{first}\n\n{second}\n"


def test_a_caption_begins_a_new_table(tmp_path):
    second = page(2, REST)
    second = replace(
        second, markdown=f"Table 2\n\n{second}", blocks=(lv.Block("caption", 0, 0, 9, 9, ""), *second.blocks)
    )
    assert written(tmp_path, page(1, FIRST), second) == f"{page(1, FIRST)}\n\n{second}\n"


@pytest.mark.filterwarnings("ignore:Page")
def test_in_python_the_later_page_repeats_the_header(scripted):
    def painter(lines):
        def paint(canvas):
            for y, line in enumerate(lines):
                for x, cell in enumerate(line.split()):
                    canvas.drawString(100 + 150 * x, 700 - 200 * y, cell)

        return paint

    model = scripted(
        ["<doctag><otsl><loc_50><loc_50><loc_450><loc_450>", "</otsl></doctag>", END], doctags=True
    )
    parsed = model.parse(drawn(painter(FIRST), painter(REST)))
    assert [tables(one.markdown) for one in parsed] == [[FIRST], [[HEADER, *REST]]]
