"""Every route has the same access rules and limits, and lets go of a client that leaves."""

import json
from contextlib import ExitStack

import psutil
import pytest

from llamavision.server import body as limits
from llamavision.server import create_app
from tests.documents.samples import endless, note_drawings
from tests.server.routes import NEVER_ENDING, RESPONSES, VALID, error_of
from tests.server.running import CHAT, COUNT, encoded, in_process, wait_until

every_route = pytest.mark.parametrize("route", VALID)


@pytest.fixture
def roomy(load_tiny):
    return load_tiny(context_size=32768)


def test_no_route_is_left_out_of_these_tests(twin):
    assert {route.path for route in create_app(twin).routes if "POST" in route.methods} == set(VALID)


@every_route
def test_access_rules(serve_all, route):
    server = serve_all(api_key="sesame")

    def post(**headers):
        return server.http.post(
            route, json=VALID[route], headers={"authorization": "Bearer sesame"} | headers
        )

    assert post().status_code == 200
    assert "key" in error_of(post(authorization=""), 401)
    assert "--allow-host" in error_of(post(host="other.test"), 403)
    assert "--allow-origin" in error_of(post(origin="https://other.test"), 403)


@every_route
def test_each_limits_error_names_its_flag(serve_all, load_tiny, route):
    def refused(status, *model, **limit):
        return error_of(serve_all(*model, **limit).http.post(route, json=VALID[route]), status)

    assert "--max-body-bytes" in refused(413, max_body_bytes=10)
    if route not in ("/api/show", "/api/pull"):
        assert "--max-pixels" in refused(400, max_pixels=63)
    if route.startswith(RESPONSES) or route in ("/v1/embeddings", "/api/embed"):
        assert "--max-images" in refused(400, max_images=2)
    if route in NEVER_ENDING:
        assert "--context-size" in refused(400, load_tiny(context_size=16))


def test_overload_gets_429s_and_takes_no_memory(tiny_files):
    with in_process(tiny_files(), "--max-pending", "2") as server:
        memory, body = psutil.Process(server.process.pid).memory_info, bytes(4 << 20)
        with ExitStack() as clients:
            for route in (CHAT, "/api/chat"):
                clients.enter_context(server.send_raw(b"{", length=100, route=route))
            wait_until(lambda: server.metric("pending_requests") == 2)
            before = memory().rss
            crowd = [server.send_raw(body, length=len(body) + 1, route=route) for route in [*VALID] * 7]
            assert {clients.enter_context(connection).recv(12) for connection in crowd} == {b"HTTP/1.1 429"}
            assert server.http.get("/health").json() == {"status": "ok"}
            assert memory().rss - before < len(crowd) * len(body) / 5
            for route, valid in VALID.items():
                assert "--max-pending" in error_of(response := server.http.post(route, json=valid), 429)
                assert response.headers["retry-after"] == "1"
        wait_until(lambda: server.ask().status_code == 200)


@every_route
def test_half_a_body_does_not_keep_its_place(serve, monkeypatch, route):
    server = serve(max_pending=1)
    with server.send_raw(b"{", length=100, route=route):
        wait_until(lambda: server.metric("pending_requests") == 1)
    wait_until(lambda: server.metric("requests_total", status="499") == 1)
    monkeypatch.setattr(limits, "CLIENT_SECONDS", 0.2)
    with server.send_raw(b"{", length=100, route=route) as stalled:
        assert stalled.recv(12) == b"HTTP/1.1 408"
    assert server.metric("pending_requests") == 0


@pytest.mark.parametrize("route", NEVER_ENDING)
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_answer(serve, roomy, route, stream):
    server = serve(roomy)
    body = json.dumps(NEVER_ENDING[route] | {"stream": stream}).encode()
    with server.send_raw(body, route=route):
        wait_until(lambda: roomy.stats.tokens_decoded > 50)
        with server.send_raw(body, route=route):
            wait_until(lambda: roomy.stats.pending == 2)
        wait_until(lambda: roomy.stats.pending == 1)
    wait_until(lambda: server.metric("requests_total", status="499") == 2)
    wait_until(lambda: roomy.stats.sequences == 0)
    assert server.metric("pending_requests") == 0
    assert 0 < server.metric("completion_tokens_total") < 30_000


@pytest.mark.parametrize(
    "route", [COUNT, f"{RESPONSES}/input_tokens", "/page/preview", "/v1/embeddings", "/api/embed"]
)
def test_a_client_that_leaves_cancels_the_drawing_of_its_page(serve_all, monkeypatch, route):
    server, file, drawings = serve_all(), encoded(endless()), note_drawings(monkeypatch)
    body = {
        COUNT: {"messages": [{"role": "user", "content": [{"type": "file", "file": {"file_data": file}}]}]},
        "/page/preview": {"file": file},
        **{route: {"input": {"image": file}} for route in ("/v1/embeddings", "/api/embed")},
    }.get(route, {"input": [{"role": "user", "content": [{"type": "input_file", "file_data": file}]}]})
    with server.send_raw(json.dumps(body).encode(), route=route):
        drawings.get(timeout=60)
    wait_until(lambda: server.metric("requests_total", status="499") == 1, seconds=20)
    assert server.metric("pending_requests") == 0


@pytest.mark.parametrize("route", ["/v1/embeddings", "/api/embed", "/api/embeddings"])
def test_a_client_that_leaves_gives_up_its_wait_for_the_embedder(serve_all, embedder, route):
    server = serve_all()
    with embedder._siglip._turn:  # as while it computes for another request
        with server.send_raw(json.dumps(VALID[route]).encode(), route=route):
            wait_until(lambda: server.metric("model_requests", model="vectors") == 1)
        wait_until(lambda: server.metric("requests_total", status="499") == 1)
        assert server.metric("pending_requests") == server.metric("model_requests") == 0
    assert server.http.post(route, json=VALID[route]).status_code == 200


@pytest.mark.parametrize("route", NEVER_ENDING)
def test_an_error_in_a_stream_is_its_last_line(serve, roomy, route):
    with serve(roomy).http.stream("POST", route, json=NEVER_ENDING[route] | {"stream": True}) as response:
        roomy.close()
        last = json.loads(response.read().decode().strip().splitlines()[-1].removeprefix("data: "))
    assert "closed" in (last["error"] if route.startswith("/api/") else last["error"]["message"])
