"""Load, leaving clients, stopping, mounting, and what the operator sees."""

import asyncio
import gc
import json
import signal
import subprocess
import sys
import weakref

import httpx2
import openai
import pytest
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.routing import Mount

import llamavision as lv
from llamavision.server import body as limits
from llamavision.server import create_app
from tests.server.running import (
    CHAT,
    ENDLESS,
    HELLO,
    about,
    in_process,
    in_thread,
    picture,
    refusal,
    serve_command,
    wait_until,
)
from tests.systems import needs_sigterm


@pytest.fixture
def roomy(load_tiny):
    return load_tiny(context_size=32768)


def test_a_client_that_stops_reading_does_not_keep_its_place(serve, roomy, monkeypatch):
    monkeypatch.setattr(limits, "CLIENT_SECONDS", 0.2)
    server = serve(roomy, name="x" * 100_000)  # fills the socket's buffers quickly
    with server.send_raw(json.dumps(ENDLESS | {"stream": True}).encode()):
        wait_until(lambda: server.metric("requests_total", status="499") == 1)
        assert (server.metric("pending_requests"), roomy.stats.pending) == (0, 0)


def test_a_place_is_free_by_the_time_that_its_answer_is_sent(twin):
    app, seen = create_app(twin, max_pending=1), []

    async def watched(scope, receive, send):
        async def noting(message):
            await send(message)
            if message.get("body"):  # the soonest that the client's next request could come
                seen.append(asyncio.ensure_future(client.get("/metrics")))

        await app(scope, receive, noting)

    async def ask():
        asking = httpx2.AsyncClient(transport=httpx2.ASGITransport(watched), base_url="http://localhost")
        await asking.post(CHAT, json={"messages": HELLO, "max_tokens": 1})
        return await seen[0]

    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost")
    assert "llamavision_pending_requests 0.0" in asyncio.run(ask()).text


def test_the_models_own_limit_is_a_429_too(serve, load_tiny):
    model = load_tiny(max_pending=1, context_size=32768)
    with model.stream("Hello", max_tokens=30_000):
        response = serve(model).ask()
    assert (refusal(response, 429).type, response.headers["retry-after"]) == ("rate_limit_error", "1")


def test_pictures_are_freed_with_their_request(serve, tiny, monkeypatch):
    builder = tiny._pipeline.builder
    server, build, prompts = serve(tiny), builder.build, []

    def watched(*arguments):
        prompt = build(*arguments)
        prompts.append(weakref.ref(prompt))
        return prompt

    monkeypatch.setattr(builder, "build", watched)
    gc.disable()
    try:
        assert server.ask(about(picture(0))).status_code == 200
        assert server.ask(about(picture(1)), stream=True).status_code == 200
        assert server.ask(about(picture(2), text="x" * 9000)).status_code == 400
        assert server.ask().status_code == 200
        wait_until(lambda: [prompt() for prompt in prompts[:3]] == [None] * 3)
    finally:
        gc.enable()


def test_metrics_add_up_the_usage(serve, tiny):
    server = serve(tiny)
    usages = [server.ask(about(picture(0)), max_tokens=n).json()["usage"] for n in (3, 4)]
    server.ask(n=0)
    wait_until(lambda: server.metric("requests_total", status="400") == 1)
    assert server.metric("requests_total", status="200") == server.metric("first_token_seconds_count") == 2
    assert server.metric("completion_tokens_total") == 7
    assert server.metric("prompt_tokens_total") == sum(usage["prompt_tokens"] for usage in usages)
    for name in ("image_tokens", "cached_tokens"):
        assert server.metric(f"{name}_total") == sum(u["prompt_tokens_details"][name] for u in usages) > 0
    assert server.metric("image_cache_bytes") == tiny.stats.cache_bytes > 0


def test_it_mounts_in_another_app(twin):
    with in_thread(Starlette(routes=[Mount("/vision", create_app(twin))])) as server:
        response = server.http.post(f"/vision{CHAT}", json={"messages": HELLO, "max_tokens": 2})
        assert response.json()["usage"]["completion_tokens"] == 2
        refusal(server.http.get("/vision/nothing"), 404)
        assert isinstance(server.http.get("/vision/api/nothing").json()["error"], str)
        refusal(server.http.get("/vision/health", headers={"host": "other.test"}), 403)


def test_a_reply_from_fastapi_shows_only_its_public_fields(twin):
    app, options = FastAPI(), {"schema": {"type": "boolean"}}

    @app.get("/plain")
    def plain():
        return twin.generate("?", **options)

    @app.get("/typed")
    def typed() -> lv.Reply:
        return twin.generate("?", **options)

    public = ["text", "tokens", "finish_reason", "usage", "timings", "logprobs", "reasoning", "tool_calls"]
    with in_thread(app) as server:
        assert [list(server.http.get(path).json()) for path in ("/plain", "/typed")] == [public] * 2
        described = server.http.get("/openapi.json").json()["components"]["schemas"]["Reply"]
    assert list(described["properties"]) == public


def test_a_closed_model_is_a_503(serve, roomy):
    server = serve(roomy)
    with server.client().chat.completions.create(model="any", stream=True, **ENDLESS) as stream:
        roomy.close()
        with pytest.raises(openai.APIError, match="closed"):
            list(stream)
    assert refusal(server.ask(), 503).code == refusal(server.http.get("/health"), 503).code == "model_closed"


def test_a_failure_is_a_500_whose_text_stays_out_of_the_log(serve, tiny, monkeypatch, caplog):
    monkeypatch.setattr(tiny._pipeline.builder, "build", lambda messages, *_: {}[messages[0].text()])
    assert refusal(serve(tiny).ask(about(text="zanzibar")), 500).type == "server_error"
    assert "KeyError" in caplog.text
    assert "zanzibar" not in caplog.text


@needs_sigterm
def test_sigterm_ends_cleanly_and_the_log_holds_no_prompt(tiny_files):
    url, body = picture(0), json.dumps({"messages": HELLO, "max_tokens": 1}).encode()
    with in_process(tiny_files(), "--context-size", "131072", "--verbose") as server:
        assert server.ask(about(url, text="zanzibar")).status_code == 200
        assert server.ask(about(url, "zanzibar"), headers={"user-agent": "zanzibar"}).status_code == 400
        assert server.http.post("/zanzibar?q=zanzibar").status_code == 404

        create = server.client().chat.completions.create
        with (
            create(model="any", messages=HELLO, max_tokens=100_000, stream=True) as endless,
            server.send_raw(body[:1], length=len(body)) as brief,
        ):
            wait_until(lambda: server.metric("pending_requests") == 2)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: "Stopping" in server.log.read_text())
            brief.sendall(body[1:])
            assert brief.recv(12) == b"HTTP/1.1 200"
            with pytest.raises(openai.APIError, match="stopping"):
                list(endless)
        assert server.process.wait(60) == 0
        log = server.log.read_text()
    assert "prompt tokens (4 image" in log
    assert [word for word in ("zanzibar", url[30:60], "Traceback") if word in log] == []


def test_a_port_in_use_is_reported_before_the_model_is_looked_for(server):
    command = serve_command(lv.ModelFiles("missing.gguf", "missing.gguf"), "--port", str(server.port))
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert result.stderr.startswith(f"llamavision: Cannot listen on 127.0.0.1:{server.port}")


def test_a_missing_extra_names_the_remedy():
    code = "import sys, llamavision._cli as c; sys.modules['starlette'] = None; sys.exit(c.main(['serve']))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert 'pip install ".[server]"' in result.stderr
