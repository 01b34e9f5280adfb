"""granite-docling reads generated pages."""

import re

import pytest

import llamavision as lv
from llamavision._cli import main
from tests.documents.samples import CELLS, ITEMS, PROSE, TITLE, report, rotated, scanned
from tests.documents.similarity import word_similarity
from tests.pictures import ROCKET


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


def test_a_scan_with_no_text_layer(docling):
    document = lv.Document(scanned(report(whole=False)))
    (page,) = docling.parse(document)
    assert document[0].text == ""
    assert word_similarity(page.markdown, f"{TITLE} {PROSE}") == 1


@pytest.mark.long
def test_the_default_model_sees_a_rocket_at_the_default_detail():
    with lv.load("smolvlm-500m", progress=False) as model:
        assert "rocket" in model.generate("What is in this picture?", ROCKET, max_tokens=40).text.lower()
