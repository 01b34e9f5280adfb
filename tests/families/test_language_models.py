"""Text-only models, models with no chat template, and position scaling."""

import numpy as np
import pytest

import llamavision as lv
from tests.devices import ON_CPU
from tests.families.reference import last_logits
from tests.pictures import CAT, noise
from tests.tiny import build_family
from tests.tiny.language import HEAD

TEXT = "The quick brown fox jumps over the lazy dog. " * 6
# Both sides of each comparison here take the same steps, so a GPU rounds them nearly alike.
TOLERANCE = 2e-3 if ON_CPU else 0.03


@pytest.fixture
def load_built(tmp_path):
    """Loads a model that a test has altered."""
    models = []

    def load(model, projector=None, **options):
        path = model.write(tmp_path / f"{len(models)}.gguf")
        mmproj = projector.write(tmp_path / f"mmproj-{len(models)}.gguf") if projector else False
        models.append(lv.load(path, mmproj=mmproj, threads=1, **options))
        return models[-1]

    yield load
    for model in models:
        model.close()


def text_logits(model):
    return last_logits(model, model.tokenize(TEXT))


def test_a_real_text_model_answers_and_refuses_images():
    with lv.load("HuggingFaceTB/SmolLM2-135M-Instruct", context_size=256, progress=False) as model:
        assert model.vision_device is None
        for show in (lambda: model.generate("What is it?", CAT), lambda: model.encode_image(CAT)):
            with pytest.raises(lv.ImageError, match="only text"):
                show()
        assert "Paris" in model.generate("What is the capital of France?", max_tokens=12).text


def test_minicpm_uses_its_own_output_weights_or_else_its_embeddings(load_built):
    tied, untied = build_family("minicpm")[0], build_family("minicpm-untied")[0]
    expected = text_logits(load_built(tied))
    assert np.abs(text_logits(load_built(untied)) - expected).max() > 1
    untied.tensors["output.weight"] = 2 * untied.tensors["token_embd.weight"]
    np.testing.assert_allclose(text_logits(load_built(untied)), 2 * expected, atol=TOLERANCE)


@pytest.mark.parametrize("family", ["llava-1.5", "llava-1.6", "mobilevlm", "mobilevlm-v2"])
def test_vicuna_models_need_no_template(load_tiny, family):
    model = load_tiny(family)
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Bye")]
    prompt = model.prepare([{"role": role, "content": text} for role, text in turns])
    expected = "<s>Be brief. USER: Hi ASSISTANT: Hello</s>USER: Bye ASSISTANT:"
    assert prompt.tokens.tolist() == model.tokenize(expected, special=True)


@pytest.mark.parametrize("word", ["USER:", "ASSISTANT:"])
def test_a_vicuna_model_stops_before_it_speaks_the_next_turn(load_built, word):
    model, projector = build_family("llava-1.5")
    tokens = model.metadata["tokenizer.ggml.tokens"]
    tokens[tokens.index("What")] = word
    reply = load_built(model, projector).generate("Hi", logit_bias={tokens.index(word): 100})
    assert (reply.text, reply.finish_reason) == ("", "stop")


@pytest.mark.parametrize("family", ["text", "llava-1.6-mistral", "minicpm-v-2.6", "qwen2-vl"])
def test_other_models_without_a_template_ask_for_one(load_built, family):
    model, projector = build_family(family)
    del model.metadata["tokenizer.chat_template"]
    with pytest.raises(lv.PromptError, match="chat_template="):
        load_built(model, projector).generate("Hi")
    given = load_built(model, projector, chat_template="mistral")
    assert "[INST] Hi [/INST]" in given.detokenize(given.prepare("Hi").tokens)


def test_a_projector_alone_does_not_settle_the_format(load_built):
    """Many unrelated models use LLaVA's projector, and Vicuna's format would be silently wrong for them."""
    model = build_family("text")[0]
    del model.metadata["tokenizer.chat_template"]
    with pytest.raises(lv.PromptError, match="chat_template="):
        load_built(model, build_family("llava-1.5")[1]).generate("Hi", noise(0))


@pytest.mark.parametrize(
    ("rope", "stored"),
    [
        ({"base": 500}, {"freq_base": 500.0}),
        ({"type": "linear", "factor": 4}, {"scaling.type": "linear", "scaling.factor": 4.0}),
        (
            {"type": "yarn", "factor": 4, "original_context_size": 128},
            {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 128},
        ),
        # transformers' dynamic NTK at the last position of the context, which is 512.
        (
            {"type": "dynamic", "factor": 4, "original_context_size": 256},
            {"freq_base": 1e6 * (4 * 512 / 256 - 3) ** (HEAD / (HEAD - 2))},
        ),
    ],
)
def test_rope_acts_as_if_the_file_had_said_it(load_built, rope, stored):
    model = build_family("minicpm-untied")[0]
    plain = text_logits(load_built(model, context_size=512))
    scaled = text_logits(load_built(model, context_size=512, rope=rope))
    model.set("minicpm.rope", stored)
    np.testing.assert_allclose(scaled, text_logits(load_built(model, context_size=512)), atol=TOLERANCE)
    assert np.abs(scaled - plain).max() > 0.1


def test_dynamic_ntk_starts_where_the_trained_context_ends(load_built):
    model, rope = build_family("minicpm-untied")[0], {"type": "dynamic", "factor": 4}
    plain = text_logits(load_built(model))
    np.testing.assert_allclose(text_logits(load_built(model, rope=rope)), plain, atol=TOLERANCE)
    scaled = text_logits(load_built(model, context_size=131072, rope=rope))
    model.metadata["minicpm.rope.freq_base"] = 1e6 * 5 ** (HEAD / (HEAD - 2))
    np.testing.assert_allclose(scaled, text_logits(load_built(model)), atol=TOLERANCE)


def test_rope_can_undo_a_files_own_scaling(load_built):
    model = build_family("text")[0]
    plain = text_logits(load_built(model))
    model.set("llama.rope.scaling", {"type": "linear", "factor": 4.0})
    np.testing.assert_allclose(text_logits(load_built(model, rope={"type": "none"})), plain, atol=TOLERANCE)
