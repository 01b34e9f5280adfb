"""Fetches pictures, from listed hosts only."""

import anyio
import httpx2

import llamavision as lv
from llamavision.server.errors import Refusal, invalid

FETCH_SECONDS = 30.0
MAX_REDIRECTS = 5

_USUAL_PORTS = {"http": 80, "https": 443}
# A compressed body could unpack to any size.
_HEADERS = {"User-Agent": "llamavision", "Accept": "image/*,*/*;q=0.5", "Accept-Encoding": "identity"}


class Fetcher:
    def __init__(self, hosts: list[str]) -> None:
        """A host that is listed with no port allows only its scheme's usual one."""
        self._hosts = set(hosts)

    async def fetch(self, url: str, param: str, limit: int) -> bytes:
        try:
            address = self._checked(httpx2.URL(url), param, "It")
            with anyio.fail_after(FETCH_SECONDS):
                return await self._follow(address, param, limit)
        except TimeoutError:
            problem = f"it took more than {FETCH_SECONDS:g} seconds"
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            problem = str(error) or type(error).__name__
        raise invalid(param, f"Cannot fetch the image: {problem:.200}. Send a data URL.", "invalid_image")

    async def _follow(self, address: httpx2.URL, param: str, limit: int) -> bytes:
        async with httpx2.AsyncClient(headers=_HEADERS, timeout=None) as client:
            for _ in range(MAX_REDIRECTS + 1):
                async with client.stream("GET", address) as response:
                    if response.next_request is None:
                        return await _read(response, param, limit)
                    address = self._checked(response.next_request.url, param, "Where it redirects")
        raise lv.ImageError(f"it redirects more than {MAX_REDIRECTS} times")

    def _checked(self, url: httpx2.URL, param: str, subject: str) -> httpx2.URL:
        """The URL that is checked is the one that is opened: no second parser can read it another way."""
        if url.scheme not in _USUAL_PORTS:
            problem = f'{subject} is no data or http(s) URL. Send one like "data:image/png;base64,...".'
            raise invalid(param, problem, "invalid_image")
        host, usual = url.raw_host.decode(), _USUAL_PORTS[url.scheme]
        name, port = f"[{host}]" if ":" in host else host, usual if url.port is None else url.port
        if f"{name}:{port}" not in self._hosts and not (port == usual and name in self._hosts):
            problem = f"{subject} is on a host that this server does not fetch from."
            remedy = "Send a data URL, or list the host with --image-host."
            raise invalid(param, f"{problem} {remedy}", "image_host_not_allowed")
        return url


async def _read(response: httpx2.Response, param: str, limit: int) -> bytes:
    if not response.is_success:
        raise lv.ImageError(f"its host answered {response.status_code}")
    data = bytearray()
    async for piece in response.aiter_raw():
        data += piece
        if len(data) > limit:
            message = f"{param}: With this image the request is over the limit on its size."
            raise Refusal(413, "request_too_large", message, param)
    return bytes(data)
