"""The scripts in examples/, on the real model."""

import json
import runpy
import shutil
import sys

import numpy as np
import pytest
from starlette.testclient import TestClient

import llamavision as lv
from tests.media.videos import write_video
from tests.pictures import CAT, COFFEE, PHOTOS, SMOLVLM

pytestmark = pytest.mark.real


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setenv("LLAMAVISION_MODEL", SMOLVLM)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", list(map(str, [name, *arguments])))
        return runpy.run_path(str(PHOTOS.parent / name))

    return run


def test_camera_alert(run, tmp_path, capsys):
    cat, coffee = (lv.read_image(photo)[:300, :450] for photo in (CAT, COFFEE))
    video = write_video(tmp_path / "a.mp4", [coffee, cat, cat, coffee], fps=1)
    run("camera_alert.py", video, "Is there a cat?")
    lines = capsys.readouterr().out.splitlines()
    assert [line.partition(" (")[0] for line in lines] == ["1.0 s: ALERT", "3.0 s: clear"]


def test_folder_to_json(run, tmp_path, capsys):
    shutil.copy(CAT, tmp_path)
    (tmp_path / "empty.jpg").touch()
    run("folder_to_json.py", tmp_path)
    catalogue = json.loads(capsys.readouterr().out)
    assert "cat" in catalogue["cat.png"]["subject"].lower()
    assert "It is empty" in catalogue["empty.jpg"]["error"]


def test_alt_text_app(run):
    with TestClient(run("alt_text_app.py")["app"]) as client:
        assert "cat" in client.post("/alt-text", content=CAT.read_bytes()).json()["alt"]
        assert client.post("/alt-text", content=b"no picture").status_code == 400
        assert client.post("/alt-text", content=bytes(20_000_001)).status_code == 413


def test_zone_alert(run, tmp_path, capsys, monkeypatch):
    source = (PHOTOS.parent / "zone_alert.py").read_text()
    # No photo here shows a person, so a cat stands in.
    (script := tmp_path / "alert.py").write_text(source.replace("a person?", "a cat?"))
    cat, coffee = (lv.read_image(photo)[:300, :450] for photo in (CAT, COFFEE))
    frames = [np.hstack(pair) for pair in [(cat, coffee), (coffee, cat), (cat, cat), (cat, coffee)]]
    monkeypatch.chdir(tmp_path)
    run(script, write_video(tmp_path / "a.mp4", frames, fps=1), 450, 0, 900, 300)
    (saved,) = tmp_path.glob("*.jpg")
    assert [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()] == [
        f"ALERT {saved.name}",
        "person ended after 2 s",
    ]
    assert lv.read_image(saved).shape == (300, 900, 3)
