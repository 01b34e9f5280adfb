"""The real hub client, against a server of our own."""

import shutil

import pytest
from huggingface_hub import constants, hf_hub_download

from llamavision import download
from llamavision._families import check_files
from llamavision._store.hub.sources import ALIASES
from llamavision.errors import ModelError
from tests.store.samples import contents, write_shards, write_smolvlm_checkpoint

FILES = {
    "README.md": b"read me",
    "m-Q4_K_M.gguf": b"four",
    "m-Q8_0.gguf": b"eight",
    "mmproj-m-Q8_0.gguf": b"small projector",
    "mmproj-m-f16.gguf": b"projector",
}


@pytest.fixture
def hub(hub):
    hub.publish("owner/m", FILES)
    return hub


def test_downloads_only_the_pair(hub):
    files = download("owner/m:q4_k_m")
    assert (files.model.read_bytes(), files.mmproj.read_bytes()) == (b"four", b"projector")
    assert hub.downloads == ["m-Q4_K_M.gguf", "mmproj-m-f16.gguf"]


def test_a_cached_model_needs_no_request(hub):
    files = download("owner/m:Q8_0")
    hub.requests.clear()
    assert download("owner/m:Q8_0") == files
    assert not hub.requests


def test_what_is_cached_does_not_change_the_choice(hub):
    download("owner/m:Q8_0", mmproj=False)
    assert hub.downloads == ["m-Q8_0.gguf"]
    with pytest.raises(ModelError, match=":Q4_K_M, :Q8_0"):
        download("owner/m")
    assert download("owner/m:Q8_0").mmproj.read_bytes() == b"projector"


def test_finds_a_file_that_was_published_later(hub):
    download("owner/m:Q8_0")
    hub.publish("owner/m", FILES | {"m-Q2_K.gguf": b"two"})
    assert download("owner/m:Q2_K").model.read_bytes() == b"two"


def test_revisions(hub):
    commit = hub.publish("owner/m", {"m-Q8_0.gguf": b"old"}, revision="refs/pr/1")
    assert download("owner/m:Q8_0").model.read_bytes() == b"eight"
    assert download("owner/m", revision="refs/pr/1").model.read_bytes() == b"old"
    assert download(f"owner/m@{commit}:Q8_0").model.read_bytes() == b"old"
    with pytest.raises(ModelError, match="no such revision"):
        download("owner/m", revision="v9")
    with pytest.raises(ModelError, match="revision must be"):
        download("owner/m", revision="../up")


def test_shards_keep_their_names(hub, tmp_path):
    shards = write_shards(tmp_path / "shards")
    hub.publish("owner/big", {f"F32/{path.name}": path.read_bytes() for path in shards})
    files = download("owner/big")
    assert files.model.name == shards[0].name
    assert contents(files.model.parent) == contents(tmp_path / "shards")
    assert download(files.model) == download(files.model.parent) == files
    check_files(files)

    files.model.with_name(shards[1].name).unlink()
    check_files(download("owner/big"))


def test_progress_goes_to_stderr_when_wanted(hub, capsys):
    download("owner/m:Q8_0", progress=False)
    assert capsys.readouterr() == ("", "")
    download("owner/m:Q4_K_M")
    output = capsys.readouterr()
    assert output.out == ""
    assert "m-Q4_K_M.gguf: 100%" in output.err


def test_without_the_hub_only_cached_files_work(hub):
    files = download("owner/m:Q8_0")
    hub.is_down = True
    assert download("owner/m:Q8_0") == files
    with pytest.raises(ModelError, match=r"m-Q4_K_M\.gguf .* not cached, and the request to the hub failed"):
        download("owner/m:Q4_K_M")


def test_offline_it_uses_what_other_programs_cached(hub, monkeypatch):
    hf_hub_download("owner/m", "m-Q8_0.gguf")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert download("owner/m:Q8_0").model.read_bytes() == b"eight"
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        download("owner/other")


def test_missing_and_gated_repositories_name_the_remedy(hub):
    with pytest.raises(ModelError, match="no such repository"):
        download("owner/absent")
    hub.gated.add("owner/m")
    with pytest.raises(ModelError, match=r"gated.*hf auth login"):
        download("owner/m:Q8_0")


def test_a_damaged_listing_is_replaced(hub, cache):
    files = download("owner/m:Q8_0")
    (listing,) = cache.rglob("*.json")
    listing.write_text("[")
    assert download("owner/m:Q8_0") == files


def test_an_alias_has_a_type_that_can_be_overridden(hub):
    hub.publish(ALIASES["gemma-3-4b"].partition(":")[0], FILES)
    assert download("gemma-3-4b").model.read_bytes() == b"four"
    assert download("Gemma-3-4B:Q8_0").model.read_bytes() == b"eight"


def test_a_converted_checkpoint_outlives_its_weights(hub, tmp_path):
    checkpoint = contents(write_smolvlm_checkpoint(tmp_path / "checkpoint"))
    hub.publish("owner/smol", checkpoint | {"onnx/model.onnx": b"", "pytorch_model.bin": b""})
    files = download("owner/smol")
    check_files(files)
    assert hub.downloads == sorted(checkpoint)

    shutil.rmtree(tmp_path / "hub")
    hub.requests.clear()
    assert download("owner/smol") == files
    assert not hub.requests


def test_other_checkpoints_are_refused_before_their_weights_come(hub):
    hub.publish(
        "owner/other", {"config.json": b'{"model_type": "qwen2_vl"}', "model.safetensors": b"weights"}
    )
    with pytest.raises(ModelError, match="llamavision convert"):
        download("owner/other")
    assert hub.downloads == ["config.json"]
