"""Splits what a model writes into its reasoning and its answer."""

from collections.abc import Iterable
from typing import Literal

from llamavision._core import Vocab
from llamavision._generation.detokenizer import Symbol, marker_symbols
from llamavision._prompt.reasoning_formats import PendingReasoning

# After this much whitespace, a reply is taken for an answer.
_MAX_LEADING_SPACES = 8


class ReasoningParser:
    """Holds back what may be part of a marker. The markers, and the whitespace around them, are dropped.

    Only a block at the very start is reasoning. In the phase "gap" it has ended, and the answer is to come.
    """

    def __init__(self, vocab: Vocab, pending: PendingReasoning, *, constrained: bool) -> None:
        """A `constrained` answer has no text until `start_answer`, as the constraint has seen none before."""
        self.pending = pending
        self.constrained = constrained
        self.phase: Literal["undecided", "reasoning", "gap", "answer"]
        self.phase = "reasoning" if pending.is_open else "undecided"
        form = pending.format
        self._start, self._end = marker_symbols(vocab, form.start), marker_symbols(vocab, form.end)
        self._direct = marker_symbols(vocab, form.direct.strip())
        self._held: list[Symbol] = []
        self._spaces: list[Symbol] = []
        self._has_reasoned = False

    def start_answer(self) -> None:
        self.phase = "answer"

    def push(self, symbols: Iterable[Symbol], *, final: bool) -> tuple[list[Symbol], list[Symbol]]:
        """Returns what is now known to be reasoning, and to be the answer."""
        reasoning: list[Symbol] = []
        answer: list[Symbol] = []
        for symbol in symbols:
            if self.phase == "undecided":
                answer += self._decide(symbol)
            elif self.phase == "reasoning":
                reasoning += self._reason(symbol)
            elif self.phase == "answer" or not (self.constrained or _is_space(symbol)):
                self.phase = "answer"
                answer.append(symbol)
        if final and self.phase == "reasoning":
            reasoning += self._trim(self._held)
        elif final and self.phase == "undecided" and not self.constrained:
            answer += self._spaces + self._held
        return reasoning, answer

    def _decide(self, symbol: Symbol) -> list[Symbol]:
        if _is_space(symbol) and not self._held and len(self._spaces) < _MAX_LEADING_SPACES:
            self._spaces.append(symbol)
            return []
        self._held.append(symbol)
        if self._held in (self._start, self._direct):
            self.phase = "reasoning" if self._held == self._start else "gap"
            self._held, self._spaces = [], []
        elif not self._may_become(self._start) and not self._may_become(self._direct):
            self.phase = "gap" if self.constrained else "answer"
            return [] if self.constrained else self._spaces + self._held
        return []

    def _reason(self, symbol: Symbol) -> list[Symbol]:
        self._held.append(symbol)
        released = []
        while not self._may_become(self._end):
            released.append(self._held.pop(0))
        if self._held == self._end:
            self.phase = "gap"
        return self._trim(released)

    def _trim(self, symbols: list[Symbol]) -> list[Symbol]:
        """Holds back whitespace until more reasoning follows it."""
        trimmed: list[Symbol] = []
        for symbol in symbols:
            if not _is_space(symbol):
                trimmed += [*self._spaces, symbol]
                self._spaces, self._has_reasoned = [], True
            elif self._has_reasoned:
                self._spaces.append(symbol)
        return trimmed

    def _may_become(self, marker: list[Symbol]) -> bool:
        return marker[: len(self._held)] == self._held


def _is_space(symbol: Symbol) -> bool:
    return isinstance(symbol, str) and symbol.isspace()
