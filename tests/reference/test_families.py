"""Each family against transformers, or its makers' code. families/make.py made the expected values."""

import pytest

from tests.cases import mostly_long
from tests.devices import ON_CPU
from tests.reference.families import cases
from tests.reference.families.expected import Result, converted_pair, expected_result, load
from tests.tiny.files import write_pair


def assert_as_expected(model, family, prompt):
    ours, theirs = Result.of(model, family, prompt).sample(), expected_result(family, prompt)
    assert ours.tokens.tolist() == theirs.tokens.tolist()
    assert ours.worst_cosine(theirs) >= 0.999
    assert ours.logit_error(theirs) <= 0.01


@pytest.fixture(scope="module", params=cases.TEMPLATES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def model(family, tmp_path_factory):
    with load(family, write_pair(tmp_path_factory.mktemp("converted"), *converted_pair(family))) as model:
        yield model


@pytest.mark.parametrize("prompt", mostly_long(cases.PROMPTS, quick=["landscape"]))
def test_tokens_embeddings_and_logits(model, family, prompt):
    assert_as_expected(model, family, prompt)


def test_a_clip_projector_that_names_no_feature_layer(tmp_path):
    """Published files do not name it. They end at that layer."""
    model, projector = converted_pair("llava-1.5")
    del projector.metadata["clip.vision.feature_layer"]
    with load("llava-1.5", write_pair(tmp_path, model, projector)) as loaded:
        assert_as_expected(loaded, "llava-1.5", "landscape")


@pytest.mark.skipif(not ON_CPU, reason="a GPU's rounding is larger than the resize's")
def test_later_minicpms_resize_as_torchvision_does(tmp_path):
    with load("minicpm-ocr", write_pair(tmp_path, *converted_pair("minicpm-ocr"))) as model:
        ours = Result.of(model, "minicpm-ocr", "small").sample()
    # The stored values' 16 bits alone give 1.4e-7, and Pillow's rounding gives 7e-7.
    assert 1 - ours.worst_cosine(expected_result("minicpm-ocr", "small")) < 4e-7
