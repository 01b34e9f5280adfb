"""Clients learn nothing of each other from the caches, and get whole answers unless a limit is set."""

import json
import subprocess

import httpx2
import pytest

from llamavision.server import create_app
from tests.scripted import LOOP
from tests.server.routes import RESPONSES
from tests.server.running import CHAT, HELLO, about, in_process, picture, serve_command
from tests.systems import needs_second_loopback


@pytest.fixture
def model(load_tiny):
    """Its template gives an answer back just as it was written, so all of a turn can be reused."""
    return load_tiny("qwen2-vl")


def two_turns(model, clients):
    """Each client's cached tokens and newly encoded tiles, in the same first turn and then in its second."""
    found, histories = [], [about(picture(0)) for _ in clients]
    for _ in range(2):
        for (http, request), history in zip(clients, histories, strict=True):
            before = model.stats.tiles_encoded
            body = {"messages": history, "max_tokens": 3, "logit_bias": {str(model.tokenize("a")[0]): 100}}
            answer = http.post(
                CHAT, json=body | request.get("json", {}), headers=request.get("headers")
            ).json()
            found.append((answer["usage"], model.stats.tiles_encoded - before))
            history += [answer["choices"][0]["message"], {"role": "user", "content": "Why?"}]
    return found


def assert_apart(turns):
    first, second = turns[: len(turns) // 2], turns[len(turns) // 2 :]
    for (usage, n_tiles), (later, n_later_tiles) in zip(first, second, strict=True):
        assert (usage["prompt_tokens_details"]["cached_tokens"], n_tiles) == (0, 1)
        # All of the first turn is reused but its last token, which was never computed.
        assert (later["prompt_tokens_details"]["cached_tokens"], n_later_tiles) == (
            usage["total_tokens"] - 1,
            0,
        )


@pytest.mark.parametrize("field", ["user", "safety_identifier", "prompt_cache_key", "cache_salt"])
def test_clients_that_name_themselves_share_no_cache(serve, model, field):
    http = serve(model).http
    assert_apart(two_turns(model, [(http, {"json": {field: name}}) for name in ("one", "two", None)]))


@needs_second_loopback
def test_clients_at_two_addresses_share_no_cache_even_if_one_claims_to_be_the_other(serve, model):
    server = serve(model)
    with httpx2.Client(
        base_url=server.url, transport=httpx2.HTTPTransport(local_address="127.0.0.2")
    ) as other:
        named = {"json": {"user": "one"}}
        proxied = [named | {"headers": {"X-Forwarded-For": f"127.0.0.{number}"}} for number in (2, 3)]
        assert_apart(two_turns(model, [(other, named), *((server.http, one) for one in [named, *proxied])]))


BODIES = {
    CHAT: {"messages": HELLO},
    RESPONSES: {"input": "Hello"},
    "/api/chat": {"messages": HELLO, "stream": False},
    "/api/generate": {"prompt": "Hello", "stream": False},
}


def limited(route, n_tokens):
    names = {CHAT: "max_tokens", RESPONSES: "max_output_tokens"}
    limit = {names[route]: n_tokens} if route in names else {"options": {"num_predict": n_tokens}}
    return BODIES[route] | limit


def ending(server, route, body):
    """The answer's number of tokens, and what the protocol says of its end."""
    answer = server.http.post(route, json=body).json()
    if route == CHAT:
        choice = answer["choices"][0]
        return (
            answer["usage"]["completion_tokens"],
            choice["finish_reason"],
            choice.get("native_finish_reason"),
        )
    if route == RESPONSES:
        return answer["usage"]["output_tokens"], answer["status"], answer.get("native_finish_reason")
    return answer["eval_count"], answer["done_reason"]


@pytest.mark.parametrize("route", BODIES)
def test_every_protocol_keeps_clients_apart(serve, load_tiny, route):
    model = load_tiny(speculate=False)
    server, costs = serve(model), []
    for user in "aba":
        before = model.stats.tokens_decoded
        assert server.http.post(route, json=limited(route, 1) | {"user": user}).status_code == 200
        costs.append(model.stats.tokens_decoded - before)
    assert costs[0] == costs[1] > costs[2] == 1


@pytest.mark.parametrize("route", BODIES)
def test_a_loop_is_stopped_and_a_cap_holds_for_every_client(serve, scripted, route):
    cut = {CHAT: ("length", None), RESPONSES: ("incomplete", None)}.get(route, ("length",))
    looped = (*cut[:-1], "repetition")
    model = scripted(LOOP)
    plain, capped = serve(model), serve(model, max_tokens=600)
    assert ending(plain, route, BODIES[route]) == ending(capped, route, BODIES[route]) == (512, *looped)
    assert ending(capped, route, limited(route, 900)) == (600, *cut)
    assert ending(capped, route, limited(route, 5)) == (5, *cut)
    if route != RESPONSES:
        assert ending(plain, route, limited(route, -1)) == (512, *looped)


def test_a_client_that_sends_no_limit_gets_the_whole_answer(serve):
    numbers = list(range(250))
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": numbers}}}
    answer = serve().client().chat.completions.create(model="any", messages=HELLO, response_format=form)
    assert (json.loads(answer.choices[0].message.content), answer.choices[0].finish_reason) == (
        numbers,
        "stop",
    )
    assert answer.usage.completion_tokens > 512


def test_the_command_takes_a_cap(tiny_files, twin):
    with in_process(tiny_files(), "--max-tokens", "7") as server:
        assert ending(server, CHAT, BODIES[CHAT]) == (7, "length", None)
    with pytest.raises(ValueError, match="max_tokens is an integer from 1"):
        create_app(twin, max_tokens=0)


def test_beyond_loopback_the_server_needs_a_key_or_leave_to_go_without(tiny_files, monkeypatch):
    """The model's name is wrong, so a server that passes the check ends before it accepts a connection."""
    monkeypatch.delenv("LLAMAVISION_API_KEY", raising=False)

    def complaint(*flags):
        command = serve_command(tiny_files(), "-m", "./no-such.gguf", *flags)
        return subprocess.run(command, capture_output=True, text=True, check=False).stderr

    assert "pass --no-api-key" in complaint("--host", "0.0.0.0")
    assert "pass --no-api-key" in complaint("--host", "", "--api-key", "")
    for leave in (["--no-api-key"], ["--api-key", "secret"]):
        assert "no-such.gguf" in complaint("--host", "0.0.0.0", *leave)
