import json
import os
import sys

import pytest
from PIL import Image

import llamavision as lv
from llamavision._files import locked
from llamavision._search.siglip import Siglip
from tests.documents.samples import drawn
from tests.media.videos import write_video
from tests.pictures import patches
from tests.systems import windows_lacks


@pytest.fixture
def search(command, cache, tiny_embedder_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words, **options: command(
        "search", *words, "-m", tiny_embedder_file(), "--threads", 1, **options
    )


def native(text):
    return text.replace("/", os.sep)


def test_it_prints_scores_and_paths_and_keeps_its_index_in_the_cache(search, album, cache):
    folder = album("1.png", "sub/2.png")
    result = search("album", "album/sub/2.png", "-n", 1)
    assert (result.status, result.out, "Indexing" in result.err) == (
        0,
        native("1.000\talbum/sub/2.png\n"),
        True,
    )
    assert sorted(path.name for path in folder.rglob("*")) == ["1.png", "2.png", "sub"]
    assert [path.suffix for path in (cache / "indexes").iterdir()] == [".sqlite"]
    assert sys.platform == "win32" or (cache / "indexes").stat().st_mode & 0o077 == 0

    Image.fromarray(patches(2)).save(folder / "new.png")
    (folder / "sub/2.png").unlink()
    result = search(folder, "-", "--min-score", 0.999, "-q", stdin=(folder / "new.png").read_bytes())
    assert (result.out, result.err) == (f"1.000\t{folder / 'new.png'}\n", "")


def test_only_the_text_tower_is_loaded_when_nothing_has_changed(search, album, monkeypatch):
    album("1.png", "sub/2.png").joinpath("bad.jpg").write_text("bad")
    with pytest.warns(UserWarning, match="bad.jpg"):
        search("album", "a dog")
    loaded, load = [], Siglip._load
    monkeypatch.setattr(Siglip, "_load", lambda self, name: loaded.append(name) or load(self, name))
    os.rename("album", "renamed")  # noqa: PTH104
    assert search("renamed/sub", "a", "dog", "--min-score", -2).out.split("\t")[1] == native(
        "renamed/sub/2.png\n"
    )
    with pytest.warns(UserWarning, match="Cannot find a picture in .*bad.jpg"):
        result = search("renamed", "a dog", "--min-score", -2)
    assert (loaded, result.status, len(result.out.splitlines())) == (["text", "text"], 0, 2)


def test_json_and_the_sheet_have_moments_and_pages(search, album):
    folder = album("1.png")
    write_video(folder / "clip.mp4", [patches(2)] * 65 + [patches(1)] * 3, fps=1)
    (folder / "doc.pdf").write_bytes(drawn("Apples", "Pears"))
    hits = json.loads(search("album", "album/1.png", "-n", 2, "--json", "--sheet", "album/out.png").out)
    assert [(*hit, hit["path"], hit["time"]) for hit in hits] == [
        ("path", "score", "time", "page", *place)
        for place in [(native("album/1.png"), None), (native("album/clip.mp4"), 65)]
    ]
    sheet = lv.read_image(folder / "out.png").astype(int)
    for left in 12, 264:
        assert abs(sheet[100, left + 40] - patches(1)[0, 0]).max() < 12

    # The sheet is replaced, and is no hit.
    lines = search("album", "pears", "--min-score", -2, "--sheet", "album/out.png").out.splitlines()
    places = [line.split("\t")[1:] for line in lines]
    assert (places[0], len(places)) == ([native("album/doc.pdf"), "page 2"], 5)
    assert [native("album/clip.mp4"), "1:05"] in places
    assert lv.read_image(folder / "out.png").shape[1] > sheet.shape[1]
    assert search("album/doc.pdf", "apples", "-n", 1).out.endswith(native("\talbum/doc.pdf\tpage 1\n"))


def test_no_hit_is_no_error(search, album, tmp_path):
    album("1.png")
    (tmp_path / "dog").write_text("A query is not this file.")
    for _ in range(2):
        result = search("album", "dog", "--min-score", 9, "--json", "--sheet", "out.jpg")
        assert (result.status, result.out, "nothing fits" in result.err) == (0, "[]\n", True)


@windows_lacks("file names with control characters")
def test_each_hit_is_one_line(search, album):
    album("1\n\x1b.png")
    assert search("album", "a", "--min-score", -2, "--sheet", "a.png").out.endswith(
        "\t'album/1\\n\\x1b.png'\n"
    )


def test_it_searches_what_there_is_while_another_run_indexes(search, album, monkeypatch):
    album("1.png")
    search("album", "a", "--index", "mine.db")
    album("2.png")
    assert (
        len(search("album", "a", "--min-score", -2, "--index", "mine.db", "--no-update").out.splitlines())
        == 1
    )
    with monkeypatch.context() as patch:
        patch.setattr(
            "llamavision._cli.commands.search.locked", lambda path: held.append(path) or locked(path)
        )
        held = []
        search("album", "a", "--index", "mine.db")
    album("3.png")
    with locked(held[0]), pytest.warns(UserWarning, match="hits may be missing"):
        result = search("album", "a", "--min-score", -2, "--index", "mine.db")
    assert len(result.out.splitlines()) == 2


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["a dog", "album"], "The folder comes first"),
        (["album", " "], "There is no query"),
        (["album", "absent.jpg"], "Cannot open"),
        (["album", "my absent.jpg"], "Cannot open"),
        (["album", "a", "--no-update"], "Leave out --no-update"),
        (["album", "a", "--min-score", "nan"], "--min-score"),
        (["empty", "a"], "no pictures, videos or PDFs"),
        (["album", "a", "-n", 0], "--limit"),
        (["album", "a", "--sheet", "album/1.png"], "not an earlier sheet"),
        (["album", "album/1.png", "--sheet", "album/1.png"], "an input of this command"),
        (["album", "a", "--sheet", "out.txt"], ".png or .jpg"),
        (["album", "a", "--index", "album/1.png"], "not an index"),
    ],
)
def test_a_mistake_is_one_line_and_loses_nothing(search, album, tmp_path, words, told):
    before = (album("1.png") / "1.png").read_bytes()
    (tmp_path / "empty").mkdir()
    result = search(*words)
    assert (result.status, result.out, len(result.err.splitlines()), told in result.err) == (1, "", 1, True)
    assert (album() / "1.png").read_bytes() == before
