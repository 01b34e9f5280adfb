"""An app that PyInstaller has frozen, with no option but what our hook gives it."""

import subprocess
import sys

import pytest

import llamavision as lv
from tests.pictures import CAT, SMOLVLM

APP = """
import sys
import llamavision as lv

with lv.load(sys.argv[1], progress=False) as model:
    print(model.generate("What animal is this?", sys.argv[2], detail="low", max_tokens=12))
    print(model.generate("Is it a cat?", sys.argv[2], detail="low", regex="Yes|No"))
print(*[device.name for device in lv.devices()])
"""
# These only make freezing slow.
UNUSED = [
    "docling_core",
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
def test_a_frozen_app_answers(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    freeze = [sys.executable, "-m", "PyInstaller", "app.py", *(f"--exclude-module={name}" for name in UNUSED)]
    subprocess.run(freeze, cwd=tmp_path, check=True)
    printed = subprocess.check_output([tmp_path / "dist/app/app", SMOLVLM, CAT], cwd=tmp_path, text=True)
    answer, constrained, devices = printed.splitlines()
    assert "cat" in answer.lower()
    assert constrained in ("Yes", "No")
    assert devices.split() == [device.name for device in lv.devices()]
