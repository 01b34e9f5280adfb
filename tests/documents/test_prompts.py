"""Documents and pages, wherever an image is accepted."""

import numpy as np
import pytest

import llamavision as lv
from tests.documents.samples import drawn, numbered, with_broken_page

# A square page, which the tiny model takes at 128 px.
PDF = drawn("one", "two", "three", size=(256, 256))
ASK = {"max_tokens": 4, "logprobs": True}


@pytest.fixture
def document():
    return lv.Document(PDF)


@pytest.fixture
def pixels():
    return [lv.read_image(page) for page in lv.Document(PDF, dpi=36)]


def scores(reply):
    return pytest.approx([one.logprob for one in reply.logprobs], abs=1e-3)


def test_a_page_is_drawn_at_the_size_that_the_model_takes(tiny, document, pixels):
    def embeddings(image):
        return tiny.encode_image(image).embeddings

    assert np.array_equal(embeddings(document[1]), embeddings(pixels[1]))
    assert not np.array_equal(embeddings(document[1]), embeddings(lv.read_image(document[1])))
    at_50_dpi = lv.Document(PDF, pages=2, dpi=50)
    assert np.array_equal(embeddings(at_50_dpi), embeddings(lv.read_image(at_50_dpi)))
    with pytest.raises(lv.ImageError, match="has 3 pages"):
        tiny.encode_image(document)


def test_every_form_of_prompt_takes_a_document(tiny, document, pixels):
    expected = [one.logprob for one in tiny.generate("What?", pixels, **ASK).logprobs]
    typed = [{"type": "image", "image": document}, {"type": "text", "text": "What?"}]
    replies = [
        tiny.generate("What?", document, **ASK),
        tiny.generate("What?", [document[0], *document[1:]], **ASK),
        tiny.generate([document, "What?"], **ASK),
        tiny.generate([{"role": "user", "content": typed}], **ASK),
        tiny.generate(tiny.prepare("What?", [document]), **ASK),
        tiny.stream("What?", document, timeout=60, **ASK).reply,
        tiny.chat().ask("What?", document, **ASK),
        *tiny.generate_batch([("What?", document)], **ASK),
    ]
    assert all(scores(reply) == expected for reply in replies)
    chosen = tiny.choose("What?", document, options=["Yes", "No"])
    assert chosen == pytest.approx(tiny.choose("What?", pixels, options=["Yes", "No"]), abs=1e-3)


def test_watching_a_document(tiny, document):
    assert len(list(tiny.watch(document, "What?", max_tokens=1))) == 3


def test_a_conversation_outlasts_the_file(tiny, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(PDF)
    chat = tiny.chat()
    first = chat.ask("What?", lv.Document(path), max_tokens=2)
    path.unlink()
    assert chat.ask("And?", max_tokens=2).usage.cached_tokens >= first.usage.prompt_tokens
    assert tiny.chat().ask(chat.messages[:1], max_tokens=2).tokens == first.tokens


def test_a_long_document_is_counted_and_refused_without_drawing_it_all(load_tiny, monkeypatch):
    model, drawings, render = load_tiny(context_size=512), [], lv.Page._render
    monkeypatch.setattr(lv.Page, "_render", lambda *given: drawings.append(given) or render(*given))
    with pytest.raises(lv.ContextOverflowError, match=f"{200 * 13 * 4:,} from images"):
        model.generate("What?", lv.Document(numbered(200)))
    assert len(drawings) < 10


def test_a_broken_page_fails_the_request(tiny):
    with pytest.raises(lv.ImageError, match="page 2"):
        tiny.generate("What?", lv.Document(with_broken_page(3, 2)))


@pytest.mark.parametrize(
    "family", ["qwen3-vl", "llava-1.5", "llava-1.6", "minicpm-v-2.6", "gemma4", "internvl"]
)
def test_each_family_gives_a_page_the_tokens_of_its_picture(load_tiny, family):
    model, page = load_tiny(family), lv.Document(numbered(1, size=(200, 300)))[0]
    reply = model.generate("What?", page, max_tokens=1)
    assert reply.usage.prompt_tokens == model.prepare("What?", lv.read_image(page)).n_tokens
