"""Whole models with our kernels, against the same files on the stock ones."""

import numpy as np
import pytest

import llamavision as lv
from llamavision import _core
from tests.pictures import CAT, SMOLVLM, noise, written
from tests.tiny import FAMILIES

pytestmark = pytest.mark.skipif(not _core.kernel_names(), reason="there are no kernels for this processor")


def cosines(first, second):
    return (first * second).sum(-1) / np.linalg.norm(first, axis=-1) / np.linalg.norm(second, axis=-1)


def operations(model):
    accelerator = model._vocab.model.placement.cpu.accelerator
    return accelerator.n_operations if accelerator else 0


def logits(model):
    """Of a prefill, of three sequences side by side, and of one token."""
    images = [noise(0, 90, 60)] if model.vision_device else []
    prompt = model.prepare("Describe it, in some detail.", images, detail="low")
    with model.sequence() as first, model.sequence() as second:
        rows = [model.decode_batch({first: prompt, second: range(100, 130)})]
        with first.fork() as third:
            rows.append(model.decode_batch({first: [101], second: [102], third: [103]}))
        return np.concatenate([*rows, model.decode_batch({first: [104]})])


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


def test_the_number_of_threads_does_not_change_an_embedding(load_tiny):
    one, five = (load_tiny("smolvlm", dtype="F16", threads=n).encode_image(CAT) for n in (1, 5))
    assert np.array_equal(one.embeddings, five.embeddings)


def test_unknown_kernels_are_refused_with_the_choices(load_tiny, monkeypatch):
    monkeypatch.setenv("LLAMAVISION_KERNELS", "mmx")
    with pytest.raises(lv.DeviceError, match=f"mmx.*{_core.kernel_names()[0]}"):
        load_tiny()


def test_every_row_of_a_real_encoder_is_close_to_f32(smolvlm):
    with lv.load(f"{SMOLVLM}:F32", progress=False) as exact:
        for picture in (CAT, written("Lemon")):
            ours, reference = (model.encode_image(picture).embeddings for model in (smolvlm, exact))
            assert cosines(ours, reference).min() >= 0.999
