"""Ollama's API, through its own client."""

import json

import ollama
import pydantic
import pytest

from tests.pictures import CAT
from tests.scripted import BOTH, LOOK, WEATHER
from tests.server.running import HELLO, Sighting

TOOLS = [{"type": "function", "function": function} for function in (WEATHER, LOOK)]


def client(server):
    return ollama.Client(server.url, trust_env=False)


def test_chat_and_generate_give_the_librarys_answer(server, twin):
    shared = {"temperature": 0.5, "repeat_penalty": 1.05, "presence_penalty": 0.3, "seed": 3}
    reply = twin.generate("What?", CAT, system="Be brief.", max_tokens=12, **shared)
    fields = {"options": shared | {"num_predict": 12, "num_ctx": 8192}, "keep_alive": "-1s", "logprobs": True}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What?", "images": [CAT]},
    ]
    api = client(server)
    for stream in (False, True):
        chat = api.chat("any", messages, stream=stream, **fields)
        generated = api.generate("any", "What?", system="Be brief.", images=[CAT], stream=stream, **fields)
        for pieces in (list(one) if stream else [one] for one in (chat, generated)):
            text = "".join(one.message.content if "message" in one else one.response for one in pieces)
            assert text == reply.text.removeprefix(" ")
            assert [one.done for one in pieces] == [False] * (len(pieces) - 1) + [True]
            assert sum(len(one.logprobs or ()) for one in pieces) == 12
            last = pieces[-1]
            assert (last.done_reason, last.prompt_eval_count, last.eval_count) == (
                "length",
                reply.usage.prompt_tokens,
                12,
            )
            assert last.total_duration > last.eval_duration > 0


def test_format_gives_a_typed_answer(server):
    answer = client(server).generate("any", "What?", images=[CAT], format=Sighting.model_json_schema())
    assert Sighting.model_validate_json(answer.response)
    answer = client(server).chat("any", HELLO, format="json", options={"num_predict": 1})
    assert answer.message.content.startswith("{")


def test_format_allows_only_the_listed_keys(server):
    class Sightings(pydantic.BaseModel):
        seen: list[Sighting] = pydantic.Field(min_length=1, max_length=2)

    for seed in range(5):
        options = {"temperature": 9, "seed": seed}
        text = (
            client(server)
            .generate("any", "?", format=Sightings.model_json_schema(), options=options)
            .response
        )
        assert json.loads(text) == Sightings.model_validate_json(text).model_dump()


@pytest.mark.parametrize(
    ("think", "thinking"), [(None, "Hm so."), (True, "Hm so."), ("high", "Hm so."), (False, "")]
)
def test_thinking_and_calls_whole_or_streamed(caller, think, thinking):
    api = client(caller)
    for pieces in (
        [api.chat("any", HELLO, tools=TOOLS, think=think)],
        list(api.chat("any", HELLO, tools=TOOLS, think=think, stream=True)),
    ):
        messages = [piece.message for piece in pieces]
        assert "".join(message.thinking or "" for message in messages) == thinking
        assert "".join(message.content for message in messages) == "Let me check."
        calls = [call.function for message in messages for call in message.tool_calls or ()]
        assert ([(call.name, call.arguments) for call in calls], pieces[-1].done_reason) == (BOTH, "stop")


def test_a_call_that_is_cut_short_is_never_sent(caller):
    pieces = list(client(caller).chat("any", HELLO, tools=TOOLS, options={"num_predict": 11}, stream=True))
    assert ({piece.message.tool_calls for piece in pieces}, pieces[-1].done_reason) == ({None}, "length")


def test_functions_as_tools_and_results_with_no_ids(caller):
    def weather(city: str | int):
        """The weather."""

    def look(zoom: int | None = None):
        """Look closer."""

    api, tools = client(caller), [weather, look]
    first = api.chat("any", HELLO, tools=tools)
    assert [(call.function.name, call.function.arguments) for call in first.message.tool_calls] == BOTH
    results = [{"role": "tool", "content": "Rain."}, {"role": "tool", "tool_name": "look", "images": [CAT]}]
    assert (
        api.chat("any", [*HELLO, first.message, *results], tools=tools).prompt_eval_count
        > first.prompt_eval_count
    )


def test_numbers_that_turn_a_setting_off(serve, load_tiny):
    api, options = client(serve(load_tiny(context_size=600))), {"num_predict": -1, "top_k": -1, "seed": -1}
    one, other = (api.generate("any", "?", options=options | {"temperature": 1}) for _ in range(2))
    # A sampled answer may end by chance, and a greedy one never does.
    greedy = api.generate("any", "?", options=options | {"temperature": 0, "repeat_penalty": 1.5})
    assert greedy.prompt_eval_count + greedy.eval_count == 600
    assert one.response != other.response


def test_no_prompt_only_loads_the_model(server):
    assert client(server).generate("any").done_reason == client(server).chat("any", []).done_reason == "load"


def test_the_model_is_listed_and_described(server, twin, serve, load_tiny, caller):
    (listed,) = client(server).list().models
    assert listed.model == twin.files.model.stem
    assert listed.size == twin.files.model.stat().st_size + twin.files.mmproj.stat().st_size
    shown = client(server).show(listed.model)
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 4096
    assert shown.capabilities == ["completion", "tools", "vision"]
    assert client(serve(load_tiny("text"))).show("any").capabilities == ["completion", "tools"]
    assert "thinking" in client(caller).show("any").capabilities
    assert server.http.get("/api/version").json()["version"].count(".") == 2


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"options": {"typical_p": 0.5}}, "options.typical_p"),
        ({"options": {"temperature": -1}}, "options.temperature"),
        ({"context": [1, 2]}, "context"),
        ({"raw": True}, "raw"),
        ({"images": [b"no picture"]}, r"images\[0\]"),
    ],
)
def test_what_cannot_be_honoured_is_named(server, fields, named):
    with pytest.raises(ollama.ResponseError, match=f"^{named}: ") as caught:
        client(server).generate("any", "?", **fields)
    assert caught.value.status_code == 400


def test_an_image_is_never_a_path_or_an_address(server):
    for image in (str(CAT), f"{server.url}/health"):
        response = server.http.post("/api/generate", json={"prompt": "?", "images": [image]})
        assert (response.status_code, "base64" in response.json()["error"]) == (400, True)
