"""Reads a JSON body into a struct. A field that would change the answer is either honoured or refused."""

import json
import re
from collections.abc import Container, Mapping
from typing import Any, NoReturn, TypeAlias, TypeVar

import msgspec

from llamavision.server.errors import APIError, invalid, unsupported

Json: TypeAlias = dict[str, Any]
Struct = TypeVar("Struct", bound=msgspec.Struct)

# Each JSON value costs far more memory and time than its bytes do.
_MAX_VALUES = 500_000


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
    """Other fields are refused, unless null, `ignored`, or with a `neutral` value that asks for nothing.

    `prefix` is where `fields` are in the body.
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
    """For an object, or each object in a list. Clients send their unused fields as null."""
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
