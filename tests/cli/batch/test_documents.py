"""PDFs and TIFFs in a folder: a line for each page."""

import csv
import json
import sys

import pytest

import llamavision as lv
from tests.cli.batch.tools import without_fingerprint, write_records
from tests.documents.samples import noisy_tiff, numbered, with_broken_page


def lines(output):
    return [json.loads(line) for line in output.read_bytes().splitlines()]


def places(output):
    return sorted((line["image"], line.get("page", 0), "error" in line) for line in lines(output))


@pytest.fixture
def folder(fill):
    folder = fill("photo.png")
    (folder / "a.pdf").write_bytes(numbered(3))
    return folder


def test_each_page_gets_a_line_and_other_files_are_counted(command, words, folder, output, answer, tmp_path):
    files = {
        "b.TIF": noisy_tiff(2),
        "one.tif": noisy_tiff(1),
        "notes.txt": b"",
        "c.docx": b"",
        ".hidden": b"",
    }
    for name, data in files.items():
        (folder / name).write_bytes(data)
    for summary in ("7 cut short, 0 failed, 0 done before", "0 failed, 7 done before (7 of them cut short)"):
        outcome = command(*words(folder, "--csv", folder / "out.csv"))
        assert f"{summary}, 2 skipped for their file type;" in outcome.err
    expected = [
        ("a.pdf", 1),
        ("a.pdf", 2),
        ("a.pdf", 3),
        ("b.TIF", 1),
        ("b.TIF", 2),
        ("one.tif", 0),
        ("photo.png", 0),
    ]
    assert [place[:2] for place in places(output)] == expected
    for line in lines(output):
        document = lv.Document(folder / line["image"])
        assert line["text"] == answer(document[line.get("page", 1) - 1])
        assert (line["version"], line.get("pages", 1)) == (2, len(document))
    with (folder / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [(row["image"], int(row["page"] or 0)) for row in csv.DictReader(file)] == expected


def test_a_run_goes_on_inside_a_document(command, words, folder, output):
    command(*words(folder))
    whole = places(output)
    write_records(output, [line for line in lines(output) if line.get("page") != 2])
    with output.open("a") as file:
        file.write('{"version": 2, "image": "a.pdf", "page": 2, "pa')
    assert "1 cut short, 0 failed, 3 done before" in command(*words(folder)).err
    assert places(output) == whole


def test_an_older_line_for_a_tiff_becomes_its_first_page(command, words, folder, output):
    (folder / "b.tif").write_bytes(noisy_tiff(1))
    (folder / "a.pdf").unlink()
    command(*words(folder))
    (folder / "b.tif").write_bytes(noisy_tiff(3))
    write_records(output, [without_fingerprint(line) | {"text": "older"} for line in lines(output)])
    assert "2 cut short, 0 failed, 2 done before" in command(*words(folder)).err
    assert {(line["image"], line.get("page")) for line in lines(output) if line["text"] == "older"} == {
        ("b.tif", 1),
        ("photo.png", None),
    }
    assert [page for name, page, _ in places(output) if name == "b.tif"] == [1, 2, 3]


@pytest.mark.parametrize(
    ("replacement", "expected"),
    [
        (numbered(2), [(1, False), (2, False)]),
        (with_broken_page(3, 2), [(1, False), (2, True), (3, False)]),
        (b"%PDF-1.7 broken", [(0, True)]),
    ],
    ids=["shorter", "a broken page", "broken"],
)
def test_a_replaced_document_leaves_no_old_page(command, words, folder, output, replacement, expected):
    command(*words(folder))
    (folder / "a.pdf").write_bytes(replacement)
    command(*words(folder))
    assert [place[1:] for place in places(output) if place[0] == "a.pdf"] == expected
    assert "0 answered, 0 failed" in command(*words(folder)).err


def test_a_locked_document_fails_until_it_has_its_password(command, words, folder, output):
    (folder / "a.pdf").write_bytes(numbered(2, encrypt="key"))
    whole = [("a.pdf", 1, False), ("a.pdf", 2, False), ("photo.png", 0, False)]
    command(*words(folder))
    assert places(output) == [("a.pdf", 0, True), whole[2]]
    assert "needs a password" in output.read_text()
    command(*words(folder, "--retry-errors", "--password", "key"))
    assert places(output) == whole
    # Forgetting the password halfway costs no finished page.
    write_records(output, [line for line in lines(output) if line.get("page") != 2])
    command(*words(folder))
    assert places(output) == [("a.pdf", 0, True), whole[0], whole[2]]
    assert "1 cut short" in command(*words(folder, "--retry-errors", "--password", "key")).err
    assert places(output) == whole


def test_without_the_extra_pdfs_are_skipped(command, words, folder, output, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.warns(UserWarning, match=r"pip install .\.\[documents\]"):
        assert "1 skipped" in command(*words(folder)).err
    assert places(output) == [("photo.png", 0, False)]
