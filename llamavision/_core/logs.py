"""Passes the core's log to `logging`, and its reasons to exceptions."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from llamavision._core.native import ffi, lib, text

logger = logging.getLogger("llamavision")
logger.addHandler(logging.NullHandler())

# What the core calls info is hundreds of lines for each model.
_LEVELS = {lib.GGML_LOG_LEVEL_ERROR: logging.ERROR, lib.GGML_LOG_LEVEL_WARN: logging.INFO}
_FUNCTION_NAME = re.compile(r"^(\w+_\w+: )+")


def forward_logs(*, expected: bool = False) -> None:
    """The core logs a computation that we stopped as an error; `expected` makes that a detail."""
    level = ffi.new("enum ggml_log_level *")
    while line := lib.lv_take_log(level):
        logger.log(logging.DEBUG if expected else _LEVELS.get(level[0], logging.DEBUG), "%s", text(line))


@contextmanager
def core_call() -> Iterator[None]:
    """Surrounds a call that may fail, so that `reason` speaks of that call alone."""
    lib.lv_take_error()
    try:
        yield
    finally:
        forward_logs()


def reason() -> str:
    """Why the core's last call on this thread failed, on one line."""
    lines = (_FUNCTION_NAME.sub("", line).strip() for line in text(lib.lv_take_error()).splitlines())
    return "; ".join(dict.fromkeys(filter(None, lines))) or "the core gave no reason"
