"""Listing and removing models, in caches of the test's own."""

import json
import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

import llamavision as lv
from llamavision._cli import main
from llamavision._store.hub.sources import ALIASES
from tests.store.samples import contents, write_smolvlm_checkpoint
from tests.systems import needs_links

FILES = {
    "m-Q4_K_M.gguf": b"4" * 400,
    "Q8_0/m-00001-of-00002.gguf": b"8" * 800,
    "Q8_0/m-00002-of-00002.gguf": b"9" * 900,
    "mmproj-m-f16.gguf": b"p" * 50,
}


@pytest.fixture
def hub(hub, tmp_path):
    hub.publish("owner/m", FILES)
    hub.publish("owner/m-2", {"m-F16.gguf": b"another"})
    hub.publish("owner/smol", contents(write_smolvlm_checkpoint(tmp_path / "checkpoint")))
    return hub


def everything(*folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if path.stat().st_size and path.name != "CACHEDIR.TAG"}


def listed(**options):
    return {model.source: model for model in lv.cached_models(**options)}


def test_caches_that_do_not_exist_hold_nothing(hub, tmp_path):
    assert lv.cached_models(others=True) == []
    assert not (tmp_path / "hub").exists()


def test_each_file_counts_once(hub):
    lv.download("owner/m:Q4_K_M"), lv.download("owner/m:Q8_0")
    files = lv.download("owner/smol")
    hub.requests.clear()
    gguf, smol = lv.cached_models()
    assert (gguf.source, gguf.types, gguf.downloaded_bytes, gguf.converted_bytes) == (
        ("owner/m", ("Q4_K_M", "Q8_0"), 2150, 0)
    )
    assert smol.downloaded_bytes == sum(map(len, hub.revisions["owner/smol"]["main"][1].values()))
    assert smol.converted_bytes == files.model.stat().st_size + files.mmproj.stat().st_size
    assert (smol.types, smol.folders[1]) == (("Q8_0",), files.model.parent)
    assert not hub.requests


@pytest.mark.parametrize("source", ["owner/m:Q8_0", "owner/smol"])
def test_removing_leaves_both_caches_as_they_were(hub, cache, tmp_path, source):
    lv.download("owner/m-2")
    before = everything(cache, tmp_path / "hub")
    files = lv.download(source)
    n_bytes = listed()[source.partition(":")[0]].total_bytes
    hub.requests.clear()
    assert lv.remove(source) == n_bytes
    assert everything(cache, tmp_path / "hub") == before
    assert (list(listed()), hub.requests) == (["owner/m-2"], [])
    assert lv.download(source) == files


def test_other_programs_models_are_listed_on_request_and_removed_by_name(hub):
    theirs = hf_hub_download("owner/m-2", "m-F16.gguf")
    lv.download("owner/m:Q8_0")
    assert list(listed(others=True)) == ["owner/m", "owner/m-2"]
    for model in lv.cached_models():
        lv.remove(model.source)
    assert list(listed(others=True)) == ["owner/m-2"]
    lv.remove("owner/m-2")
    assert not os.path.exists(theirs)  # noqa: PTH110


def test_a_tag_removes_one_type_with_its_shards(hub, monkeypatch):
    monkeypatch.setitem(ALIASES, "em", "owner/m:Q8_0")
    kept, gone = lv.download("owner/m:Q4_K_M"), lv.download("em")
    assert lv.remove("em") == 1700
    assert not any(map(os.path.lexists, gone.shards))
    hub.requests.clear()
    assert (lv.download("owner/m:Q4_K_M"), hub.requests) == (kept, [])
    with pytest.raises(lv.ModelError, match="has no Q8_0 model"):
        lv.remove("owner/m:Q8_0")
    assert lv.remove("owner/m:q4_k_m") == 450


@needs_links
def test_a_blob_that_another_type_shares_stays(hub):
    hub.publish("owner/twins", {"m-Q4_0.gguf": b"same", "m-Q5_0.gguf": b"same"})
    kept, _ = lv.download("owner/twins:Q4_0"), lv.download("owner/twins:Q5_0")
    assert lv.remove("owner/twins:Q5_0") == 0
    assert kept.model.read_bytes() == b"same"


