"""What works on Linux by itself, and takes care on Windows: names, encodings, and files that are in use."""

import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import llamavision as lv
from llamavision import _files
from llamavision._core import LIBRARY_DIR
from tests.documents.samples import drawn
from tests.media.videos import write_video
from tests.pictures import CAT, patches
from tests.store.samples import write_smolvlm_checkpoint
from tests.systems import ON_WINDOWS

# No code page of Windows has all of these letters.
NAME = "José 猫 Я🙂"

only_windows = pytest.mark.skipif(not ON_WINDOWS, reason="only Windows refuses to replace a file in use")


def run(*words, **options):
    command = [sys.executable, "-m", "llamavision", *map(str, words)]
    result = subprocess.run(command, capture_output=True, check=False, **options)
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    return result.stdout.decode()


def test_every_path_may_be_beyond_ascii(tmp_path, tiny_embedder_file):
    """The package's own folder is one of them, as it is for a user whose name has an accent."""
    home = tmp_path / NAME
    package, photos = home / "llamavision", home / "photos"
    shutil.copytree(Path(lv.__file__).parent, package, ignore=shutil.ignore_patterns("lib"))
    shutil.copytree(LIBRARY_DIR, package / "lib", ignore=shutil.ignore_patterns("converter"))
    shutil.copy(sys.modules["llamavision._native"].__file__, package)
    photos.mkdir()
    picture = shutil.copy(CAT, photos / f"{NAME}.png")
    (photos / f"{NAME}.pdf").write_bytes(drawn("Apples"))
    write_video(photos / f"{NAME}.mp4", [patches(2)] * 3, fps=1)

    def in_home(*words):
        return run(*words, cwd=home, env=os.environ | {"LLAMAVISION_CACHE": str(home / "cache")})

    assert Path(json.loads(in_home("doctor", "--json"))["backends"][-1]["library"]).parent == package / "lib"
    in_home("convert", write_smolvlm_checkpoint(home / f"{NAME} tiny"), home / "full", "-q", "F16")
    in_home("quantize", home / "full", home / "small", "-q", "Q8_0")
    output, model = (
        home / f"{NAME}.jsonl",
        ["-m", home / "small", "--threads", 1, "--chat-template", "chatml"],
    )
    in_home("batch", photos, "What?", "-o", output, "--csv", home / f"{NAME}.csv", "--regex", "é猫", *model)
    lines = map(json.loads, output.read_bytes().splitlines())
    assert {line["image"]: line["text"] for line in lines} == {f"{NAME}.png": "é猫", f"{NAME}.pdf": "é猫"}
    embedder = shutil.copy(tiny_embedder_file(), home / f"{NAME}.gguf")
    hits = in_home("search", photos, picture, "-m", embedder, "--min-score", -2)
    assert {Path(line.split("\t")[1].strip()) for line in hits.splitlines()} == set(photos.iterdir())


def test_an_answer_is_printed_in_utf_8_whatever_the_code_page(tiny_files):
    words = "ask", f"{NAME}?", "-m", tiny_files().model, "--regex", NAME
    printed = run(*words, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert printed.strip() == NAME


def test_a_pdf_can_be_replaced_as_soon_as_it_has_been_read(tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(drawn("Apples"))
    assert lv.Document(path)[0].text == "Apples"
    (new := tmp_path / "b.pdf").write_bytes(drawn("Pears"))
    new.replace(path)
    assert lv.Document(path)[0].text == "Pears"


@only_windows
def test_a_file_that_is_open_for_a_moment_is_replaced(tmp_path):
    (path := tmp_path / "a.csv").write_text("old")
    threading.Timer(0.3, path.open().close).start()
    with _files.atomically(path) as new:
        new.write_text("new")
    assert path.read_text() == "new"


@only_windows
def test_a_loaded_model_is_not_replaced_and_the_error_says_why(tmp_path):
    files = lv.convert(write_smolvlm_checkpoint(tmp_path / "tiny"), tmp_path / "out", progress=False)
    before, other = files.model.read_bytes(), write_smolvlm_checkpoint(tmp_path / "other/tiny", seed=1)
    projector = files.mmproj.read_bytes()
    with lv.load(files, threads=1), pytest.raises(lv.ModelError, match="is open in a program"):
        lv.convert(other, tmp_path / "out", overwrite=True, progress=False)
    assert (files.model.read_bytes(), files.mmproj.read_bytes()) == (before, projector)
    assert lv.convert(other, tmp_path / "out", overwrite=True, progress=False).model.read_bytes() != before


@only_windows
def test_a_loaded_model_cannot_be_written_to(tiny_files, tmp_path):
    path = Path(shutil.copy(tiny_files().model, tmp_path))
    with lv.load(path, mmproj=False, threads=1), pytest.raises(PermissionError):
        path.open("r+b")
    path.unlink()
