"""A converted checkpoint against its reference. tests/reference/mllama.py made the expected values."""

import numpy as np
import pytest

import llamavision as lv
from tests.cases import long
from tests.devices import logit_tolerance
from tests.reference.mllama import CHECKPOINTS, PROMPTS, converted, expected, parts, result_of, sample
from tests.tiny.mllama import checkpoint_weights

GATES = [name for name in checkpoint_weights() if name.endswith(("gate", "gate_attn", "gate_ffn"))]


def is_as_expected(model, checkpoint, prompt):
    ours, theirs = sample(result_of(model, parts(checkpoint, prompt))), expected(checkpoint, prompt)
    assert ours.tokens.tolist() == theirs.tokens.tolist()
    return ours.worst_cosine(theirs) >= 0.999 and ours.logit_error(theirs) <= logit_tolerance(0.01)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    models = {}

    def load(checkpoint):
        if checkpoint not in models:
            weights = checkpoint_weights(**CHECKPOINTS[checkpoint])
            models[checkpoint] = lv.load(converted(tmp_path_factory.mktemp("mllama"), weights))
        return models[checkpoint]

    yield load
    for model in models.values():
        model.close()


@pytest.mark.parametrize("checkpoint", ["small tiles", "tuned"])
@pytest.mark.parametrize("prompt", PROMPTS)
def test_tokens_embeddings_and_logits(load, checkpoint, prompt):
    assert is_as_expected(load(checkpoint), checkpoint, prompt)


@pytest.mark.parametrize("prompt", [long("2x2"), long("apart")])
def test_tiles_of_the_real_size(load, prompt):
    assert is_as_expected(load("real tiles"), "real tiles", prompt)


@pytest.mark.parametrize("gate", GATES)
def test_the_comparison_notices_a_gate_of_zero(tmp_path, gate):
    with lv.load(converted(tmp_path, checkpoint_weights() | {gate: np.zeros(1, np.float32)})) as model:
        assert not is_as_expected(model, "small tiles", "1x2")


@pytest.mark.parametrize("prompt", ["adjacent", "apart"])
def test_the_logits_alone_notice_two_pictures_swapped(load, prompt):
    first, *between, second, question = parts("small tiles", prompt)
    swapped = sample(result_of(load("small tiles"), [second, *between, first, question]))
    assert swapped.logit_error(expected("small tiles", prompt)) > 0.5


def test_a_picture_takes_a_token_for_each_patch_and_the_default_context_holds_the_largest(load):
    model = load("real tiles")
    picture = np.zeros((1080, 1920, 3), np.uint8)
    counts = {
        detail: model.prepare([picture, "What?"], detail=detail).image_tokens
        for detail in ("low", "auto", 3300)
    }
    assert counts == {"low": 1601, "auto": 6404, 3300: 3202}
    assert model.prepare([picture, "What?"]).n_tokens + 1500 < model.context_size
    with pytest.raises(lv.PromptError, match="needs 1601 tokens"):
        model.prepare([picture, "What?"], detail=1600)
    with pytest.raises(lv.ContextOverflowError, match="detail"):
        model.generate("Which?", [picture, picture])
