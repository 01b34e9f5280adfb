"""Faults of llama.cpp that our patches mend, and that the comparison with transformers would not show."""

import math
import platform

import numpy as np
import pytest

import llamavision as lv
from tests.devices import ON_CPU
from tests.engine.tools import run_python
from tests.families.reference import last_logits
from tests.pictures import noise
from tests.tiny import build_family, vision
from tests.tiny.files import Gguf, write_pair
from tests.tiny.language import WIDTH


def test_qwen2_vl_norms_have_their_epsilon(tmp_path):
    def logits(epsilon):
        model, projector = build_family("qwen2-vl")
        model.metadata["qwen2vl.attention.layer_norm_rms_epsilon"] = epsilon
        with lv.load(write_pair(tmp_path, model, projector), threads=1) as loaded:
            image = loaded.encode_image(noise(0))
            zeros = image.with_embeddings(np.zeros_like(image.embeddings))
            return last_logits(loaded, loaded.prepare("Hi", zeros))

    assert np.abs(logits(1e-6) - logits(0.5)).max() > 0.1


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="this system lacks glibc's malloc")
def test_pixtral_reads_no_uninitialised_memory(tmp_path):
    vision.pixtral(projector := Gguf(0), WIDTH)
    model, mmproj = build_family("text")[0].write(tmp_path / "a.gguf"), projector.write(tmp_path / "b.gguf")
    source = """
        import ctypes, sys, numpy, llamavision as lv
        ctypes.CDLL(None).mallopt(-6, 256)  # M_PERTURB: fills new memory with 0xFF, which is NaN
        image = lv.load(sys.argv[1], mmproj=sys.argv[2]).encode_image(numpy.zeros((48, 64), numpy.uint8))
        numpy.save(sys.argv[3], image.embeddings)
    """
    result = run_python(source, model, mmproj, tmp_path / "embeddings.npy")
    assert result.returncode == 0, result.stderr
    # Three rows of four tokens, with a break between each two.
    breaks = np.load(tmp_path / "embeddings.npy")[4::5]
    assert np.array_equal(breaks, [projector.tensors["v.token_embd.img_break"]] * 2)


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        ("llava-1.5", "mm.0", "mm.2"),
        ("mobilevlm", "mm.model.mlp.1", "mm.model.mlp.3"),
        ("mobilevlm-v2", "mm.model.mlp.0", "mm.model.mlp.2"),
        ("qwen2-vl", "mm.0", "mm.2"),
        ("qwen3-vl", "mm.0", "mm.2"),
        ("qwen3-vl", "v.deepstack.0.fc1", "v.deepstack.0.fc2"),
        ("internvl", "mm.model.mlp.1", "mm.model.mlp.3"),
        ("lfm2-vl", "mm.1", "mm.2"),
    ],
)
def test_projectors_use_the_exact_gelu(tmp_path, family, first, second):
    def embeddings(x):
        """The first layer gives x, and the second divides by its exact GELU. So x should not matter."""
        model, projector = build_family(family)
        projector.tensors[f"{first}.weight"] *= 0
        projector.tensors[f"{first}.bias"][:] = x
        projector.tensors[f"{second}.weight"] /= x * (1 + math.erf(x / math.sqrt(2))) / 2
        with lv.load(write_pair(tmp_path, model, projector), threads=1) as loaded:
            return loaded.encode_image(noise(0), detail="low").embeddings

    # The tanh approximation is 5% off at -2.7, and exact at 10.
    np.testing.assert_allclose(embeddings(-2.7), embeddings(10), atol=0.005 if ON_CPU else 0.02)


def test_one_tile_of_smolvlm_is_one_chunk(tiny):
    items = tiny._pipeline.builder.encoder._processor.encoder.tokenize(noise(0, 32, 32)[None])
    assert sum(not isinstance(item, int) for item in items) == 1
