"""Retries the requests that huggingface_hub does not: those for a listing, and for a file's checksum."""

import logging
import re
import time
from collections.abc import Callable, Container, Mapping
from typing import TypeVar

logger = logging.getLogger("llamavision")

RATE_LIMITED = (429,)
TRANSIENT = (408, 429, 500, 502, 503, 504)

_BACKOFF_SECONDS = (1, 2, 4, 8, 16)
_MAX_TOTAL_SECONDS = 120

Result = TypeVar("Result")


def with_retries(request: Callable[[], Result], statuses: Container[int]) -> Result:
    """huggingface_hub's `http_backoff` ignores Retry-After in old versions, and has no bound in new ones."""
    from huggingface_hub.errors import HfHubHTTPError

    total = 0
    for backoff in _BACKOFF_SECONDS:
        try:
            return request()
        except HfHubHTTPError as error:
            status, asked = error.response.status_code, retry_after(error.response.headers)
            delay = backoff if asked is None else asked
            total += delay
            if status not in statuses or total > _MAX_TOTAL_SECONDS:
                raise
        logger.warning("The hub answered with HTTP %d. Trying again in %d s.", status, delay)
        time.sleep(delay)
    return request()


def retry_after(headers: Mapping[str, str]) -> int | None:
    """The seconds that the server asks us to wait. The hub gives them in RateLimit, as `"api";r=0;t=55`."""
    standard = re.fullmatch(r"(\d{1,9})", headers.get("Retry-After", ""))
    match = standard or re.search(r"\br=0; ?t=(\d{1,9})", headers.get("RateLimit", ""))
    return int(match[1]) if match else None
