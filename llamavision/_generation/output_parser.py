"""Turns generated tokens into a stream's events: text, reasoning and tool calls."""

import codecs
import json
import re
import secrets
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from llamavision._constraints.schemas.sets import without_repeats
from llamavision._constraints.source import CallSource
from llamavision._constraints.tools import ToolCall
from llamavision._core import Vocab
from llamavision._core.vocab import Detokenizer, Symbol, marker_symbols
from llamavision._generation.reasoning import ReasoningParser
from llamavision._generation.reply import (
    ReasoningEvent,
    StreamEvent,
    TextEvent,
    ToolArgumentsEvent,
    ToolCallEvent,
)
from llamavision._prompt.messages import Message, Part, SpecialToken, Text
from llamavision.errors import PromptError


class CallParser:
    """Ends the text at the marker that opens tool calls, and builds the calls from the constraint's text."""

    def __init__(self, vocab: Vocab, source: CallSource) -> None:
        self.calls: list[ToolCall] = []
        self.is_in_calls = source.preamble == "nothing"
        self._schemas = source.schemas
        self._marker = marker_symbols(vocab, source.format.marker)
        self._is_calls_or_json = self._is_undecided = source.preamble == "json"
        self._spaces: list[Symbol] = []
        self._held: list[Symbol] = []
        self._utf8 = codecs.getincrementaldecoder("utf-8")()
        self._id: str | None = None
        self._name = self._arguments = ""

    def take_text(self, symbols: Iterable[Symbol], *, final: bool) -> list[Symbol]:
        """Returns the text before the marker, less the whitespace next to it. Holds back a partial marker."""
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
        """`call_text` is the next piece of a text with two lines for each call: name, then arguments."""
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
                load = partial(_load, self._arguments, self._schemas[self._name])
                self.calls.append(ToolCall(self._id, self._name, load()))
                # The event gets its own copy of the arguments, so a caller cannot change a conversation's.
                events.append(ToolCallEvent(replace(self.calls[-1], arguments=load())))
                self._id, self._name, self._arguments = None, "", ""
        return events


def _load(arguments: str, schema: str) -> dict[str, Any]:
    try:
        return dict(without_repeats(json.loads(arguments), json.loads(schema)))
    except (ValueError, RecursionError) as error:  # thousands of digits, or of brackets
        raise PromptError(f"The model's call fits its schema, but Python cannot read it: {error}") from None


class OutputParser:
    """Turns tokens into events. Stop strings apply only to the answer, before control tokens are hidden."""

    def __init__(
        self,
        vocab: Vocab,
        reasoning: ReasoningParser | None,
        calls: CallParser | None,
        stop: Sequence[str],
        skip_special_tokens: bool,
        continues: bool,
    ) -> None:
        """The space that many models begin with is dropped, unless the answer `continues` a text."""
        self._leading_space = "" if continues else " "
        self._spellings = vocab.special_tokens
        self._hidden = vocab.control_tokens if skip_special_tokens else frozenset()
        self._detokenizer = Detokenizer(vocab)
        self._reasoning = reasoning
        self._calls = calls
        self._n_tokens = self.n_reasoning_tokens = 0
        self._scanner = StopScanner(stop)
        self._has_stops = bool(stop)
        self._answer: list[Symbol] = []
        # The answer's symbols that are not emitted yet, and how many of their characters are safe to emit.
        self._held: deque[Symbol] = deque()
        self._n_safe = 0

    @property
    def stopped(self) -> bool:
        return self._scanner.stopped

    def push(self, token: int, call_text: bytes) -> list[StreamEvent]:
        """`call_text` is what this token added to the tool calls, according to the constraint."""
        was_reasoning = self._is_reasoning
        events = self._parse(self._detokenizer.push(token), final=False)
        self._n_tokens += 1
        if was_reasoning or self._is_reasoning:
            self.n_reasoning_tokens = self._n_tokens
        return events + (self._calls.take_calls(call_text) if self._calls and not self.stopped else [])

    def finish(self) -> list[StreamEvent]:
        return self._parse(self._detokenizer.flush(), final=True)

    def answer(self) -> Message:
        parts: list[Part] = []
        for is_text, run in groupby(self._answer, key=lambda symbol: isinstance(symbol, str)):
            texts = list(map(self._spell, run))
            parts += [Text("".join(texts))] if is_text else map(SpecialToken, texts)
        return Message("assistant", tuple(parts), tool_calls=tuple(self._calls.calls if self._calls else ()))

    @property
    def _is_reasoning(self) -> bool:
        return self._reasoning is not None and self._reasoning.phase == "reasoning"

    def _parse(self, symbols: list[Symbol], *, final: bool) -> list[StreamEvent]:
        reasoning, answer = self._reasoning.push(symbols, final=final) if self._reasoning else ([], symbols)
        if self._calls:
            answer = self._calls.take_text(answer, final=final)
            final |= self._calls.is_in_calls
        if self._has_stops:
            answer = self._before_stop(answer, final=final)
        self._answer += answer
        if text := self._show(answer):
            text, self._leading_space = text.removeprefix(self._leading_space), ""
        parts = (ReasoningEvent, self._show(reasoning)), (TextEvent, text)
        return [kind(part) for kind, part in parts if part]

    def _before_stop(self, symbols: list[Symbol], *, final: bool) -> list[Symbol]:
        if self.stopped:
            return []
        self._held += symbols
        self._n_safe += self._scanner.push("".join(map(self._spell, symbols)), final=final)
        safe: list[Symbol] = []
        while self._held and (length := len(self._spell(self._held[0]))) <= self._n_safe:
            safe.append(self._held.popleft())
            self._n_safe -= length
        if self.stopped:  # the stop string may begin inside a special token
            safe += self._show([self._held[0]])[: self._n_safe]
        return safe

    def _show(self, symbols: Iterable[Symbol]) -> str:
        return "".join(self._spell(symbol) for symbol in symbols if symbol not in self._hidden)

    def _spell(self, symbol: Symbol) -> str:
        return symbol if isinstance(symbol, str) else self._spellings[symbol]


class StopScanner:
    """Holds back any text that may be the start of a stop string."""

    def __init__(self, stop: Sequence[str]) -> None:
        self._stop = stop
        self._held = ""
        self.stopped = False

    def push(self, text: str, *, final: bool) -> int:
        """Returns how many more characters are safe to emit."""
        if self.stopped:
            return 0
        text = self._held + text
        if found := [index for word in self._stop if (index := text.find(word)) >= 0]:
            self.stopped = True
            return min(found)
        starts = (start for start in range(len(text)) if self._may_stop(text[start:]))
        end = len(text) if final else next(starts, len(text))
        self._held = text[end:]
        return end

    def _may_stop(self, tail: str) -> bool:
        return any(word.startswith(tail) for word in self._stop)
