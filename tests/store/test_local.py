"""Which files a path means."""

from pathlib import Path

import pytest

from llamavision import ModelFiles, download
from llamavision._store.hub.sources import ALIASES
from llamavision.errors import ModelError


def touch(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


# Files, what follows the folder's name, and the model and projector that are meant.
LAYOUTS = [
    ("a.gguf", "", "a.gguf", None),
    ("a-Q8_0.gguf mmproj-a-Q8_0.gguf mmproj-a-f16.gguf", "", "a-Q8_0.gguf", "mmproj-a-f16.gguf"),
    ("a-F32.gguf a-F16.gguf mmproj-F16.gguf mmproj-F32.gguf", ":f32", "a-F32.gguf", "mmproj-F32.gguf"),
    ("a-BF16.gguf a-F16.gguf mmproj-BF16.gguf mmproj-F16.gguf", ":F16", "a-F16.gguf", "mmproj-F16.gguf"),
    ("a.Q4_K.gguf a.Q4_K_M.gguf a.IQ4_XS.gguf", ":Q4_K", "a.Q4_K.gguf", None),
    ("a-Q4_K_M.gguf a-UD-Q4_K_XL.gguf", ":Q4_K_XL", "a-UD-Q4_K_XL.gguf", None),
    ("ggml-model-q4_k.gguf mmproj-model-f16.gguf", "", "ggml-model-q4_k.gguf", "mmproj-model-f16.gguf"),
    ("m2-text-model-f16.gguf m2-mmproj-f16.gguf", "", "m2-text-model-f16.gguf", "m2-mmproj-f16.gguf"),
    ("a-Q8_0.gguf imatrix.gguf mtp-a-Q8_0.gguf ._a-Q8_0.gguf README.md", "", "a-Q8_0.gguf", None),
    ("a-Q8_0.gguf b-Q8_0.gguf mmproj-a.gguf mmproj-b.gguf", ":b-Q8_0.gguf", "b-Q8_0.gguf", "mmproj-b.gguf"),
    ("a-Q8_0.gguf b-Q8_0.gguf mmproj-a.gguf mmproj-b.gguf", "/a-Q8_0.gguf", "a-Q8_0.gguf", "mmproj-a.gguf"),
    ("text.Q8_0.gguf b.Q8_0.gguf b.mmproj-f16.gguf", "/text.Q8_0.gguf", "text.Q8_0.gguf", None),
    ("a-00001-of-00002.gguf a-00002-of-00002.gguf", "/a-00002-of-00002.gguf", "a-00001-of-00002.gguf", None),
    (
        "a-Q2_K.gguf Q8_0/a-00001-of-00002.gguf Q8_0/a-00002-of-00002.gguf mmproj-F16.gguf",
        ":Q8_0",
        "Q8_0/a-00001-of-00002.gguf",
        "mmproj-F16.gguf",
    ),
    ("m-V-2.gguf b.gguf mmproj-m-V2.gguf mmproj-b.gguf", "/m-V-2.gguf", "m-V-2.gguf", "mmproj-m-V2.gguf"),
    ("sha256-1234", "/sha256-1234", "sha256-1234", None),
]


@pytest.mark.parametrize(("names", "suffix", "model", "mmproj"), LAYOUTS)
def test_finds_the_model_and_its_projector(tmp_path, names, suffix, model, mmproj):
    touch(tmp_path, names)
    assert download(f"{tmp_path}{suffix}") == ModelFiles(tmp_path / model, mmproj and tmp_path / mmproj)


@pytest.mark.parametrize(
    ("names", "suffix", "message"),
    [
        ("a-Q4_0.gguf a-Q8_0.gguf", "", "several models.*:Q4_0, :Q8_0"),
        ("a-Q8_0.gguf b-Q8_0.gguf", ":Q8_0", "several models.*:a-Q8_0.gguf, :b-Q8_0.gguf"),
        ("a-Q8_0.gguf", ":Q2_K", "no Q2_K model.*:Q8_0"),
        ("a.gguf mmproj-b.gguf mmproj-c.gguf", "", "which projector.*mmproj-b.gguf, mmproj-c.gguf"),
        ("a.gguf b.gguf mmproj.gguf", "/a.gguf", "which projector.*False for none: mmproj.gguf"),
        ("a-Q4_0.gguf b-Q8_0.gguf c/mmproj.gguf", ":Q4_0", "which projector.*c/mmproj.gguf"),
        ("mmproj.gguf notes.txt", "", "neither a GGUF model nor a checkpoint"),
        ("a.gguf", "/a.gguf:Q4_0", "llamavision quantize"),
        ("a.gguf", "/b.gguf", "no file or folder"),
    ],
)
def test_says_what_to_choose_from(tmp_path, names, suffix, message):
    touch(tmp_path, names)
    with pytest.raises(ModelError, match=message):
        download(f"{tmp_path}{suffix}")


def test_the_projector_can_be_chosen(tmp_path):
    touch(tmp_path, "m/a.gguf m/mmproj-F16.gguf m/mmproj-Q8_0.gguf other.gguf")
    folder = tmp_path / "m"
    assert download(folder, mmproj=False).mmproj is None
    assert download(folder, mmproj=tmp_path / "other.gguf").mmproj == tmp_path / "other.gguf"
    assert download(folder, mmproj="q8_0").mmproj == folder / "mmproj-Q8_0.gguf"
    with pytest.raises(ModelError, match=r"mmproj-F16\.gguf, mmproj-Q8_0\.gguf"):
        download(folder, mmproj="missing.gguf")


def test_model_files_stand_for_themselves(tmp_path):
    touch(tmp_path, "a.gguf mmproj-a.gguf")
    pair = download(tmp_path)
    assert download(pair) == pair
    assert download(pair, mmproj=False) == download(ModelFiles(pair.model)) == ModelFiles(pair.model)
    with pytest.raises(ModelError, match="mmproj"):
        download(ModelFiles(pair.model, tmp_path / "gone.gguf"))


def test_the_environment_names_the_default(tmp_path, monkeypatch):
    touch(tmp_path, "a.gguf")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLAMAVISION_MODEL", "a.gguf")
    assert download().model == tmp_path / "a.gguf"


@pytest.mark.parametrize(
    "source",
    ["", "nonsense", "a/b/c", "../x", "models/a.gguf", "x" * 5000, "a\0", "\ud800", 3, b"a", Path("a/b")],
)
def test_a_bad_source_is_refused_without_asking_the_hub(hub, source):
    with pytest.raises(ModelError):
        download(source)
    assert not hub.requests


def test_only_repositories_have_revisions(tmp_path):
    with pytest.raises(ModelError, match="revisions"):
        download(tmp_path, revision="v1")


def test_the_manual_lists_every_alias():
    manual = (Path(__file__).parents[2] / "docs" / "choose-a-model.md").read_text(encoding="utf-8")
    assert all(f"| `{alias}` | `{source}` |" in manual for alias, source in ALIASES.items())
