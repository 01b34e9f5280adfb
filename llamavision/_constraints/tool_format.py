"""How a model writes tool calls. One record drives the constraint, the parser and the writer.

It is not in `_families`, so that the process that follows constraints need not import those and Pillow.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


class Constants(NamedTuple):
    true: str
    false: str
    null: str


JSON_CONSTANTS = Constants("true", "false", "null")
PYTHON_CONSTANTS = Constants("True", "False", "None")


@dataclass(frozen=True)
class Quoting:
    """What goes around a string or a key. With `escapes`, backslashes work as in JSON."""

    opening: str
    closing: str
    escapes: bool = False

    def escape(self, text: str) -> str:
        if not self.escapes:
            return text
        escaped = json.dumps(text, ensure_ascii=False)[1:-1]
        return escaped.replace('\\"', '"').replace("'", "\\'") if self.opening == "'" else escaped

    def quote(self, text: str) -> str:
        return self.opening + self.escape(text) + self.closing


@dataclass(frozen=True)
class Notation:
    """How an object's members are written.

    Each tuple lists alternatives. The model may use any of them, and `ToolFormat.write` uses the first.
    """

    keys: tuple[Quoting, ...]  # a key's closing includes the separator before its value, such as ":"
    strings: tuple[Quoting, ...]
    comma: str = ", "
    after_value: str = ""
    constants: tuple[Constants, ...] = (JSON_CONSTANTS,)


JSON = Notation((Quoting('"', '": ', escapes=True),), (Quoting('"', '"', escapes=True),))


@dataclass(frozen=True)
class ToolFormat:
    # Around a call's name and its arguments.
    before_name: str
    after_name: str
    after_call: str
    arguments: Notation
    nested: Notation  # of the objects and lists inside the arguments
    # Between an answer's calls, and around them all.
    separator: str = "\n"
    opening: str = ""
    closing: str = ""
    # Whether keys come in alphabetical order, and not in the schema's.
    sorts_keys: bool = False
    # The heading that identifies a template which lists the tools but does not write earlier calls.
    tool_list_heading: str | None = None
    # The end of a turn, the start of a turn and the model's role, for templates that may omit that start.
    turn_break: tuple[str, str, str] | None = None

    @property
    def marker(self) -> str:
        """The tag that starts the calls."""
        tag, bracket, _ = (self.opening + self.before_name).partition(">")
        return tag + bracket

    def write(self, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
        """Writes calls in this format, given the name and arguments of each."""
        written = (
            self.before_name + name + self.after_name + self._members(given, self.arguments) + self.after_call
            for name, given in calls
        )
        return self.opening + self.separator.join(written) + self.closing

    def _members(self, members: Mapping[str, Any], notation: Notation) -> str:
        keys = sorted(members, key=str.lower) if self.sorts_keys else members
        return notation.comma.join(
            notation.keys[0].quote(key) + self._value(members[key], notation) + notation.after_value
            for key in keys
        )

    def _value(self, value: Any, notation: Notation) -> str:
        if isinstance(value, str):
            return notation.strings[0].quote(value)
        if isinstance(value, Mapping):
            return f"{{{self._members(value, self.nested)}}}"
        if isinstance(value, list):
            return f"[{self.nested.comma.join(self._value(item, self.nested) for item in value)}]"
        text = json.dumps(value)
        return str(getattr(notation.constants[0], text, text))


# This is the Hermes format, which Qwen and many others use. A model with no format of its own is taught it.
JSON_CALLS = ToolFormat('<tool_call>\n{"name": "', '", "arguments": {', "}}\n</tool_call>", JSON, JSON)
