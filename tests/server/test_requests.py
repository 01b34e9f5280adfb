"""What a request may hold, and what it is told if it may not."""

import json
from typing import get_type_hints

import numpy as np
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from tests.server.routes import RESPONSES
from tests.server.running import CHAT, COUNT, HELLO, about, data_url, picture, png, refusal

JSON = {"content-type": "application/json"}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n": 0}, "n"),
        ({"n": 33}, "n"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"mirostat": 2}, "mirostat"),
        ({"images": ["AAAA"]}, "images"),
        ({"ignore_eos": True}, "ignore_eos"),
        ({"repeat_penalty": 1.2, "repeat_last_n": 8}, "repeat_last_n"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"repetition_penalty": 2, "repeat_penalty": 3}, "repetition_penalty"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"reasoning_effort": "utmost"}, "reasoning_effort"),
        (
            {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high"}},
            "reasoning_effort",
        ),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"thinking": False}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": []}, "chat_template_kwargs"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [HELLO[0] | {"reasoning_content": "Hm."}]}, "messages[0].reasoning_content"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "function", "content": "4"}]}, "messages[0].role"),
        ({"messages": [HELLO[0] | {"images": ["AAAA"]}]}, "messages[0].images"),
        ({"messages": [HELLO[0] | {"tool_calls": [{"function": {"name": "f"}}]}]}, "messages[0].tool_calls"),
        ({"messages": [{"role": "user", "content": [{"type": "song"}]}]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content[0].file"),
        ({"messages": about(picture(0), detail="best")}, "messages[0].content[0].image_url.detail"),
        ({"messages": HELLO + about(picture(0), data_url(b"text"))}, "messages[1].content[1].image_url"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(server, fields, param):
    error = refusal(server.ask(**fields), 400)
    assert (error.param, error.type) == (param, "invalid_request_error")
    assert error.message.startswith(param)


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_that_cannot_be_enforced_is_a_400(server, stream):
    wanted = {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}
    assert "schema" in refusal(server.ask(response_format=wanted, stream=stream), 400).message


def test_fields_that_ask_for_nothing_change_nothing(server):
    nulls = {name: None for name in get_type_hints(CompletionCreateParamsStreaming) if name != "messages"}
    neutral = {
        "n": 1,
        "tools": [],
        "tool_choice": "auto",
        "user": "a",
        "store": False,
        "metadata": {"a": "b"},
    }
    neutral |= {"stop": [], "logit_bias": {}, "response_format": {"type": "text"}, "model": "gpt-4o"}
    neutral |= {"keep_alive": "5m", "cache_prompt": True, "mirostat": 0, "context_size": 8192}
    answers = [server.ask(**fields | {"max_tokens": 9}).json()["choices"] for fields in ({}, nulls, neutral)]
    assert answers[0] == answers[1] == answers[2]


@pytest.mark.parametrize(
    "fields", [{"content": None}, {"reasoning_content": None}, {"reasoning_content": ""}, {"anything": None}]
)
def test_an_earlier_answer_as_clients_send_it_back(server, twin, fields):
    answer = {"role": "assistant", "content": ""}
    counts = server.http.post(COUNT, json={"messages": [*HELLO, answer | fields, *HELLO]}).json()
    assert counts["input_tokens"] == twin.prepare([*HELLO, answer, *HELLO]).n_tokens


def test_other_servers_fields(serve, load_tiny):
    model = load_tiny(context_size=600)
    server = serve(model)
    assert server.ask(max_tokens=-1).json()["usage"]["total_tokens"] == 600
    assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 600
    plain, ours, theirs = (
        server.ask(max_tokens=40, **fields).json()["choices"]
        for fields in ({}, {"repeat_penalty": 9}, {"repetition_penalty": 9})
    )
    assert plain != ours == theirs
    assert server.ask(max_tokens=40, repeat_penalty=9, repeat_last_n=0).json()["choices"] == plain
    assert server.ask(max_tokens=None, n_predict=3).json()["usage"]["completion_tokens"] == 3
    schema, as_json = {"json_schema": {"const": 17}}, {"response_format": {"type": "json_object"}}
    for constraint in ({"grammar": 'root ::= "17"'}, schema, schema | as_json):
        assert server.ask(max_tokens=9, **constraint).json()["choices"][0]["message"]["content"] == "17"


def test_the_default_limit_on_images(server):
    assert server.http.post(COUNT, json={"messages": about(*[picture(0)] * 1024)}).status_code == 200
    assert refusal(server.ask(about(*[picture(0)] * 1025)), 400).code == "too_many_images"


def test_an_ignored_field_is_logged_once_and_without_its_value(serve, log):
    server, fields = serve(), {"temprature": "zanzibar", "stream_options": {"usage": True}, "a\nb": 1}
    for _ in range(2):
        assert server.ask([HELLO[0] | {"mood": "zanzibar"}] * 2, **fields).status_code == 200
        answer = server.http.post(
            RESPONSES, json={"input": "?", "max_output_tokens": 1, "tools": [{"type": "web_search"}]}
        )
        assert answer.json()["tools"] == []
    assert [line for line in log.messages if line.startswith("Ignoring")] == [
        "Ignoring the field messages[].mood.",
        "Ignoring the field temprature.",
        "Ignoring the field stream_options.usage.",
        "Ignoring the field with an odd name.",
        "Ignoring a tool of the type web_search.",
    ]
    assert "zanzibar" not in log.text


def test_each_kind_of_refusal_is_logged_once_with_its_flag(serve, log):
    server = serve(max_images=1, max_pixels=2000, max_body_bytes=50_000)
    for _ in range(2):
        server.ask(headers={"host": "vision.test:8000"})
        server.ask(headers={"origin": "https://other.test"})
        server.ask(about(picture(0), picture(1)))
        server.ask(about(picture(0, 64, 64)))
        server.ask(about(f"{server.url}/zanzibar.png"))
        server.ask(about(text="zanzibar" * 1000))
        server.ask(about(text="zanzibar" * 9000))
    flags = [line.partition("see ")[2] for line in log.messages if line.startswith("Refused")]
    limits = ["--max-images.", "--max-pixels.", "--image-host.", "--context-size.", "--max-body-bytes."]
    assert flags == ["--allow-host vision.test.", "--allow-origin.", *limits]
    assert "zanzibar" not in log.text


def test_a_whole_number_may_have_a_point(server):
    assert server.ask(max_tokens=3.0, seed=1.0).json()["usage"]["completion_tokens"] == 3
    assert refusal(server.ask(max_tokens=3.5), 400).param == "max_tokens"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_as_windows_tools_save_it(server, twin, encoding):
    messages = [{"role": "user", "content": "Qu'est-ce que ça ? 猫"}]
    body = json.dumps({"messages": messages}, ensure_ascii=False, indent=2).replace("\n", "\r\n")
    response = server.http.post(COUNT, content=body.encode(encoding), headers=JSON)
    assert response.json()["input_tokens"] == twin.prepare(messages).n_tokens


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"seed": NaN}', b"[" * 100_000], ids=lambda body: repr(body[:16])
)
def test_a_body_that_is_no_json_object(server, body):
    assert refusal(server.http.post(CHAT, content=body, headers=JSON), 400).code == "invalid_json"


def test_unknown_routes_and_methods_have_the_same_shape(server):
    assert CHAT in refusal(server.http.post("/chat/completions", json={}), 404).message
    response = server.http.get(CHAT)
    assert (refusal(response, 405).code, response.headers["allow"]) == ("unknown_route", "POST")


def test_counting_runs_no_model(serve, tiny):
    counts = serve(tiny).http.post(COUNT, json={"messages": about(picture(0))}).json()
    assert (counts["image_tokens"], counts["context_size"]) == (4, tiny.context_size)
    assert (tiny.stats.tiles_encoded, tiny.stats.tokens_decoded) == (0, 0)


def test_a_text_only_model_refuses_pictures(serve, load_tiny):
    server = serve(load_tiny("text"))
    assert server.ask().status_code == 200
    assert "only text" in refusal(server.ask(about(picture(0))), 400).message


def test_the_limit_on_images(serve):
    server = serve(max_images=2)
    assert server.ask(about(picture(0), picture(1))).status_code == 200
    assert refusal(server.ask(about(picture(0)) * 3), 400).code == "too_many_images"


def test_the_limit_on_pixels_is_for_a_requests_images_together(serve):
    server = serve(max_pixels=2 * 32 * 32)
    assert server.ask(about(picture(0), picture(1))).status_code == 200
    error = refusal(server.ask(about(picture(0), picture(1, 33, 32))), 400)
    assert (error.param, error.code) == ("messages[0].content[1].image_url", "invalid_image")


def test_a_small_file_of_a_vast_picture_is_refused_by_default(server):
    blank = png(np.zeros((8001, 8000), bool))
    assert len(blank) < 100_000
    assert "64,000,000 pixels" in refusal(server.ask(about(data_url(blank))), 400).message


def test_the_limit_on_bytes_needs_no_content_length(serve):
    body = json.dumps({"messages": HELLO}).encode()
    server = serve(max_body_bytes=len(body))
    assert server.http.post(COUNT, content=iter([body]), headers=JSON).status_code == 200
    refusal(server.http.post(COUNT, content=iter([body, b" "]), headers=JSON), 413)


def test_a_declared_length_is_refused_before_the_body_comes(server):
    with server.send_raw(b"", length=1 << 30) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_client_that_closes_after_each_request_still_gets_its_refusal(serve):
    with serve(max_body_bytes=1000).send_raw(bytes(20 << 20), "Connection: close") as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_bodies_that_are_costly_for_their_size(server):
    assert "characters" in refusal(server.ask(about(text="x" * 1_000_001)), 413).message
    assert "values" in refusal(server.ask(metadata=[[]] * 300_000), 413).message
