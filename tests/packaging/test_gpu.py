"""On each GPU that this install offers: the halves go where they are told, and agree with the CPU."""

import logging
import re

import numpy as np
import pytest

import llamavision as lv
from tests.engine.tools import run_python
from tests.pictures import CAT, SIGLIP_2, SMOLVLM, noise
from tests.reference.test_siglip import cosines
from tests.systems import needs_fork

GPUS = [device.name for device in lv.devices() if device.name != "cpu"]
NO_GPU = pytest.param(None, marks=pytest.mark.skip(reason="this machine lacks a GPU"))

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("gpu", GPUS or [NO_GPU])]

FORKING = """
import os, sys, llamavision as lv
lv.load(sys.argv[1], device=sys.argv[2]).generate("Hi", max_tokens=2)
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
try:
    lv.load(sys.argv[1], device=sys.argv[2])
except lv.DeviceError as error:
    print(error)
del os.environ["LLAMAVISION_DEVICE"]
model = lv.load(sys.argv[1])
print(model.device, len(model.generate("Hi", max_tokens=2).tokens), flush=True)
sys.exit(7)
"""


def logits(model, image):
    with model.sequence() as sequence:
        return model.decode_batch({sequence: model.prepare("What is this?", image)})[0]


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("options", "layers", "vision_on_gpu"),
    [
        ({}, 3, True),
        ({"vision_device": "cpu"}, 3, False),
        ({"gpu_layers": 2}, 2, True),
        ({"gpu_layers": 0}, 0, True),
    ],
)
def test_the_core_places_each_half_as_reported(load_tiny, caplog, gpu, options, layers, vision_on_gpu):
    with caplog.at_level(logging.DEBUG, "llamavision"):
        model = load_tiny(device=gpu, **options)

    assert model.device == (gpu if layers else "cpu")
    assert model.vision_device == (gpu if vision_on_gpu else "cpu")
    # llama.cpp counts the output as a layer.
    homes = dict(re.findall(r"layer +(\d+) assigned to device (\w+)", caplog.text))
    assert len(homes) == 3
    assert sum(home != "CPU" for home in homes.values()) == layers
    [encoder] = set(re.findall(r"mtmd_backends: using (\S+) backend", caplog.text))
    assert (encoder != "CPU") == vision_on_gpu


def test_auto_prefers_a_gpu(load_tiny, monkeypatch, gpu):
    monkeypatch.delenv("LLAMAVISION_DEVICE")
    assert load_tiny().device == ("cpu" if "llvmpipe" in lv.devices()[0].description else GPUS[0])


@needs_fork
def test_a_forked_child_is_told_that_it_has_no_gpu(tiny_files, gpu):
    result = run_python(FORKING, tiny_files().model, gpu)
    refusal, answer = result.stdout.splitlines()
    assert "'spawn'" in refusal
    assert (answer, result.returncode) == ("cpu 2", 7)
    assert "Running on the CPU" in result.stderr


@pytest.mark.parametrize(
    ("family", "detail", "sizes", "passes"),
    [
        ("internvl", "high", [(896, 896)], [4, 1]),
        # The third has as many tokens, in another shape.
        ("gemma4", 12, [(192, 144), (192, 144), (144, 192)], [2, 1]),
        ("smolvlm-fast", "low", [(32, 32)] * 2, [1, 1]),
    ],
)
def test_tiles_of_one_shape_share_a_pass_where_they_can(
    load_tiny, monkeypatch, gpu, family, detail, sizes, passes
):
    model, reference = (load_tiny(family, dtype="F16", device=device) for device in (gpu, "cpu"))
    pictures = [noise(seed, *size) for seed, size in enumerate(sizes)]
    encoder, results = model._engine._scheduler._encoder, []
    encode = encoder.encode
    monkeypatch.setattr(encoder, "encode", lambda tiles: (results.append(encode(tiles)), results[-1])[1])
    model.generate("What?", pictures, detail=detail, max_tokens=1)
    assert list(map(len, results)) == passes
    expected = np.concatenate([reference.encode_image(one, detail=detail).embeddings for one in pictures])
    assert error(np.concatenate([tile for result in results for tile in result]), expected) < 0.03


@pytest.mark.parametrize("options", [{}, {"vision_device": "cpu"}, {"gpu_layers": 2}], ids=str)
@pytest.mark.parametrize("family", ["smolvlm-fast", "qwen2.5-vl"])
def test_logits_agree_with_the_cpu(load_tiny, gpu, family, options):
    reference = load_tiny(family, dtype="F16", device="cpu")
    expected = logits(reference, noise(0))
    # A GPU may sum in 16 bits. Another picture shows that the bound still tells right from wrong.
    assert error(logits(load_tiny(family, dtype="F16", device=gpu, **options), noise(0)), expected) < 0.03
    assert error(logits(reference, noise(1)), expected) > 0.03


@pytest.mark.parametrize(("quant", "lowest"), [("F32", 0.999), ("F16", 0.999), ("Q8_0", 0.995)])
def test_the_embedder_agrees_with_transformers(load_tiny_embedder, gpu, quant, lowest):
    embedder = load_tiny_embedder(quant, device=gpu)
    assert np.concatenate(cosines(embedder, "tiny", 5)).min() > lowest
    assert embedder.device == gpu


def test_the_embedders_real_model_agrees_with_transformers(gpu):
    with lv.load_embedder(device=gpu, progress=False) as embedder:
        assert np.concatenate(cosines(embedder, SIGLIP_2.partition("/")[2])).min() > 0.999


def test_a_real_model_agrees_with_the_cpu(gpu):
    with lv.load(SMOLVLM, device=gpu, progress=False) as model, lv.load(SMOLVLM, device="cpu") as reference:
        assert error(logits(model, CAT), logits(reference, CAT)) < 0.05
        assert "cat" in model.generate("What animal is this?", CAT, max_tokens=16).text.lower()
