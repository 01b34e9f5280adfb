"""The embedder gives transformers' vectors, which make_siglip.py has recorded."""

import numpy as np
import pytest

import llamavision as lv
from llamavision._core import kernel_names
from tests.devices import ON_CPU
from tests.pictures import SIGLIP, SIGLIP_2
from tests.reference.make_siglip import TEXTS, VECTORS, pictures


def cosines(embedder, name, n_pictures=None):
    expected = np.load(VECTORS)[name]
    found = [embedder.embed_images(pictures()[:n_pictures]), embedder.embed_texts(TEXTS)]
    return (found[0] * expected[: len(found[0])]).sum(1), (found[1] * expected[-len(TEXTS) :]).sum(1)


@pytest.mark.parametrize(
    ("quant", "settings", "lowest"),
    [
        ("F32", {}, 0.9999 if ON_CPU else 0.999),
        ("F16", {}, 0.9995),
        ("F16", {"accelerate": False}, 0.9995),
        ("F16", {"precision": "int8"}, 0.995),
        ("BF16", {}, 0.998),
        ("Q8_0", {}, 0.995),
    ],
    ids=str,
)
def test_a_tiny_model_of_awkward_sizes(load_tiny_embedder, quant, settings, lowest):
    assert np.concatenate(cosines(load_tiny_embedder(quant, **settings), "tiny", 5)).min() > lowest


@pytest.mark.parametrize("kernels", kernel_names())
def test_each_set_of_kernels_takes_part(load_tiny_embedder, monkeypatch, kernels):
    monkeypatch.setenv("LLAMAVISION_KERNELS", kernels)
    embedder = load_tiny_embedder("F16", precision="int8", device="cpu")
    assert np.concatenate(cosines(embedder, "tiny", 5)).min() > 0.995
    cpu = embedder._siglip._cpu
    assert min(cpu.accelerator.n_operations, cpu.int8_accelerator.n_operations) > 20


@pytest.mark.real
@pytest.mark.parametrize("repo", [SIGLIP, SIGLIP_2])
@pytest.mark.parametrize(("precision", "lowest"), [("16-bit", 0.999), ("auto", 0.99)])
def test_real_weights(repo, precision, lowest):
    with lv.load_embedder(repo, precision=precision, progress=False) as embedder:
        for_pictures, for_texts = cosines(embedder, repo.partition("/")[2])
    assert for_pictures.min() > lowest
    assert for_texts.min() > 0.999
