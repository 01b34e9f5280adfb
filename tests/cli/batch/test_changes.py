"""Pictures that change between runs or during one, and an output that changes during a run."""

import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from llamavision._cli import main
from llamavision._runs import folder_run, scan
from tests.cli.batch.tools import records, texts, without_fingerprint, write_records
from tests.pictures import noise
from tests.systems import needs_unlink_while_open, windows_lacks

NAMES = ["a.png", "b.png", "c.png", "d.png"]
OPTIONS = ["--option", "yes", "--option", "no"]


@pytest.fixture(params=["fresh", "settled"])
def age(request, monkeypatch):
    """Only the times of a file that is not brand new are trusted."""
    monkeypatch.setattr(scan, "_SETTLED_NANOSECONDS", -1 if request.param == "settled" else 10**18)


@windows_lacks("a file's time of change")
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
    assert "1 cut short, 0 failed, 0 done before" in capsys.readouterr().err
    assert texts(output) == {"a.png": answer(path)}


def test_a_copied_folder_is_not_answered_again(fill, words, output, tmp_path, age, monkeypatch, capsys):
    monkeypatch.setattr(folder_run, "_MAX_STALE_STATS", 0)
    folder = fill(*NAMES)
    main(words(folder))
    before = texts(output)
    shutil.copytree(folder.rename(tmp_path / "old"), folder, copy_function=shutil.copyfile)
    main(words(folder))
    assert "0 answered, 0 failed, 4 done before" in capsys.readouterr().err
    assert texts(output) == before
    for name, line in records(output).items():
        assert line["file"] == scan.Reading(str(folder / name)).fingerprint._asdict()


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


def delete_its_folder(output):
    shutil.rmtree(output.parent)


def put_notes_there(output):
    output.write_text("my notes\n")


def cut(output):
    output.write_bytes(output.read_bytes()[:-9])


@pytest.mark.parametrize(("n_asked", "n_saved"), [(1, 3), (3, 4)], ids=["midway", "at the end"])
@pytest.mark.parametrize(
    "change",
    [Path.unlink, pytest.param(delete_its_folder, marks=needs_unlink_while_open), put_notes_there, cut],
)
def test_an_output_changed_during_a_run_is_left_alone_and_every_result_is_saved(
    fill, words, tmp_path, answer, meanwhile, capsys, change, n_asked, n_saved
):
    output, left = tmp_path / "results" / "out.jsonl", []
    main(words(fill("a.png"), "-o", output))
    folder = fill(*NAMES)
    meanwhile(n_asked, lambda: (change(output), left.append(output.exists() and output.read_bytes())))
    assert main(words(folder, "-o", output, "--jobs", "1")) == 1
    assert left == [output.exists() and output.read_bytes()]
    (saved,) = output.parent.glob("out.saved-*.jsonl")
    assert f"during the run. The results so far are in {saved}." in capsys.readouterr().err
    assert texts(saved) == {name: answer(folder / name) for name in NAMES[:n_saved]}

    saved.replace(output)
    assert main(words(folder, "-o", output)) == 0
    assert f"0 failed, {n_saved} done before" in capsys.readouterr().err


def test_an_output_replaced_with_its_copy_gets_every_result(fill, words, output, answer, meanwhile):
    folder = fill(*NAMES)
    meanwhile(1, lambda: Path(shutil.copy(output, output.with_name("kept.jsonl"))).replace(output))
    assert main(words(folder)) == 0
    assert texts(output) == {name: answer(folder / name) for name in NAMES}


def test_an_edit_that_keeps_the_size_outlasts_a_rewrite(fill, words, output, meanwhile):
    main(words(fill("a.png")))
    main(words(fill("a.png", "b.png"), "--timeout", "1e-9"))
    meanwhile(0, lambda: output.write_bytes(output.read_bytes().replace(b'"length"', b'"edited"')))
    assert main(words(fill("a.png", "b.png"), "--retry-errors")) == 0
    assert [line["finish_reason"] for line in records(output).values()] == ["edited", "length"]


@needs_unlink_while_open
def test_a_run_that_lost_its_lock_to_another_stops(fill, words, output, meanwhile):
    command = words(fill(*NAMES))
    meanwhile(1, lambda: (output.with_name(".out.jsonl.lock").unlink(), main(command)))
    assert main(command) == 1
    (saved,) = output.parent.glob("out.saved-*.jsonl")
    assert (len(records(output)), len(records(saved))) == (4, 2)
