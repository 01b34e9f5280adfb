"""The script that applies our patches to llama.cpp, or to a user's own checkout of it."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from llamavision._core import LIBRARY_DIR

VENDOR = Path(__file__).parents[2] / "vendor/llama.cpp"
PATCHES = sorted(VENDOR.glob("patches/*.patch"))
LLAVA = "tools/mtmd/models/llava.cpp"


@pytest.fixture
def checkout(tmp_path):
    """The files that are patched, and no others."""
    for patch in PATCHES:
        for name in re.findall(r"^--- a/(.*)", patch.read_text(), re.MULTILINE):
            (tmp_path / "own" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(VENDOR / "upstream" / name, tmp_path / "own" / name)
    return tmp_path / "own"


def run(checkout, vendor=VENDOR):
    command = [sys.executable, "-B", vendor / "patch.py", checkout, checkout.with_name("copy")]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_a_checkout_is_patched_in_a_copy_even_where_its_lines_have_moved(checkout):
    added = b"// A later version.\n\n"
    moved = {path.relative_to(checkout): added + path.read_bytes() for path in checkout.rglob("*.*")}
    for name, content in moved.items():
        (checkout / name).write_bytes(content)
    assert run(checkout).returncode == 0
    for name, content in moved.items():
        assert (checkout / name).read_bytes() == content
        copy = (checkout.with_name("copy") / name).read_bytes()
        assert copy == added + (VENDOR / "patched" / name).read_bytes() != content


def test_a_patch_that_does_not_fit_is_named(checkout):
    (checkout / LLAVA).write_text((checkout / LLAVA).read_text().replace("il_last", "last_layer"))
    result = run(checkout)
    assert result.returncode == 1
    assert "clip-last-layer.patch does not fit" in result.stderr


def test_the_patches_are_part_of_the_build_id(checkout, tmp_path):
    vendor = shutil.copytree(
        VENDOR, tmp_path / "vendor", ignore=shutil.ignore_patterns("upstream*", "patched")
    )
    with_all = run(checkout, vendor).stdout.strip()
    (vendor / "patches" / PATCHES[0].name).unlink()
    assert run(checkout, vendor).stdout.strip() not in ("", with_all)
    assert f'.{with_all}"' in (LIBRARY_DIR / "build.json").read_text()


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.stem)
def test_a_patch_names_its_test_and_has_no_context_lines(patch):
    header, _, diff = patch.read_text().partition("\n--- ")
    assert (VENDOR.parents[1] / re.search(r"Test: (\S+\.py)", header)[1]).is_file()
    assert all(line[0] in "-+@" for line in diff.splitlines()[1:])
