"""Clients at their defaults get a typed answer about a picture from a real model.

`pip install --group clients` installs the clients that `.[test]` leaves out.
"""

from typing import Literal

import ollama
import openai
import pydantic
import pytest

from tests.cases import long
from tests.pictures import CAT
from tests.scripted import END
from tests.server.running import about, data_url

QUESTION = "What is in this picture?"
URL = data_url(CAT.read_bytes())
MESSAGES = about(URL, text=QUESTION)


class Photo(pydantic.BaseModel):
    subject: Literal["cat", "coffee", "rocket"]


@pytest.fixture
def point_clients_at(serve, monkeypatch):
    def point(model):
        url = serve(model).url
        for name, value in {
            "OPENAI_BASE_URL": f"{url}/v1",
            "OPENAI_API_KEY": "-",
            "OLLAMA_HOST": url,
        }.items():
            monkeypatch.setenv(name, value)

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return point


def with_openai_chat():
    completion = openai.OpenAI().chat.completions.parse(model="any", messages=MESSAGES, response_format=Photo)
    return completion.choices[0].message.parsed


def with_openai_responses():
    parts = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": QUESTION}]
    asked = [{"role": "user", "content": parts}]
    return openai.OpenAI().responses.parse(model="any", input=asked, text_format=Photo).output_parsed


def with_ollama():
    messages = [{"role": "user", "content": QUESTION, "images": [CAT]}]
    answer = ollama.Client().chat("any", messages, format=Photo.model_json_schema())
    return Photo.model_validate_json(answer.message.content)


def with_instructor():
    client = pytest.importorskip("instructor").from_provider("openai/any")
    return client.create(messages=MESSAGES, response_model=Photo)


def with_pydantic_ai():
    library = pytest.importorskip("pydantic_ai")
    picture = library.BinaryContent(CAT.read_bytes(), media_type="image/png")
    return library.Agent("openai:any", output_type=Photo).run_sync([QUESTION, picture]).output


def with_langchain(tool_choice="any"):
    chat = pytest.importorskip("langchain_openai").ChatOpenAI(model="any")
    (call,) = chat.bind_tools([Photo], tool_choice=tool_choice).invoke(MESSAGES).tool_calls
    return Photo(**call["args"])


OTHERS = [long(one) for one in (with_instructor, with_pydantic_ai, with_langchain)]


@pytest.mark.parametrize("ask", [with_openai_chat, with_openai_responses, with_ollama, *OTHERS])
def test_a_typed_answer_about_a_picture(point_clients_at, smolvlm, ask):
    point_clients_at(smolvlm)
    assert ask().subject == "cat"


@pytest.mark.long
def test_langchain_with_a_model_that_chooses_to_call(point_clients_at, scripted):
    """SmolVLM was not trained to, so it needs `tool_choice`."""
    call = ['<tool_call>\n{"name": "Photo", ', '"arguments": {"subject": "cat"}}\n</tool_call>', END]
    point_clients_at(scripted(["</think>", "\n\n", *call]))
    assert with_langchain(tool_choice=None).subject == "cat"
