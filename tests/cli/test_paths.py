"""A name that begins with "~" and exists here is that file, as it is for any other program."""

import pytest

from tests.media.videos import counting_video


@pytest.fixture
def here(fill, tmp_path, monkeypatch):
    """The current folder has a good picture and video in "~", and the home folder has broken ones."""
    folder = fill("~/a.png")
    counting_video(folder / "~" / "a.mp4", 3)
    for name in ["a.png", "a.mp4"]:
        (tmp_path / name).write_bytes(b"at home")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize(
    "words",
    [
        ["ask", "~/a.png"],
        ["ask", "--video", "~/a.mp4"],
        ["watch", "--count", "1", "--threads", "1", "~/a.mp4"],
    ],
)
def test_the_file_here_is_read(command, here, words):
    outcome = command(*words, "What?", "--max-tokens", 1)
    assert outcome.status == 0, outcome.err


def test_chat_reads_the_files_here(command, here):
    outcome = command("chat", "~/a.png", "--regex", "a", stdin=b"/image ~/a.png\nWhat?\n")
    assert (outcome.status, "llamavision:" in outcome.err) == (0, False), outcome.err


def test_another_name_still_means_the_home_folder(command, here, tmp_path):
    (here / "~" / "a.png").replace(tmp_path / "only-at-home.png")
    assert command("ask", "~/only-at-home.png", "What?", "--max-tokens", 1).status == 0
