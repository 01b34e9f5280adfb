"""Safe by default. Every address here is a server that the test itself has started."""

import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from llamavision.server import create_app, query
from tests.pictures import noise
from tests.server.running import CHAT, COUNT, HELLO, about, data_url, png, refusal

PICTURE = png(noise(0, 64, 40))


def test_it_listens_on_loopback_only(server):
    launched = psutil.Process(server.process.pid)
    connections = [one for process in (launched, *launched.children()) for one in process.net_connections()]
    assert [c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN] == ["127.0.0.1"]


@pytest.mark.parametrize(
    "host",
    [
        "localhost:8000",
        "LocalHost.",
        "a.localhost",
        "Jetson.local.",
        "127.0.0.1",
        "[::1]:8000",
        "192.0.2.7:80",
    ],
)
def test_local_names_and_addresses_are_known_hosts(server, host):
    assert server.ask(headers={"host": host}).status_code == 200


@pytest.mark.parametrize(
    "host",
    [
        "other.test",
        "localhost.other.test",
        "a.local.other.test",
        "notlocal",
        "127.0.0.1.other.test:80",
        "other.test@localhost",
        "",
    ],
)
def test_a_rebound_name_gets_nothing(server, host):
    # To the browser, a rebound page and the server are of one origin.
    headers = {"host": host, "origin": f"http://{host}", "sec-fetch-site": "same-origin"}
    for response in [server.ask(headers=headers), server.http.get("/v1/models", headers=headers)]:
        assert refusal(response, 403).code == "host_not_allowed"


def test_listed_hosts(serve):
    server = serve(allowed_hosts=["Vision.test"])
    assert server.ask(headers={"host": "vision.test:8443"}).status_code == 200
    refusal(server.ask(headers={"host": "a.vision.test"}), 403)
    assert serve(allowed_hosts="*").ask(headers={"host": "a.vision.test"}).status_code == 200


@pytest.mark.parametrize(
    "origin", ["https://other.test", "null", "http://127.0.0.1", "http://localhost:5173"]
)
def test_other_origins_are_refused(server, origin):
    asking_first = {"origin": origin, "access-control-request-method": "POST"}
    for response in [server.ask(headers={"origin": origin}), server.http.options(CHAT, headers=asking_first)]:
        assert refusal(response, 403).code == "origin_not_allowed"
        assert "access-control-allow-origin" not in response.headers


def test_its_own_origin_is_welcome_also_behind_a_proxy(server):
    assert server.ask(headers={"origin": server.url}).status_code == 200
    assert server.ask(headers={"origin": "https://proxy.test", "sec-fetch-site": "same-origin"}).is_success


def test_a_listed_origin_can_read_answers_and_errors(serve):
    server, origin = serve(allowed_origins=["http://app.test:5173/"], api_key="k"), "http://app.test:5173"
    wanted = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    responses = [
        server.http.options(CHAT, headers={"origin": origin} | wanted),
        server.ask(headers={"origin": origin, "authorization": "Bearer k"}),
        server.ask(headers={"origin": origin}),
    ]
    assert [response.status_code for response in responses] == [200, 200, 401]
    assert {response.headers["access-control-allow-origin"] for response in responses} == {origin}
    refusal(server.ask(headers={"origin": "http://app.test", "authorization": "Bearer k"}), 403)


@pytest.mark.parametrize("kind", ["text/plain", "application/x-www-form-urlencoded", ""])
def test_another_sites_form_is_refused_by_its_origin(server, kind):
    assert server.ask(headers={"content-type": kind}).status_code == 200
    for origin in ("https://other.test", "null"):
        refusal(server.ask(headers={"content-type": kind, "origin": origin}), 403)


def test_the_key_guards_every_route_but_the_page_and_health(serve, twin):
    server = serve(api_key="sesame")
    open_routes = set()
    for route in create_app(twin).routes:
        method, path = "POST" if "POST" in route.methods else "GET", route.path
        for key in ["", "Bearer sesam", "Bearer sesame2", "Basic sesame", b"Bearer s\xe9same"]:
            if server.http.request(method, path, headers={"authorization": key}).status_code != 401:
                open_routes.add(path)
        assert (
            server.http.request(method, path, headers={"authorization": "bearer sesame"}).status_code != 401
        )
    assert {path for path in open_routes if not path.endswith(".js")} == {"/", "/page.css", "/health"}


