"""Whole models with our kernels, against the same files on the stock ones."""

import numpy as np
import pytest

import llamavision as lv
from llamavision import _core
from tests.engine.tools import fresh_logits
from tests.pictures import CAT, SMOLVLM, noise, written
from tests.tiny import FAMILIES, language, templates, vocabulary
from tests.tiny.files import Gguf

pytestmark = pytest.mark.skipif(not _core.kernel_names(), reason="there are no kernels for this processor")


def cosines(first, second):
    return (first * second).sum(-1) / np.linalg.norm(first, axis=-1) / np.linalg.norm(second, axis=-1)


def operations(model):
    accelerator = model._vocab.model.placement.cpu.accelerator
    return accelerator.n_operations if accelerator else 0


def operations_for_two_rows(model):
    """Some weights are left to the stock kernels for a single row."""
    before = operations(model)
    with model.sequence() as first, model.sequence() as second:
        model.decode_batch({first: [101], second: [102]})
    return operations(model) - before


def logits(model):
    """Of a prefill, of three sequences side by side, and of one token."""
    images = [noise(0, 90, 60)] if model.vision_device else []
    prompt = model.prepare("Describe it, in some detail.", images, detail="low")
    with model.sequence() as first, model.sequence() as second:
        rows = [model.decode_batch({first: prompt, second: range(100, 130)})]
        with first.fork() as third:
            rows.append(model.decode_batch({first: [101], second: [102], third: [103]}))
        rows.append(model.decode_batch({first: [104]}))
    # Llama 3.2 Vision never writes its image token.
    return np.nan_to_num(np.concatenate(rows), neginf=0)


def assert_agrees_with_stock(load_tiny, family, dtype, threads):
    ours = load_tiny(family, dtype=dtype, threads=threads)
    assert cosines(logits(ours), logits(load_tiny(family, dtype=dtype, accelerate=False))).min() > 0.99
    assert operations(ours) > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_agrees_with_stock(load_tiny, family):
    assert_agrees_with_stock(load_tiny, family, "F16", threads=1)


@pytest.mark.parametrize("dtype", ["F16", "BF16", "Q8_0"])
@pytest.mark.parametrize("kernels", _core.kernel_names())
def test_every_set_of_kernels_agrees_with_stock(load_tiny, monkeypatch, kernels, dtype):
    monkeypatch.setenv("LLAMAVISION_KERNELS", kernels)
    assert_agrees_with_stock(load_tiny, "qwen2.5-vl", dtype, threads=3)


def test_f32_weights_stay_on_the_stock_path(load_tiny):
    model = load_tiny(dtype="F32")
    assert np.array_equal(logits(model), logits(load_tiny(dtype="F32", accelerate=False)))
    assert operations(model) == 0


def test_turning_it_off_is_for_that_model_alone(load_tiny):
    stock_alone = logits(load_tiny(dtype="F16", accelerate=False))
    ours, stock = load_tiny(dtype="F16"), load_tiny(dtype="F16", accelerate=False)
    assert np.array_equal(logits(stock), stock_alone)
    assert operations(ours) == 0
    assert not np.array_equal(logits(ours), stock_alone)


@pytest.mark.parametrize("precision", ["16-bit", "int8"])
def test_the_number_of_threads_does_not_change_an_embedding(load_tiny, precision):
    models = (load_tiny("smolvlm", dtype="F16", threads=n, precision=precision) for n in (1, 5))
    one, five = (model.encode_image(CAT) for model in models)
    assert np.array_equal(one.embeddings, five.embeddings)


def test_unknown_kernels_are_refused_with_the_choices(load_tiny, monkeypatch):
    monkeypatch.setenv("LLAMAVISION_KERNELS", "mmx")
    with pytest.raises(lv.DeviceError, match=f"mmx.*{_core.kernel_names()[0]}"):
        load_tiny()


@pytest.mark.parametrize("family", [name for name, (*_, projector) in FAMILIES.items() if projector])
def test_int8_is_close_to_16_bits_and_must_be_asked_for(load_tiny, family):
    default, wide, narrow = (
        load_tiny(family, dtype="F16", precision=precision).encode_image(CAT, detail="low").embeddings
        for precision in ("auto", "16-bit", "int8")
    )
    assert np.array_equal(default, wide)
    assert not np.array_equal(narrow, wide)
    assert cosines(narrow, wide).min() > 0.99


