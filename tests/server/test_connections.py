"""Connections that send no request, the limit on open files, and stopping with requests under way."""

import http.client
import json
import select
import signal
import socket
import threading
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from llamavision.server import body as limits
from llamavision.server import create_app, runner
from tests.engine.tools import paused
from tests.server.running import ENDLESS, HELLO, Server, about, in_process, wait_until
from tests.systems import needs_sigterm, only_linux_has, press_ctrl_c

BODY = json.dumps({"messages": HELLO, "max_tokens": 1}).encode()
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"

on_linux = only_linux_has("a limit on another process's open files")


@contextmanager
def running(model, **options):
    """What `llamavision serve` runs, on a thread. Its `Server` also has `.runner`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server, started = Server(f"http://127.0.0.1:{listener.getsockname()[1]}"), threading.Event()
        server.runner = runner.Runner(create_app(model, **options), listener, started.set)
        thread = threading.Thread(target=server.runner.run)
        thread.start()
        try:
            assert started.wait(60)
            with server.http:
                yield server
        finally:
            server.runner.should_exit = True
            thread.join()


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)


def answer(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


def is_closed(connection):
    try:
        return bool(select.select([connection], [], [], 0)[0]) and not connection.recv(1)
    except ConnectionError:
        return True


def assert_stopping(connection):
    error = {"message": "The server is stopping.", "type": "server_error", "param": None}
    assert answer(connection) == (503, {"error": error | {"code": "model_closed"}})


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(limits, "HEADER_SECONDS", 0.5)


def let_the_header_time_pass(server):
    with connect(server) as silent:
        wait_until(lambda: is_closed(silent))


@pytest.mark.parametrize("before", ["nothing", "get", "post"])
def test_a_header_that_never_ends_is_cut_off(twin, impatient, monkeypatch, before):
    monkeypatch.setattr(limits, "CLIENT_SECONDS", 1000)
    with running(twin) as server, server.send_raw(BODY) if before == "post" else connect(server) as client:
        if before == "get":
            client.sendall(HEALTH)
        assert before == "nothing" or answer(client)[0] == 200
        client.sendall(b"GET /health HTTP/1.1\r\nX-Slow: ")

        def dribble():
            with suppress(ConnectionError):
                client.sendall(b"a")
            return is_closed(client)

        wait_until(dribble)


def test_a_slow_body_and_a_slow_answer_outlast_a_silent_connection(tiny, impatient):
    with running(tiny) as server, server.send_raw(BODY[:1], length=len(BODY)) as client:
        let_the_header_time_pass(server)
        with paused(tiny):
            client.sendall(BODY[1:])
            let_the_header_time_pass(server)
        assert answer(client)[1]["usage"]["completion_tokens"] == 1


def test_a_refused_client_has_time_to_send_the_rest_and_ask_again(twin, impatient):
    with running(twin, max_body_bytes=10) as server, server.send_raw(b"", length=20) as client:
        assert answer(client)[0] == 413
        client.sendall(b" " * 10)
        let_the_header_time_pass(server)
        client.sendall(b" " * 10 + HEALTH)
        assert answer(client) == (200, {"status": "ok"})


def test_a_slow_reader_gets_its_whole_answer(twin, impatient):
    echoed = {"note": "x" * 20_000_000}  # more than the socket's buffers hold
    body = json.dumps({"input": "Hello", "max_output_tokens": 1, "metadata": echoed}).encode()
    with running(twin) as server, server.send_raw(body, route="/v1/responses") as client:
        wait_until(lambda: server.metric("requests_total", status="200") == 1)
        let_the_header_time_pass(server)
        assert answer(client)[1]["metadata"] == echoed


def limit_files(server, count):
    process = psutil.Process(server.process.pid)
    process.rlimit(psutil.RLIMIT_NOFILE, (count, process.rlimit(psutil.RLIMIT_NOFILE)[1]))


@on_linux
def test_idle_connections_make_room_for_requests(tiny_files):
    with in_process(tiny_files()) as server, ExitStack() as stack:
        limit_files(server, 64)
        uploading = stack.enter_context(server.send_raw(BODY[:1], length=len(BODY)))
        crowd = [stack.enter_context(connect(server)) for _ in range(200)]
        assert server.ask().status_code == 200
        assert [is_closed(connection) for connection in crowd[:150]] == [True] * 150
        assert not is_closed(crowd[-1])
        uploading.sendall(BODY[1:])
        assert answer(uploading)[0] == 200
        log = server.log.read_text()
    assert log.count("32 connections are open") == 1
    assert "Traceback" not in log


@on_linux
def test_more_clients_than_may_be_connected_are_all_answered(tiny_files):
    with in_process(tiny_files()) as server, ExitStack() as stack:
        limit_files(server, 64)
        crowd = [stack.enter_context(server.send_raw(BODY, "Connection: close")) for _ in range(100)]
        assert [answer(connection)[0] for connection in crowd] == [200] * 100


@on_linux
def test_with_no_file_left_it_says_so_once_and_goes_on_when_it_can(tiny_files):
    with in_process(tiny_files()) as server:
        limit_files(server, 3)
        with server.send_raw(BODY) as client:
            wait_until(lambda: "Too many open files" in server.log.read_text())
            limit_files(server, 64)
            assert answer(client)[0] == 200
        log = server.log.read_text()
    assert (log.count("Too many open files"), log.count("Traceback")) == (1, 0)


@needs_sigterm
def test_sigterm_during_an_upload_is_a_503(tiny_files):
    with (
        in_process(tiny_files()) as server,
        server.send_raw(b"{", length=100) as kept,
        server.send_raw(b"{", "Connection: close", length=100) as closing,
        connect(server),
    ):
        wait_until(lambda: server.metric("pending_requests") == 2)
        server.process.send_signal(signal.SIGTERM)
        assert_stopping(kept)
        assert_stopping(closing)
        assert server.process.wait(60) == 0
        log = server.log.read_text()
    assert (log.count(" 503 in "), log.count("Traceback")) == (2, 0)


def test_a_second_ctrl_c_is_a_503_too(tiny_files):
    with in_process(tiny_files()) as server, server.send_raw(b"{", length=100) as client:
        wait_until(lambda: server.metric("pending_requests") == 1)
        press_ctrl_c(server.process)
        wait_until(lambda: "Stopping" in server.log.read_text())
        press_ctrl_c(server.process)
        assert_stopping(client)
        assert server.process.wait(60) == 130
        assert "Traceback" not in server.log.read_text()


def test_stopping_ends_a_fetch_an_answer_and_a_stream_that_is_not_read(load_tiny, monkeypatch, caplog):
    monkeypatch.setattr(runner, "_GRACE_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "*")
    model = load_tiny(context_size=65536)
    with ExitStack() as stack:
        host = f"127.0.0.1:{stack.enter_context(socket.create_server(('127.0.0.1', 0))).getsockname()[1]}"
        with running(model, image_hosts=[host], name="x" * 1_000_000) as server:
            bodies = [{"messages": about(f"http://{host}/a.png")}, ENDLESS, ENDLESS | {"stream": True}]
            fetching, waiting, _ = [
                stack.enter_context(server.send_raw(json.dumps(body).encode())) for body in bodies
            ]
            wait_until(lambda: server.metric("pending_requests") == 3 and model.stats.tokens_decoded > 200)
        assert_stopping(fetching)
        assert_stopping(waiting)
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []
