"""Replacing a file, and reading a user's text."""

import os
import subprocess
import sys

import pytest

import llamavision as lv
from llamavision._files import atomically, read_text
from tests.systems import windows_lacks


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_a_write_that_fails_leaves_only_the_old_file(tmp_path):
    (target := tmp_path / "a").write_text("old")
    with pytest.raises(ZeroDivisionError), atomically(target) as path:
        path.write_text("new") / 0
    assert contents(tmp_path) == {"a": "old"}


def test_the_data_is_on_disk_before_it_has_the_name(tmp_path, monkeypatch):
    target, flushed = tmp_path / "a", []
    monkeypatch.setattr(os, "fsync", lambda file: flushed.append((os.fstat(file).st_size, target.exists())))
    with atomically(target) as path:
        path.write_text("new")
    assert flushed == [(3, False)]


def test_two_writers_do_not_mix(tmp_path):
    with atomically(target := tmp_path / "a") as slow:
        slow.write_text("slow")
        with atomically(target) as quick:
            quick.write_text("quick")
        assert target.read_text() == "quick"
    assert contents(tmp_path) == {"a": "slow"}


@windows_lacks("permission bits")
def test_permissions_are_kept_and_a_link_is_not_followed(tmp_path):
    (blob := tmp_path / "blob").write_text("weights")
    (private := tmp_path / "private").touch(0o600)
    (link := tmp_path / "link").symlink_to(blob)
    for target in (private, link):
        with atomically(target) as path:
            path.write_text("new")
    assert contents(tmp_path) == {"blob": "weights", "private": "new", "link": "new"}
    assert private.stat().st_mode & 0o777 == 0o600


def test_the_only_writer_clears_what_a_killed_one_left_of_that_file(tmp_path):
    code = """import os, pathlib, llamavision._files as files
with files.atomically(pathlib.Path("a")) as path:
    path.write_text("half")
    os._exit(9)"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=False).returncode == 9
    assert len(list(tmp_path.iterdir())) == 1
    with atomically(tmp_path / "b") as other, atomically(tmp_path / "a", is_only_writer=True) as path:
        other.write_text("other")
        path.write_text("new")
    assert contents(tmp_path) == {"a": "new", "b": "other"}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_text_is_read_as_editors_save_it(tmp_path, mark, encoding, newline):
    (path := tmp_path / "a").write_text(f"{mark}né\n猫\n", encoding, newline=newline)
    assert read_text(path, lv.PromptError) == "né\n猫\n"


@pytest.mark.parametrize("data", ["né!".encode("cp1252"), b"text\0", "né".encode("utf-16")[:-1]])
def test_other_bytes_are_refused(tmp_path, data):
    (path := tmp_path / "a").write_bytes(data)
    with pytest.raises(lv.ModelError, match="a is not UTF-8 text"):
        read_text(path, lv.ModelError)
    with pytest.raises(lv.ModelError, match=r"Could not read .*missing: No such file"):
        read_text(tmp_path / "missing", lv.ModelError)
