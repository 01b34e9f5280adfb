"""Errors, which each protocol gives its own shape."""

import json
import logging
import traceback
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

import llamavision as lv

log = logging.getLogger("llamavision.server")

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class APIError(Exception):
    """`code` is for programs, `param` names the field at fault, and `details` are added to the body."""

    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, **details: int
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.details = details
        self.headers = dict(_HEADERS.get(status, {}))


def invalid(param: str, problem: str, code: str = "invalid_value") -> APIError:
    return APIError(400, code, f"{param}: {problem}", param)


def unsupported(param: str, remedy: str = "Leave it out.") -> APIError:
    return invalid(param, f"This server cannot honour it. {remedy}", "unsupported_parameter")


def check_open(model: lv.Model) -> None:
    """Raises a 503 if the model was closed, or was loaded before a fork. The library's message says which."""
    try:
        model._pipeline.engine.check_usable()
    except lv.ModelError as error:
        raise APIError(503, "model_closed", str(error)) from None


def to_api_error(error: Exception) -> APIError:
    match error:
        case APIError():
            return error
        case lv.ContextOverflowError(needed=needed, available=available):
            code, message = "context_length_exceeded", str(error).replace("context_size", "--context-size")
            return APIError(400, code, message, "messages", needed=needed, available=available)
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