def test_precision_leaves_the_language_model_alone(load_tiny):
    wide, narrow = (load_tiny("text", dtype="F16", precision=one) for one in ("16-bit", "int8"))
    prompt = [100 + index % 50 for index in range(200)]
    assert np.array_equal(fresh_logits(wide, *prompt), fresh_logits(narrow, *prompt))


@pytest.mark.parametrize("precision", ["int4", "INT8", 8, None])
def test_an_unknown_precision_is_refused_with_the_choices(load_tiny, precision):
    with pytest.raises(lv.ModelError, match='"16-bit" or "int8"'):
        load_tiny(precision=precision)


@pytest.mark.parametrize("quant", ["IQ4_NL", "IQ4_XS", "Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K"])
def test_quantised_weights_reach_our_kernels_and_agree_with_stock(tmp_path, quant):
    model = Gguf(0)
    vocabulary.smollm(model)
    language.llama(model, width=256)
    model.metadata["tokenizer.chat_template"] = templates.CHATML
    source = model.write(tmp_path / "model.gguf", "F16")
    files = lv.quantize(source, tmp_path / "out", quant=quant, progress=False)
    with lv.load(files, threads=2) as ours, lv.load(files, threads=1, accelerate=False) as stock:
        assert cosines(logits(ours), logits(stock)).min() > 0.99
        features = _core.cpu_features()
        if "AVX2" in features and "AMX_INT8" not in features:
            eight_bits = lv.quantize(source, tmp_path / "q8", quant="Q8_0", progress=False)
            with lv.load(eight_bits, threads=2) as other:
                assert operations_for_two_rows(ours) == operations_for_two_rows(other) > 0
            # Passes of these lengths take different paths, and must give their first rows the same bits.
            few, more = fresh_logits(ours, 100, 101), fresh_logits(ours, *range(100, 116))
            assert np.array_equal(few, more[:2])


def test_repacking_stays_on_only_for_a_type_that_gains_from_it():
    assert _core.can_skip_repacking(["Q4_K", "IQ3_S"]) == _core.can_skip_repacking(["Q4_K"])
    assert not (_core.can_skip_repacking(["Q4_K", "Q2_K"]) and "AVX512" in _core.cpu_features())


@pytest.mark.parametrize("family", ["experts", "lfm2-vl"])
@pytest.mark.parametrize("kernels", _core.kernel_names())
def test_experts_and_recurrent_layers_agree_with_stock(load_tiny, monkeypatch, kernels, family):
    monkeypatch.setenv("LLAMAVISION_KERNELS", kernels)
    assert_agrees_with_stock(load_tiny, family, "Q8_0", threads=3)


@pytest.mark.skipif(not _core.can_skip_repacking(["Q8_0"]), reason="the stock kernels take these weights")
def test_our_kernels_take_the_graphs_that_llama_cpp_builds_for_them(load_tiny):
    """Each is matched by the order and shape of its nodes, which an upgrade of llama.cpp may change."""
    plain, hybrid, experts = (
        operations_for_two_rows(load_tiny(family, dtype="Q8_0"))
        for family in ("qwen3-vl", "hybrid", "experts")
    )
    assert hybrid - plain == 7  # the operations of a delta net's layer, less those of an attention layer
    assert (
        experts - hybrid == 14
    )  # in two layers: three matmuls, a gate and four nodes of the sum, less a residual


def test_every_row_of_a_real_encoder_is_close_to_f32(smolvlm):
    with (
        lv.load(f"{SMOLVLM}:F32", progress=False) as exact,
        lv.load(SMOLVLM, precision="16-bit", progress=False) as wide_model,
    ):
        for picture in (CAT, written("Lemon")):
            narrow, wide, reference = (
                one.encode_image(picture).embeddings for one in (smolvlm, wide_model, exact)
            )
            assert cosines(wide, reference).min() >= 0.999
            assert not np.array_equal(narrow, wide)
            assert cosines(narrow, reference).min() >= 0.997
            assert cosines(narrow, reference).mean() >= 0.9995
