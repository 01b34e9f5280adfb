"""A name means the same file in any folder and under any locale."""

import os
import shutil
import subprocess
import sys

import pytest

from llamavision._cli import main
from tests.cli.batch.tools import records, texts, without_fingerprint, write_records

NAMES = ["café.png", "猫/a.png"]


@pytest.mark.parametrize(("given", "name"), [(".", "~/a.png"), ("~", "a.png"), ("./~", "a.png")])
def test_a_folder_called_tilde_is_not_home(fill, words, output, answer, tmp_path, monkeypatch, given, name):
    folder = fill("~/a.png")
    (tmp_path / "a.png").write_bytes(b"the one at home")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(folder)
    assert main(words(given)) == 0
    assert texts(output) == {name: answer(folder / "~/a.png")}


@pytest.fixture(params=["ascii", "iso8859-1"])
def in_locale(request, tmp_path):
    """Gives an encoding, and a function that runs `llamavision` under a locale that has it."""
    if sys.platform != "linux":
        pytest.skip("Windows and macOS lack file names that depend on the locale")
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    if request.param != "ascii":
        define = ["localedef", "-i", "POSIX", "-f", "ISO-8859-1", "-c", tmp_path / "latin"]
        if shutil.which("localedef"):
            subprocess.run(define, capture_output=True, check=False)
        if not (tmp_path / "latin" / "LC_CTYPE").exists():
            pytest.skip("needs localedef and its sources")
        env |= {"LOCPATH": str(tmp_path), "LC_ALL": "latin"}

    def python(*arguments):
        return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, check=True)

    assert python("-c", "import sys; print(sys.getfilesystemencoding())").stdout.split() == [
        request.param.encode()
    ]
    return request.param, lambda words: python("-m", "llamavision", *words).stderr


def test_another_locale_answers_no_picture_twice(fill, words, output, answer, in_locale, capsys):
    (_, run), folder = in_locale, fill(*(f"été/{name}" for name in NAMES)) / "été"
    assert b"2 cut short, 0 failed" in run(words(folder))
    assert texts(output) == {name: answer(folder / name) for name in NAMES}
    assert main(words(folder)) == 0
    assert "0 answered, 0 failed, 2 done before" in capsys.readouterr().err
    assert b"0 answered, 0 failed, 2 done before" in run(words(folder))


def test_old_lines_with_names_as_the_locale_decoded_them(fill, words, output, in_locale):
    (encoding, run), folder = in_locale, fill(*(f"été/{name}" for name in NAMES)) / "été"
    main(words(folder))

    def decoded(text):
        return text.encode().decode(encoding, "surrogateescape")

    lines = [without_fingerprint(line) for line in records(output).values()]
    for line in lines:
        line["image"], line["task"]["folder"] = decoded(line["image"]), decoded(line["task"]["folder"])
    write_records(output, lines)
    before = output.read_bytes()
    assert b"0 answered, 0 failed, 2 done before" in run(words(folder))
    assert output.read_bytes() == before
