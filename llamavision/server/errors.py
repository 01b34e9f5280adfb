"""Errors, which each protocol gives its own shape."""

import json
import logging
import re
import traceback
from functools import lru_cache
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

import llamavision as lv

log = logging.getLogger("llamavision.server")

_FIELD = re.compile(r"[\w.\[\]-]{1,80}", re.ASCII)
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class APIError(Exception):
    """`code` is for programs, `param` names the field at fault, and `details` are added to the body.

    `flag` is the server's flag that would let such a request through, for the log.
    """

    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, flag: str = "", **details: int
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.flag = flag
        self.details = details
        self.headers = dict(_HEADERS.get(status, {}))


def invalid(param: str, problem: str, code: str = "invalid_value", flag: str = "") -> APIError:
    return APIError(400, code, f"{param}: {problem}", param, flag)


def unsupported(param: str, remedy: str = "Leave it out.") -> APIError:
    return invalid(param, f"This server cannot honour it. {remedy}", "unsupported_parameter")


def over_limit(status: int, code: str, problem: str, flag: str, param: str | None = None) -> APIError:
    return APIError(status, code, f"{problem} The server's {flag} sets this limit.", param, flag)


@lru_cache(maxsize=1024)
def log_once(message: str) -> None:
    """An app sends the same request again and again, and may hide the answer from its user."""
    log.warning("%s", message)


def log_ignored(what: str, name: str) -> None:
    """The client wrote `name`, so it is logged only if it looks like a field's."""
    log_once(f"Ignoring {what} {name}." if _FIELD.fullmatch(name) else f"Ignoring {what} with an odd name.")


def log_refusal(error: APIError) -> None:
    """An error's message may quote the request, so the log gets only its kind."""
    field = re.sub(r"\[\d+]", "[]", error.param or "")
    place = f", at {field}" if _FIELD.fullmatch(field) else ""
    remedy = f" To allow it, see {error.flag}." if error.flag else ""
    log_once(f"Refused a request with {error.status}, {error.code}{place}.{remedy}")


def to_api_error(error: Exception) -> APIError:
    match error:
        case APIError():
            return error
        case lv.ContextOverflowError(needed=needed, available=available):
            code, message = "context_length_exceeded", str(error).replace("context_size", "--context-size")
            return APIError(
                400, code, message, "messages", "--context-size", needed=needed, available=available
            )
        case lv.PromptError():
            return APIError(400, "invalid_value", str(error))
        case lv.ImageError():
            return APIError(400, "invalid_image", str(error), "messages")
        case lv.BusyError():
            return APIError(429, "server_busy", str(error))
        case HTTPException():
            message = (
                f"{error.detail}. Answers are at POST /v1/chat/completions, /v1/responses and /api/chat."
            )
            api_error = APIError(error.status_code, "unknown_route", message)
            api_error.headers.update(error.headers or {})
            return api_error
    # An error's own text may quote the prompt, which stays out of the log.
    log.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    told = str(error) if isinstance(error, lv.Error) else "The server failed. Its log shows where."
    return APIError(500, "internal_error", told)


def to_json(value: Any) -> bytes:
    """Writes only ASCII, as a message may quote a lone surrogate, and some clients split lines at U+2028."""
    return json.dumps(value, separators=(",", ":")).encode()


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")
