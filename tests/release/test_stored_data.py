"""What a release wrote still opens, whole. `record.py` recorded it."""

import csv
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants
from PIL import Image

import llamavision as lv
from llamavision._cli import main
from llamavision._store.hub.sources import Folder
from tests.documents.samples import rivers
from tests.families.reference import last_logits
from tests.pictures import patches
from tests.release.record import (
    BATCHES,
    LONG_PAGES,
    REPO,
    batch_arguments,
    parse_arguments,
    picture,
    record_index,
)

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/stored.zip"))
# Other kernels move this Q8_0 model's logits by 0.002, and another picture moves them by 0.02.
TOLERANCE = 0.007

# Unpacking sets the pictures' times.
pytestmark = pytest.mark.filterwarnings("ignore:.*newer than their lines")


def releases_with(name):
    def has_it(release):
        with zipfile.ZipFile(release / "stored.zip") as archive:
            return name in archive.namelist()

    return list(filter(has_it, RELEASES))


def recorded(*names, suffix=""):
    """Runs a test for each of these files, from each release that wrote it."""
    cases = [
        pytest.param(release, name, id=f"{release.name}-{name}")
        for name in names
        for release in releases_with(name + suffix)
    ]
    assert {case.values[1] for case in cases} == set(names)
    return pytest.mark.parametrize(("release", "name"), cases)


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """The release's files, with no hub and no checkpoint, so that nothing can be converted again."""
    shutil.unpack_archive(release / "stored.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLAMAVISION_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path


@pytest.fixture
def model(stored):
    with lv.load(REPO, chat_template="chatml", threads=1, device="cpu") as model:
        yield model


def test_the_converted_model_is_found_in_the_cache_and_answers_alike(stored, model):
    assert {model.files.model, model.files.mmproj} == set(stored.glob("cache/**/*.gguf"))
    expected, prompt = np.load("expected.npz"), model.prepare("What?", picture(0))
    assert prompt.tokens.tolist() == expected["tokens"].tolist()
    np.testing.assert_allclose(last_logits(model, prompt), expected["logits"], atol=TOLERANCE)


def test_the_saved_encoding_opens_whole_and_is_accepted(model):
    expected, encoded = np.load("expected.npz"), lv.EncodedImage.load("encoded.safetensors")
    assert np.array_equal(encoded.embeddings, expected["embeddings"])
    prompt = model.prepare("What?", encoded)
    assert prompt.tokens.tolist() == expected["tokens"].tolist()
    np.testing.assert_allclose(last_logits(model, prompt), expected["logits"], atol=TOLERANCE)


@recorded(*BATCHES, suffix=".jsonl")
def test_batch_output_is_resumed(stored, name):
    """This fails if a new option or flag changes the settings hash."""
    before = Path(f"{name}.jsonl").read_bytes()
    Image.fromarray(picture(2)).save(Path(BATCHES[name].split()[0], "c.png"))
    assert main(batch_arguments(name)) == (b'"error"' in before)
    after = Path(f"{name}.jsonl").read_bytes()
    assert after.startswith(before)
    lines, added = map(json.loads, before.splitlines()), json.loads(after.removeprefix(before))
    first = next(line for line in lines if "page" not in line and "error" not in line)
    assert (added["image"], added["task"]) == ("c.png", first["task"])
    assert added.keys() >= first.keys()


@recorded("pages", "scored-pages", "extracted", suffix=".jsonl")
def test_batch_output_that_stops_within_a_document_gets_only_the_missing_page(stored, name):
    lines = Path(f"{name}.jsonl").read_bytes().splitlines(keepends=True)
    (missing,) = [line for line in lines if b'"report.pdf", "page": 2,' in line]
    before = b"".join(line for line in lines if line != missing)
    Path(f"{name}.jsonl").write_bytes(before + missing[:60])
    assert main(batch_arguments(name)) == (b'"error"' in before)
    after = Path(f"{name}.jsonl").read_bytes()
    assert after.startswith(before)
    added, expected = json.loads(after.removeprefix(before)), json.loads(missing)
    assert added.keys() >= expected.keys()
    assert all(added[key] == expected[key] for key in ("image", "page", "pages", "task"))


def cells(line):
    """What a line's row in the CSV must hold."""
    found = {key: line[key] for key in ("image", "page", "text", "finish_reason", "error") if key in line}
    for key in ("scores", "parsed", "confidence"):
        if isinstance(line.get(key), dict):
            found |= {f"{key}.{field}": value for field, value in line[key].items()}
    return {column: value if isinstance(value, str) else json.dumps(value) for column, value in found.items()}


@recorded(*BATCHES, suffix=".jsonl")
def test_batch_output_is_exported_whole_and_not_asked_again(stored, name):
    before = Path(f"{name}.jsonl").read_bytes()
    lines = sorted(map(json.loads, before.splitlines()), key=lambda line: (line["image"], line.get("page")))
    retry = [] if any("error" in line for line in lines) else ["--retry-errors"]
    assert main([*batch_arguments(name), *retry, "--csv", "out.csv"]) == (not retry)
    assert Path(f"{name}.jsonl").read_bytes() == before
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        for row, expected in zip(csv.DictReader(file), map(cells, lines), strict=True):
            assert {column: row[column] for column in expected} == expected


def parsed_pages(name):
    text = Path(name).read_text()
    return list(map(json.loads, text.splitlines())) if name.endswith(".jsonl") else json.loads(text)


def holds(new, old):
    """Whether `new` has all that `old` has. It may have more keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@recorded("whole.json", "whole.jsonl")
def test_parse_still_writes_what_its_json_had(stored, name):
    """The recorded pages do not show what their model said, so they are drawn again with that text."""
    before = parsed_pages(name)
    Path(parse_arguments(name)[1]).write_bytes(rivers(len(before)))
    for page in before:
        del page["version"], page["usage"]["cached_tokens"]  # the second depends on which pages ran together
        del page["usage"]["draft_tokens"], page["usage"]["accepted_draft_tokens"]  # on the text layer
    Path(name).unlink()
    assert main(parse_arguments(name)) == 0
    assert holds(parsed_pages(name), before)


def mark_saved_pages(name):
    """Changes their text, so that a page that is read again shows. Returns them by number."""
    path = Path(f".{name}.pages")
    path.write_text(path.read_text().replace("They flow.", "It was saved."))
    pages = (page for _, page in map(json.loads, path.read_text().strip().splitlines()))
    return {page["number"]: page | {"version": 2} for page in pages}


@recorded("killed.md")
def test_a_killed_parse_to_markdown_goes_on(stored, name):
    saved = mark_saved_pages(name)
    assert 3 < len(saved) < LONG_PAGES
    assert main(parse_arguments(name)) == 0
    pages = [
        saved[number]["markdown"] if number in saved else f"## Page {number}"
        for number in range(1, LONG_PAGES + 1)
    ]
    assert Path(name).read_text() == "\n\n".join(pages) + "\n"


@recorded("killed.json")
def test_a_killed_parse_to_json_goes_on(stored, name):
    saved = mark_saved_pages(name)
    assert 3 < len(saved) < LONG_PAGES
    assert main(parse_arguments(name)) == 0
    numbers = range(1, LONG_PAGES + 1)
    assert {page["number"] for page in parsed_pages(name) if "did not check" in str(page["warnings"])} == set(
        saved
    )
    assert holds(
        parsed_pages(name), [saved.get(n, {"number": n, "markdown": f"## Page {n}"}) for n in numbers]
    )


@pytest.mark.filterwarnings("ignore:Page")
@recorded("failed.json")
def test_a_parse_with_a_failed_page_keeps_the_others(stored, name):
    saved = mark_saved_pages(name)
    assert main(parse_arguments(name)) == 1
    (waiting,) = Path().glob("failed.partial-*.json")
    first, failed, last = parsed_pages(waiting.name)
    assert holds([first, last], [saved[1], saved[3]])
    assert failed["error"]


@pytest.mark.parametrize(
    "release", [None, *releases_with("index.sqlite")], ids=lambda folder: folder.name if folder else "now"
)
def test_an_index_opens_whole_with_its_converted_embedder(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(release / "stored.zip") if release else record_index()
    with (
        lv.load_embedder("siglip-F16.gguf", threads=1) as embedder,
        lv.Index("index.sqlite", embedder) as index,
    ):
        hits = [index.search(query, min_score=-2)[0] for query in (patches(0), patches(2), "page 2")]
        places = [("photo.png", None, None), ("clip.mp4", 2, None), ("report.pdf", None, 2)]
        assert [(hit.path.name, hit.time, hit.page) for hit in hits] == places
        assert [path.name for path in index.errors] == ["empty.png"]
        assert index.add("album", progress=False).embedded == 0


def test_a_local_checkpoint_keeps_its_key_in_the_cache(tmp_path):
    """The key holds the folder's path, so it cannot be recorded."""
    (file := tmp_path / "config.json").write_text("{}")
    os.utime(file, ns=(0, 10**9))
    expected = f"[{str(tmp_path.resolve())!r}, ('config.json', 2, 1000000000)]"
    assert Folder.scan(tmp_path).identity(["config.json"]) == expected
