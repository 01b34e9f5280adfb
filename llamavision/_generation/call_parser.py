"""Splits an answer into its text and its tool calls."""

import codecs
import json
import re
import secrets
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from llamavision._constraints.source import CallSource
from llamavision._constraints.tools import ToolCall
from llamavision._core import Vocab
from llamavision._core.detokenizer import Symbol, marker_symbols
from llamavision._generation.reply import StreamEvent, ToolArgumentsEvent, ToolCallEvent
from llamavision.errors import PromptError


class CallParser:
    """The text ends at the format's marker. The calls come from the constraint, which has read them."""

    def __init__(self, vocab: Vocab, source: CallSource) -> None:
        self.calls: list[ToolCall] = []
        self.is_in_calls = source.preamble == "nothing"
        self._marker = marker_symbols(vocab, source.format.marker)
        self._is_calls_or_json = self._is_undecided = source.preamble == "json"
        self._spaces: list[Symbol] = []
        self._held: list[Symbol] = []
        self._utf8 = codecs.getincrementaldecoder("utf-8")()
        self._id: str | None = None
        self._name = self._arguments = ""

    def take_text(self, symbols: Iterable[Symbol], *, final: bool) -> list[Symbol]:
        """Holds back what may be part of the marker. It is dropped, with the whitespace before it."""
        text: list[Symbol] = []
        for symbol in symbols:
            if self._is_undecided:  # JSON never begins as a marker does
                self.is_in_calls, self._is_undecided = symbol == self._marker[0], False
            if self.is_in_calls:
                return text
            if self._is_calls_or_json:
                text.append(symbol)
                continue
            self._held.append(symbol)
            while self._held != self._marker[: len(self._held)]:
                self._spaces.append(released := self._held.pop(0))
                if not (isinstance(released, str) and released.isspace()):
                    text, self._spaces = text + self._spaces, []
            self.is_in_calls = self._held == self._marker
        return text + self._spaces + self._held if final and not self.is_in_calls else text

    def take_calls(self, call_text: bytes) -> list[StreamEvent]:
        """`call_text` continues lines that hold a name and its arguments in turn."""
        events: list[StreamEvent] = []
        for piece in re.findall("\n|[^\n]+", self._utf8.decode(call_text)):
            if self._id is None and piece != "\n":
                self._name += piece
            elif self._id is None:
                self._id = f"call_{secrets.token_hex(12)}"
            elif piece != "\n":
                self._arguments += piece
                events.append(ToolArgumentsEvent(self._id, self._name, piece))
            else:
                self.calls.append(ToolCall(self._id, self._name, _load(self._arguments)))
                # A conversation keeps the original, whatever the caller does to the arguments.
                events.append(ToolCallEvent(replace(self.calls[-1], arguments=_load(self._arguments))))
                self._id, self._name, self._arguments = None, "", ""
        return events


def _load(arguments: str) -> dict[str, Any]:
    try:
        return dict(json.loads(arguments))
    except (ValueError, RecursionError) as error:  # thousands of digits, or of brackets
        raise PromptError(f"The model's call fits its schema, but Python cannot read it: {error}") from None
