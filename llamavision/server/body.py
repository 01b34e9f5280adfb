"""Reads a request's body within the limits. Fields that Ollama and llama-server ignore are ignored."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, ClassVar, NoReturn, TypeAlias, TypeVar

import anyio
import msgspec
from starlette.requests import Request

from llamavision.server.errors import APIError, invalid, log_ignored, over_limit, unsupported

# How long a client may take to send its body, or to accept a piece of its answer.
CLIENT_SECONDS = 60.0
# How long a client may take to send a request's whole header, after it connects or gets its last answer.
HEADER_SECONDS = 10.0

Json: TypeAlias = dict[str, Any]
Parsed = TypeVar("Parsed", bound="Fields")

# Values have a limit of their own, as a parsed value costs far more memory and time than its bytes do.
_MAX_VALUES = 500_000
# One request cannot fill the log.
_MAX_LOGGED_FIELDS = 20

# The fields by which a client may set itself apart from others at its address. Every protocol takes them.
CLIENT_FIELDS = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")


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


class Fields(msgspec.Struct):
    """An object in a request's body. A field that it does not declare is ignored, unless it is `refused`."""

    # The fields that cannot be honoured and must not be ignored, each with the values that ask for nothing.
    refused: ClassVar[Mapping[str, list[object]]] = {}


async def read_body(request: Request, limit: int) -> bytearray:
    """Any Content-Type will do, as other sites' pages are kept out by the Origin that browsers send."""
    problem = f"The body is over the limit of {limit:,} bytes. Shrink or compress the images."
    too_large = partial(over_limit, 413, "request_too_large", problem, "--max-body-bytes")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > limit:
        raise too_large()
    body = bytearray()
    with anyio.move_on_after(CLIENT_SECONDS):
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                raise too_large()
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


def read_struct(fields: Json, kind: type[Parsed], prefix: str = "") -> Parsed:
    """Converts `fields` to the struct `kind`. `prefix` is the path to `fields` in the body, for messages."""
    fields = {name: _int_if_whole(value) for name, value in without_nulls(fields).items()}
    try:
        parsed = msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise _validation_error(str(error), prefix) from None
    except UnicodeError:
        raise APIError(400, "invalid_json", "A name in the body holds half of a character.") from None
    ignored = dict.fromkeys(_ignored_fields(fields, parsed, prefix))
    for name in islice((name for name in ignored if name not in CLIENT_FIELDS), _MAX_LOGGED_FIELDS):
        log_ignored("the field", name)
    return parsed


def _ignored_fields(given: Any, parsed: object, prefix: str) -> Iterator[str]:
    """The paths of the fields that `parsed` has left out, without indexes. It raises for a refused field."""
    if isinstance(parsed, list):
        for index, item in enumerate(parsed):
            if isinstance(item, Fields):
                yield from _ignored_fields(given[index], item, f"{prefix[:-1]}[{index}].")
    elif isinstance(parsed, Fields):
        path = re.sub(r"\[\d+]", "[]", prefix)
        for name, value in given.items():
            if value is None or name == parsed.__struct_config__.tag_field:
                continue
            if name in parsed.__struct_fields__:
                yield from _ignored_fields(value, getattr(parsed, name), f"{prefix}{name}.")
            elif name not in parsed.refused:
                yield path + name
            elif value not in (neutral := parsed.refused[name]):
                hint = f", or send {json.dumps(neutral[0])}" if neutral else ""
                raise unsupported(prefix + name, f"Leave it out{hint}.")


def tidy_messages(messages: Any) -> Any:
    """Drops each message's null fields, and puts its role in lower case, as Ollama does."""
    messages = without_nulls(messages)
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict) and isinstance(message.get("role"), str):
            message["role"] = message["role"].lower()
    return messages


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
    if field := re.fullmatch(r"Object missing required field `(.*)`", problem):
        return invalid(prefix + ".".join([*path, field[1]]), "It is required.")
    return invalid((prefix + ".".join(path))[:200] or "body", f"{problem:.200}.")