@pytest.mark.parametrize(
    "options",
    [
        {"api_key": ""},
        {"api_key": "two words"},
        {"image_hosts": ["*"]},
        {"image_hosts": ["https://images.test"]},
        {"allowed_hosts": ["vision.test:80"]},
        {"allowed_origins": ["app.test"]},
        {"max_pending": 0},
        {"max_memory_gib": 0},
        {"max_memory_gib": float("nan")},
    ],
    ids=str,
)
def test_a_setting_that_would_not_work_is_refused(twin, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}|API key"):
        create_app(twin, **options)


class Pictures(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        route, _, target = self.path.partition("?")
        self.send_response({"/to": 302, "/loop": 302, "/missing": 404}.get(route, 200))
        self.send_header("Location", target or "/loop")
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(PICTURE)
            while route in ("/endless", "/to"):
                self.wfile.write(bytes(1 << 16))
            if route == "/stalled":
                self.rfile.read(1)

    def log_message(self, *_):
        pass


@pytest.fixture
def hosts(monkeypatch):
    """Two hosts of pictures, which note what they are asked for."""
    monkeypatch.setenv("no_proxy", "*")
    with ExitStack() as stack:
        started = [stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Pictures)) for _ in range(2)]
        for host in started:
            host.asked, host.name = [], f"127.0.0.1:{host.server_port}"
            threading.Thread(target=host.serve_forever, args=[0.01]).start()
            stack.callback(host.shutdown)
        yield started


@pytest.mark.parametrize("route", [CHAT, COUNT])
def test_by_default_nothing_is_fetched(server, hosts, route):
    response = server.http.post(route, json={"messages": about(f"http://{hosts[0].name}/a.png")})
    assert refusal(response, 400).code == "image_host_not_allowed"
    assert hosts[0].asked == []


def test_a_file_is_never_opened(serve, hosts, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PICTURE)
    server, listed = serve(image_hosts=[hosts[0].name]), hosts[0].name
    for url in [str(path), f" {path}", path.as_uri(), f"data:{path}", f"http://{listed}/to?{path.as_uri()}"]:
        refusal(server.ask(about(url)), 400)
    as_the_library_takes_it = [{"role": "user", "content": [{"type": "image", "image": str(path)}]}]
    refusal(server.ask(as_the_library_takes_it), 400)


def test_listed_hosts_are_fetched_from(serve, hosts):
    first, second = (host.name for host in hosts)
    server = serve(image_hosts=[first, second])
    inline = server.ask(about(data_url(PICTURE)), max_tokens=8).json()["choices"]
    for url in [f"http://{first}/a.png", f"http://{first}/to?/a.png", f"http://{first}/to?http://{second}/b"]:
        assert server.ask(about(url), max_tokens=8).json()["choices"] == inline


def test_no_way_leads_to_a_host_that_is_not_listed(serve, hosts):
    listed, other = (host.name for host in hosts)
    server = serve(image_hosts=[listed, "127.0.0.1"])  # with no port, that is ports 80 and 443 only
    for url in [
        f"http://{other}/a.png",
        f"http://{listed}@{other}/a.png",
        f"http://{other}/#@{listed}/",
        f"http://{listed}/to?http://{other}/a.png",
        f"http://{listed}/to?//{other}/a.png",
        f"http://{listed}/to?/to?http://{other}/a.png",
    ]:
        assert refusal(server.ask(about(url)), 400).code == "image_host_not_allowed"
    assert hosts[1].asked == []


def test_a_fetch_has_limits(serve, hosts, monkeypatch):
    server = serve(image_hosts=hosts[0].name, max_body_bytes=3 * len(PICTURE))

    def ask(*paths):
        return server.ask(about(*(f"http://{hosts[0].name}{path}" for path in paths)))

    assert "404" in refusal(ask("/missing"), 400).message
    assert "redirects" in refusal(ask("/loop"), 400).message
    refusal(ask("/endless"), 413)
    assert ask("/a", "/b").status_code == 200
    refusal(ask("/a", "/b", "/c"), 413)
    monkeypatch.setattr(query, "FETCH_SECONDS", 0.2)
    assert "0.2 seconds" in refusal(ask("/stalled"), 400).message
    assert server.ask(HELLO).status_code == 200
