"""Has the model write an answer freely, and measures how sure it was of what the words mean."""

import numpy as np

from llamavision._core import Vocab
from llamavision._engine.branches import Answering, Tokens
from llamavision._generation.loops import LoopDetector
from llamavision._tasks.extract.questions import Answer, Question
from llamavision._tasks.task import Pipeline

# A token that is less likely than this cannot change an answer's probability by much.
_MIN_LOGPROB = -6.0
_SHORT_ANSWER_TOKENS = 2


class Writer:
    def __init__(self, pipeline: Pipeline, question: Question, max_tokens: int, why_cut: str) -> None:
        self._vocab, self._stop_words = pipeline.vocab, pipeline.builder.stop_words
        self._question = question
        self._max_tokens, self._why_cut = max_tokens, why_cut
        # Many models put a space before a number, and end an answer with a full stop.
        space, stop = (tuple(self._vocab.tokenize_continuation(text)[:1]) for text in " .")
        self._drafts = space if question.wants_number else (), stop

    def guess(self, start: Tokens) -> Tokens:
        """A wrong guess costs a row of the batch, so the end is guessed only where most answers have it."""
        return self._drafts[bool(start)] if len(start) <= _SHORT_ANSWER_TOKENS else ()

    def write(self) -> Answering[Answer]:
        vocab, loops = self._vocab, LoopDetector(self._vocab, lambda *_: False)
        tokens, data, probability = Tokens(), b"", 1.0
        while len(tokens) < self._max_tokens:
            row = yield tokens
            row[vocab.suppressed_tokens] = -np.inf
            token = int(row.argmax())
            piece = _piece(vocab, token)
            chances = {
                one: float(np.exp(row[one])) for one in {token, *np.flatnonzero(row > _MIN_LOGPROB).tolist()}
            }
            chance = sum(chances[one] for one in chances if _may_mean_the_same(piece, _piece(vocab, one)))
            if self._question.wants_number and _has_digit(piece) and not (_has_digit(data) or b"-" in data):
                # It does not matter whether a currency or a label would have come before the number.
                others = sum(chances[one] for one in chances if not _has_digit(_piece(vocab, one)))
                probability, chance = 1.0, chance / max(1 - others, chance)
            tokens, data, probability = (*tokens, token), data + piece, probability * min(chance, 1.0)
            is_whole = token in vocab.end_tokens or token in vocab.control_tokens
            for word in self._stop_words:
                data, found, _ = data.partition(word.encode())
                is_whole |= bool(found)
            if is_whole:
                return Answer(data.decode(errors="replace"), probability)
            if loops.is_looping(tokens, self._max_tokens - len(tokens)):
                return Answer(data.decode(errors="replace"), 0.0, "was stopped, as it began to repeat itself")
        return Answer(data.decode(errors="replace"), 0.0, self._why_cut)


def _piece(vocab: Vocab, token: int) -> bytes:
    return b"" if token in vocab.end_tokens or token in vocab.control_tokens else vocab.piece(token)


def _has_digit(data: bytes) -> bool:
    return any(byte in b"0123456789" for byte in data)


def _may_mean_the_same(first: bytes, second: bytes) -> bool:
    """Whether two tokens differ only in case, in punctuation, or in where they split a word."""
    short, long = sorted((piece.strip(b" \n.,:;/").lower() for piece in (first, second)), key=len)
    return short == long or (short.isalpha() and long.startswith(short))
