"""Chooses the tokens that come before the answer, where no constraint applies."""

from collections import deque

from llamavision._core import Floats, Vocab
from llamavision._generation.detokenizer import tokenize_marker
from llamavision._generation.reasoning_parser import ReasoningParser
from llamavision._generation.sampler import Sampler

# Models leave up to a blank line between their reasoning and their answer.
_MAX_GAP = 2


class ReasoningSampler:
    """Ends reasoning that is not wanted, and keeps a constraint for the answer. `parser` sees every token."""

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
        """What to write, given the model's own choice. Nothing means that a constrained answer starts."""
        parser = self._parser
        if parser.phase == "reasoning":
            ends_too_soon = parser.constrained and proposed in self._vocab.end_tokens
            return self._closing if ends_too_soon or not parser.pending.is_wanted else [proposed]
        if not parser.constrained:
            return [proposed]
        piece = self._vocab.piece(proposed)
        if parser.phase == "undecided":
            # Whitespace decides nothing. Half a marker is neither reasoning nor a match, so it is finished.
            return [proposed] if piece.isspace() else self._openings.get(proposed, self._direct)
        self._gap += len(piece)
        return [proposed] if set(piece) == set(b"\n") and self._gap <= _MAX_GAP else []
