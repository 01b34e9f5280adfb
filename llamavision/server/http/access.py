"""Access rules: checks on the Host, Origin and Authorization headers."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from llamavision.server.errors import APIError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+?)\.?)(?::\d*)?")


class CheckHostAndOrigin:
    """Keeps other sites' pages from using the server through a visitor's browser."""

    def __init__(self, app: ASGIApp, hosts: list[str], origins: list[str]) -> None:
        self._app = app
        self._hosts = hosts
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            host = headers.get("host", "localhost").lower()
            if not self._allows_host(host):
                message = f"This server does not answer to {host!r:.100}. Add it with --allow-host."
                raise APIError(403, "host_not_allowed", message)
            if not self._allows_origin(headers, host):
                message = "Pages from other origins may not use this server. Add yours with --allow-origin."
                raise APIError(403, "origin_not_allowed", message)
        await self._app(scope, receive, send)

    def _allows_host(self, host: str) -> bool:
        """Names must be listed, against DNS rebinding. That attack cannot use an IP address."""
        if not (match := _HOST.fullmatch(host)):
            return False
        name = match[1] or match[2]
        return name == "localhost" or _is_address(name) or name in self._hosts or "*" in self._hosts

    def _allows_origin(self, headers: Headers, host: str) -> bool:
        origin = headers.get("origin")
        return (
            origin in (None, f"http://{host}", f"https://{host}", *self._origins)
            or "*" in self._origins
            # Pages cannot set this one, and it survives a proxy that rewrites Host.
            or headers.get("sec-fetch-site") == "same-origin"
        )


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), self._key):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise APIError(401, "invalid_api_key", message)
        await self._app(scope, receive, send)


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
