import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import product

import numpy as np
import pytest
from PIL import Image, ImageDraw

import llamavision as lv
from llamavision._search import ranking
from llamavision.ray import Embed
from tests.documents.samples import drawn, noisy_tiff
from tests.media.videos import with_noise, write_video
from tests.pictures import CAT, COFFEE, PHOTOS, ROCKET, patches
from tests.robustness.calls import JUNK
from tests.systems import kill, needs_any_bytes_in_names, needs_links

# Prints a line whenever it has stored some more, and waits for one in return.
ADDING = """
import sys, llamavision as lv
from llamavision._search import update
update._SECONDS_BETWEEN_COMMITS = -1
def pause(progress, seen=set()):
    if progress.done in (40, 70) and progress.done not in seen:
        seen.add(progress.done)
        input(f"{progress.done}\\n")
lv.Index(sys.argv[1], lv.load_embedder(sys.argv[2], threads=1)).add(sys.argv[3], progress=pause)
"""


def add(index, paths, **options):
    update = index.add(paths, progress=False, **options)
    return update.embedded, update.reused, update.removed, len(update.errors)


def found(index, seed, **options):
    """The names of the files that show this very picture."""
    return [hit.path.name for hit in index.search(patches(seed), min_score=0.999, **options)]


def count_views(index):
    with closing(sqlite3.connect(index._path)) as database:
        return database.execute("SELECT count(*) FROM views").fetchone()[0]


def test_search_is_exact_and_best_first(index, album, embedder):
    folder = album(*(f"{seed}.png" for seed in range(150)))
    assert add(index, folder) == (150, 0, 0, 0)
    rows = embedder.embed_images(map(patches, range(150)))
    ordinary = embedder.embed_texts(ranking.ORDINARY_TEXTS).mean(0)
    for query, vector in (patches(7), rows[7]), ("a dog", embedder.embed_texts("a dog")[0] - ordinary):
        hits, scores = index.search(query, limit=1000, min_score=-2), rows @ vector
        assert [hit.score for hit in hits] == pytest.approx(sorted(scores, reverse=True), abs=1e-3)
        assert hits[0] == lv.Hit(folder / f"{scores.argmax()}.png", hits[0].score)
        assert index.search(query, limit=3, min_score=-2) == hits[:3]
        assert index.search(query, min_score=(hits[4].score + hits[5].score) / 2) == hits[:5]


def test_changed_moved_copied_and_deleted_files_are_noticed(index, album, settled):
    folder = album("1.png", "2.png", "3.png", "4.png", "sub/5.png", ".hidden/6.png")
    assert (add(index, folder), add(index, folder), found(index, 1)) == (
        (5, 0, 0, 0),
        (0, 5, 0, 0),
        ["1.png"],
    )

    Image.fromarray(patches(11)).save(folder / "1.png")
    (folder / "2.png").rename(folder / "moved.png")
    (folder / "3.png").rename(folder / "2.png")
    shutil.copy(folder / "4.png", folder / "copy.png")
    shutil.rmtree(folder / "sub")
    assert add(index, folder) == (1, 4, 2, 0)
    shown = [found(index, seed) for seed in (1, 11, 2, 3, 4, 5)]
    assert shown == [[], ["1.png"], ["moved.png"], ["2.png"], ["4.png", "copy.png"], []]
    assert (len(index), count_views(index)) == (5, 4)


def test_an_unchanged_file_is_not_opened(index, album, settled, monkeypatch):
    add(index, folder := album("1.png"))
    monkeypatch.setattr("llamavision._search.update.Reading", None)
    assert add(index, folder) == (0, 1, 0, 0)


@needs_links
def test_a_renamed_folder_keeps_its_vectors_and_other_folders_are_left_alone(index, album):
    folder = album("a/1.png", "a b/2.png", "a0/3.png")
    add(index, list(folder.iterdir()))
    assert add(index, (folder / "a").rename(folder / "z")) == (0, 1, 1, 0)
    assert [hit.path for hit in index.search(patches(1), min_score=0.999)] == [folder / "z" / "1.png"]
    (folder / "z").rename(folder / "a")
    (link := folder.with_name("link")).symlink_to(folder / "a")
    assert add(index, [link, folder / "a" / "1.png"]) == (0, 1, 1, 0)
    assert [hit.path.name for hit in index.search("x", min_score=-2, within=link)] == ["1.png"]
    assert (index.remove(folder / "a"), index.remove([folder / "a0/3.png", "absent"]), len(index)) == (
        1,
        1,
        1,
    )
    assert (found(index, 1), found(index, 2), count_views(index)) == ([], ["2.png"], 1)


