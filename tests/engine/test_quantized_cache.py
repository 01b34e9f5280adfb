"""kv_cache_type="q8_0": half the memory, for nearly the same logits."""

import logging
import re
from functools import partial

import pytest

import llamavision as lv
from llamavision._cli import main
from llamavision._cli.device_check import relative_error
from tests.engine.tools import MEMORY_KINDS, context_of, fresh_logits
from tests.pictures import CAT, SMOLVLM, noise
from tests.tiny import language, mllama, vocabulary, write_family
from tests.tiny.files import Gguf


def context_bytes(model):
    return sum(use.context for use in context_of(model).memory_use().values())


def assert_nearly_the_same(files, **options):
    """Another picture shows that the bound still tells right from wrong."""

    def logits(model, seed):
        prompt = model.prepare("What?" + " is" * 70, noise(seed), detail="low")
        return fresh_logits(model, prompt)[-20:, :256]

    with (
        lv.load(files, threads=1, kv_cache_type="f16", **options) as full,
        lv.load(files, threads=1, kv_cache_type="q8_0", **options) as halved,
    ):
        expected = logits(full, 0)
        assert (
            0 < relative_error(logits(halved, 0), expected) < 0.03 < relative_error(logits(full, 1), expected)
        )


@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.parametrize("family", MEMORY_KINDS)
def test_logits_are_nearly_the_same(tiny_files, family, accelerate):
    assert_nearly_the_same(tiny_files(family, "F16"), accelerate=accelerate)


def test_llama_vision_has_it_too_with_heads_so_wide_that_llama_cpp_rotates_them(tmp_path, monkeypatch):
    monkeypatch.setattr(mllama, "HEAD", 64)
    monkeypatch.setitem(mllama.TEXT, "num_attention_heads", 1)
    assert_nearly_the_same(lv.ModelFiles(*write_family("mllama", tmp_path, dtype="F16")))


@pytest.mark.parametrize(("dtype", "share"), [("F16", 34 / 64), ("F32", 34 / 128)])
def test_32_values_take_34_bytes(load_tiny, dtype, share):
    full, halved = (load_tiny(dtype=dtype, kv_cache_type=kind) for kind in ("f16", "q8_0"))
    assert context_bytes(halved) == pytest.approx(share * context_bytes(full), rel=0.01)


def test_our_kernels_attend_to_it(load_tiny):
    def count_operations(kind):
        model = load_tiny("text", dtype="F16", kv_cache_type=kind, device="cpu", speculate=False)
        model.generate(" is" * 70, max_tokens=3)
        return context_of(model).weights.placement.accelerator.n_operations

    assert count_operations("q8_0") == count_operations("f16")


def test_a_model_that_does_not_fit_is_offered_it_and_then_fits(tiny_files, set_available):
    load = partial(lv.load, tiny_files("text", "F16"), context_size=1 << 20, device="cpu", threads=1)
    set_available(1 << 20)
    with pytest.raises(lv.DeviceError) as full:
        load(kv_cache_type="f16")
    with pytest.raises(lv.DeviceError) as halved:
        load(kv_cache_type="q8_0")
    assert 'kv_cache_type="q8_0" (which saves 0.12 GiB)' in str(full.value)
    assert "kv_cache_type" not in str(halved.value)
    set_available((float(re.search(r"about (\S+) GiB", str(full.value))[1]) - 0.1) * 2**30)
    with load(kv_cache_type="q8_0") as model:
        assert len(model.generate("Hi", max_tokens=2).tokens) == 2


def test_a_model_whose_heads_do_not_fill_blocks_is_told_so(tmp_path, set_available):
    vocabulary.smollm(file := Gguf(0))
    language.llama(file)
    file.set("llama", {"attention.head_count": 4, "attention.head_count_kv": 2, "rope.dimension_count": 16})
    path = file.write(tmp_path / "model.gguf")
    with pytest.raises(lv.ModelError, match=r'with kv_cache_type="q8_0".* does not divide'):
        lv.load(path, kv_cache_type="q8_0")
    set_available(1 << 20)
    with pytest.raises(lv.DeviceError, match="or use a context_size below"):
        lv.load(path, kv_cache_type="f16", device="cpu")


@pytest.mark.parametrize("kind", ["q4_0", "Q8_0", None, 8, ["q8_0"]])
def test_other_types_are_refused(load_tiny, kind):
    with pytest.raises(lv.ModelError, match='kv_cache_type is "f16" or "q8_0"'):
        load_tiny(kv_cache_type=kind)


def test_the_flag_reaches_llama_cpp(tiny_files, caplog):
    with caplog.at_level(logging.DEBUG, "llamavision"):
        words = ["-m", str(tiny_files().model), "--max-tokens", "1", "--kv-cache-type", "q8_0"]
        assert main(["ask", str(CAT), "What?", *words]) == 0
    assert "K (q8_0)" in caplog.text


@pytest.mark.real
def test_a_real_model_gives_nearly_the_same_logits_and_the_right_answer(smolvlm):
    with lv.load(SMOLVLM, kv_cache_type="q8_0", progress=False) as halved:
        found, expected = (
            fresh_logits(model, model.prepare("What animal is this?", CAT, detail="low"))[-1]
            for model in (halved, smolvlm)
        )
        assert 0 < relative_error(found, expected) < 0.05
        assert "cat" in halved.generate("What animal is this?", CAT, detail="low").text
