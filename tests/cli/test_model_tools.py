"""convert, quantize and compare, on tiny models."""

import json
import math
import sys

import numpy as np
import pytest
from PIL import Image

import llamavision as lv
from llamavision._cli import main
from llamavision._gguf.header import read_header
from tests.store.samples import contents, write_shards, write_smolvlm_checkpoint
from tests.tiny import write_family


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLAMAVISION_CACHE", str(tmp_path / "cache"))
    for seed, name in enumerate(("a.png", "b.png")):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8)).save(name)
    write_family("smolvlm-fast", "exact")


@pytest.fixture
def run(capsys):
    def run(command):
        assert main([*command.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def fails(capsys):
    def fails(command, message):
        assert main(command.split()) == 1
        assert message in capsys.readouterr().err.splitlines()[-1]

    return fails


def query_type(path):
    return read_header(path).tensors["blk.0.attn_q.weight"].type


@pytest.mark.parametrize(("flags", "quant"), [("", "Q8_0"), ("-q q4_0", "Q4_0")])
def test_convert_makes_a_folder_that_loads(run, tmp_path, flags, quant):
    checkpoint = write_smolvlm_checkpoint(tmp_path / "tiny")
    before = contents(checkpoint)
    files = run(f"convert tiny out {flags}")
    assert sorted(contents(tmp_path / "out")) == ["mmproj-tiny-F16.gguf", f"tiny-{quant}.gguf"]
    assert query_type(files["model"]) == quant
    assert contents(checkpoint) == before
    with lv.load("out", threads=1) as model:
        assert model.encode_image("a.png").embeddings.shape == (4, 64)


def test_convert_takes_the_type_from_a_tag_unless_the_flag_differs(run, fails, tmp_path):
    write_smolvlm_checkpoint(tmp_path / "tiny")
    assert query_type(run("convert tiny:F16 out")["model"]) == "F16"
    fails("convert tiny:F16 out -q Q8_0", "Name the type once")


def test_convert_names_what_it_needs(fails, tmp_path, monkeypatch):
    fails("convert exact out", "not a checkpoint")
    checkpoint = write_smolvlm_checkpoint(tmp_path / "other")
    fails("convert other out -q Q9", "Q4_K_M")
    fails("convert other a.png", "Could not write")
    (checkpoint / "config.json").write_text('{"model_type": "llava"}')
    monkeypatch.setitem(sys.modules, "torch", None)
    fails("convert other out", 'pip install ".[convert]"')
    assert not contents(tmp_path / "out")


def test_quantize_writes_a_smaller_pair(run, tmp_path):
    files = run("quantize exact small")
    before, after = contents(tmp_path / "exact"), contents(tmp_path / "small")
    assert after["mmproj-smolvlm-fast-F32.gguf"] == before["mmproj-smolvlm-fast-F32.gguf"]
    assert len(after["smolvlm-fast-Q4_K_M.gguf"]) < len(before["smolvlm-fast-F32.gguf"]) / 2
    with lv.load(files["model"], threads=1) as model:
        assert len(model.generate("What is it?", "a.png", max_tokens=3).tokens) == 3


def test_quantize_joins_shards_and_takes_checkpoints(run, tmp_path, caplog):
    write_shards(tmp_path / "shards")
    assert run("quantize shards out -q Q8_0") == {
        "model": str(tmp_path / "out/text-Q8_0.gguf"),
        "mmproj": None,
    }
    lv.load("out", threads=1).close()
    write_smolvlm_checkpoint(tmp_path / "tiny")
    assert query_type(run("quantize tiny small -q Q4_0")["model"]) == "Q4_0"
    assert "already quantised" not in caplog.text
    run("quantize out out -q Q4_0")
    assert "already quantised" in caplog.text


def test_quantize_loses_nothing(run, fails, tmp_path):
    run("quantize exact exact -q Q8_0")
    write_family("smolvlm-fast", "other", seed=1)
    before = contents(tmp_path / "exact")
    fails("quantize exact:Q8_0 exact -q Q8_0", "its own source")
    fails("quantize other exact", "F32.gguf exists, and would be lost")
    fails("quantize exact:F32 exact -q F32", "Choose from")
    fails("quantize exact/mmproj-smolvlm-fast-F32.gguf exact", "is a projector")
    assert contents(tmp_path / "exact") == before


def test_a_model_does_not_differ_from_itself(run):
    report = run("compare exact exact a.png b.png --max-tokens 5 --threads 1")
    assert [picture["picture"] for picture in report["pictures"]] == ["a.png", "b.png"]
    assert (report["tokens"], report["top_token_agreement"], report["worst_kl_divergence"]) == (10, 1, 0)
    assert report["worst_embedding_cosine"] == pytest.approx(1)


def test_fewer_bits_cost_more(run):
    reports = []
    for quant in ("Q8_0", "Q4_0"):
        run(f"quantize exact {quant} -q {quant}")
        reports.append(run(f"compare exact {quant} a.png --max-tokens 16 --threads 1"))
    eight, four = reports
    assert 0 < eight["kl_divergence"] < four["kl_divergence"] / 10
    assert (
        eight["reference"]["model_bytes"]
        > eight["candidate"]["model_bytes"]
        > four["candidate"]["model_bytes"]
    )


def test_the_figures_are_what_their_names_say(run):
    write_family("smolvlm-fast", "other", seed=1)
    report = run("compare exact other a.png --prompt Hi --max-tokens 4 --threads 1")
    with lv.load("exact", threads=1) as exact, lv.load("other", threads=1) as other:
        answer = exact.generate("Hi", "a.png", max_tokens=4).tokens
        rows, probabilities = [], []
        for model in (exact, other):
            rows.append(model.encode_image("a.png").embeddings)
            with model.sequence() as sequence:
                items = [model.prepare("Hi", "a.png"), *answer[:-1]]
                weights = np.exp(model.decode_batch({sequence: items}, all_logits=True)[0][-4:].astype(float))
            probabilities.append(weights / weights.sum(1, keepdims=True))
    p, q = probabilities
    cosines = [a @ b / math.sqrt((a @ a) * (b @ b)) for a, b in zip(*rows, strict=True)]
    assert report["embedding_cosine"] == pytest.approx(np.mean(cosines), abs=1e-5)
    assert report["kl_divergence"] == pytest.approx((p * np.log(p / q)).sum(1).mean(), rel=1e-3)
    assert report["top_token_agreement"] == np.mean(p.argmax(1) == q.argmax(1)) < 1


def test_compare_prints_tables(capsys):
    assert main(["compare", "exact", "exact", "a.png", "--max-tokens=2", "--threads=1"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[1] == ["a.png", "2", "1.00000", "(1.00000)", "0.0000", "(0.0000)", "100.0%"]
    assert (lines[5][0], lines[5][-1]) == ("Model,", "1.00")


def test_compare_refuses_unlike_models(fails):
    write_family("llava-1.5", "llava")
    fails("compare exact llava a.png --max-tokens 1 --threads 1", "vocabularies differ")
    fails("compare exact exact a.png --max-tokens 0", "--max-tokens")
