"""What a release wrote still opens: its converted model, its saved encoding and its batch output."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants
from PIL import Image

import llamavision as lv
from llamavision._cli import main
from llamavision._store.hub.sources import Folder
from tests.families.reference import last_logits
from tests.release.record import BATCHES, REPO, batch_arguments, picture

# Other kernels move this Q8_0 model's logits by 0.002, and another picture moves them by 0.02.
TOLERANCE = 0.007


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """The release's files, with no hub and no checkpoint, so that nothing can be converted again."""
    shutil.unpack_archive(release / "stored.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLAMAVISION_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path


@pytest.fixture
def model(stored):
    with lv.load(REPO, chat_template="chatml", threads=1, device="cpu") as model:
        yield model


def test_the_converted_model_is_found_in_the_cache_and_answers_alike(stored, model):
    assert {model.files.model, model.files.mmproj} == set(stored.glob("cache/**/*.gguf"))
    expected, prompt = np.load("expected.npz"), model.prepare("What?", picture(0))
    assert prompt.tokens.tolist() == expected["tokens"].tolist()
    np.testing.assert_allclose(last_logits(model, prompt), expected["logits"], atol=TOLERANCE)


def test_the_saved_encoding_opens_whole_and_is_accepted(model):
    expected, encoded = np.load("expected.npz"), lv.EncodedImage.load("encoded.safetensors")
    assert np.array_equal(encoded.embeddings, expected["embeddings"])
    prompt = model.prepare("What?", encoded)
    assert prompt.tokens.tolist() == expected["tokens"].tolist()
    np.testing.assert_allclose(last_logits(model, prompt), expected["logits"], atol=TOLERANCE)


@pytest.mark.filterwarnings("ignore:.*newer than their lines")  # unpacking sets the times
@pytest.mark.parametrize("name", BATCHES)
def test_batch_output_is_resumed(stored, name):
    """This fails if a new option or flag changes the settings hash."""
    before = Path(f"{name}.jsonl").read_bytes()
    Image.fromarray(picture(2)).save("photos/c.png")
    assert main(batch_arguments(name)) == 0
    after = Path(f"{name}.jsonl").read_bytes()
    assert after.startswith(before)
    first, added = json.loads(before.splitlines()[0]), json.loads(after.removeprefix(before))
    assert (added["image"], added["task"]) == ("c.png", first["task"])
    assert added.keys() >= first.keys()


@pytest.mark.filterwarnings("ignore:.*newer than their lines")
@pytest.mark.parametrize("name", BATCHES)
def test_batch_output_is_exported_whole_and_not_asked_again(stored, name):
    before = Path(f"{name}.jsonl").read_bytes()
    assert main([*batch_arguments(name), "--retry-errors", "--csv", "out.csv"]) == 0
    assert Path(f"{name}.jsonl").read_bytes() == before
    lines = sorted(map(json.loads, before.splitlines()), key=lambda line: line["image"])
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        found = [(row["image"], row.get("text"), row.get("scores.yes")) for row in csv.DictReader(file)]
    assert found == [
        (line["image"], line.get("text"), str(line["scores"]["yes"]) if "scores" in line else None)
        for line in lines
    ]


def test_a_local_checkpoint_keeps_its_key_in_the_cache(tmp_path):
    """The key holds the folder's path, so it cannot be recorded."""
    (file := tmp_path / "config.json").write_text("{}")
    os.utime(file, ns=(0, 10**9))
    expected = f"[{str(tmp_path.resolve())!r}, ('config.json', 2, 1000000000)]"
    assert Folder.scan(tmp_path).identity(["config.json"]) == expected
