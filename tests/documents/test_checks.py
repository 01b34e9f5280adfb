"""A model's reading is checked against the page, and mended. Each test writes the reading itself."""

from dataclasses import replace

import pytest
from PIL import Image
from pypdf import generic
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase.pdfmetrics import stringWidth

import llamavision as lv
from llamavision._tasks.parse.checking import check, check_text
from llamavision._tasks.parse.evidence import Evidence
from llamavision._tasks.parse.layout import Part, Rect
from llamavision._tasks.parse.markdown import to_markdown
from llamavision._tasks.parse.watchdog import Watchdog
from tests.documents.samples import CELLS, UNDRAWABLE, as_pdf, drawn, edited, scan_of, write_undrawable
from tests.pictures import CAT

FERRY = ["The ferry leaves the north quay at 7:15 each", "morning, and a ticket costs 12.50 in cash."]
DOGS = ["Bicycles travel free, and dogs must be kept on", "a lead until the gangway has been lowered."]
WINTER = ["In winter the last crossing is at half past", "four, unless the harbour master says not."]
SIZE = 600, 800


def write(canvas, lines, top, left=60, size=11):
    canvas.setFont("Helvetica", size)
    for at, line in enumerate(lines, 1):
        canvas.drawString(left, SIZE[1] - top - at * 1.25 * size, line)


def box(top, left=60, height=32, width=235):
    """From points to the page's pixels."""
    return Rect(left - 2, top, left + width, top + height).scaled(2, 2)


def text(lines, top, left=60, label="text"):
    return Part(label, box(top, left), " ".join(lines))


def notices(canvas):
    for lines, top in (FERRY, 100), (DOGS, 200), (WINTER, 300):
        write(canvas, lines, top)


READ = [text(FERRY, 100), text(DOGS, 200), text(WINTER, 300)]
TRUTH = [part.text for part in READ]


def evidence_of(paint, *, is_scan=False):
    pdf = paint if isinstance(paint, bytes) else drawn(paint, size=SIZE)
    (page,) = lv.Document(as_pdf(scan_of(lv.Document(pdf, dpi=200)[0]), dpi=200) if is_scan else pdf)
    return Evidence.of(page, lv.read_image(page))


@pytest.fixture(scope="module")
def page():
    return evidence_of(notices)


@pytest.fixture(scope="module")
def scan():
    return evidence_of(notices, is_scan=True)


def texts(verdict):
    return [part.all_text for part in verdict.parts]


def sources(verdict):
    return [part.source for part in verdict.parts]


def told(verdict):
    return " ".join(verdict.warnings())


def test_a_right_reading_is_left_alone(page, scan):
    for evidence in page, scan:
        verdict = check(READ, evidence)
        assert (texts(verdict), sources(verdict), told(verdict)) == (TRUTH, ["model"] * 3, "")
        assert not verdict.needs_another_reading


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("12.50", "12,50"),
        ("7:15", "7:16"),
        ("north", "North"),
        ("quay", "guay"),
        ("north quay at ", ""),
        ("cash.", "cash. Cards are taken too."),
        ("cash.", "cash . ."),
        ("The ferry", "ferry"),
        (TRUTH[0], "Every word of this paragraph was made up by the model, from its first to its last."),
    ],
)
def test_the_layer_corrects_a_block(page, right, wrong):
    verdict = check([replace(READ[0], text=TRUTH[0].replace(right, wrong)), *READ[1:]], page)
    assert (texts(verdict), sources(verdict)) == (TRUTH, ["text layer", "model", "model"])


@pytest.mark.parametrize("dropped", range(3))
def test_a_dropped_block_comes_from_the_layer_in_its_place(page, dropped):
    verdict = check(READ[:dropped] + READ[dropped + 1 :], page)
    assert (texts(verdict), sources(verdict).index("text layer")) == (TRUTH, dropped)
    assert verdict.parts[dropped].box.share_in(READ[dropped].box) == 1


def test_a_dropped_column_follows_the_one_to_its_left():
    def paint(canvas):
        write(canvas, ["Notices for all who travel on the ferry between the north quay and the islands"], 50)
        write(canvas, WINTER, 100, left=320)
        write(canvas, FERRY, 100)
        write(canvas, DOGS, 200)

    assert texts(check(READ[:2], evidence_of(paint)))[1:] == TRUTH


def test_words_on_bare_paper_and_repeated_blocks_are_dropped(page, scan):
    for evidence in page, scan:
        assert (
            texts(check([*READ, text(["Let x be a ring."], 600), text(FERRY, 500), READ[0]], evidence))
            == TRUTH
        )


def test_a_block_with_the_wrong_box_keeps_its_words(page):
    verdict = check([text(FERRY, 500), *READ[1:]], page)
    assert (texts(verdict), verdict.parts[0].box.share_in(READ[0].box)) == (TRUTH, 1)


