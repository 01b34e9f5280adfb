"""Jinja as chat templates expect it."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Undefined, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _GenerationTag(Extension):
    """transformers' `{% generation %}` block, which only matters in training."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def jinja_environment() -> ImmutableSandboxedEnvironment:
    """Templates come with downloaded files, so they run sandboxed. They get transformers' helpers."""

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    def to_json(value: object, **options: Any) -> str:
        if isinstance(value, Undefined):
            value._fail_with_undefined_error()  # this names the variable, and json's error would not
        # `ensure_ascii` would turn the marker that escapes special tokens into plain text.
        options["ensure_ascii"] = False
        return json.dumps(value, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(
        raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form)
    )
    return environment
