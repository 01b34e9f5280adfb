"""Pictures that change between runs or during one, and an output that changes during a run."""

import os
import shutil
from pathlib import Path

import filelock
import pytest
from PIL import Image

from llamavision._cli import main
from llamavision._cli.batch import fingerprint, resume
from tests.cli.batch.tools import records, texts, without_fingerprint, write_records
from tests.pictures import noise

NAMES = ["a.png", "b.png", "c.png", "d.png"]
OPTIONS = ["--option", "yes", "--option", "no"]

on_posix = pytest.mark.skipif(os.name != "posix", reason="Windows cannot move an open file")


@pytest.fixture(params=["fresh", "settled"])
def age(request, monkeypatch):
    """Only the times of a file that is not brand new are trusted."""
    monkeypatch.setattr(fingerprint, "_SETTLED_NANOSECONDS", -1 if request.param == "settled" else 10**18)


@on_posix
def test_a_picture_replaced_with_the_same_size_and_date(tiny, fill, words, output, age, capsys):
    path = fill("a.png", "b.png") / "b.png"
    Image.fromarray(noise(1)).save(path, "BMP")
    main(words(path.parent, *OPTIONS))
    before, status = records(output), path.stat()
    Image.fromarray(noise(9)).save(path, "BMP")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size

    assert main(words(path.parent, *OPTIONS)) == 0
    assert "1 answered, 0 failed, 1 done before" in capsys.readouterr().err
    after, expected = records(output), tiny.choose("What?", path, options=["yes", "no"])
    assert after["a.png"] == before["a.png"]
    assert after["b.png"]["scores"] == pytest.approx(expected, 1e-4)
    assert before["b.png"]["scores"] != pytest.approx(expected, 1e-4)


def test_a_half_copied_picture_is_answered_once_it_is_whole(fill, words, output, answer, age):
    path = fill("a.png") / "a.png"
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    main(words(path.parent))
    assert texts(output) == {"a.png": None}
    path.write_bytes(whole)
    main(words(path.parent))
    assert texts(output) == {"a.png": answer(path)}


def test_a_picture_replaced_while_it_is_answered(fill, words, output, answer, meanwhile, age, capsys):
    path = fill("a.png") / "a.png"
    meanwhile(0, lambda: Image.fromarray(noise(9, 64)).save(path))
    main(words(path.parent, "-q"))
    assert "1 changed while being read, so run again" in capsys.readouterr().err
    main(words(path.parent))
    assert "1 answered, 0 failed, 0 done before" in capsys.readouterr().err
    assert texts(output) == {"a.png": answer(path)}


def test_a_copied_folder_is_not_answered_again(fill, words, output, tmp_path, age, monkeypatch, capsys):
    monkeypatch.setattr(resume, "_MAX_STALE_STATS", 0)
    folder = fill(*NAMES)
    main(words(folder))
    before = texts(output)
    shutil.copytree(folder.rename(tmp_path / "old"), folder, copy_function=shutil.copyfile)
    main(words(folder))
    assert "0 answered, 0 failed, 4 done before" in capsys.readouterr().err
    assert texts(output) == before
    for name, line in records(output).items():
        assert line["file"] == fingerprint.Reading(str(folder / name)).fingerprint._asdict()


def test_an_answer_outlasts_its_picture(fill, words, output):
    folder = fill(*NAMES)
    main(words(folder))
    before = output.read_bytes()
    (folder / "a.png").unlink()
    (folder / "b.png").unlink()
    (folder / "b.png").symlink_to("on-a-disk-that-is-away.png")
    assert main(words(folder, "--retry-errors")) == 0
    assert output.read_bytes() == before


def test_lines_with_no_hash_stand_and_a_newer_picture_is_named(fill, words, output, answer):
    folder = fill(*NAMES[:2])
    main(words(folder))
    main(words(fill(*NAMES[:3]), "--timeout", "1e-9"))
    write_records(output, map(without_fingerprint, records(output).values()))
    answered = b"".join(output.read_bytes().splitlines(keepends=True)[:2])
    os.utime(folder / "b.png", (0, output.stat().st_mtime + 60))
    with pytest.warns(UserWarning, match=r"1 of the pictures, such as .*b\.png, are newer"):
        assert main(words(folder, "--retry-errors")) == 0
    assert output.read_bytes().startswith(answered)
    assert texts(output) == {name: answer(folder / name) for name in NAMES[:3]}


def replace_with_a_copy(output):
    Path(shutil.copy(output, output.with_name("kept.jsonl"))).replace(output)


@on_posix
@pytest.mark.parametrize(
    "change",
    [
        replace_with_a_copy,
        Path.unlink,
        lambda output: output.rename(output.with_name("moved.jsonl")),
        lambda output: output.write_bytes(output.read_bytes()[:-9]),
        lambda output: output.with_name(".out.jsonl.lock").unlink(),
    ],
    ids=["replaced", "deleted", "moved", "cut", "unlocked"],
)
def test_an_output_changed_during_a_run_gets_every_result(fill, words, output, answer, meanwhile, change):
    main(words(fill("a.png")))
    folder = fill(*NAMES)
    meanwhile(1, lambda: change(output))
    with pytest.warns(UserWarning, match="during the run") as warned:
        assert main(words(folder)) == 0
    assert len(warned) == 1
    assert texts(output) == {name: answer(folder / name) for name in NAMES}


@on_posix
def test_another_file_in_the_outputs_place_is_left_alone(fill, words, output, answer, meanwhile, capsys):
    folder = fill(*NAMES)
    meanwhile(1, lambda: (output.unlink(), output.write_text("my notes\n")))
    assert main(words(folder, "--jobs", "1")) == 1
    assert output.read_text() == "my notes\n"
    (saved,) = output.parent.glob("out.saved-*.jsonl")
    assert f"The results so far are in {saved}." in capsys.readouterr().err
    assert texts(saved) == {name: answer(folder / name) for name in NAMES[:2]}


@on_posix
def test_a_run_that_lost_its_lock_to_another_stops(fill, words, output, meanwhile, capsys):
    lock = filelock.FileLock(output.with_name(".out.jsonl.lock"), timeout=0)
    meanwhile(1, lambda: (Path(lock.lock_file).unlink(), lock.acquire()))
    assert main(words(fill(*NAMES))) == 1
    lock.release()
    assert "Another run is writing" in capsys.readouterr().err
    (saved,) = output.parent.glob("out.saved-*.jsonl")
    assert (len(records(output)), len(records(saved))) == (1, 2)