def test_a_scan_shows_what_was_dropped_or_invented(scan):
    short = check([READ[0], replace(READ[1], text=DOGS[0]), READ[2]], scan)
    long = check([READ[0], replace(READ[1], text=TRUTH[1] * 2), READ[2]], scan)
    for verdict in check(READ[::2], scan), short, long:
        assert (verdict.sound, verdict.needs_another_reading) == (READ[::2], True)
        assert Rect.around(verdict.unsound).share_in(READ[1].box) > 0.8
        assert ("may be invented" if verdict is long else "not to have been read") in told(verdict)


def test_a_picture_that_is_print(page, scan):
    picture = Part("picture", box(90, height=260))
    assert (texts(verdict := check([picture], page)), verdict.needs_another_reading) == (TRUTH, True)
    assert (verdict := check([picture], scan)).has_print_as_picture
    assert verdict.settled == []
    assert texts(check([picture, *READ], scan)) == TRUTH


def test_a_real_picture_keeps_its_labels():
    def paint(canvas):
        canvas.drawImage(str(CAT), 60, 500, 235, 200)
        write(canvas, ["Whiskers"], 250)

    verdict = check([Part("picture", box(100, height=200))], evidence_of(paint))
    assert (to_markdown(verdict.parts), told(verdict)) == ("<!-- image -->\n\nWhiskers", "")


def test_running_headers_stay_out_of_the_markdown_and_the_body_stays_in(scan):
    def paint(canvas):
        write(canvas, ["Harbour news 7"], 20)
        notices(canvas)

    verdict = check(READ, evidence_of(paint))
    assert (verdict.parts[0].label, to_markdown(verdict.parts)) == ("page_header", "\n\n".join(TRUTH))
    mislabelled = [replace(part, label="page_header") for part in READ]
    assert to_markdown(check(mislabelled, scan).parts) == "\n\n".join(TRUTH)


def test_the_tags_of_an_html_table_are_not_invented_words():
    cells = "".join(f'<tr><td colspan="1">{word}</td></tr>' for word in " ".join(TRUTH).split())
    assert check_text(f"<table>{cells}</table><!-- image -->", evidence_of(notices)).n_invented == 0


def hide_by_mode(canvas, lines):
    secret = canvas.beginText(60, 586)
    secret.setTextRenderMode(3)
    secret.textLines(lines)
    secret.setTextRenderMode(0)
    canvas.drawText(secret)


def hide_in_white(canvas, lines):
    canvas.setFillGray(1)
    write(canvas, lines, 200)


def hide_by_alpha(canvas, lines):
    canvas.setFillAlpha(0)
    write(canvas, lines, 200)
    canvas.setFillAlpha(1)


def hide_under(shade):
    def hide(canvas, lines):
        write(canvas, lines, 200)
        canvas.setFillGray(shade)
        canvas.rect(55, 565, 300, 35, stroke=0, fill=1)

    return hide


@pytest.mark.parametrize("hide", [hide_by_mode, hide_by_alpha, hide_in_white, hide_under(0), hide_under(1)])
@pytest.mark.parametrize("is_retyped", [False, True])
def test_text_that_a_reader_cannot_see_is_never_used(hide, is_retyped):
    def paint(canvas):
        write(canvas, FERRY, 100)
        hide(
            canvas,
            ["Secret payments went to account 4417 at a bank", "whose name must never be printed here."],
        )
        canvas.setFillGray(0.5)
        write(canvas, DOGS if is_retyped else [], 200)

    assert texts(check(READ[: 1 + is_retyped], evidence_of(paint))) == TRUTH[: 1 + is_retyped]


@pytest.mark.parametrize("hide", [hide_by_alpha, hide_in_white, hide_under(0), hide_under(1)])
def test_a_watermark_does_not_vouch_for_the_hidden_text_that_it_crosses(hide):
    def paint(canvas):
        write(canvas, FERRY, 100)
        hide(canvas, ["Secret payments went to account 4417 at a bank"])
        canvas.setFillGray(0.8)
        write(canvas, ["RELEASED"], 170, size=50)

    assert texts(check(READ[:1], evidence_of(paint))) == [TRUTH[0], "RELEASED"]


def test_print_that_is_tiny_on_its_page_is_taken_whole():
    def paint(canvas):
        for at in range(50):
            canvas.drawString(20, 100 + 280 * at, f"Depth {at}.50")

    (page,) = lv.Document(drawn(paint, size=(200, 14400)))
    words = Evidence.of(page, page._render((26, 1872))).words
    assert [word.text for word in words] == page.text.split()


