"""Reads a request's body within the limits. A field that would change the answer is honoured or refused."""

import json
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias, TypeVar

import anyio
import msgspec
from starlette.requests import Request

from llamavision.server.errors import APIError, invalid, unsupported

# How long a client may take to send its body, or to accept a piece of its answer.
CLIENT_SECONDS = 60.0
# How long a client may take to send a request's whole header, after it connects or gets its last answer.
HEADER_SECONDS = 10.0

Json: TypeAlias = dict[str, Any]
Struct = TypeVar("Struct", bound=msgspec.Struct)

# Values have a limit of their own, as a parsed value costs far more memory and time than its bytes do.
_MAX_VALUES = 500_000


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int
    max_images: int
    max_pixels: int
    max_pending: int
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if (type(value) is not int or value < 1) and (name, value) != ("max_tokens", None):
                raise ValueError(f"{name} is an integer from 1 up, not {value!r:.60}.")


def raise_with(limit: str) -> str:
    """A sentence for an error message, which names the flag that sets one of the `Limits`."""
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


def parse_object(body: bytes | bytearray) -> Json:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON number")

    if len(body) > _MAX_VALUES and sum(map(body.count, (b",", b"[", b"{"))) > _MAX_VALUES:
        raise APIError(413, "request_too_large", f"The body holds more than {_MAX_VALUES:,} values.")
    try:
        # Unlike msgspec's parser, this one takes the byte-order marks and UTF-16 that Windows tools write.
        fields = json.loads(body, parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise APIError(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise APIError(400, "invalid_json", "The body is a JSON object, in braces.")
    return fields


def read_struct(
    fields: Json,
    kind: type[Struct],
    *,
    ignored: Container[str] = (),
    neutral: Mapping[str, list[Any]] | None = None,
    prefix: str = "",
) -> Struct:
    """Converts `fields` to the struct `kind`.

    A field that `kind` lacks is refused, unless it is null, is in `ignored`, or has one of its `neutral`
    values, which ask for nothing. `prefix` is the path to `fields` in the body, for error messages.
    """
    fields = {name: _int_if_whole(value) for name, value in without_nulls(fields).items()}
    for name, value in fields.items():
        allowed = (neutral or {}).get(name, [])
        if name not in kind.__struct_fields__ and name not in ignored and value not in allowed:
            hint = f", or send {json.dumps(allowed[0])}" if allowed else ""
            raise unsupported(prefix + name[:100], f"Leave it out{hint}.")
    try:
        return msgspec.convert(fields, kind)  # it skips the fields that `kind` lacks
    except msgspec.ValidationError as error:
        raise _validation_error(str(error), prefix) from None
    except UnicodeError:
        raise APIError(400, "invalid_json", "A name in the body holds half of a character.") from None


def without_nulls(value: Any) -> Any:
    """Drops the null fields of an object, or of each object in a list. Clients send unused fields as null."""
    if isinstance(value, list):
        return [without_nulls(item) if isinstance(item, dict) else item for item in value]
    return {name: one for name, one in value.items() if one is not None} if isinstance(value, dict) else value


def _int_if_whole(value: Any) -> Any:
    """JSON has one kind of number, and some clients write 100 as 100.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _validation_error(message: str, prefix: str) -> APIError:
    """msgspec's messages read like "Expected `str`, got `int` - at `$.messages[0].name`"."""
    problem, found, place = message.rpartition(" - at `$.")
    problem, path = (problem, [place.rstrip("`")]) if found else (message, [])
    field = re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", problem, re.DOTALL)
    if not field:
        return invalid((prefix + ".".join(path))[:200] or "body", f"{problem:.200}.")
    param = (prefix + ".".join([*path, field[2]]))[:200]
    return unsupported(param) if field[1] == "contains unknown" else invalid(param, "It is required.")
