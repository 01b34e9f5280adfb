"""`llamavision parse`, and documents in `ask` and `chat`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import llamavision as lv
from llamavision._files import locked
from llamavision._runs import pages
from tests.documents.samples import (
    MARKDOWN,
    PICTURE_SCRIPT,
    SCRIPT,
    drawn,
    noisy_tiff,
    report,
    rivers,
    scanned,
    with_broken_page,
    with_picture,
)
from tests.engine.tools import wait_until
from tests.pictures import CAT, ROCKET
from tests.scripted import write_scripted
from tests.systems import NO_SUCH_FILE, OWN_CONSOLE, kill, needs_links, only_linux_has, press_ctrl_c


@pytest.fixture
def parse(command, tmp_path, monkeypatch):
    """Runs the command in a folder that holds a.pdf, of three pages."""
    files = write_scripted(tmp_path / "model", SCRIPT, doctags=True)
    monkeypatch.setenv("LLAMAVISION_MODEL", str(files.model))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.pdf").write_bytes(rivers(3))
    return lambda *words, **options: command("parse", *words, **options)


@pytest.fixture
def asked(monkeypatch):
    """The page numbers of each call of `Model.parse`."""
    calls, parse = [], lv.Model.parse
    monkeypatch.setattr(lv.Model, "parse", lambda *a, **k: calls.append(k["pages"]) or parse(*a, **k))
    return calls


def markdown(n_pages):
    return "\n\n".join([MARKDOWN] * n_pages) + "\n"


def test_markdown_goes_to_a_file_or_to_stdout(parse, tmp_path):
    outcome = parse("a.pdf", "-o", "new/a.md")
    assert (outcome.status, outcome.out, "3/3" in outcome.err) == (0, "", True)
    assert [(path.name, path.read_text()) for path in (tmp_path / "new").iterdir()] == [("a.md", markdown(3))]
    outcome = parse("-", "--pages", "2-", "-q", stdin=rivers(3))
    assert (outcome.out, outcome.err) == (markdown(2), "")


def test_json_has_the_boxes(parse, tmp_path):
    found = json.loads(parse("a.pdf", "--json", "--dpi", 72).out)
    assert [(one["version"], one["number"], one["width"], one["height"]) for one in found] == [
        (2, number, 595, 842) for number in (1, 2, 3)
    ]
    box = {"left": 35.7, "top": 4.2, "right": 297.5, "bottom": 50.5}
    assert found[0]["blocks"][0] == {"label": "section_header", **box, "text": "Rivers", "source": "model"}
    assert [found[0][key] for key in ("markdown", "error", "warnings", "rotation")] == [MARKDOWN, None, [], 0]
    parse("a.pdf", "-o", "a.json")
    parse("a.pdf", "-o", "a.jsonl")
    lines = map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines())
    for written in (json.loads((tmp_path / "a.json").read_text()), lines):
        assert [one["number"] for one in written] == [1, 2, 3]


def test_drawing_the_boxes(parse, tmp_path, tiny_files):
    assert parse("a.pdf", "--draw", "boxes", "--pages", "1,3").status == 0
    assert sorted(path.name for path in (tmp_path / "boxes").iterdir()) == [
        "a-boxes-0001.png",
        "a-boxes-0003.png",
    ]
    changed = (lv.read_image("boxes/a-boxes-0003.png") != lv.read_image(lv.Document("a.pdf")[2])).any(2)
    assert changed[288:470, 73:1118].all()
    assert not changed[476:].any()
    assert "no boxes" in parse("a.pdf", "--draw", "boxes", "-m", tiny_files().model).err


def test_figures_are_written_and_linked_from_where_the_output_is(parse, tmp_path, tiny_files):
    reader = write_scripted(tmp_path / "other", PICTURE_SCRIPT, doctags=True).model
    (tmp_path / "my cat (1).pdf").write_bytes(with_picture(CAT))
    flags = "--figures", "all figures", "-m", reader
    assert parse("my cat (1).pdf", "-o", "out/a.md", *flags).status == 0
    (figure,) = (tmp_path / "all figures").iterdir()
    name = figure.name.replace("my cat (1)", "my%20cat%20%281%29")
    assert (tmp_path / "out/a.md").read_text() == f"![](../all%20figures/{name})\n"
    with lv.load(reader) as model:
        assert np.array_equal(lv.read_image(figure), next(model.parse("my cat (1).pdf")).figures[0])
    # Another document of the same name replaces none of them.
    (tmp_path / "my cat (1).pdf").write_bytes(with_picture(ROCKET))
    (found,) = json.loads(parse("my cat (1).pdf", "--json", *flags).out)
    assert {figure, tmp_path / found["figures"][0]} == set(figure.parent.iterdir()) != {figure}
    assert "no boxes" in parse("a.pdf", "--figures", "more", "-m", tiny_files().model).err


def test_doubts_go_to_stderr_and_into_the_json(parse, tmp_path):
    (tmp_path / "a.pdf").write_bytes(scanned(report()))
    words = [sys.executable, "-m", "llamavision", "parse", "a.pdf", "--json", "--threads", "1"]
    result = subprocess.run(words, env=checkout(), capture_output=True, text=True, check=True)
    warning = json.loads(result.stdout)[0]["warnings"][0]
    assert "seems not to have been read" in warning
    assert f"llamavision: warning: Page 1 is in doubt. {warning}" in result.stderr


@pytest.mark.filterwarnings("ignore:Page")
def test_a_failed_page_is_marked_and_only_it_is_tried_again(parse, tmp_path, asked):
    (tmp_path / "a.pdf").write_bytes(with_broken_page(3, 2, rivers))
    for _ in range(2):
        outcome = parse("a.pdf", "-o", "a.md", "-q", "--draw", "boxes")
        assert (outcome.status, outcome.err.endswith(": 1 of 3 pages are incomplete: 2.\n")) == (1, True)
        assert (
            tmp_path / "a.md"
        ).read_text() == f"{MARKDOWN}\n\n<!-- Page 2 is incomplete. -->\n\n{MARKDOWN}\n"
    # Neither other settings nor a look at one page lose the saved pages.
    parse("a.pdf", "-o", "a.md", "--detail", "low")
    assert parse("a.pdf", "-o", "a.md", "--pages", 1, "--dpi", 50).status == 0
    parse("a.pdf", "-o", "a.md")
    (tmp_path / "a.pdf").write_bytes(rivers(3))
    assert parse("a.pdf", "-o", "a.md").status == 0
    assert asked == [[1, 2, 3], [2], [1, 2, 3], [1], [2], [1, 2, 3]]


@pytest.mark.filterwarnings("ignore:Page")
@pytest.mark.parametrize("name", ["a.md", pytest.param("link.md", marks=needs_links)])
@pytest.mark.parametrize("source", ["b.pdf", "-"])
def test_an_output_is_replaced_only_by_a_complete_result(parse, tmp_path, asked, source, name):
    output = tmp_path / "a.md"
    if name != output.name:
        (tmp_path / name).symlink_to(output)
    assert parse("a.pdf", "-o", name).status == 0
    output.chmod(0o600)
    private = output.stat().st_mode
    (tmp_path / "b.pdf").write_bytes(broken := with_broken_page(2, 2, rivers))
    for _ in range(2):
        outcome = parse(source, "-o", name, stdin=broken)
        (waiting,) = tmp_path.glob("a.partial-*.md")
        assert (outcome.status, waiting.name in outcome.err, output.read_text()) == (1, True, markdown(3))
        assert waiting.read_text() == f"{MARKDOWN}\n\n<!-- Page 2 is incomplete. -->\n"
    assert waiting.stat().st_mode == private
    assert parse(source, "-o", name, "--pages", 1, stdin=broken).status == 0
    assert ((tmp_path / name).read_text(), output.stat().st_mode) == (markdown(1), private)
    assert (waiting.exists(), asked) == (False, [[1, 2, 3], [1, 2], [2]])
    (earlier,) = tmp_path.glob("a.earlier-*.md")  # as --pages made the new output an excerpt
    assert (earlier.read_text(), earlier.stat().st_mode) == (markdown(3), private)


@pytest.mark.parametrize(("event", "status", "kept"), [("ctrl-c", 130, "earlier"), ("edit", 1, "edited!!")])
def test_a_rerun_that_is_disturbed_says_where_its_pages_are(
    parse, tmp_path, monkeypatch, event, status, kept
):
    (output := tmp_path / "a.md").write_text("earlier")
    read = lv.Model.parse

    def disturbed(*arguments, **options):
        yield from read(*arguments, **options)
        if event == "ctrl-c":
            raise KeyboardInterrupt
        output.write_text(kept)

    monkeypatch.setattr(lv.Model, "parse", disturbed)
    outcome = parse("a.pdf", "-o", "a.md")
    (waiting,) = tmp_path.glob("a.partial-*.md")
    assert (outcome.status, waiting.name in outcome.err) == (status, True)
    assert (output.read_text(), waiting.read_text()) == (kept, markdown(3))


@only_linux_has("/dev/fd")
def test_a_stream_that_the_shell_appends_to_keeps_its_text(parse, tmp_path):
    with (tmp_path / "log").open("a") as log:
        print("earlier", file=log, flush=True)
        assert parse("a.pdf", "-o", f"/dev/fd/{log.fileno()}").status == 0
    assert (tmp_path / "log").read_text() == f"earlier\n{markdown(3)}"


def test_neither_stdin_nor_a_batchs_results_are_replaced(parse, command, fill, tmp_path):
    command("batch", fill("a.png"), "?", "-o", "a.jsonl", "--threads", 1)
    before = (tmp_path / "a.jsonl").read_bytes()
    assert "holds the results of llamavision batch" in parse("a.pdf", "-o", "a.jsonl").err
    (scan := tmp_path / "scan").write_bytes(noisy_tiff(1))
    with scan.open("rb") as stdin:
        words = [sys.executable, "-m", "llamavision", "parse", "-", "-o", scan]
        result = subprocess.run(words, stdin=stdin, env=checkout(), capture_output=True, check=False)
    assert b"an input of this command" in result.stderr
    assert ((tmp_path / "a.jsonl").read_bytes(), scan.read_bytes()) == (before, noisy_tiff(1))


@pytest.mark.parametrize("stop", [press_ctrl_c, kill])
def test_a_stopped_run_keeps_its_pages_and_goes_on(parse, tmp_path, asked, stop):
    (tmp_path / "a.pdf").write_bytes(rivers(50))
    output, journal = tmp_path / "a.json", tmp_path / ".a.json.pages"
    words = ["a.pdf", "-o", "a.json", "-q"]
    with subprocess.Popen(
        [sys.executable, "-m", "llamavision", "parse", *words, "--threads", "1"],
        env=checkout(),
        **OWN_CONSOLE,
    ) as run:
        wait_until(lambda: output.exists() and output.read_text().count("Rivers") > 10, seconds=120)
        stop(run)
    kept = {one["number"] for one in json.loads(output.read_text()) if not one["error"]}
    assert 5 < len(kept) < 50
    with journal.open("a") as file:
        file.write('\n["half a li')
    assert parse(*words).status == 0
    assert kept.isdisjoint(*asked)
    assert [(one["number"], one["markdown"]) for one in json.loads(output.read_text())] == [
        (number, MARKDOWN) for number in range(1, 51)
    ]
    assert not journal.exists()


def record(number):
    return pages.to_record(lv.ParsedPage(number, f"p{number}", (), (9, 9), None))


def checkout():
    return os.environ | {"PYTHONPATH": str(Path(lv.__file__).parents[1])}


def test_a_page_that_finished_early_is_written_when_the_run_stops(tmp_path):
    output = pages.Writer(path := tmp_path / "a.md", pages.MARKDOWN, [1, 2, 3, 4])
    for number in (3, 1):
        output.add(record(number))
    assert path.read_text() == "p1\n"
    output.close()
    assert path.read_text() == "p1\n\n<!-- Page 2 is incomplete. -->\n\np3\n"


def test_pages_that_wait_are_saved_too_if_the_output_is_changed(tmp_path):
    output = pages.Writer(path := tmp_path / "a.md", pages.MARKDOWN, [1, 2, 3, 4])
    first, second, last = map(record, (1, 2, 4))
    output.add(first)
    output.add(last)
    path.write_text("my notes")
    with pytest.raises(lv.Error, match="was changed, moved or deleted during the run"):
        output.add(second)
    output.close()
    (saved,) = tmp_path.glob("a.saved-*.md")
    assert (path.read_text(), saved.read_text()) == ("my notes", "p1\n\np2\n\np4\n")


def test_an_output_deleted_during_a_run_costs_no_page(parse, tmp_path, asked, monkeypatch):
    read = lv.Model.parse

    def read_and_delete(*arguments, **options):
        yield from read(*arguments, **options)
        (tmp_path / "a.md").unlink()

    monkeypatch.setattr(lv.Model, "parse", read_and_delete)
    outcome = parse("a.pdf", "-o", "a.md")
    (saved,) = tmp_path.glob("a.saved-*.md")
    assert (outcome.status, saved.name in outcome.err, saved.read_text()) == (1, True, markdown(3))
    assert parse("a.pdf", "-o", "a.md").status == 0
    assert (asked, (tmp_path / "a.md").read_text()) == ([[1, 2, 3]], markdown(3))


@pytest.mark.parametrize("source", ["a.pdf", "-"])
def test_two_runs_cannot_share_an_output(parse, tmp_path, source):
    with locked(tmp_path / "a.md"):
        outcome = parse(source, "-o", "a.md", stdin=rivers(3))
    assert (outcome.status, "Another run is writing" in outcome.err) == (1, True)
    assert not (tmp_path / "a.md").exists()


@needs_links
def test_a_link_is_written_through(parse, tmp_path):
    (tmp_path / "link.json").symlink_to("real")
    assert parse("a.pdf", "-o", "link.json").status == 0
    assert [one["number"] for one in json.loads((tmp_path / "real").read_text())] == [1, 2, 3]


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["missing.pdf"], NO_SUCH_FILE),
        (["a.pdf", "--pages", "4"], "no page 4"),
        (["a.pdf", "--max-tokens", "0"], "max_tokens"),
        (["a.pdf", "-o", "./a.pdf"], "an input of this command"),
        (["a.pdf", "-o", "b.pdf"], "names a picture, a document or a model"),
        (["a.pdf", "-o", "model"], "is a folder"),
        (["a.pdf", "--draw", "a.pdf"], "exists"),
        (["a.pdf", "--figures", "a.pdf"], "exists"),
    ],
)
def test_mistakes_come_before_the_model_and_destroy_nothing(parse, tmp_path, words, why):
    (tmp_path / "a.md").write_text("earlier")
    outcome = parse("-o", "a.md", "-m", "./no-such.gguf", *words)
    assert (outcome.status, bool(re.search(why, outcome.err))) == (1, True)
    assert ((tmp_path / "a.md").read_text(), (tmp_path / "a.pdf").read_bytes()) == ("earlier", rivers(3))


def test_ask_and_chat_show_every_page(command, tiny, tmp_path):
    (pdf := tmp_path / "a.pdf").write_bytes(drawn("a", "b", "c", encrypt="key"))
    (scan := tmp_path / "b.tif").write_bytes(noisy_tiff(3))
    flags = ["--pages", "2-3", "--password", "key", "--max-tokens", 6]
    shown = [lv.Document(one, pages="2-3", password="key") for one in (pdf, scan)]
    expected = tiny.generate("What?", shown, max_tokens=6)
    result = json.loads(command("ask", "What?", pdf, scan, "--json", *flags).out)
    assert (result["text"], result["usage"]["image_tokens"]) == (expected.text.strip(), (2 * 13 + 2) * 4)
    chat = command("chat", pdf, *flags, stdin=f"/image {scan}\nWhat?\n".encode())
    assert chat.out.strip() == expected.text.strip()
    assert "needs a password" in command("ask", pdf, "What?").err


def test_ask_refuses_a_damaged_picture_before_it_loads_a_model(command, tmp_path):
    (cut := tmp_path / "cut.png").write_bytes(CAT.read_bytes()[:9999])
    assert "cut short" in command("ask", cut, "What?", "-m", "./no-such.gguf").err