def test_a_scan_that_is_too_long_to_read_says_so():
    (page,) = lv.Document(as_pdf(Image.open(CAT).convert("L").resize((200, 9000)), dpi=144))
    assert "so long and narrow" in Evidence.of(page, lv.read_image(page)).warnings[0]


def test_one_large_block_does_not_excuse_its_own_gaps(scan):
    whole = Part("text", box(100, height=240), " ".join(TRUTH)[:-52])
    assert "not to have been read" in told(check([whole], scan))


def test_a_screenshot_beside_a_layers_text_stays_a_figure():
    shot = ImageReader(
        Image.fromarray(lv.read_image(lv.Document(drawn(notices, size=SIZE))[0])[190:280, 100:620])
    )

    def paint(canvas):
        notices(canvas)
        canvas.drawImage(shot, 50, 300, 260, 45)

    verdict = check([*READ, Part("picture", box(455, height=45))], evidence_of(paint))
    assert (texts(verdict), verdict.needs_another_reading) == ([*TRUTH, ""], False)


def test_text_with_a_shadow_is_read_once():
    evidence = evidence_of(
        lambda canvas: [write(canvas, ["I say a 5"], 100 + at, 60 + at, 20) for at in (0, 1)]
    )
    assert texts(check([], evidence)) == ["I say a 5"]


def test_print_that_differs_from_its_paper_only_in_colour_is_kept():
    def paint(canvas):
        canvas.setFillColorRGB(0, 0.5, 0)
        canvas.rect(0, 0, *SIZE, stroke=0, fill=1)
        canvas.setFillColorRGB(1, 0, 0)
        notices(canvas)

    assert (texts(verdict := check(READ, evidence_of(paint))), told(verdict)) == (TRUTH, "")


@pytest.mark.parametrize(
    ("printed", "read", "is_right"),
    [
        ("where sin x is small", r"where $\sin x$ is small", True),
        ("for all \u03b1 > 0 the sum", r"for all $\alpha > 0$ the sum", True),
        ("when x2 \u2264 \u03b2 holds", r"when $x^2 \leq \beta$ holds", True),
        ("some 103 of them", "some 10^3 of them", True),
        ("Total due: $1,250.00 today", "Total due: $125,000 today", False),
        ("from $1.50 to $2.50 each", "from $15.0 to $250 each", False),
        ("a loss of -$12.50 today", "a loss of $12.50 today", False),
    ],
)
def test_latex_is_kept_and_prices_are_corrected(printed, read, is_right):
    evidence = evidence_of(lambda canvas: write(canvas, [printed], 100))
    assert texts(check([text([read], 100)], evidence)) == [read if is_right else printed]


LISTING = ["def f(x):", "    if x > 1:", "        a = total-", "    b = a - x", "}"]


@pytest.mark.parametrize(
    "read", [LISTING, LISTING[::4], [LISTING[0], *LISTING[2:]], [one.replace("x", "k") for one in LISTING]]
)
def test_a_listing_keeps_its_lines_and_their_indents(read):
    def paint(canvas):
        lines = canvas.beginText(60, 688)
        lines.setFont("Courier", 11)
        lines.textLines(LISTING, trim=0)
        canvas.drawText(lines)

    listing = Part("code", box(100, height=75), "\n".join(read))
    assert texts(check([listing], evidence_of(paint))) == ["\n".join(LISTING)]


def test_a_cell_that_spans_rows_stays_in_its_first_row():
    def paint(canvas):
        write(canvas, ["North"], 127)
        write(canvas, ["Mon", "Tue", "Wed", "Thu", "Fri"], 100, left=140)
        write(canvas, list("56789"), 100, left=220)

    rows = ("North", "Mon", "5"), ("", "Tue", "6"), ("", "Wed", "7"), ("", "Thu", "8"), ("", "Fri", "9")
    assert check([Part("table", box(100, height=75), rows=rows)], evidence_of(paint)).parts[0].rows == rows


def test_a_blacked_out_word_leaves_the_rest_of_its_line():
    def paint(canvas):
        notices(canvas)
        left = 60 + stringWidth("The ferry leaves the ", "Helvetica", 11)
        canvas.rect(left - 1, 683, stringWidth("north", "Helvetica", 11) + 2, 12, stroke=0, fill=1)

    assert " ".join(texts(check(READ[1:], evidence_of(paint)))[:-2]) == TRUTH[0].replace("north ", "")


def test_a_layer_with_broken_codes_is_not_believed():
    def shift_codes(pdf):
        table = generic.DecodedStreamObject()
        table.set_data(b"begincmap 1 beginbfrange <41> <7a> <0042> endbfrange endcmap")
        for font in pdf.pages[0]["/Resources"]["/Font"].values():
            font.get_object()[generic.NameObject("/ToUnicode")] = pdf._add_object(table)

    evidence = evidence_of(edited(drawn(notices, size=SIZE), shift_codes))
    assert evidence.words[0].text == "Uif"
    assert (texts(verdict := check(READ, evidence)), sources(verdict)) == (TRUTH, ["model"] * 3)
    assert "text layer differs from its picture" in told(verdict)
    assert texts(check(READ[:2], evidence)) == TRUTH[:2]


