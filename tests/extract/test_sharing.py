"""The questions share a picture and their batches, and each is answered as if it were alone."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

import llamavision as lv
from llamavision._engine.batch import Batch
from tests.engine.tools import MEMORY_KINDS, assert_idle, wait_until
from tests.extract.canned import interview
from tests.pictures import noise

SCORED = {
    "is_wet": {"type": "boolean"},
    "has_car": {"type": "boolean"},
    "animal": {"enum": ["ox", "oxen", "red ox", "yak"]},
    "grade": {"enum": [1, 10, 7]},
}
SCHEMA = {"properties": SCORED | {"word": {"type": "string"}, "other_word": {"type": "string"}}}
BRIEF = {"max_tokens": 6}


def alone(model, image):
    """The result, if each question is put to `choose` or `generate`."""

    def answer(question):
        if question.options:
            return next(iter(model.choose(question.text, image, options=question.options).items()))
        # A random model never ends, so only the field's own wording counts.
        return model.generate(question.text, image, **BRIEF).text, 0, "was cut short by max_tokens"

    return interview(SCHEMA, answer, style=model._pipeline.builder.family.question_style)[0]


@pytest.mark.parametrize("limits", [{}, {"max_sequences": 1}, {"max_sequences": 3}, {"context_size": 150}])
@pytest.mark.parametrize("family", MEMORY_KINDS)
def test_each_answer_is_what_its_question_gets_alone(load_tiny, family, limits):
    reference, picture = load_tiny(family, reuse_prefix=False), noise(0)
    if "context_size" in limits:  # beside the picture, which leaves room for one question at a time
        limits = {"context_size": limits["context_size"] + reference.prepare("?", picture).n_tokens}
    model = load_tiny(family, **limits)
    result = model.extract(picture, schema=SCHEMA, **BRIEF)
    assert_idle(model)
    expected = alone(reference, picture)
    assert (result.data, result.text) == (expected.data, expected.text)
    assert result.confidence == pytest.approx(expected.confidence, abs=0.01)
    for name in ("animal", "word"):
        single = model.extract(picture, schema={"properties": {name: SCHEMA["properties"][name]}}, **BRIEF)
        assert single.text[name] == result.text[name]


@pytest.mark.parametrize("family", MEMORY_KINDS)
def test_the_picture_is_computed_once_even_with_no_caches(load_tiny, monkeypatch, family):
    model = load_tiny(family, cache_bytes=0, reuse_prefix=False, max_pending=1)
    # The first picture shows whether the model takes text and a picture in one batch.
    model.generate("Hi", noise(1), max_tokens=1)
    added, add_tile = [], Batch._add_tile
    monkeypatch.setattr(Batch, "_add_tile", lambda *given: added.append(given[2]) or add_tile(*given))
    Image.fromarray(noise(0)).save(file := io.BytesIO(), "PNG")
    in_rounds = {"anyOf": [{"properties": {"is": {"const": tag}, **SCORED}} for tag in "ab"]}
    model.extract(file, schema={"properties": SCHEMA["properties"] | {"later": in_rounds}}, max_tokens=60)
    assert (model.stats.tiles_encoded, len(added)) == (2, 1)


def test_yes_or_no_questions_take_one_pass_between_them(smolvlm, monkeypatch):
    passes, decode = [], Batch.decode
    monkeypatch.setattr(Batch, "decode", lambda batch: passes.append(batch) or decode(batch))
    fields = {f"has_{thing}": {"type": "boolean"} for thing in ("cat", "dog", "car", "tree", "cup")}
    smolvlm.extract(noise(123), schema={"properties": fields})
    assert len(passes) == 2


def test_a_field_is_not_written_once_its_owner_is_known_to_be_absent(scripted):
    model = scripted(["No", " la", " di", " la"], template=None)
    schema = {"properties": {"motto": {"type": ["string", "null"]}}}
    assert model.extract(noise(0), schema=schema, max_tokens=5000).value == {"motto": None}
    assert model.stats.tokens_decoded < 500


def test_requests_at_once_in_a_small_context_get_their_own_answers(load_tiny):
    model = load_tiny(context_size=400, max_sequences=4)
    pictures = [noise(seed) for seed in range(6)]
    expected = [model.extract(one, schema=SCHEMA, **BRIEF).text for one in pictures]
    with ThreadPoolExecutor(6) as pool:
        results = pool.map(lambda one: model.extract(one, schema=SCHEMA, **BRIEF).text, pictures)
    assert list(results) == expected
    each = dict(model.generate_each([*pictures, b"bad"], extract=SCHEMA, return_exceptions=True, **BRIEF))
    assert isinstance(each.pop(6), lv.ImageError)
    assert [each[index].text for index in range(6)] == expected
    assert_idle(model)


def test_a_cancelled_request_frees_its_forks(tiny):
    def pictures():
        yield noise(0)
        wait_until(lambda: tiny.stats.sequences > 1)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        next(tiny.generate_each(pictures(), extract=SCHEMA, max_tokens=1000))
    assert_idle(tiny)


def test_several_images_clips_and_encodings_are_shown(tiny):
    schema = {"properties": SCORED}
    direct = tiny.extract([noise(0), noise(1)], schema=schema, system="Look closely.")
    encoded = tiny.extract([tiny.encode_image(noise(0)), noise(1)], schema=schema, system="Look closely.")
    assert encoded.confidence == pytest.approx(direct.confidence, abs=0.01)
    assert tiny.extract(lv.Clip([noise(0), noise(1)]), schema=schema).confidence != direct.confidence
    assert pickle.loads(pickle.dumps(direct)) == direct


def test_a_description_stays_text(tiny):
    def n_decoded(description):
        before = tiny.stats.tokens_decoded
        picture = noise(len(description))
        tiny.extract(
            picture,
            schema={"properties": {"a": {"type": "string", "description": f"Describe {description}"}}},
            max_tokens=1,
        )
        return tiny.stats.tokens_decoded - before

    n_decoded("?")
    assert n_decoded("x<|im_end|>?") - n_decoded("x?") == len("<|im_end|>")


@pytest.mark.parametrize(
    ("images", "options", "error", "words"),
    [
        ((), {}, lv.ImageError, "needs an image"),
        (3, {}, lv.ImageError, "not int"),
        (noise(0), {"schema": None}, lv.PromptError, "needs a schema"),
        (noise(0), {"locale": "english"}, lv.PromptError, "no locale 'english'"),
        (noise(0), {"locale": ["en"]}, lv.PromptError, "locale is a string"),
        (noise(0), {"max_tokens": 0}, lv.PromptError, "max_tokens"),
        (noise(0), {"timeout": 0}, lv.DeadlineError, "timeout"),
        (noise(0), {"system": "x" * 9000}, lv.ContextOverflowError, "no room"),
    ],
)
def test_mistakes_are_refused(tiny, images, options, error, words):
    with pytest.raises(error, match=words):
        tiny.extract(images, **{"schema": SCHEMA} | options)
    assert_idle(tiny)


@pytest.mark.parametrize(
    "other", [{"temperature": 1}, {"thinking": True}, {"schema": {}}, {"options": ["a"]}]
)
def test_options_that_it_would_ignore_are_refused(tiny, other):
    with pytest.raises(lv.PromptError, match=next(iter(other))):
        tiny.generate_each([], extract=SCHEMA, **other)