def test_a_tag_removes_one_converted_type(hub):
    kept, gone = lv.download("owner/smol"), lv.download("owner/smol:F16")
    lv.remove("owner/smol:F16")
    assert (gone.model.exists(), kept.model.exists(), kept.mmproj.exists()) == (False, True, True)


def test_a_tag_takes_neither_a_part_that_another_type_needs_nor_two_models(hub):
    hub.publish("owner/p", {"m-Q4_0.gguf": b"4", "m-F16.gguf": b"16", "m-vision-F16.gguf": b"eye"})
    kept, _ = lv.download("owner/p:Q4_0"), lv.download("owner/p:F16")
    assert (lv.remove("owner/p:F16"), kept.mmproj.exists(), listed()["owner/p"].types) == (2, True, ("Q4_0",))

    hub.publish("owner/two", {"a/b/small-Q8_0.gguf": b"s", "large-Q8_0.gguf": b"large"})
    lv.download("owner/two:small-Q8_0.gguf"), lv.download("owner/two:large-Q8_0.gguf")
    for tag, words in {"Q8_0": "several models", "": "no type after"}.items():
        with pytest.raises(lv.ModelError, match=words):
            lv.remove(f"owner/two:{tag}")
    assert lv.remove("owner/two:a/b/small-Q8_0.gguf") == 1


@pytest.mark.parametrize("source", ["owner/smol:Q8_0", "owner/smol"])
def test_removing_a_part_leaves_another_programs_files(hub, source):
    hub.publish("owner/smol", hub.revisions["owner/smol"]["main"][1] | {"onnx/model.onnx": b"theirs"})
    theirs, files = Path(hf_hub_download("owner/smol", "onnx/model.onnx")), lv.download("owner/smol")
    is_type = ":" in source
    lv.remove(source, keep_converted=not is_type)
    assert theirs.exists()
    assert (theirs.parents[1] / "model.safetensors").exists() == is_type != files.mmproj.exists()


def test_junk_in_another_repository_does_not_matter(hub, tmp_path):
    hf_hub_download("owner/m-2", "m-F16.gguf"), lv.download("owner/m:Q8_0")
    (tmp_path / "hub" / "models--owner--m-2" / "refs" / "._main").write_bytes(b"\xff\xb0")
    assert lv.remove("owner/m") == 1750


def test_a_converted_model_loads_without_its_checkpoint(hub):
    files, before = lv.download("owner/smol"), listed()["owner/smol"]
    freed = lv.remove("owner/smol", keep_converted=True)
    assert freed == len(hub.revisions["owner/smol"]["main"][1]["model.safetensors"])
    hub.requests.clear()
    assert (lv.download("owner/smol"), hub.requests) == (files, [])
    assert lv.remove("owner/smol") == before.total_bytes - freed


@pytest.mark.parametrize("source", ["owner/m-2", "owner/smol"])
def test_keep_converted_never_removes_what_is_still_needed(hub, tmp_path, source):
    lv.download(source, mmproj=False)
    before = everything(tmp_path)
    with pytest.raises(lv.ModelError, match="no whole converted copy"):
        lv.remove(source, keep_converted=True)
    assert everything(tmp_path) == before


def test_a_conversion_of_an_earlier_commit_goes_too(hub, cache, tmp_path):
    lv.download("owner/smol")
    lv.remove("owner/smol", keep_converted=True)
    hub.publish("owner/smol", contents(write_smolvlm_checkpoint(tmp_path / "next", seed=1)))
    lv.download("owner/smol:F16")
    lv.remove("owner/smol")
    assert not everything(cache)


