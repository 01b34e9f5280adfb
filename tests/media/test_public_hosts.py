"""`fetch` reaches only public addresses, unless a host is listed. No test connects beyond loopback."""

import asyncio
import socket
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import llamavision as lv
from llamavision._media import http_client
from tests.systems import needs_second_loopback

NOT_PUBLIC = """
    0.0.0.0 127.0.0.1 127.9.9.9 10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 169.254.169.254 100.64.0.1
    100.100.100.200 168.63.129.16 192.0.0.192 192.0.2.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255
    :: ::1 fe80::1 fe80::1%eth0 fc00::1 fd00:ec2::254 fec0::1 ff0e::1 2001:db8::1 ::127.0.0.1
    ::ffff:127.0.0.1 ::ffff:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a00:1:: 2001:0:808:808::1
"""
PUBLIC = "8.8.8.8 172.32.0.1 100.128.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::8.8.8.8 2002:808:808::"


def test_the_rule_itself():
    assert list(filter(http_client.is_public, [*NOT_PUBLIC.split(), *PUBLIC.split()])) == PUBLIC.split()


class Site(BaseHTTPRequestHandler):
    """Redirects to the URL after a "?", and otherwise answers."""

    def do_GET(self):
        target = self.path.partition("?")[2]
        self.send_response(302 if target else 200)
        self.send_header("Location", target)
        self.end_headers()
        self.wfile.write(b"" if target else b"data")

    def log_message(self, *_):
        pass


class Counting(ThreadingHTTPServer):
    n_connections = 0

    def verify_request(self, *_):
        self.n_connections += 1
        return True


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ExitStack() as stack:

        def start(address="127.0.0.1"):
            server = stack.enter_context(Counting((address, 0), Site))
            server.host = f"{address}:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture
def outside(site, monkeypatch):
    """A server on a loopback address that stands in for a public one."""
    monkeypatch.setattr(http_client, "is_public", lambda address: address == "127.0.0.2")
    return site("127.0.0.2")


def fetch(url, **options):
    return asyncio.run(lv.fetch(url, **options))


def assert_refused(url):
    with pytest.raises(lv.FetchError, match="no public address") as caught:
        fetch(url)
    assert caught.value.reason == "host"


@pytest.mark.parametrize(
    "name", ["127.0.0.1", "localhost", "127.1", "2130706433", "0x7f000001", "%31%32%37.1"]
)
def test_a_private_address_is_never_connected_to_however_it_is_spelt(site, name):
    inside = site()
    for scheme in ("http", "https"):
        assert_refused(f"{scheme}://{name}:{inside.server_port}/")
    assert fetch(f"http://{inside.host}/", allowed_hosts=[inside.host]) == b"data"
    assert inside.n_connections == 1


@needs_second_loopback
def test_each_redirect_is_judged(site, outside):
    inside, start = site(), f"http://{outside.host}/?"
    assert fetch(f"{start}http://{outside.host}/") == b"data"
    assert_refused(f"{start}{start}http://{inside.host}/")
    assert inside.n_connections == 0


@needs_second_loopback
def test_a_name_is_looked_up_once_and_only_its_public_addresses_are_tried(outside, monkeypatch):
    look_up, answers = socket.getaddrinfo, [["127.0.0.1", "127.0.0.2"], ["127.0.0.1"]]

    def shifting(host, *rest, **options):
        addresses = answers.pop(0) if host == "shifting.test" else [host]
        return [found for address in addresses for found in look_up(address, *rest, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", shifting)
    url = f"http://shifting.test:{outside.server_port}/"
    assert fetch(url) == b"data"
    assert_refused(url)


@needs_second_loopback
def test_a_proxy_is_no_way_around_the_rule(site, outside, monkeypatch):
    inside = site()
    monkeypatch.setenv("http_proxy", f"http://{outside.host}")
    monkeypatch.setenv("no_proxy", "")
    assert_refused(f"http://{inside.host}/")
    assert (outside.n_connections, inside.n_connections) == (0, 0)
