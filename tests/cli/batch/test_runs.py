import json
import os
import random
import subprocess
import sys
import time

import filelock
import pytest

from llamavision._cli import main
from tests.cases import DEPTH
from tests.cli.batch.tools import records
from tests.systems import ON_WINDOWS, needs_any_bytes_in_names
from tests.tiny import write_family


def test_a_line_for_each_picture(tiny, fill, words, output, capsys):
    names = ["a.png", "B.JPG", "in/deep/é\u2028 c.webp"]
    folder = fill(*names, ".hidden.png", ".cache/d.png", "notes.txt")
    (folder / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    assert main(words(folder)) == 1
    found = records(output)
    assert sorted(found) == sorted([*names, "broken.jpg"])
    for name in names:
        assert found[name]["text"] == tiny.generate("What?", folder / name, max_tokens=4).text.strip()
        assert (found[name]["version"], found[name]["usage"]["image_tokens"]) == (2, 4)
    assert "damaged" in found["broken.jpg"]["error"]
    err = capsys.readouterr().err
    assert "4/4" in err
    assert "0 answered, 3 cut short, 1 failed, 0 done before" in err
    assert sorted(path.name for path in output.parent.iterdir()) == ["out.jsonl", "photos"]


@needs_any_bytes_in_names
def test_odd_files(fill, words, output):
    odd = os.fsdecode(b"caf\xe9\n.png")
    folder = fill(odd, "folder.png/a.png")
    os.mkfifo(folder / "pipe.png")
    (folder / "circle").symlink_to(folder)
    (folder / "link.png").symlink_to(odd)
    (folder / "dangling.png").symlink_to("nowhere")
    (folder / "self.png").symlink_to("self.png")
    for _ in range(2):
        assert main(words(folder)) == 1
        failed = {name: "error" in line for name, line in records(output).items()}
        assert failed == dict.fromkeys([odd, "folder.png/a.png", "link.png"], False) | dict.fromkeys(
            ["dangling.png", "self.png"], True
        )


def test_options(tiny, fill, words, output):
    folder = fill("a.png")
    main(words(folder, "--option", "yes", "--option", "no"))
    expected = tiny.choose("What?", folder / "a.png", options=["yes", "no"])
    assert records(output)["a.png"]["scores"] == pytest.approx(expected, 1e-3)


def test_a_schema(fill, words, output):
    main(words(fill("a.png"), "--schema", '{"const": [1]}', "--max-tokens", "9"))
    assert records(output)["a.png"]["parsed"] == [1]
    output.unlink()
    main(words(fill("a.png"), "--schema", '{"const": [1, 2, 3, 4, 5, 6]}'))
    assert "cut short" in records(output)["a.png"]["error"]


def test_it_goes_on_from_wherever_the_file_ends(fill, words, output):
    folder = fill("a.png", "b.png", "c.png")
    main(words(folder))
    whole, expected = output.read_bytes(), records(output)
    first = whole.index(b"\n") + 1
    for end, tail in [
        (0, b""),
        (1, b""),
        (first - 1, b""),
        (first, b"\0" * 9),
        (first + 5, b"\0"),
        (-9, b""),
    ]:
        output.write_bytes(whole[:end] + tail)
        assert main(words(folder)) == 0
        assert {name: line["text"] for name, line in records(output).items()} == {
            name: line["text"] for name, line in expected.items()
        }
        assert output.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, end) + 1])


def test_only_new_pictures_are_asked_about(fill, words, output, capsys):
    main(words(fill("a.png", "b.png")))
    # As an editor on Windows would save it.
    edited = b"\xef\xbb\xbf" + output.read_bytes().replace(b"\n", b"\r\n\r\n")
    output.write_bytes(edited)
    assert main(words(fill("c.png"), "--jobs", "1", "--timeout", "500")) == 0
    assert json.loads(output.read_bytes().removeprefix(edited))["image"] == "c.png"
    assert "1 cut short, 0 failed, 2 done before" in capsys.readouterr().err