def test_a_disk_that_is_not_mounted_loses_nothing(index, album, settled):
    add(index, folder := album("1.png", "2.png"))
    away = folder.rename(folder.with_name("away"))
    with pytest.raises(lv.ImageError, match="no file or folder"):
        index.add(folder)
    folder.mkdir()
    assert (add(index, folder), found(index, 1), len(index)) == ((0, 0, 0, 0), [], 0)
    folder.rmdir()
    assert (add(index, away.rename(folder)), found(index, 1)) == ((0, 2, 0, 0), ["1.png"])


@needs_links
def test_a_bad_file_is_recorded_and_the_rest_go_on(index, album, settled, monkeypatch):
    folder = album("1.png", "9.png")
    for name in "2.jpg", "3.pdf", "4.mp4":
        (folder / name).write_text(f"not {name}")
    (folder / "5.png").symlink_to("nowhere")
    errors = index.add(folder, progress=False).errors
    assert [path.name for path, error in errors.items() if path.name in error] == [
        "2.jpg",
        "3.pdf",
        "4.mp4",
        "5.png",
    ]
    assert (index.errors, found(index, 9)) == (dict(list(errors.items())[:3]), ["9.png"])

    with monkeypatch.context() as patch:
        patch.setattr("llamavision._search.update.list_shots", None)
        assert index.add(folder, progress=False).errors == errors
        with pytest.raises(TypeError):
            index.add(folder, retry_errors=True, progress=False)
    album("2.jpg")
    assert (add(index, folder), found(index, 2)) == ((1, 2, 0, 3), ["2.jpg"])


def test_a_file_that_changes_while_it_is_read_is_not_stored(index, album):
    folder, changed = album("1.png", "2.png", "3.png"), []

    def change(progress):
        if progress.name.endswith("3.png") and not changed:
            changed.append(Image.fromarray(patches(7)).save(folder / "2.png"))

    assert "changed while" in index.add(folder, progress=change).errors[folder / "2.png"]
    assert (add(index, folder), found(index, 7), found(index, 2)) == ((1, 2, 0, 0), ["2.png"], [])


def test_kinds_whose_extra_is_missing_wait_for_it(index, album, monkeypatch):
    video = write_video((folder := album("1.png")) / "clip.mp4", [patches(2)])
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "av", None)
        with pytest.warns(UserWarning, match=r"Leaving out videos \(1\).*\[video\]"):
            assert add(index, folder) == (1, 0, 0, 0)
        assert "needs PyAV" in index.add(video, progress=False).errors[video]
    assert add(index, folder) == (1, 1, 0, 0)


def test_copies_are_embedded_once_and_each_bad_copy_has_its_own_error(index, album):
    folder = album(*(f"{letter}/1.png" for letter in "abcde"))
    for name in "a.jpg", "b.pdf", "c.mp4":
        (folder / name).touch()
    assert add(index, folder) == (1, 4, 0, 3)
    assert [path.name in error for path, error in index.errors.items()] == [True] * 3


@needs_links
def test_files_that_the_listing_leaves_out_are_kept_right(index, album, settled):
    folder = album("year/1.png", ".private/2.png", "../target3.png")
    (folder / "link.png").symlink_to("../target3.png")
    add(index, [folder, folder / ".private"])
    assert [found(index, 2, within=one) for one in (folder, folder / ".private", None)] == [
        [],
        ["2.png"],
        ["2.png"],
    ]

    (folder / "year").symlink_to((folder / "year").rename(folder / "old"))
    Image.fromarray(patches(4)).save(folder / ".private" / "2.png")
    (folder / "../target3.png").unlink()
    assert add(index, folder) == (1, 1, 1, 1)
    assert [found(index, seed) for seed in (1, 2, 3, 4)] == [["1.png"], [], [], ["2.png"]]


def test_a_small_folder_is_found_behind_many_better_hits(index, album, monkeypatch):
    monkeypatch.setattr(ranking, "_N_UNFILTERED_VIEWS", 2)
    add(index, folder := album(*(f"{seed}.png" for seed in range(9)), "few/10.png", "few/11.png"))
    every = index.search(patches(0), min_score=-2, limit=99)
    assert len(every) == 11
    assert index.search(patches(0), min_score=-2, within=folder / "few") == [
        hit for hit in every if hit.path.parent.name == "few"
    ]


