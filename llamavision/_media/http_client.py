"""The HTTP client. It is built on urllib, which tolerates the malformed headers that cameras send."""

import io
import ipaddress
import re
import socket
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any
from urllib import error, request
from urllib.parse import quote, unquote_to_bytes

from llamavision._media.http_login import authorization
from llamavision.errors import FetchError

_MAX_REDIRECTS = 10
# Some servers hide a private file behind 403 or 404, and never ask for its password.
_NEEDS_LOGIN = (401, 403, 404)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_HEADERS = {"User-Agent": "llamavision", "Accept": "image/*,*/*;q=0.5"}

_GLOBAL_UNICAST, _NAT64 = ipaddress.IPv6Network("2000::/3"), ipaddress.IPv6Network("64:ff9b::/96")
# `ipaddress` takes parts of these for public. They are for protocols' own use, and for Azure's host agent.
_NOT_PUBLIC = list(map(ipaddress.ip_network, ["192.0.0.0/24", "2001::/23", "168.63.129.16/32"]))


def is_public(text: str) -> bool:
    """Whether an IP address is on the public internet. One that wraps an IPv4 address is judged by that."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if wrapped := address.ipv4_mapped or address.sixtofour or translated:
            address = wrapped
        elif address not in _GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in one for one in _NOT_PUBLIC)


class HttpClient(request.HTTPHandler, request.HTTPSHandler, request.HTTPRedirectHandler):
    """Makes one download. Its connections are shut down as soon as `result` is done or cancelled."""

    max_repeats = _MAX_REDIRECTS  # so that a loop meets our own limit first

    def __init__(self, hosts: Iterable[str] | None, result: Future[bytes], *, only_public: bool) -> None:
        """`hosts` are the only ones that may be contacted. With None, a host may have any name."""
        super().__init__()
        hosts = [hosts] if isinstance(hosts, str) else hosts
        self._hosts = None if hosts is None else {host.lower() for host in hosts}
        self._only_public = only_public
        self._result = result
        self._redirects = 0

    def get(self, url: str, max_bytes: int, timeout: float) -> bytes:
        if not (parts := re.fullmatch(r"(https?://)(?:([^/?#]*)@)?([^/?#]*)(.*)", url, re.I | re.S)):
            raise ValueError("it is not an http(s) URL")
        scheme, credentials, host, rest = parts.groups()
        asked = request.Request(scheme + host + quote(rest, safe="%/:=&?~#+!$,;'@()*[]"), headers=_HEADERS)
        try:
            response = self._open(asked, timeout)
        except error.HTTPError as refusal:
            if not (credentials and (again := _with_login(scheme + host, credentials, refusal))):
                raise
            response = self._open(again, timeout)
        with response, io.BytesIO() as data:
            while data.tell() + (response.length or 0) <= max_bytes:
                if not data.write(response.read1(1 << 16)):
                    if response.length:
                        raise ValueError("the connection closed before the end")
                    return data.getvalue()
        raise FetchError(f"it is over the limit of {max_bytes:,} bytes", "size")

    def redirect_request(self, req: request.Request, fp: Any, *rest: Any) -> request.Request | None:
        fp.close()  # or its body would be read, without limit
        self._redirects += 1
        if self._redirects > _MAX_REDIRECTS:
            raise ValueError(f"it redirects more than {_MAX_REDIRECTS} times")
        redirected = super().redirect_request(req, fp, *rest)
        return redirected and self._checked(redirected, "it redirects to")

    def do_open(self, http_class: Any, req: request.Request, **options: Any) -> Any:
        result = self._result
        connect = _connect_if_public if self._only_public else socket.create_connection

        class Connection(http_class):  # type: ignore[misc]
            def connect(self) -> None:
                self._create_connection = connect
                super().connect()
                # The socket is duplicated, since urllib gives up its own handle once the headers are read.
                duplicate = socket.fromfd(self.sock.fileno(), self.sock.family, self.sock.type)
                result.add_done_callback(lambda _: _shut_down(duplicate))

        return super().do_open(Connection, req, **options)

    def _open(self, asked: request.Request, timeout: float) -> Any:
        # A proxy would look the host up itself, where its address could not be checked.
        opener = request.build_opener(self, request.ProxyHandler({} if self._only_public else None))
        try:
            return opener.open(self._checked(asked, "it names"), timeout=timeout)
        except error.HTTPError as refusal:
            refusal.close()
            raise

    def _checked(self, asked: request.Request, lead: str) -> request.Request:
        if (port := _DEFAULT_PORTS.get(asked.type)) is None:
            raise ValueError(f"{lead} something other than http(s)")
        if self._hosts is not None:
            # This compares the exact text that urllib connects to. A second URL parser might find another
            # host in the same URL.
            host = asked.host.encode("idna").decode().lower()
            name = host.removesuffix(port)
            spellings = [host] if re.search(r":\d*$", name) else [name, name + port]
            if self._hosts.isdisjoint(spellings):
                raise FetchError(f"{lead} a host that is not allowed", "host")
        return asked


def _with_login(origin: str, credentials: str, refusal: error.HTTPError) -> request.Request | None:
    """The refused request with a login, or None if none would help.

    The login waits for a refusal, since a camera that asks for Digest should not get the password as plain
    text. It is never sent to another host that a redirect led to.
    """
    asked = request.Request(refusal.url, headers=_HEADERS)
    own = request.Request(origin)
    if refusal.code not in _NEEDS_LOGIN or asked.host.lower() != own.host.lower():
        return None
    if asked.type not in (own.type, "https"):
        return None
    challenges = refusal.headers.get_all("WWW-Authenticate", [])
    if not (header := authorization(challenges, unquote_to_bytes(credentials), asked.selector or "/")):
        return None
    asked.add_unredirected_header("Authorization", header)
    return asked


def _connect_if_public(target: tuple[str, int], *options: Any) -> socket.socket:
    """Connects to the very address that was checked, as a second lookup of the name could give another."""
    (host, port), failure = target, None
    for *_, (address, *_) in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        try:
            if is_public(str(address)):
                return socket.create_connection((str(address), port), *options)
        except OSError as problem:
            failure = problem
    raise failure or FetchError(f"{host:.60} has no public address, and is not in allowed_hosts", "host")


def _shut_down(connection: socket.socket) -> None:
    with connection, suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
