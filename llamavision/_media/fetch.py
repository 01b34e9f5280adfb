"""The HTTP client for pictures and videos. It limits size and total time, and can limit hosts."""

from __future__ import annotations

import asyncio
import io
import re
import threading
from collections.abc import Iterable, Iterator
from concurrent import futures
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, TypeAlias

from llamavision.errors import FetchError, ImageError

if TYPE_CHECKING:
    import httpx2

MAX_DOWNLOAD_BYTES = 128 << 20
DOWNLOAD_SECONDS = 30.0

_Result: TypeAlias = futures.Future[bytes]
_MAX_REDIRECTS = 10
_DEFAULT_PORTS = {"http": 80, "https": 443}
# A compressed body could unpack to any size.
_HEADERS = {"User-Agent": "llamavision", "Accept": "image/*,*/*;q=0.5", "Accept-Encoding": "identity"}


async def fetch(
    url: str,
    *,
    allowed_hosts: Iterable[str] | None = None,
    max_bytes: int = MAX_DOWNLOAD_BYTES,
    timeout: float = DOWNLOAD_SECONDS,
) -> bytes:
    """Download an http(s) URL that a stranger chose, for `read_image` or `Clip`. A failure raises FetchError.

    allowed_hosts: the only hosts to contact, also in redirects: "name" for ports 80 and 443, or "name:port".
    """
    with _downloading(url, allowed_hosts, max_bytes, timeout) as result:
        return await asyncio.wait_for(asyncio.wrap_future(result), timeout)


def fetch_blocking(url: str) -> bytes:
    try:
        with _downloading(url, None, MAX_DOWNLOAD_BYTES, DOWNLOAD_SECONDS) as result:
            return result.result(DOWNLOAD_SECONDS)
    except FetchError as error:
        raise ImageError(f"{error} Check the address, or fetch it and pass its bytes.") from error


def is_http_url(text: str) -> bool:
    return re.match(r"\s{0,64}https?://", text, re.IGNORECASE) is not None


def redact_url(url: str) -> str:
    """`url` without its password and query, which may be secrets, for use in messages."""
    return re.sub(r"//[^/]*@", "//", re.split(r"[?#]", url.strip()[:200])[0])


@contextmanager
def _downloading(url: str, hosts: Iterable[str] | None, max_bytes: int, timeout: float) -> Iterator[_Result]:
    """Downloads on a thread, because a socket's timeout bounds neither a name lookup nor slow headers."""
    import httpx2  # slow to import

    result: _Result = futures.Future()

    def run() -> None:
        with suppress(futures.InvalidStateError):  # the caller has stopped waiting
            try:
                with httpx2.Client(headers=_HEADERS, timeout=timeout) as client:
                    result.set_result(_download(client, url.strip(), allowed, max_bytes, result))
            except Exception as error:
                result.set_exception(error)

    try:
        allowed = None if hosts is None else set(map(str.lower, [hosts] if isinstance(hosts, str) else hosts))
        threading.Thread(target=run, name="llamavision-download", daemon=True).start()
        yield result
    except Exception as error:
        problem = str(error).rstrip(".") or type(error).__name__
        if isinstance(error, futures.TimeoutError | asyncio.TimeoutError | httpx2.TimeoutException):
            problem = f"it took more than {timeout:g} seconds"
        elif isinstance(error, httpx2.RemoteProtocolError):
            problem = f"the answer broke off before the end ({problem})"
        reason = error.reason if isinstance(error, FetchError) else "failed"
        raise FetchError(f"Cannot download {redact_url(str(url))}: {problem:.200}.", reason) from error
    finally:
        result.cancel()


def _download(
    client: httpx2.Client, url: str, hosts: set[str] | None, max_bytes: int, result: _Result
) -> bytes:
    request = client.build_request("GET", url)
    for redirects in range(_MAX_REDIRECTS + 1):
        # The parsed URL that is checked is the one that is opened, so no second parser can disagree.
        _check_url(request.url, hosts, "it redirects to" if redirects else "it names")
        with closing(client.send(request, stream=True)) as response:
            if response.next_request is None:
                return _read_body(response, max_bytes, result)
            request = response.next_request
    raise ValueError(f"it redirects more than {_MAX_REDIRECTS} times")


def _check_url(url: httpx2.URL, hosts: set[str] | None, lead: str) -> None:
    if url.scheme not in _DEFAULT_PORTS:
        raise ValueError(f"{lead} something other than http(s)")
    host, default_port = url.raw_host.decode(), _DEFAULT_PORTS[url.scheme]
    name, port = f"[{host}]" if ":" in host else host, default_port if url.port is None else url.port
    if hosts is not None and f"{name}:{port}" not in hosts and not (port == default_port and name in hosts):
        raise FetchError(f"{lead} a host that is not allowed", "host")


def _read_body(response: httpx2.Response, max_bytes: int, result: _Result) -> bytes:
    if not response.is_success:
        raise ValueError(f"its host answered {response.status_code}")
    data, declared = io.BytesIO(), int(response.headers.get("content-length", 0))
    pieces = response.iter_raw()
    while max(declared, data.tell()) <= max_bytes:
        if result.cancelled() or (piece := next(pieces, None)) is None:
            return data.getvalue()
        data.write(piece)
    raise FetchError(f"it is over the limit of {max_bytes:,} bytes", "size")
