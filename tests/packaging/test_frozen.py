"""An app that PyInstaller has frozen with its model inside, as the manual describes."""

import os
import shutil
import subprocess
import sys

import pytest
from PIL import Image

import llamavision as lv
from tests.documents.samples import endless
from tests.generation.costly_constraints import KNOWN
from tests.pictures import CAT, SMOLVLM, receipt

APP = """
import sys
from pathlib import Path

import llamavision as lv
from llamavision._media.documents import pdfium_helpers

with open("starts", "a") as starts:
    starts.write("once")
with lv.load(Path(__file__).parent / "model") as model:
    print(model.generate("What animal is this?", sys.argv[1], detail="low", max_tokens=12))
    print(model.generate("Is it a cat?", sys.argv[1], detail="low", regex="Yes|No"))
    dated = {"properties": {"date": {"type": "string", "format": "date"}}}
    print(model.extract("dated.png", schema=dated, locale="en-GB", detail="low").data["date"])
    try:
        model.generate("?", grammar=sys.argv[2])
    except lv.PromptError as error:
        print(error)
page = lv.Document("endless.pdf")
pdfium_helpers.MAX_SECONDS = 1
try:
    lv.read_image(page)
except lv.ImageError as error:
    print(error)
with lv.Index("index.db", lv.load_embedder("embedder.gguf")) as index:
    index.add("dated.png", progress=False)
    print(index.search("a date", min_score=-2)[0].path.name)
print(*[device.name for device in lv.devices()])
"""
# These only make freezing slow.
UNUSED = [
    "pandas",
    "scipy",
    "torch",
    "transformers",
    "pydantic",
    "av",
    "IPython",
    "matplotlib",
]


@pytest.mark.packaging
@pytest.mark.real
def test_a_frozen_app_answers_and_keeps_its_limits(tmp_path, tiny_embedder_file):
    (tmp_path / "app.py").write_text(APP)
    files = lv.download(SMOLVLM, progress=False)
    (tmp_path / "model").mkdir()
    for path in *files.shards, files.mmproj:
        shutil.copy(path, tmp_path / "model")
    freeze = [sys.executable, "-m", "PyInstaller", "app.py", *(f"--exclude-module={name}" for name in UNUSED)]
    subprocess.run([*freeze, "--add-data", "model:model"], cwd=tmp_path, check=True)
    shutil.rmtree(tmp_path / "model")

    caches = dict.fromkeys(["HF_HOME", "HF_HUB_CACHE", "LLAMAVISION_CACHE"], str(tmp_path / "cache"))
    offline = os.environ | caches | {"HF_HUB_OFFLINE": "1"}
    (tmp_path / "endless.pdf").write_bytes(endless())
    Image.fromarray(receipt("Date: 03/04/2025")).save(tmp_path / "dated.png")
    shutil.copy(tiny_embedder_file(), tmp_path / "embedder.gguf")
    command = [tmp_path / "dist/app/app", CAT, KNOWN["hidden left recursion"]["grammar"]]
    printed = subprocess.check_output(command, stderr=subprocess.STDOUT, cwd=tmp_path, env=offline, text=True)
    assert not (tmp_path / "cache").exists()
    answer, constrained, date, costly, slow, hit, devices = printed.splitlines()
    assert "cat" in answer.lower()
    assert hit == "dated.png"
    assert constrained in ("Yes", "No")
    assert date == "2025-04-03"  # Reading the day first needs Babel's locale data in the frozen app.
    assert ("too costly" in costly, "took over 1 seconds" in slow) == (True, True)
    assert (tmp_path / "starts").read_text() == "once"  # no helper ran the app's own script
    assert devices.split() == [device.name for device in lv.devices()]
