"""Conversion without torch."""

import hashlib
import json
import subprocess
import sys

import pytest

from llamavision import convert, download, quantize
from llamavision._families import check_files
from llamavision._gguf.header import read_header
from llamavision._store.convert import llama_cpp_scripts
from llamavision._store.convert.checkpoint import Checkpoint
from llamavision._store.hub.sources import Folder
from llamavision.errors import ModelError
from tests.store.samples import contents, smolvlm_tensors, write_safetensors, write_smolvlm_checkpoint

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def checkpoint(tmp_path):
    return write_smolvlm_checkpoint(tmp_path / "tiny")


def tensor_digest(path):
    digest, data = hashlib.sha256(), path.read_bytes()
    for name, tensor in sorted(read_header(path).tensors.items()):
        digest.update(repr((name, tensor.shape, tensor.type)).encode())
        digest.update(data[tensor.offset : tensor.offset + tensor.n_bytes])
    return digest.hexdigest()[:16]


@pytest.mark.real
def test_the_real_model_gets_the_tensors_of_the_cores_converter():
    # The digests are of `convert_hf_to_gguf.py --outtype q8_0`, and of `--mmproj --outtype f16`.
    files = download("smolvlm-256m")
    assert (tensor_digest(files.model), tensor_digest(files.mmproj)) == (
        "51f8e984d5e96baa",
        "d0ed863866ff2192",
    )
    model, mmproj = (header.metadata for header in check_files(files))
    assert model["tokenizer.ggml.tokens"][model["tokenizer.ggml.eos_token_id"]] == "<end_of_utterance>"
    assert model["llama.rope.freq_base"] == 100_000
    assert "Assistant:" in model["tokenizer.chat_template"]
    assert mmproj["clip.vision.preproc_image_size"] == 2048


@pytest.mark.parametrize(
    ("suffix", "types"),
    [
        ("", ["Q8_0", "F16"]),
        (":Q4_0", ["Q4_0", "F16"]),
        (":f16", ["F16", "F16"]),
        (":BF16", ["BF16", "BF16"]),
        (":F32", ["F32", "F32"]),
    ],
)
def test_types(checkpoint, suffix, types):
    model, mmproj = check_files(download(f"{checkpoint}{suffix}"))
    assert [model.tensors["blk.0.attn_q.weight"].type, mmproj.tensors["mm.model.fc.weight"].type] == types


def test_an_unknown_type_lists_the_known(checkpoint):
    with pytest.raises(ModelError, match=r"Q9.*Q8_0"):
        download(f"{checkpoint}:Q9")


def test_converts_once_until_the_checkpoint_changes(checkpoint, capsys):
    before = contents(checkpoint)
    first = download(checkpoint)
    assert "Converting" in capsys.readouterr().err
    assert download(checkpoint) == first
    assert capsys.readouterr() == ("", "")
    assert contents(checkpoint) == before

    write_safetensors(checkpoint / "model.safetensors", smolvlm_tensors(seed=1))
    assert read_header(download(checkpoint).mmproj).fingerprint() != read_header(first.mmproj).fingerprint()


def test_sharded_weights_give_the_same_files(checkpoint, tmp_path):
    whole = convert(checkpoint, tmp_path / "whole")
    (checkpoint / "model.safetensors").unlink()
    tensors, weight_map = list(smolvlm_tensors().items()), {}
    for number in (1, 2):
        name, part = f"model-0000{number}-of-00002.safetensors", dict(tensors[number - 1 :: 2])
        write_safetensors(checkpoint / name, part)
        weight_map |= dict.fromkeys(part, name)
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert contents(convert(checkpoint, tmp_path / "parts").model.parent) == contents(whole.model.parent)

    (checkpoint / name).unlink()
    with pytest.raises(ModelError, match=f"lacks {name}"):
        download(checkpoint)


@pytest.mark.parametrize("options", [{}, {"quant": "F16"}, {"quant": "f16"}])
def test_a_tag_names_the_type_to_convert_to(checkpoint, tmp_path, options):
    files = convert(f"{checkpoint}:F16", tmp_path / "out", **options)
    assert read_header(files.model).tensors["blk.0.attn_q.weight"].type == "F16"


@pytest.mark.parametrize("quant", ["Q4_0", "Q8_0"])
def test_a_tag_and_another_quant_are_refused(checkpoint, tmp_path, quant):
    with pytest.raises(ModelError, match=f"asks for F16, and quant for {quant}"):
        convert(f"{checkpoint}:F16", tmp_path / "out", quant=quant)
    assert not (tmp_path / "out").exists()


def test_quantize_reads_the_tag_and_writes_quant(checkpoint, tmp_path, cache):
    files = quantize(f"{checkpoint}:BF16", tmp_path / "out", quant="Q4_0")
    assert [path.name for path in cache.rglob("tiny-*.gguf")] == ["tiny-BF16.gguf"]
    assert read_header(files.model).tensors["blk.0.attn_q.weight"].type == "Q4_0"


