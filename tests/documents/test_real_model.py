"""granite-docling reads generated pages."""

import re

import numpy as np
import pytest
from reportlab.platypus import Table

import llamavision as lv
from llamavision._cli import main
from tests.documents.samples import (
    CELLS,
    ITEMS,
    PROSE,
    TITLE,
    as_pdf,
    drawn,
    report,
    rotated,
    scan_of,
    scanned,
)
from tests.documents.similarity import word_similarity
from tests.pictures import ROCKET

pytestmark = pytest.mark.real


def test_the_command_reads_headings_a_list_a_formula_and_a_table_cell_for_cell(tmp_path, monkeypatch):
    monkeypatch.delenv("LLAMAVISION_MODEL", raising=False)
    (pdf := tmp_path / "report.pdf").write_bytes(report())
    assert main(["parse", str(pdf), "-o", str(tmp_path / "report.md")]) == 0
    lines = (tmp_path / "report.md").read_text().splitlines()
    header, _, *rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line[:1] == "|"]
    assert [header, *rows] == CELLS
    assert [line.lstrip("# ") for line in lines if line[:1] == "#"] == [TITLE, "Yield", "Next year"]
    assert [line[2:] for line in lines if line[:2] == "- "] == ITEMS
    assert PROSE in lines
    assert "$$y=c/n+r^{2}$$" in [re.sub(r"\s|\\,", "", line) for line in lines]


def test_a_rotated_page(docling):
    (page,) = docling.parse(rotated(report(whole=False), 90))
    assert [block.text for block in page.blocks] == [TITLE, PROSE]
    # Turned clockwise, the title runs down the right edge.
    title, (width, height) = page.blocks[0], page.size
    assert width > height
    assert 0.88 * width < title.left < title.right < 0.96 * width
    assert 0.08 * height < title.top < 0.12 * height < 0.4 * height < title.bottom


@pytest.mark.parametrize("degrees", [0, 90, 180])
def test_a_scan_with_no_text_layer_at_any_turn(docling, degrees):
    image = scan_of(lv.Document(report(whole=False), dpi=150)[0]).rotate(-degrees, expand=True)
    (page,) = docling.parse(as_pdf(image, dpi=150))
    assert word_similarity(page.markdown, f"{TITLE} {PROSE}") == 1
    assert (page.rotation, page.warnings) == (degrees, ())


def test_a_scanned_poster_is_text_and_not_a_picture(docling):
    lines = ["HARBOUR", "FESTIVAL", "Saturday", "Free entry"]

    def paint(canvas):
        canvas.setFont("Helvetica-Bold", 95)
        for at, line in enumerate(lines):
            canvas.drawCentredString(297, 680 - 170 * at, line)

    (page,) = docling.parse(scanned(drawn(paint)))
    assert word_similarity(page.markdown, " ".join(lines)) == 1


def test_the_default_model_sees_a_rocket_at_the_default_detail():
    with lv.load("smolvlm-500m", progress=False) as model:
        assert "rocket" in model.generate("What is in this picture?", ROCKET, max_tokens=40).text.lower()


def overlap(box, truth):
    """Intersection over union."""
    found = np.array([box.left, box.top, box.right, box.bottom])
    shared = np.prod((np.minimum(found, truth)[2:] - np.maximum(found, truth)[:2]).clip(0))
    return shared / (np.prod(found[2:] - found[:2]) + np.prod(truth[2:] - truth[:2]) - shared)


def test_a_table_and_a_picture_are_located(docling):
    table = Table(CELLS, 100, 18, style=[("GRID", (0, 0), (-1, -1), 0.5, "black")])

    def paint(canvas):
        canvas.drawString(60, 750, TITLE)
        table.wrapOn(canvas, 0, 0)
        table.drawOn(canvas, 100, 620)
        canvas.drawImage(str(ROCKET), 150, 300, 300, 200)

    (page,) = lv.Document(drawn(paint, size=(600, 800)), dpi=144)
    for what, points in {"table": (100, 108, 500, 180), "picture": (150, 300, 450, 500)}.items():
        (box,) = docling.locate(what, page)
        print(what, overlap(box, 2 * np.array(points)))
        assert overlap(box, 2 * np.array(points)) >= 0.8
    assert docling.locate("formula", page) == []
