"""How a model learns of a response's schema: it is shown it, or it is asked for the fields one by one."""

import datetime
import json

import pydantic
import pytest

from llamavision._tasks.extract.form import Form
from llamavision._tasks.extract.pinning import _pinned_root, _without_json
from llamavision.server import create_app
from tests.extract.canned import by_words, findings
from tests.pictures import receipt
from tests.scripted import END
from tests.server.running import CHAT, COUNT, HELLO, Sighting, about, data_url, picture, png, refusal


def request(schema, messages=None, **fields):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    return {"messages": messages or about(picture(0)), "response_format": form, **fields}


def content(response):
    return json.loads(response.json()["choices"][0]["message"]["content"])


def fields(**properties):
    return {"properties": properties, "required": list(properties), "additionalProperties": False}


DATED = fields(day={"type": "string", "format": "date"}, note={"type": "string"})


@pytest.mark.parametrize("family", ["qwen2-vl", "mllama"])
def test_a_model_that_follows_schemas_is_shown_it_and_the_count_of_tokens_says_so(serve, load_tiny, family):
    server, schema = serve(model := load_tiny(family)), Sighting.model_json_schema()
    shown = f"What is this?\n\nAnswer with JSON that fits this schema:\n{json.dumps(schema, separators=',:')}"
    expected = model.prepare(about(picture(0), text=shown)).n_tokens
    assert server.http.post(COUNT, json=request(schema)).json()["input_tokens"] == expected
    assert (
        server.http.post(CHAT, json=request(schema, max_tokens=1)).json()["usage"]["prompt_tokens"]
        == expected
    )


def test_smolvlm_is_asked_field_by_field_and_streams_the_values(serve, scripted):
    model = scripted(["03/04", "/2025", END], template=None, family="smolvlm-fast")
    server, expected = serve(model, locale="en-GB"), {"day": "2025-04-03", "note": "03/04/2025"}
    response = server.http.post(CHAT, json=request(DATED))
    assert content(response) == expected
    assert response.json()["usage"]["prompt_tokens"] == model.prepare(about(picture(0))).n_tokens
    chunks = list(server.client().chat.completions.create(model="any", **request(DATED, stream=True, n=2)))
    for index in range(2):
        pieces = (one.delta.content or "" for chunk in chunks for one in chunk.choices if one.index == index)
        assert json.loads("".join(pieces)) == expected
    assert model.stats.tiles_encoded == 1


def test_a_value_that_could_only_be_guessed_is_an_error_that_names_the_remedy(serve, scripted):
    server = serve(model := scripted(["03/04", "/2025", END], template=None, family="smolvlm-fast"))
    error = refusal(server.http.post(CHAT, json=request(DATED)), 422)
    assert error.code == "unread_field"
    assert "could be 3 April or 4 March. Pass --locale" in error.message
    assert (
        "more than one"
        in refusal(server.http.post(CHAT, json=request(fields(a={"type": "number"}))), 422).message
    )
    cut = server.http.post(CHAT, json=request(DATED, max_tokens=1))
    assert cut.json()["choices"][0]["finish_reason"] == "length"
    with pytest.raises(ValueError, match="no locale"):
        create_app(model, locale="british")


def test_a_schema_with_no_fields_is_answered_as_any_other(server):
    assert content(server.http.post(CHAT, json=request({"enum": [7, 8]}))) in (7, 8)
    refusal(server.http.post(CHAT, json=request(fields(a={"not": {"const": 1}}))), 400)


def test_what_was_read_is_pinned_and_what_was_not_keeps_its_own_schema():
    line = fields(name={"type": "string"}, price={"type": "number"})
    schema = fields(
        lines={"type": "array", "items": line},
        tip={"type": ["number", "null"]},
        paid={"type": "string", "format": "date-time"},
        code={"type": "integer"},
        motto={"$ref": "#/$defs/short"},
    ) | {"$defs": {"short": {"type": "string", "maxLength": 2}}}
    schema["properties"]["extra"] = {"type": "integer"}
    answers = {
        "any tip": "yes",
        "tip": "Some",
        "price of the Tea": "2",
        "extra": "Many",
        "Milk": "1.20",
        "item": "Milk, Tea",
        "motto": "Long",
    }
    found, _ = findings(Form(schema), by_words(answers | {"paid": "5 May 2024 14:05", "code": "9" * 20}))
    lines, tip, paid, code, motto = _pinned_root(found)["properties"].values()
    prices = [item["properties"]["price"] for item in lines["prefixItems"]]
    assert prices == [{"const": 1.2}, {"const": 2}]
    assert (tip, paid, code) == ({"const": None}, {"const": "2024-05-05T14:05:00"}, {"type": "integer"})
    assert motto == {"type": "string", "maxLength": 2}


@pytest.mark.parametrize(
    ("text", "context"),
    [
        ("Answer as JSON.", "Answer as text."),
        (f"Fit {json.dumps(DATED)}, for a shop in Leeds.", "Fit , for a shop in Leeds."),
        ('Codes: ```json {"A1": ["mug"], "B": {"C": 2}}```', "Codes:  A1: mug, B: C: 2"),
        ('Is {x} in "package.json"? :-} {', 'Is {x} in "package.json"? :-} {'),
    ],
)
def test_the_questions_context_keeps_the_requests_words_but_not_its_json(text, context):
    assert _without_json(text) == context


class Line(pydantic.BaseModel):
    name: str
    price: float


class Receipt(pydantic.BaseModel):
    date: datetime.date
    total: float
    lines: list[Line]


@pytest.mark.parametrize(
    "text",
    [
        "Read this receipt.",
        f"Answer with JSON that fits this schema: {json.dumps(Receipt.model_json_schema())}",
    ],
    ids=["plain", "with the schema pasted"],
)
def test_openais_client_gets_a_receipt_from_a_real_model(serve, smolvlm, text):
    url = data_url(
        png(receipt("Date: 23-Nov-24", "Cheese     $12.40", "Green tea     $3.15", "Total: $15.55"))
    )
    messages = about(url, text=text)
    answer = (
        serve(smolvlm)
        .client()
        .chat.completions.parse(model="any", messages=messages, response_format=Receipt)
    )
    lines = [Line(name="Cheese", price=12.4), Line(name="Green tea", price=3.15)]
    assert answer.choices[0].message.parsed == Receipt(
        date=datetime.date(2024, 11, 23), total=15.55, lines=lines
    )


LETTERS = fields(tags={"type": "array", "items": {"enum": [*"ab"]}, "uniqueItems": True})


def test_a_set_has_no_repeats_in_an_answer_or_in_a_call(serve, scripted):
    repeated, expected = json.dumps({"tags": [*"aba"]}), {"tags": [*"ab"]}
    server, asked = serve(scripted([repeated, END])), request(LETTERS, HELLO, reasoning_effort="none")
    assert content(server.http.post(CHAT, json=asked)) == expected
    chunks = server.client().chat.completions.create(model="any", stream=True, **asked)
    assert json.loads("".join(chunk.choices[0].delta.content or "" for chunk in chunks)) == expected

    call = f'\n{{"name": "tag", "arguments": {repeated}}}\n</tool_call>'
    tools = [{"type": "function", "function": {"name": "tag", "parameters": LETTERS}}]
    response = serve(scripted(["<tool_call>", call, END])).ask(
        tools=tools, reasoning_effort="none", max_tokens=9
    )
    (made,) = response.json()["choices"][0]["message"]["tool_calls"]
    assert json.loads(made["function"]["arguments"]) == expected
