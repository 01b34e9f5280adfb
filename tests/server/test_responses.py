"""The Responses API, through the official client."""

import json

import pytest

import llamavision as lv
from tests.documents.samples import numbered
from tests.scripted import BOTH, END, LOOK, WEATHER
from tests.server.routes import RESPONSES
from tests.server.running import Sighting, about, encoded, picture, refusal

TOOLS = [{"type": "function", **function} for function in (WEATHER, LOOK)]


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "input_text", "text": "What is this?"}]}]


def image(seed):
    return {"type": "input_image", "image_url": picture(seed), "detail": "auto"}


def whole_and_streamed(server, **fields):
    """Two responses, and the second one's events."""
    create, fields = server.client().responses.create, {"model": "any", "input": "Hello"} | fields
    events = list(create(stream=True, **fields))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return create(**fields), events[-1].response, events


def test_a_picture_and_instructions_give_the_librarys_answer(server, twin):
    fields = {"input": asking(image(1)), "instructions": "Be brief."}
    reply = twin.generate(about(picture(1)), system="Be brief.", max_tokens=12)
    *responses, events = whole_and_streamed(server, max_output_tokens=12, top_logprobs=2, **fields)
    for response in responses:
        assert response.output_text == reply.text.removeprefix(" ")
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert (response.usage.input_tokens, response.usage.output_tokens) == (reply.usage.prompt_tokens, 12)
        assert [len(entry.top_logprobs) for entry in response.output[0].content[0].logprobs] == [2] * 12
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == response.output_text
    assert server.client().responses.input_tokens.count(**fields).input_tokens == reply.usage.prompt_tokens


def test_a_file_shows_its_pages(server, twin):
    pdf = numbered(2)
    file = {
        "type": "input_file",
        "filename": "a.pdf",
        "file_data": f"data:application/pdf;base64,{encoded(pdf)}",
    }
    response = server.client().responses.create(model="any", input=asking(file), max_output_tokens=1)
    assert response.usage.input_tokens == twin.prepare("What is this?", lv.Document(pdf)).n_tokens


def test_structured_output_whole_and_with_the_stream_helper(server):
    responses, fields = server.client().responses, {"model": "any", "input": asking(image(0))}
    parsed = responses.parse(text_format=Sighting, **fields).output_parsed
    with responses.stream(text_format=Sighting, **fields) as stream:
        assert stream.get_final_response().output_parsed == parsed
    assert isinstance(parsed, Sighting)


def test_reasoning_text_and_calls_are_items(caller):
    *responses, events = whole_and_streamed(caller, tools=TOOLS)
    for response in responses:
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Hm so.", "Let me check.")
        assert [(call.name, json.loads(call.arguments)) for call in calls] == BOTH
        assert {response.status, *(item.status for item in response.output)} == {"completed"}
        assert response.usage.output_tokens_details.reasoning_tokens == 3

    def of_text(kind):
        return ["content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done"]

    of_call = ["function_call_arguments.delta", "function_call_arguments.done"]
    items = [of_text("reasoning_text"), of_text("output_text"), of_call, of_call]
    expected = [kind for item in items for kind in ("output_item.added", *item, "output_item.done")]
    kinds = [event.type.removeprefix("response.") for event in events]
    kinds = [kind for number, kind in enumerate(kinds) if not number or kind != kinds[number - 1]]
    assert kinds == ["created", "in_progress", *expected, "completed"]
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output


def test_the_output_goes_back_as_input_with_the_results(caller):
    client = caller.client()
    output = client.responses.create(model="any", input="Hello", tools=TOOLS).output
    ids, hello = [item.call_id for item in output[2:]], {"role": "user", "content": "Hello"}
    results = [
        {"type": "function_call_output", "call_id": call_id, "output": content}
        for call_id, content in zip(ids, ["Rain.", asking(image(0))[0]["content"]], strict=True)
    ]
    counted = client.responses.input_tokens.count(input=[hello, *output, *results], tools=TOOLS)

    tools = [{"type": "function", "function": function} for function in (WEATHER, LOOK)]
    message = client.chat.completions.create(model="any", messages=[hello], tools=tools).choices[0].message
    messages = [hello, message, {"role": "tool", "content": "Rain."}, about(picture(0))[0] | {"role": "tool"}]
    usage = client.chat.completions.create(model="any", messages=messages, tools=tools).usage
    assert (counted.input_tokens, counted.image_tokens) == (
        usage.prompt_tokens,
        usage.prompt_tokens_details.image_tokens,
    )


def test_a_call_that_is_cut_short_is_not_in_the_output(caller):
    *responses, events = whole_and_streamed(caller, tools=TOOLS, max_output_tokens=11)
    for response in responses:
        assert (response.status, [item.type for item in response.output]) == (
            "incomplete",
            ["reasoning", "message"],
        )
    assert [event for event in events if "function_call" in event.model_dump_json()] == []


def test_an_empty_answer_is_still_a_message(serve, scripted):
    *responses, _ = whole_and_streamed(serve(scripted([END])), reasoning={"effort": "none"})
    assert [[(item.type, item.content[0].text) for item in one.output] for one in responses] == [
        [("message", "")]
    ] * 2


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"stop": ["."]}, "stop"),
        ({"input": [{"role": "user", "content": "?", "images": ["AAAA"]}]}, "input[0].images"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ({"input": asking({"type": "input_image", "file_id": "a"})}, "input[0].content[0].file_id"),
        ({"input": asking({"type": "input_file", "file_url": "/etc/hostname"})}, "input[0].content[0]"),
        ({"input": "x" * 9000}, "input"),
    ],
)
def test_what_cannot_be_honoured_is_named(server, fields, param):
    assert refusal(server.http.post(RESPONSES, json={"input": "Hello"} | fields), 400).param == param