@pytest.mark.filterwarnings("ignore:The font")
def test_text_in_a_missing_font_comes_from_the_layer():
    evidence = evidence_of(write_undrawable)
    assert (evidence.is_blank, texts(check([], evidence))) == (False, [UNDRAWABLE])


def test_print_that_the_layer_lacks_is_kept():
    def paint(canvas):
        write(canvas, ["Name of the vessel:"], 100)
        canvas.acroForm.textfield(
            value="Northern Star", x=165, y=678, height=18, fontSize=11, borderWidth=0, fillColor=None
        )

    read = text(["Name of the vessel: Northern Star"], 100)
    assert texts(check([read], evidence_of(paint))) == [read.text]


def test_a_word_broken_at_a_lines_end_is_whole():
    evidence = evidence_of(
        lambda canvas: write(
            canvas, ["The harbour master is a well-", "known sailor and navi-", "gator."], 100
        )
    )
    read = Part("text", box(100, height=45), "The harbour master is a well-known sailor and navigator.")
    for wrong in "navigator", "mavigator", "":
        assert texts(check([replace(read, text=read.text.replace("navigator", wrong))], evidence)) == [
            read.text
        ]


def test_a_formula_keeps_its_latex():
    evidence = evidence_of(lambda canvas: write(canvas, ["y = sin x2 + 3ab + 41cd"], 100))
    right = Part("formula", box(100), r"y = \sin x ^ { 2 } + 3 a b + 4 1 c d")
    assert (texts(verdict := check([right], evidence)), told(verdict)) == ([right.text], "")
    assert "formula's digits" in told(check([replace(right, text=right.text.replace("4", "7"))], evidence))
    assert texts(check([replace(right, text=r"\int f ( t ) d t")], evidence)) == ["y = sin x2 + 3ab + 41cd"]


def changed(row, column, cell):
    return [
        [cell if (y, x) == (row, column) else one for x, one in enumerate(line)]
        for y, line in enumerate(CELLS)
    ]


@pytest.mark.parametrize(
    "rows",
    [
        CELLS,
        changed(1, 2, "884"),
        changed(2, 1, ""),
        CELLS[:2] + CELLS[3:],
        CELLS[:3],
        CELLS[1:],
        [*CELLS[:2], ["Bramley", "7", "70", "9.99"], *CELLS[2:]],
        [*CELLS, CELLS[-1], CELLS[-1]],
        [["Nothing", "here"], ["is", "right"]],
        [],
    ],
)
def test_the_layer_mends_a_table_cell_for_cell(rows):
    def paint(canvas):
        for x, column in enumerate(zip(*CELLS, strict=True)):
            write(canvas, column, 100, left=60 + 80 * x)

    table = Part("table", box(100, height=60, width=300), rows=tuple(map(tuple, rows)))
    (mended,) = check([table], evidence_of(paint)).parts
    assert (list(map(list, mended.rows)), mended.source == "model") == (CELLS, rows == CELLS)


def test_rules_keep_a_wrapped_cell_in_its_row():
    cells = [
        ["Port", "Notes"],
        ["North quay", "Open all year, and\nfree for bicycles"],
        ["Old mole\nand pier", "Closed"],
    ]

    def paint(canvas):
        for y, row in enumerate(cells):
            canvas.line(55, 700 - 40 * y, 355, 700 - 40 * y)
            for x, cell in enumerate(row):
                write(canvas, cell.split("\n"), 100 + 40 * y, left=60 + 120 * x)

    (table,) = check([Part("table", box(100, height=120, width=300))], evidence_of(paint)).parts
    assert table.rows == tuple(tuple(cell.replace("\n", " ") for cell in row) for row in cells)


def test_the_watchdog_stops_only_a_reading_that_has_gone_wrong(page, scan):
    for watchdog in map(Watchdog, (page, scan)):
        assert not any(watchdog.is_astray(READ[:n]) for n in range(4))
        assert watchdog.is_astray([replace(READ[0], text=TRUTH[0] * 4)])
        assert watchdog.is_astray([Part("table", box(100), rows=(("", ""),) * 20)])
        assert watchdog.is_astray([*READ, *(text(["x"], top) for top in (400, 450, 500, 550))])
        assert watchdog.is_astray([*READ, *[text(["x"], 300)] * 4])
        assert not watchdog.is_astray([READ[0], text(["x"], 500), *READ[1:]])