def test_it_refuses_the_results_of_another_task(fill, words, output, tmp_path, capsys):
    folder = fill("a.png", "more/a.png")
    main(words(folder))
    output.write_bytes(before := output.read_bytes()[:-9])
    retrained, _ = write_family("smolvlm-fast", tmp_path / "retrained", seed=1)
    for command, cause in [
        (words(folder, prompt="Who?"), "another prompt ('What?')"),
        (words(folder, "-m", retrained), "another model"),
        (words(folder / "more"), "another folder (photos"),
        (words(folder, "--detail", "high"), "other settings"),
        (words(folder, "--system", "Be brief."), "other settings"),
    ]:
        assert main(command) == 1
        assert cause in capsys.readouterr().err
        assert output.read_bytes() == before


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"my notes", "Line 1 of"),
        (b'\n{"name": "mine"}', "Line 2 of"),
        (b'{"version": 1, "image": \n', "not a result"),
        (b'{"version": 1, "image": "a"}\r{"version": 1, "image": "b"}\r', "not a result"),
        (b'{"version": "1.0", "name": ', "not a result"),
        ('{"version": 2, "image": "a", "task": {}}\r\n'.encode("utf-16"), "not UTF-8"),
        # On Windows, this could be a file's name.
        (rb'{"version": 1, "image": "\ud800", "task": {}}', "Line 1 of" if ON_WINDOWS else "not a result"),
        (b'{"version": 3}\n', "newer llamavision"),
    ],
)
def test_it_leaves_other_files_alone(fill, words, output, capsys, content, cause):
    output.write_bytes(content)
    assert main(words(fill("a.png"))) == 1
    assert cause in capsys.readouterr().err
    assert output.read_bytes() == content


def test_two_runs_cannot_share_a_file(fill, words, output, capsys):
    with filelock.FileLock(output.with_name(".out.jsonl.lock")):
        assert main(words(fill("a.png"))) == 1
    assert "Another run is writing" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--schema", '{"type": "thing"}'], "schema cannot be enforced"),
        (["--context-size", "8"], "raise context_size"),
        (["--detail", "1"], "detail=1 is too few"),
        (["--jobs", "0"], "--jobs"),
        (["-o", "."], "not an ordinary file"),
    ],
)
def test_a_mistake_in_the_command_marks_no_picture_as_failed(fill, words, output, capsys, flags, cause):
    assert main(words(fill("a.png", "b.png"), *flags, prompt="What? " * 99)) == 1
    assert cause in capsys.readouterr().err
    assert not output.exists() or not output.read_bytes()


def test_a_folder_without_pictures(fill, words, tmp_path, capsys):
    assert main(words(tmp_path / "missing")) == main(words(fill("a.txt"))) == 1
    first, second = capsys.readouterr().err.splitlines()
    assert "no folder" in first
    assert "no pictures" in second


@pytest.mark.parametrize("kills", [3, pytest.param(8 * DEPTH, marks=pytest.mark.fuzz)])
def test_killed_at_random_it_ends_with_every_picture_once(fill, words, output, kills):
    names = [f"{number}.png" for number in range(60 * kills)]
    command, chance = words(fill(*names), "-q"), random.Random(kills)
    output.touch()
    for _ in range(kills):
        enough = output.stat().st_size + chance.randrange(1, 4000)
        with subprocess.Popen([sys.executable, "-m", "llamavision", *command]) as process:
            while output.stat().st_size < enough:
                assert process.poll() is None
                time.sleep(0.001)
            process.kill()
        # A kill seldom lands inside a write, as a power cut does.
        os.truncate(output, max(0, output.stat().st_size - chance.choice([0, 1, 100])))
    assert len(output.read_bytes().splitlines()) < len(names)
    assert main(command) == 0
    assert sorted(records(output)) == sorted(names)
