"""Downloads pictures and videos, within limits on size, total time and hosts."""

import asyncio
import re
import time
from collections.abc import Iterable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress

from llamavision._cancellation import wait_until
from llamavision._threads import start_thread
from llamavision.errors import FetchError, ImageError

MAX_DOWNLOAD_BYTES = 128 << 20
DOWNLOAD_SECONDS = 30.0


async def fetch(
    url: str,
    *,
    allowed_hosts: Iterable[str] | None = None,
    max_bytes: int = MAX_DOWNLOAD_BYTES,
    timeout: float = DOWNLOAD_SECONDS,
) -> bytes:
    """Download an untrusted http(s) URL, for `read_image` or `Clip`. A failure raises FetchError.

    allowed_hosts: the only hosts to contact, also in redirects: "name" for ports 80 and 443, or "name:port".
    """
    with _downloading(url, allowed_hosts, max_bytes, timeout) as result:
        return await asyncio.wait_for(asyncio.wrap_future(result), timeout)


def fetch_blocking(url: str) -> bytes:
    """The download stops if the current request ends."""
    deadline = time.monotonic() + DOWNLOAD_SECONDS
    try:
        with _downloading(url, None, MAX_DOWNLOAD_BYTES, DOWNLOAD_SECONDS) as result:
            wait_until(lambda seconds: futures.wait([result], seconds).done or time.monotonic() > deadline)
            return result.result(0)
    except FetchError as error:
        raise ImageError(f"{error} Check the address, or fetch it and pass its bytes.") from error


def is_http_url(text: str) -> bool:
    return re.match(r"\s{0,64}https?://", text, re.IGNORECASE) is not None


def redact_url(url: str) -> str:
    """`url` without its password and query, which may be secrets, for use in messages."""
    return re.sub(r"//[^/]*@", "//", re.split(r"[?#]", url.strip()[:200])[0])


@contextmanager
def _downloading(
    url: str, hosts: Iterable[str] | None, max_bytes: int, timeout: float
) -> Iterator[futures.Future[bytes]]:
    """Downloads on a thread, because a socket's timeout bounds neither a name lookup nor slow headers."""
    from llamavision._media.http_client import HttpClient  # urllib is slow to import

    result: futures.Future[bytes] = futures.Future()

    def run() -> None:
        with suppress(futures.InvalidStateError):  # the caller has stopped waiting
            try:
                result.set_result(HttpClient(hosts, result).get(url.strip(), max_bytes, timeout))
            except Exception as error:
                result.set_exception(error)

    start_thread("llamavision-download", run)
    try:
        yield result
    except Exception as error:
        late = isinstance(error, futures.TimeoutError | asyncio.TimeoutError | TimeoutError)
        problem = f"it took more than {timeout:g} seconds" if late else str(error)
        reason = error.reason if isinstance(error, FetchError) else "failed"
        raise FetchError(f"Cannot download {redact_url(str(url))}: {problem:.200}.", reason) from error
    finally:
        result.cancel()
