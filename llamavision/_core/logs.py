"""Forwards llama.cpp's log to `logging`, and reads its error messages."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from llamavision._core.native import ffi, from_c_string, lib
from llamavision.errors import DeviceError, ModelError

logger = logging.getLogger("llamavision")
logger.addHandler(logging.NullHandler())

# llama.cpp logs hundreds of info lines for each model, so those become debug lines.
_LEVELS = {lib.GGML_LOG_LEVEL_ERROR: logging.ERROR, lib.GGML_LOG_LEVEL_WARN: logging.INFO}
_FUNCTION_NAME = re.compile(r"^(\w+_\w+: )+")


class OutOfMemoryError(DeviceError, ModelError):
    """An allocation failed. This is a ModelError too, as it ends a load or request like any failure."""


def forward_logs(*, expected: bool = False) -> None:
    """Passes llama.cpp's queued log lines to `logging`.

    llama.cpp logs errors for some things that we handle. With `expected`, every line is at debug level.
    """
    level = ffi.new("enum ggml_log_level *")
    while line := lib.lv_take_log(level):
        severity = logging.DEBUG if expected else _LEVELS.get(level[0], logging.DEBUG)
        logger.log(severity, "%s", from_c_string(line))


@contextmanager
def native_call() -> Iterator[None]:
    """Surrounds a call that may fail, so that `last_error` reports only that call's errors."""
    lib.lv_take_error()
    try:
        yield
    finally:
        forward_logs()


def last_error() -> str:
    """Why llama.cpp's last call on this thread failed, on one line."""
    lines = (_FUNCTION_NAME.sub("", line).strip() for line in from_c_string(lib.lv_take_error()).splitlines())
    return "; ".join(dict.fromkeys(filter(None, lines))) or "llama.cpp gave no reason"


def failure(summary: str, memory_remedy: str) -> ModelError:
    """The error for a call that has just failed, with the remedy if it ran out of memory."""
    if lib.lv_is_out_of_memory():
        return OutOfMemoryError(f"{summary}, as memory ran out: {last_error()}. {memory_remedy}")
    return ModelError(f"{summary}: {last_error()}")