def test_every_revision_goes(hub, cache, tmp_path):
    hub.publish("owner/smol", contents(write_smolvlm_checkpoint(tmp_path / "next", seed=1)), "refs/pr/1")
    lv.download("owner/smol"), lv.download("owner/smol", revision="refs/pr/1")
    assert len(listed()["owner/smol"].folders) == 3
    with pytest.raises(lv.ModelError, match="All revisions"):
        lv.remove("owner/smol@refs/pr/1")
    lv.remove("owner/smol")
    assert not everything(cache, tmp_path / "hub")


def test_a_download_that_failed_can_be_found_and_removed(hub):
    hub.corrupt["m-Q4_K_M.gguf"] = 2
    with pytest.raises(lv.ModelError, match="checksum"):
        lv.download("owner/m:Q4_K_M")
    [folder] = listed()["owner/m"].folders
    (folder / "blobs" / "0123.incomplete").write_bytes(bytes(7))
    assert lv.remove("owner/m") == 57
    assert not folder.exists()


def test_a_local_checkpoint_loses_only_its_conversions(hub, cache, tmp_path):
    folder = tmp_path / "checkpoint"
    outdated = lv.download(folder).model.parent
    lv.download(write_smolvlm_checkpoint(folder, seed=1))
    before = everything(folder)
    assert lv.remove(folder) > 0
    assert list(listed()) == [outdated.name]
    lv.remove(outdated.name)
    assert (everything(cache), everything(folder)) == ({}, before)


def test_a_name_in_the_caches_wins_over_a_folder_of_that_name(hub, tmp_path, monkeypatch):
    lv.download("owner/smol")
    monkeypatch.chdir(tmp_path)
    before = everything(own := write_smolvlm_checkpoint(tmp_path / "owner" / "smol"))
    lv.remove("owner/smol")
    assert (listed(), everything(own)) == ({}, before)


@pytest.mark.parametrize("tag", ["", ":Q8_0"])
@pytest.mark.parametrize("linked", [".", "blobs", "snapshots", "file"])
def test_no_link_is_followed_out_of_the_caches(hub, tmp_path, linked, tag):
    files, _ = lv.download("owner/m:Q8_0"), lv.download("owner/m:Q4_K_M")
    [folder], outside = listed()["owner/m"].folders, tmp_path / "outside"
    outside.mkdir()
    inside = files.model.resolve() if linked == "file" else folder / linked
    inside.symlink_to(shutil.move(inside, outside / "moved"))
    before = everything(outside)
    try:
        lv.remove(f"owner/m{tag}")
    except lv.ModelError as error:
        assert "has no Q8_0 model" in str(error)  # noqa: PT017 (types behind a link are not seen)
    assert everything(outside) == before
    assert tag or not os.path.lexists(folder)


@pytest.mark.parametrize("source", ["", ".", "..", "../hub", "owner", "owner/", "owner/*", "m", None, 3])
def test_what_names_no_model_removes_nothing(hub, cache, tmp_path, monkeypatch, source):
    files = lv.download("owner/m:Q8_0")
    monkeypatch.chdir(cache)
    before = everything(tmp_path)
    for one in [source, cache, files.model, tmp_path / "hub"]:
        with pytest.raises(lv.ModelError):
            lv.remove(one)
    assert everything(tmp_path) == before


def test_the_commands(hub, capfd):
    assert main(["list"]) == 0
    assert "No models" in capfd.readouterr().out
    lv.download("owner/m:Q8_0"), lv.download("owner/m-2")
    main(["list"])
    rows = [line.split() for line in capfd.readouterr().out.splitlines()]
    assert (rows[1], rows[-1][-1]) == (["owner/m", "Q8_0", "1.75kB", "-", "1.75kB"], "1.76kB")
    main(["list", "--json"])
    assert [one["downloaded_bytes"] for one in json.loads(capfd.readouterr().out)] == [1750, 7]

    assert main(["rm", "owner/n"]) == 1
    assert "Did you mean owner/m?" in capfd.readouterr().err
    assert main(["rm", "owner/m", "owner/m-2"]) == 0
    assert capfd.readouterr().out.startswith("owner/m: freed 1.75kB\n")
    assert not listed()
