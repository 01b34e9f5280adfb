"""The limits on one request, and reading its body within them."""

from dataclasses import dataclass

import anyio
from starlette.requests import Request

from llamavision.server.errors import APIError

# How long a client may take to send its body, or to accept a piece of its answer.
CLIENT_SECONDS = 60.0
# How long it may take to send a request's whole header, from connecting or from its last answer.
HEADER_SECONDS = 10.0


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int
    max_images: int
    max_pixels: int
    max_pending: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is not int or value < 1:
                raise ValueError(f"{name} is an integer from 1 up, not {value!r:.60}.")


def raise_with(limit: str) -> str:
    """How an error names the flag of one of the `Limits`."""
    return f"The server's --{limit.replace('_', '-')} sets this limit."


async def read_body(request: Request, limit: int) -> bytearray:
    # Requiring JSON forces a CORS preflight, which blocks other sites' form posts.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise APIError(415, "unsupported_media_type", "Send JSON, with `Content-Type: application/json`.")
    too_large = f"The body is over the limit of {limit:,} bytes. Shrink or compress the images."
    too_large += f" {raise_with('max_body_bytes')}"
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > limit:
        raise APIError(413, "request_too_large", too_large)
    body = bytearray()
    with anyio.move_on_after(CLIENT_SECONDS):
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                raise APIError(413, "request_too_large", too_large)
        return body
    raise APIError(408, "request_timeout", f"The body did not arrive within {CLIENT_SECONDS:g} seconds.")