def test_processes_that_start_together_convert_once_and_without_torch(checkpoint, cache):
    script = (
        "import sys, llamavision as lv; print(flush=True); input();"
        "print(lv.download(sys.argv[1])); assert 'torch' not in sys.modules"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    processes = [subprocess.Popen([sys.executable, "-c", script, checkpoint], **pipes) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
        process.stdin.flush()
    outputs, errors = zip(*(process.communicate() for process in processes), strict=True)
    assert [process.returncode for process in processes] == [0, 0, 0], errors
    assert len(set(outputs)) == 1
    assert sum(b"Converting tiny-Q8_0.gguf" in error for error in errors) == 1
    check_files(download(checkpoint))


def test_what_a_killed_process_left_is_removed(checkpoint):
    files = download(checkpoint)
    leftover = files.model.parent / ".partial-1"
    leftover.mkdir()
    files.model.rename(leftover / files.model.name)
    check_files(download(checkpoint))
    assert not leftover.exists()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "cut short"),
        ("model.safetensors", lambda data: data[:20], "header is not JSON"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors", lambda data: data.replace(b'"F32"', b'"I32"'), "unquantised"),
        ("model.safetensors", lambda data: data.replace(b"q_proj", b"z_proj"), "malformed"),
        ("config.json", lambda data: data[:-1], "not JSON"),
        ("config.json", lambda data: data.replace(b'heads": 2', b'heads": 0'), "malformed"),
        ("config.json", lambda data: data.replace(b'heads": 2', b'heads": -2'), "malformed"),
        ("config.json", lambda data: data.replace(b'heads": 2', b'heads": "2"'), "malformed"),
    ],
)
def test_a_damaged_checkpoint_leaves_nothing_behind(checkpoint, cache, name, damage, message):
    (checkpoint / name).write_bytes(damage((checkpoint / name).read_bytes()))
    with pytest.raises(ModelError, match=message):
        download(checkpoint)
    assert not list(cache.rglob("*.gguf"))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("chat_template.json", b'{"chat_template": "Hi",\n}', r"not JSON.*line \d"),
        ("tokenizer_config.json", b'{"chat_template": "Hi",\n}', r"not JSON.*line \d"),
        ("chat_template.jinja", "Hé!".encode("cp1252"), "not UTF-8"),
    ],
)
@pytest.mark.parametrize("model_type", ["idefics3", "gemma3"])  # one for each converter
def test_a_template_that_would_be_misread_is_named(checkpoint, tmp_path, name, data, message, model_type):
    config = checkpoint / "config.json"
    config.write_text(config.read_text().replace("idefics3", model_type))
    (checkpoint / name).write_bytes(data)
    with pytest.raises(ModelError, match=f"{name}.*{message}"):
        convert(checkpoint, tmp_path / "out")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chat_template.jinja", "Hé\n!"),
        ("chat_template.json", '{\n"chat_template": "Hé\\n!"}'),
        ("tokenizer_config.json", '{\n"chat_template": "Hé\\n!"}'),
    ],
)
def test_files_as_windows_saves_them_convert_like_clean_ones(checkpoint, tmp_path, name, text, encoding):
    (checkpoint / name).write_text(text, "utf-8")
    clean = convert(checkpoint, tmp_path / "clean").model
    assert read_header(clean).metadata["tokenizer.chat_template"] == "Hé\n!"
    for path in (checkpoint / name, checkpoint / "config.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    before = contents(checkpoint)
    assert contents(convert(checkpoint, tmp_path / "out").model.parent) == contents(clean.parent)
    assert download(checkpoint).model.read_bytes() == clean.read_bytes()
    assert contents(checkpoint) == before


def test_llama_cpps_scripts_are_given_clean_files(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(llama_cpp_scripts, "_EXTRA", ())
    (checkpoint / "chat_template.jinja").write_text("Hé", "utf-8")
    (checkpoint / "tokenization.py").write_text("pass")
    clean = contents(checkpoint)
    (checkpoint / "chat_template.jinja").write_text("Hé", "utf-16")
    staged = llama_cpp_scripts.stage(
        Checkpoint(Folder.scan(checkpoint), is_trusted=True), tmp_path / "staged"
    )
    assert contents(staged.text_folder) == clean
    llama_cpp_scripts._copy_settings(staged.checkpoint, {}, tmp_path / "split")
    assert contents(tmp_path / "split")["chat_template.jinja"] == clean["chat_template.jinja"]


def test_an_unwritable_cache_names_the_remedy(checkpoint, cache):
    cache.write_text("a file")
    with pytest.raises(ModelError, match="LLAMAVISION_CACHE"):
        download(checkpoint)