def test_a_wait_for_anothers_lock_can_be_ended(index, monkeypatch):
    with closing(sqlite3.connect(index._path, isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with monkeypatch.context() as patch:
            patch.setattr("llamavision._search.index_file._BUSY_SECONDS", 0)
            with pytest.raises(lv.BusyError, match="locked"):
                index.search("a")
        threading.Timer(0.3, index.close).start()
        with pytest.raises(lv.IndexFileError, match="closed"):
            index.search("a")


@pytest.mark.parametrize("name", ["cut.mkv", "zeroed.mp4"])
def test_a_damaged_video_is_recorded_and_its_moments_keep_their_times(index, tmp_path, name):
    frames = [with_noise(patches(n // 10), n) for n in range(400)]
    data = bytearray(write_video(video := tmp_path / name, frames).read_bytes())
    fifth = len(data) // 5
    data[2 * fifth : 3 * fifth] = bytes(fifth)
    video.write_bytes(data[: 2 * fifth] if name == "cut.mkv" else data)
    assert "Only a part" in index.add(video, progress=False).errors[video]
    for second in [5] if name == "cut.mkv" else [5, 35]:
        assert index.search(patches(second))[0].time == pytest.approx(second, abs=0.5)


@needs_any_bytes_in_names
def test_any_name_will_do(tmp_path, embedder, album):
    names = [os.fsdecode(b"caf\xe9 1.png"), "2 %?#'\n.PNG", "~3.png"]
    (album(*names) / os.fsdecode(b"\xff.png")).write_text("bad")
    with lv.Index(tmp_path / os.fsdecode(b"a?b#%41\xe9.db"), embedder) as index:
        assert add(index, album()) == (3, 0, 0, 1)
        assert [found(index, seed) for seed in (1, 2, 3)] == [[name] for name in names]
        assert index._path.is_file()


def test_a_video_is_indexed_by_its_moments_without_repeats(index, album):
    scenes = [1] * 6 + [2] * 5 + [1] * 5 + [3] * 2
    frames = [with_noise(patches(seed), n, 2) for n, seed in enumerate(np.repeat(scenes, 4))]
    video = write_video(album("9.png") / "clip.MOV", frames, fps=4)
    add(index, video)
    assert count_views(index) == 3
    best = [index.search(patches(seed), limit=1)[0] for seed in (1, 2, 3)]
    assert [(hit.path, hit.time, hit.page) for hit in best] == [(video, time, None) for time in (0, 6, 16)]


def test_one_event_is_one_hit(index, tmp_path):
    add(index, write_video(tmp_path / "clip.mp4", map(patches, range(12)), fps=1))
    times = [hit.time for hit in index.search(patches(5), min_score=-2)]
    assert (count_views(index), times[0]) == (12, 5)
    assert not {2, 3, 4, 6, 7, 8} & set(times)


def test_pages_are_found_by_their_words_which_go_when_the_file_does(index, tmp_path):
    pages = [
        "The pump has a warranty.",
        "Warranty claims take a week, or more if they concern a pump.",
        "Zanzibar",
    ]
    (path := tmp_path / "manual.pdf").write_bytes(drawn(*pages))
    add(index, path)
    assert [(hit.page, hit.time) for hit in index.search("pumps' warranty")] == [(1, None), (2, None)]
    assert index.search('zanzibar" OR (pump', limit=1, min_score=-2)[0].page == 3
    assert b"zanzibar" in index._path.read_bytes()
    index.remove(path)
    assert b"zanzibar" not in index._path.read_bytes()
    assert index.search("zanzibar", min_score=-2) == []


def test_progress_counts_files_and_raising_in_it_keeps_what_is_done(index, album):
    folder, seen = album(*(f"{seed}.png" for seed in range(60))), []

    def stop(progress):
        seen.append(progress)
        if progress.done == 30:
            raise LookupError

    with pytest.raises(LookupError):
        index.add(folder, progress=stop)
    assert {(one.stage, one.total) for one in seen} == {("index", 60)}
    assert index.add(folder, progress=seen.append) == lv.IndexUpdate(30, 30, 0, {})
    assert seen[-1].done == 60


def test_searching_works_while_another_process_adds_and_after_it_is_killed(index, album, tiny_embedder_file):
    folder = album(*(f"{seed:03}.png" for seed in range(100)))
    command = [sys.executable, "-c", ADDING, index._path, tiny_embedder_file(), folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as adding:
        assert adding.stdout.readline() == "40\n"
        assert (found(index, 39), found(index, 69)) == (["039.png"], [])
        print(file=adding.stdin, flush=True)
        while not found(index, 69):
            assert found(index, 39) == ["039.png"]
        assert adding.stdout.readline() == "70\n"
        kill(adding)
    assert add(index, folder) == (30, 70, 0, 0)
    assert [path.name for path in index._path.parent.glob("*index*")] == ["index.db"]


def test_threads_add_search_and_remove_at_once(index, album):
    folder = album(*(f"{group}/{seed}.png" for group in "ab" for seed in range(30)))

    def work(turn):
        add(index, folder / "a")
        assert "3.png" in found(index, 3)
        index.remove(folder / "b") if turn % 2 else add(index, folder / "b")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(12)))
    add(index, folder)
    assert (len(index), count_views(index), found(index, 3)) == (60, 30, ["3.png", "3.png"])


def test_closing_ends_an_add_and_leaves_a_given_embedder_open(index, album, embedder):
    def close(_):
        (closer := threading.Thread(target=index.close)).start()
        closer.join()

    with pytest.raises(lv.IndexFileError, match="was closed"):
        index.add(album("1.png"), progress=close)
    with pytest.raises(lv.IndexFileError, match="is closed"):
        index.search("a")
    assert len(embedder.embed_texts("a")) == 1


def test_another_embedders_index_is_refused(index, load_tiny_embedder):
    with pytest.raises(lv.ModelError, match="another embedder, tiny-F32"):
        lv.Index(index._path, load_tiny_embedder(seed=1))
    assert len(lv.Index(index._path, load_tiny_embedder("F16"))) == 0


def test_a_file_that_is_no_index_is_left_as_it_is(index, tmp_path, embedder):
    with closing(sqlite3.connect(other := tmp_path / "other.db")) as database:
        database.execute("CREATE TABLE mine (a)")
    with closing(sqlite3.connect(newer := shutil.copy(index._path, tmp_path / "newer.db"))) as database:
        database.execute("PRAGMA user_version = 2")
    contents = [
        CAT.read_bytes(),
        b"\n",
        other.read_bytes(),
        index._path.read_bytes()[:20_000],
        newer.read_bytes(),
    ]
    for data, words in zip(contents, ["not an index"] * 4 + ["newer llamavision"], strict=True):
        other.write_bytes(data)
        with pytest.raises(lv.IndexFileError, match=words):
            lv.Index(other, embedder)
        assert other.read_bytes() == data
    for path in tmp_path, tmp_path / "absent" / "index.db":
        with pytest.raises(lv.IndexFileError, match="Cannot use the index"):
            lv.Index(path, embedder)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda index: index.search(" "), lv.PromptError),
        (lambda index: index.search(["a"]), lv.ImageError),
        (lambda index: index.search("a", limit=0), lv.PromptError),
        (lambda index: index.search("a", min_score=np.nan), lv.PromptError),
        (lambda index: index.search("a", within=3), lv.PromptError),
        (lambda index: index.add(""), lv.PromptError),
        (lambda index: index.add(["a\0"]), lv.PromptError),
        (lambda index: index.add("\ud800"), lv.PromptError),
        (lambda index: index.add(patches(0)), lv.PromptError),
        (lambda index: index.remove(None), lv.PromptError),
        (lambda index: index.add_vectors({"path": ["a"]}), lv.PromptError),
        (lambda index: lv.Index("a.db", "a name"), lv.ModelError),
    ],
)
def test_bad_arguments_get_a_typed_error(index, call, error):
    with pytest.raises(error):
        call(index)


def test_no_argument_gives_anything_but_a_result_or_a_typed_error(
    index, embedder, tiny_embedder_file, tmp_path, monkeypatch
):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    batch = Embed(model=tiny_embedder_file(), load={"threads": 1})({"path": ["a.png"], "image": [CAT]})
    calls = [
        embedder.embed_images,
        embedder.embed_texts,
        index.search,
        index.add,
        index.remove,
        index.add_vectors,
    ]
    calls += [lambda one: lv.Index(one, embedder), lambda one: embedder.classify(CAT, one)]
    calls += [
        lambda one, name=name: index.search("a", **{name: one}) for name in ("limit", "min_score", "within")
    ]
    calls += [lambda one, name=name: index.add_vectors(batch | {name: [one]}) for name in batch]
    calls += [lambda one: index.add_vectors(batch, path_column=one)]
    settings = "revision", "device", "threads", "precision", "progress"
    calls += [
        lambda one, name=name: lv.load_embedder(tiny_embedder_file(), **{name: one}) for name in settings
    ]
    untyped = []
    for (number, call), junk in product(enumerate(calls), JUNK):
        try:
            call(junk)
        except lv.Error:
            pass
        except Exception as error:
            untyped.append(f"call {number}, {junk!r:.40}: {error!r:.80}")
    assert untyped == []


def test_an_index_takes_the_vectors_of_ray(index, album, tiny_embedder_file):
    folder = album("1.png", "2.png", "3.png")
    paths = [str(folder / name) for name in ("1.png", "2.png", "3.png", "bad.png", "none.png")]
    embed = Embed(model=tiny_embedder_file(), load={"threads": 1})
    batch = embed(
        {"path": paths, "image": [paths[0], (folder / "2.png").read_bytes(), patches(3), b"bad", None]}
    )
    assert list(map(bool, batch["error"])) == [False] * 3 + [True] * 2
    assert (batch["embedding"].dtype, batch["embedding"][3:].any()) == (np.float32, False)

    assert (index.add_vectors(batch), index.add_vectors(batch), count_views(index)) == (3, 3, 3)
    assert [found(index, seed) for seed in (1, 2, 3)] == [["1.png"], ["2.png"], ["3.png"]]
    assert add(index, folder) == (1, 2, 0, 0)  # only the array's file was not known by its hash
    for change, error in [
        ({"embedder": ["other"] * 5}, lv.ModelError),
        ({"embedding": batch["embedding"] * np.nan}, lv.PromptError),
        ({"embedding": batch["embedding"][:, :9]}, lv.PromptError),
        ({"path": ["s3://bucket/a.png"] * 5}, lv.PromptError),
    ]:
        with pytest.raises(error):
            index.add_vectors(batch | change)
    (scan := folder / "scan.tif").write_bytes(noisy_tiff(3))
    with pytest.warns(UserWarning, match="Only the first page"):
        index.add_vectors(embed({"path": [scan], "image": [scan]}))
    assert (add(index, scan), count_views(index)) == ((1, 0, 0, 0), 6)
    with pytest.raises(lv.PromptError, match="overwrite the column"):
        embed(batch)


@pytest.mark.real
def test_the_real_embedder_finds_what_is_there_and_nothing_else(tmp_path):
    def street(second):
        picture = Image.new("RGB", (640, 426), "grey")
        ImageDraw.Draw(picture).text((9, 9), f"12:00:{second:02}", "white")
        return np.asarray(Image.open(ROCKET).resize(picture.size) if 7 <= second < 9 else picture)

    video = write_video(tmp_path / "clip.mp4", map(street, range(14)), fps=1)
    with lv.Index(tmp_path / "index.db") as index:
        index.add([CAT, COFFEE, video, PHOTOS.with_name("report.pdf")], progress=False)

        def search(query):
            return [(hit.path.name, hit.time or hit.page) for hit in index.search(query)]

        assert (
            search("a cat")
            == search("eine Katze")
            == search(lv.read_image(CAT)[::2, ::2])
            == [("cat.png", None)]
        )
        assert search("espresso") == [("coffee.png", None)]
        assert search("a rocket on its launch pad") == [("clip.mp4", 7)]
        assert search("the price of Braeburn") == [("report.pdf", 1)]
        assert [
            query for query in ("a giraffe", "a beach", "a bicycle", "tax return deadline") if search(query)
        ] == []
        assert count_views(index) <= 8
        (tmp_path / "manual.pdf").write_bytes(drawn("Use cat to print a file."))
        index.add(tmp_path / "manual.pdf", progress=False)
        assert search("cat") == [("cat.png", None), ("manual.pdf", 1)]
    with pytest.raises(lv.ModelError, match="closed"):
        index._embedder.embed_texts("a")
