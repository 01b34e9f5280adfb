"""`file` parts, and the requests that docling sends."""

import json
from contextlib import ExitStack

import pytest

import llamavision as lv
from llamavision._media.documents import pdfium_helpers
from tests.documents.samples import SCRIPT, endless, helpers, noisy_tiff, numbered, with_broken_page
from tests.server.running import about, encoded, picture, refusal, wait_until

PDF = numbered(3)


def with_files(*files):
    parts = [{"type": "file", "file": file} for file in files]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]


@pytest.mark.parametrize(
    ("data", "prefix", "fields"),
    [
        (PDF, "data:application/pdf;base64,", {}),
        (PDF, "", {"pages": "2-3"}),
        (numbered(2, encrypt="key"), "", {"password": "key"}),
        (noisy_tiff(2), "data:image/tiff;base64,", {}),
    ],
    ids=["a data URL", "pages", "a password", "a TIFF"],
)
def test_a_file_is_answered_as_the_library_answers_it(server, twin, data, prefix, fields):
    messages = with_files({"filename": "a.pdf", "file_data": prefix + encoded(data), **fields})
    response = server.client().chat.completions.create(model="any", messages=messages, max_tokens=4)
    expected = twin.generate("What?", lv.Document(data, **fields), max_tokens=4)
    assert response.choices[0].message.content == expected.text.removeprefix(" ")
    assert response.usage.prompt_tokens == expected.usage.prompt_tokens


@pytest.mark.parametrize(
    ("file", "code", "why"),
    [
        ({"file_id": "file-1"}, "unsupported_parameter", "file_data"),
        ({"filename": "a.pdf"}, "invalid_value", "required"),
        ({"file_data": __file__}, "invalid_image", "not valid base64"),
        ({"file_data": encoded(b"plain text")}, "invalid_image", "Save it as a PDF"),
        ({"file_data": encoded(numbered(1, encrypt="key"))}, "invalid_image", "needs a password"),
        ({"file_data": encoded(with_broken_page(3, 2))}, "invalid_image", "page 2"),
        ({"file_data": encoded(PDF), "pages": "4"}, "invalid_image", "no page 4"),
    ],
)
def test_bad_files(server, file, code, why):
    error = refusal(server.ask(with_files(file)), 400)
    assert (error.code, why in error.message) == (code, True)
    assert error.param.startswith("messages[0].content[0].file")


def test_pages_count_as_images_and_as_pixels(serve):
    file = {"file_data": encoded(PDF), "detail": "low"}
    server = serve(max_images=5)
    assert server.ask(with_files(file)).json()["usage"]["prompt_tokens_details"]["image_tokens"] == 3 * 4
    assert refusal(server.ask(with_files(file, file)), 400).code == "too_many_images"
    assert "over the limit" in refusal(serve(max_pixels=5_000_000).ask(with_files(file)), 400).message


def test_a_client_that_leaves_ends_the_drawing(serve, monkeypatch):
    monkeypatch.setattr(pdfium_helpers, "MAX_SECONDS", 1000)
    server, body = serve(), {"messages": with_files({"file_data": encoded(endless())})}
    with ExitStack() as clients:
        for _ in range(4):
            clients.enter_context(server.send_raw(json.dumps(body).encode()))
        wait_until(lambda: len(helpers()) == 2)
        assert server.ask(about(picture(0))).status_code == 200
    wait_until(lambda: server.metric("requests_total", status="499") == 4)
    wait_until(lambda: not helpers())


def test_docling_gets_its_tags(serve, scripted):
    """Its presets send these fields."""
    server = serve(scripted(SCRIPT, doctags=True))
    stop = ["</doctag>", "<|end_of_text|>"]
    for fields in [{"max_tokens": 4096, "skip_special_tokens": True}, {"max_tokens": 8192, "stop": stop}]:
        response = server.ask(about(picture(0)), model="ibm-granite/x", temperature=0.0, **fields).json()
        assert response["choices"][0]["message"]["content"].startswith("".join(SCRIPT[:-2]))
