"""Splits what a model writes into reasoning and answer, and chooses the tokens before the answer."""

from collections import deque
from collections.abc import Iterable
from typing import Literal

from llamavision._core import Floats, Vocab
from llamavision._core.vocab import Symbol, marker_symbols, tokenize_marker
from llamavision._generation.sampler import Sampler
from llamavision._prompt.reasoning_formats import PendingReasoning

# After this much whitespace, a reply is taken for an answer.
_MAX_LEADING_SPACES = 8


class ReasoningParser:
    """Splits a reply into reasoning and answer, and drops the markers and the whitespace around them.

    Text that may be part of a marker is held back. Only a block at the very start counts as reasoning. In the
    phase "gap", the reasoning has ended and the answer has not begun.
    """

    def __init__(self, vocab: Vocab, pending: PendingReasoning, *, constrained: bool) -> None:
        """A `constrained` answer begins only at `start_answer`, as the constraint sees nothing earlier."""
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


# Models leave up to a blank line between their reasoning and their answer.
_MAX_GAP = 2


class ReasoningSampler:
    """Cuts unwanted reasoning short, and holds back the constraint until the answer begins.

    The caller must give `parser` every token that is sampled.
    """

    def __init__(self, vocab: Vocab, sampler: Sampler, parser: ReasoningParser) -> None:
        self._vocab = vocab
        self._sampler = sampler
        self._parser = parser
        form = parser.pending.format
        # What ends a block that was only just opened. The model adds the whitespace after it.
        self._closing = tokenize_marker(
            vocab, (form.opening.partition(form.start)[2] + form.closing).rstrip()
        )
        self._direct = tokenize_marker(vocab, form.direct)
        openings = [tokenize_marker(vocab, space + form.start) for space in ("\n", " ", "")]
        self._openings = {tokens[0]: tokens for tokens in openings}
        self._queued: deque[int] = deque()
        self._gap = 0

    def sample(self, logits: Floats) -> int:
        if not self._queued and self._parser.phase != "answer":
            self._queued += self._next_tokens(self._sampler.propose(logits))
        if self._queued:
            self._sampler.accept(self._queued[0])
            return self._queued.popleft()
        self._parser.start_answer()
        return self._sampler.sample(logits)

    def _next_tokens(self, proposed: int) -> list[int]:
        """The tokens to write, given the model's choice. An empty list starts the constrained answer."""
        parser = self._parser
        if parser.phase == "reasoning":
            ends_too_soon = parser.constrained and proposed in self._vocab.end_tokens
            return self._closing if ends_too_soon or not parser.pending.is_wanted else [proposed]
        if not parser.constrained:
            return [proposed]
        piece = self._vocab.piece(proposed)
        if parser.phase == "undecided":
            # Whitespace decides nothing. If the model begins the opening marker, the rest is written for it,
            # as half a marker is neither reasoning nor a valid answer.
            return [proposed] if piece.isspace() else self._openings.get(proposed, self._direct)
        self._gap += len(piece)
        return [proposed] if set(piece) == set(b"\n") and self._gap <= _MAX_GAP else []
